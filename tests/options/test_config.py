"""Choosing an agent, merging options, and bad input."""

import asyncio
import codecs
import logging
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from code_agent import ClaudeCodeAgent, CodexAgent, ConfigError, ModelApprover, NativeAgent, create_agent
from code_agent._runtime.merge import merge
from code_agent.options import parse_options
from code_agent.testing import say

SAMPLES = {
    "toml": 'adapter = "codex"\nreasoning = "off"\n'
    '[env]\nPYTHON = "3.10"\n[tools]\nautoApprove = ["Read(é)"]\n',
    "json": '{"adapter": "codex", "reasoning": "off",\n'
    '"env": {"PYTHON": "3.10"}, "tools": {"auto_approve": ["Read(é)"]}}',
    "yaml": "adapter: codex\nreasoning: off\nmodel:\n"
    "env:\n  PYTHON: 3.10\ntools:\n  auto_approve:\n    - Read(é)\n",
}


@pytest.mark.parametrize("suffix", SAMPLES)
@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_config_files_as_people_save_them(tmp_path, suffix, start, newline):
    path = tmp_path / f"agent.{suffix}"
    path.write_bytes(start + SAMPLES[suffix].replace("\n", newline).encode())
    adapter = create_agent(path).adapter
    assert (adapter.name, adapter.defaults.reasoning, adapter.defaults.env) == (
        "codex",
        "off",
        {"PYTHON": "3.10"},
    )
    assert adapter.defaults.tools.auto_approve == ["Read(é)"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", b"adapter = codex", "not valid TOML.*line 1"),
        ("a.toml", 'adapter = "codex"'.encode("utf-16"), "not UTF-8"),
        ("a.json", b'{"adapter": "codex",}', "not valid JSON.*line 1"),
        ("a.json", b'{"tools": {"deny": ["Bash"], "deny": []}}', '"deny" is given twice'),
        ("a.yaml", b"tools:\n  deny: [Bash]\ntools: {}", '"tools" is given twice'),
        ("a.yaml", b"api_key: sk-made-up: x", "not valid YAML.*line 1"),
        ("a.yaml", b"just words", "must hold a mapping"),
        ("a.yaml", b"adapter: codex\nmodle: x", 'did you mean "model".*a.yaml'),
        ("a.yaml", b"adapter: codex\n1: x", 'Unknown option "1"'),
        ("a.ini", b"", "must end in"),
        ("a.json", None, "No such file"),
    ],
)
def test_a_malformed_config_names_the_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message) as raised:
        create_agent(tmp_path / name)
    assert "sk-made-up" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": " \n"}, "prompt is empty"),
        ({"prompt": None}, "must be text"),
        ({"repo_path": "/no/such/folder"}, "/no/such/folder .repo_path. does not exist"),
        ({"repo_path": __file__}, "not a readable folder"),
        ({"repo_path": ""}, "repo_path.*empty"),
        ({"additional_directories": ["/no/such"]}, "additional_directories"),
        ({"permission_mode": "permisive"}, 'Unknown permission_mode "permisive"; did you mean "permissive"'),
        ({"permissionMode": "yolo"}, "use one of strict, auto, permissive"),
        ({"repo": "."}, 'Unknown option "repo"; did you mean "repo_path"'),
        ({"tools": {"denny": []}}, 'Unknown option "denny" in tools; did you mean "deny"'),
        ({"tools": {"deny": "Bash"}}, "tools.deny is not valid.*list"),
        ({"tools": {"deny": ["bash"]}}, 'did you mean "Bash"'),
        ({"system_prompt": {"replce": "x"}}, 'did you mean "replace"'),
        ({"on_event": "print"}, "on_event.*callable"),
        ({"api_key": "two\nlines"}, "api_key.*one line"),
        ({"base_url": "localhost:1"}, "http://"),
        ({"env": {"A=B": "1"}}, "cannot be a variable"),
        ({"vendor": {"antropic": {}}}, 'did you mean "anthropic"'),
    ],
)
@pytest.mark.parametrize("adapter", ["claude", "codex", "native"])
async def test_bad_input_raises_before_any_process_starts(scripted_model, adapter, options, message):
    before = set(psutil.Process().children())
    with pytest.raises(ConfigError, match=message):
        await create_agent(adapter).run(**{"prompt": "Work.", **options})
    assert set(psutil.Process().children()) <= before
    assert scripted_model.ledger == []


@pytest.mark.parametrize(
    ("choice", "message"),
    [("cluade", 'did you mean "claude"'), (CodexAgent, r"CodexAgent\(\)"), (7, "takes an adapter")],
)
def test_an_unknown_adapter(choice, message):
    with pytest.raises(ConfigError, match=message):
        create_agent(choice)


