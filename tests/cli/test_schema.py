import json
import subprocess
import sys
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from code_agent import ConfigError, create_agent
from code_agent.options.file import read_config
from code_agent.testing import call, edit, fail, say, think


def command(*arguments, **more):
    argv = [sys.executable, "-m", "code_agent", *arguments]
    return subprocess.run(argv, capture_output=True, text=True, check=True, **more).stdout


@pytest.fixture(scope="module")
def schemas():
    both = json.loads(command("schema"))
    for schema in both.values():
        Draft202012Validator.check_schema(schema)
    return {kind: Draft202012Validator(schema) for kind, schema in both.items()}


def test_one_schema_alone(schemas):
    assert json.loads(command("schema", "events")) == schemas["events"].schema


def test_every_kind_of_real_event_fits(schemas, scripted_model, tmp_path):
    (tmp_path / "a.py").write_text("x = 1\n")
    todos = [{"content": "Edit", "status": "pending"}]
    scripted_model.script(
        fail(500, retry_after=0),
        [think("Hm."), call("TodoWrite", todos=todos), edit("a.py", "1", "2")],
        say("Done."),
    )
    lines = command("run", "Work.", "--adapter", "native", "--json", cwd=tmp_path).splitlines()
    events, validator = [json.loads(line) for line in lines], schemas["events"]
    assert {event["type"] for event in events} == set(validator.schema["discriminator"]["mapping"])
    for event in events:
        validator.validate(event)
        assert not validator.is_valid({**event, "seq": "first"})


GOOD = {
    "example.toml": (Path(__file__).parents[2] / "examples/agent.toml").read_text(),
    "chain.yaml": """
        adapter: [claude, {adapter: codex, model: gpt-5.5, binary: /bin/true}]
        maxConcurrency: 2
        store: null
        timeout: null
        permissionMode: strict
        tools: {autoApprove: [Write]}
        env: {PORT: 8000}
        mcp: {mcpServers: {files: {command: npx}}}
    """,
    "native.toml": """
        adapter = "native"
        context_window = 8000
        system_prompt = {replace = "Be brief."}
        output_schema = {type = "string"}
        agents.reader = {description = "Reads.", prompt = "Read.", tools = ["Read"]}
        mcp.servers = [{id = "web", type = "streamable-http", url = "http://127.0.0.1:1/mcp"}]
    """,
    "list.json": '["claude", {"adapter": "native"}]',
}
BAD = [
    {"adapter": "codex", "permision_mode": "auto"},
    {"adapter": "codex", "permissionMode": "lax"},
    {"adapter": "codex", "tools": {"forbid": []}},
    {"adapter": "codex", "max_turns": 0},
    {"adapter": "codex", "on_event": "print"},
    [{"model": "gpt-5.5"}],
]


@pytest.mark.parametrize("name", GOOD)
def test_a_config_that_loads_fits(schemas, scripted_model, tmp_path, name):
    (path := tmp_path / name).write_text(GOOD[name])
    create_agent(path)
    schemas["config"].validate(read_config(path))


@pytest.mark.parametrize("config", BAD, ids=str)
def test_a_config_that_is_refused_does_not(schemas, config):
    with pytest.raises(ConfigError):
        create_agent(config)
    assert not schemas["config"].is_valid(config)
