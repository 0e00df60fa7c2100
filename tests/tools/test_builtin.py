import subprocess
import sys

from jsonschema import Draft202012Validator

from code_agent.events import Todo, TodoEvent
from code_agent.permissions.calls import BUILT_IN, READERS, WRITERS, path_arguments
from code_agent.tools import builtin


def test_each_canonical_tool_is_exported_with_a_valid_schema():
    assert {each.name for each in builtin.ALL} == BUILT_IN - {"Agent"}
    assert {each.name for each in builtin.READ_ONLY} == READERS
    for each in builtin.ALL:
        assert getattr(builtin, each.name) is each
        Draft202012Validator.check_schema(each.schema)
        assert path_arguments(each.name).keys() <= each.schema["properties"].keys()
        assert not (each.read_only and each.name in {*WRITERS, "Bash"})


def test_web_search_is_available_only_with_a_key(monkeypatch):
    monkeypatch.delenv("TAVILY_API_KEY", raising=False)
    assert builtin.available() == [each for each in builtin.ALL if each.name != "WebSearch"]
    monkeypatch.setenv("TAVILY_API_KEY", "made-up")
    assert builtin.available() == list(builtin.ALL)


def test_importing_loads_no_heavy_library():
    code = "import sys, code_agent.tools.builtin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"httpx2", "pypdf", "bs4", "griffe", "wcmatch"}.intersection(loaded)


async def test_todo_write_emits_the_plan(call, emitted):
    assert (await call(builtin.TodoWrite, todos=[{"content": "a", "status": "done"}])).is_error
    await call(builtin.TodoWrite, todos=[{"content": "a", "status": "completed", "activeForm": "Doing a"}])
    assert emitted == [TodoEvent(todos=[Todo("a", "completed")])]