@pytest.mark.parametrize(
    ("kept", "picked"),
    [("ANTHROPIC_API_KEY", "claude"), ("OPENAI_API_KEY", "codex"), ("nothing", "native")],
)
def test_with_no_argument_the_first_adapter_with_credentials_is_picked(scripted_model, caplog, kept, picked):
    for name in scripted_model.env.keys() - {kept}:
        del os.environ[name]
    with caplog.at_level(logging.INFO, "code_agent"):
        agent = create_agent()
    assert agent.adapter.name == picked
    assert f"the {picked} adapter" in caplog.text
    if kept == "nothing":
        with pytest.raises(ConfigError, match=r"(?s)OPENAI_API_KEY.*ANTHROPIC_API_KEY"):
            agent.prompt_sync("Hello.")


def test_only_the_config_file_changes_the_vendor(scripted_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.toml").write_text('adapter = "in-the-repo"')
    (folder := Path(os.environ["XDG_CONFIG_HOME"], "code-agent")).mkdir()
    scripted_model.script(say("Hello."), repeat=True)
    for name in ("claude", "codex", "native"):
        (folder / "config.toml").write_text(f'adapter = "{name}"')
        agent = create_agent()
        result = agent.prompt_sync("Hi.")
        agent.close()
        assert (result.adapter, result.text) == (name, "Hello.")
    (tmp_path / "named.json").write_text('{"adapter": "codex"}')
    os.environ["CODE_AGENT_CONFIG"] = str(tmp_path / "named.json")
    assert create_agent().adapter.name == "codex"


def test_naming_another_adapter_keeps_the_files_rules_but_not_its_account():
    config = {"adapter": "codex", "apiKey": "sk-openai", "model": "gpt-5.5", "tools": {"deny": ["Bash"]}}
    defaults = create_agent(config, adapter="claude").adapter.defaults
    assert (defaults.api_key, defaults.model, defaults.tools.deny) == (None, None, ["Bash"])
    assert create_agent(config, adapter="codex").adapter.defaults.model == "gpt-5.5"


def test_a_key_needs_an_adapter_so_that_it_cannot_go_to_the_wrong_vendor():
    for arguments, options in (([{"api_key": "sk-which"}], {}), ([{}], {"api_key": "sk-which"})):
        with pytest.raises(ConfigError, match="name the adapter"):
            create_agent(*arguments, **options)


def merged(adapter, *levels):
    return merge(adapter, [adapter.defaults, *map(parse_options, levels)]).options


def test_later_levels_win_and_mappings_merge_by_key():
    adapter = NativeAgent(model="a", env={"A": "1", "B": "1"}, reasoning="high", network=True)
    options = merged(
        adapter, {"model": "b", "env": {"B": "2"}}, {"env": {"C": "3"}, "profile": "fast", "model": None}
    )
    assert (options.model, options.reasoning, options.network) == ("b", "low", True)
    assert options.env == {"A": "1", "B": "2", "C": "3"}


def test_a_vendor_override_beats_its_own_level_only():
    vendor = {"anthropic": {"permission_mode": "bypassPermissions"}, "openai": {"approval_mode": "read-only"}}
    adapter = ClaudeCodeAgent(permission_mode="auto", vendor=vendor)
    assert merged(adapter).permission_mode == "permissive"
    assert merged(adapter, {"permission_mode": "strict"}).permission_mode == "strict"


@pytest.mark.parametrize("option", ["max_turns", "max_cost_usd", "timeout", "temperature"])
def test_true_is_not_a_number(option):
    with pytest.raises(ConfigError, match=f"{option} is not valid: it must be a number"):
        create_agent("native", **{option: True})


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: create_agent("native", mcp={"servers": [{"id": "a", "command": "x", "timeout": True}]}),
        lambda: create_agent("native", temporal={"attempts": True}),
        lambda: create_agent("native", temporal={"heartbeat_timeout": True}),
        lambda: create_agent("claude", vendor={"anthropic": {"max_turns": True}}),
        lambda: create_agent("native", vendor={"native": {"compaction": {"threshold": True}}}),
        lambda: ModelApprover(timeout=True),
        lambda: asyncio.run(create_agent("native", store=None).sessions.list(limit=True)),
    ],
)
def test_true_is_not_a_number_in_a_section_or_an_argument(attempt):
    with pytest.raises(ConfigError, match="number"):
        attempt()


def test_making_agents_loads_no_vendor_package():
    program = (
        "import sys; from code_agent import *\n"
        "[create_agent(each(model='m')) for each in (ClaudeCodeAgent, CodexAgent, NativeAgent)]\n"
        "print(*{'claude_agent_sdk', 'agents', 'openai', 'mcp', 'genai_prices', 'rich'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program]) == b"\n"


def test_a_programs_first_run_starts_no_process_if_it_is_refused(scripted_model):
    program = """
import code_agent, psutil
try:
    code_agent.create_agent("native").prompt_sync("")
except code_agent.ConfigError as error:
    print("prompt is empty" in str(error), psutil.Process().children())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True []\n"
