import json
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from code_agent._mcp.schemas import acceptable
from code_agent.errors import ConfigError
from code_agent.options.mcp import Mcp, Server

URL = "http://127.0.0.1/mcp"


@pytest.mark.parametrize(
    ("fields", "transport"),
    [
        ({"command": "x"}, "stdio"),
        ({"command": Path("x"), "args": [Path("y"), 1], "env": {"PORT": 80}}, "stdio"),
        ({"url": URL}, "http"),
        ({"url": "http://127.0.0.1/sse?a=1"}, "sse"),
        ({"url": URL, "type": "sse"}, "sse"),
        *(({"url": URL, "transport": f"streamable{end}"}, "http") for end in ("-http", "_http", "Http")),
    ],
)
def test_the_transport_is_read_or_inferred(fields, transport):
    assert Server(id="s", **fields).transport == transport


def test_the_usual_mapping_as_a_dict_or_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("MCP_TEST_TOKEN", "t0ken")
    usual = {
        "globalShortcut": "",
        "mcpServers": {
            "web": {"type": "http", "url": URL, "headers": {"Authorization": "Bearer ${MCP_TEST_TOKEN}"}},
            "local": {
                "command": "${UNSET_ONE:-npx}",
                "args": ["${env:MCP_TEST_TOKEN}", "${workspaceFolder}"],
            },
            "off": {"command": "${UNSET_ONE}", "disabled": True},
        },
    }
    (path := tmp_path / ".mcp.json").write_text(json.dumps(usual))
    web, local = Mcp.model_validate(usual).servers
    assert web.headers["Authorization"].get_secret_value() == "Bearer t0ken"
    assert (local.command, local.placed(Path("/repo")).args) == ("npx", ["t0ken", "/repo"])
    for form in (path, str(path), {"servers": path}, {"servers": usual["mcpServers"]}, [web, local]):
        assert Mcp.model_validate(form).servers == [web, local]
    assert Mcp.model_validate({**usual, "allowTools": ["web.*"]}).allow_tools == ["web.*"]


def test_a_list_of_servers_is_not_expanded():
    assert Mcp(servers=[{"id": "s", "command": "x", "args": ["${HOME}"]}]).servers[0].args == ["${HOME}"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([{"id": "a", "command": "x"}, {"id": "a", "url": URL}], 'two servers have the id "a"'),
        *(([{"id": bad, "command": "x"}], "cannot be a server's id") for bad in ("", "a.b", "a*", "a(b)")),
        ([{"id": "a"}], "needs a command or a url"),
        ([{"id": "a", "command": "x", "url": URL}], "both a command and a url"),
        ([{"id": "a", "command": "x", "transport": "sse"}], "has command, which the sse"),
        ([{"id": "a", "command": "x", "headers": {"A": "s3cret"}}], "has headers, which the stdio"),
        ([{"id": "a", "url": URL, "type": "sse", "transport": "http"}], "a different transport"),
        ([{"id": "a", "url": "localhost:80"}], "needs a url such as"),
        ([{"id": "a", "url": URL, "headers": {"A": "s3cret\r\nB: c"}}], "not one line"),
        ([{"id": "a", "url": URL, "headers": {"A: s3cret": ""}}], "a header whose name"),
        ([{"id": "a", "command": "x", "env": {"A": "s3cret\0"}}], "has a NUL"),
        ({"mcpServers": {"a": {"command": "${UNSET_ONE}"}}}, "UNSET_ONE, which is not set"),
        ({"mcpServers": {"a": "npx"}}, "must be a mapping"),
        ({"mcpServers": {}, "allow_tool": []}, "allow_tool\n  Extra"),
    ],
)
def test_a_mistake_is_named_without_its_secret(given, message):
    with pytest.raises(ValidationError, match=message) as caught:
        Mcp.model_validate(given)
    assert "s3cret" not in str(caught.value)


def test_a_wrong_file_is_named(tmp_path):
    path = tmp_path / "servers.json"
    with pytest.raises(ConfigError, match="Cannot read"):
        Mcp.model_validate(path)
    path.write_text('{"name": "a package"}')
    with pytest.raises(ValidationError, match='has no "mcpServers"'):
        Mcp.model_validate(path)
    path.write_text(json.dumps({"servers": str(path)}))
    with pytest.raises(ValidationError, match="names another file"):
        Mcp.model_validate(path)


def test_secrets_are_not_in_a_repr():
    web = {"id": "a", "url": f"{URL}?key=s3cret", "headers": {"A": "s3cret"}}
    mcp = Mcp(servers=[web, {"id": "b", "command": "x", "env": {"A": "s3cret"}}])
    assert "s3cret" not in f"{mcp!r} {mcp} {mcp.servers[1].placed(Path())!r}"


def test_mcp_is_not_imported_without_a_server():
    program = """
import asyncio, sys
from code_agent._mcp.bridge import Bridge
async def main():
    async with Bridge().tools([], [], keep=[], workspace=None, on_elicitation=None, warn=print) as tools:
        print(tools, "mcp" in sys.modules)
asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[] False\n"


TEXT = {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({}, {}),
        ({"$schema": "draft-07", "properties": None, "required": None}, {}),
        (
            {"$ref": "#/$defs/A", "$defs": {"A": {"$ref": "#/$defs/A"}}},
            {"$defs": {"A": {"$ref": "#/$defs/A"}}},
        ),
        (
            {"allOf": [{"properties": {"a": TEXT}, "required": ["a"]}, {"properties": {"b": TEXT}}]},
            {"properties": {"a": TEXT, "b": TEXT}, "required": ["a"]},
        ),
        (
            {
                "oneOf": [
                    {"properties": {"kind": {"const": 1}, "a": TEXT}, "required": ["kind", "a"]},
                    {"properties": {"kind": {"const": 2}}, "required": ["kind"]},
                ]
            },
            {
                "properties": {"kind": {"anyOf": [{"const": 1}, {"const": 2}]}, "a": TEXT},
                "required": ["kind"],
            },
        ),
        (
            {"properties": {"items": {"type": "array", "items": [TEXT], "required": True}}},
            {"properties": {"items": {"type": "array", "prefixItems": [TEXT], "items": {}}}},
        ),
        (
            {"properties": {"n": {"minimum": 0, "exclusiveMinimum": True}}},
            {"properties": {"n": {"exclusiveMinimum": 0}}},
        ),
    ],
)
def test_a_schema_becomes_an_object_with_properties(schema, expected):
    assert acceptable(schema) == {"type": "object", "properties": {}, **expected}
