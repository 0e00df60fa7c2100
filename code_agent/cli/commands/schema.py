"""Print the JSON Schema of events, of config files, or of both under the keys "events" and "config"."""

import argparse
import json
import sys
from typing import Any

from code_agent.cli import exits
from code_agent.cli.ui.screen import Screen

_DIALECT = "https://json-schema.org/draft/2020-12/schema"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", choices=("events", "config"), help="only this one")


def main(args: argparse.Namespace) -> int:
    makers = {"events": _events, "config": _config}
    schema = makers[args.kind]() if args.kind else {kind: make() for kind, make in makers.items()}
    Screen(sys.stdout, colour=False).show([(json.dumps(schema, indent=2) + "\n", "")])
    return exits.DONE


def _events() -> dict[str, Any]:
    from code_agent.events import event_json

    schema = event_json().json_schema(mode="serialization")
    for event in schema["$defs"].values():
        event["required"] = list(event["properties"])  # a field with a default is written too
    return {"$schema": _DIALECT, "title": "Event", **schema}


def _config() -> dict[str, Any]:
    """The options' own schema, widened by the other forms that their validators take."""
    from pydantic.alias_generators import to_camel
    from pydantic.json_schema import GenerateJsonSchema
    from pydantic_core import PydanticOmit

    from code_agent.adapter.registry import adapter_class, adapter_names
    from code_agent.options import OPTIONS, Options

    class WithoutCallbacks(GenerateJsonSchema):
        def callable_schema(self, schema: Any) -> Any:
            raise PydanticOmit

    options = Options.model_json_schema(by_alias=False, schema_generator=WithoutCallbacks)
    sections, text, anything = options.pop("$defs"), {"type": "string"}, {"type": "object"}
    fields = {name: field for name, field in options["properties"].items() if not OPTIONS[name].python_only}
    scalars = {"type": "object", "additionalProperties": {"type": ["string", "number"]}}

    server = sections["Server"]
    transport = {"enum": ["stdio", "http", "sse", "streamable-http", "streamable_http", "streamableHttp"]}
    server["properties"] |= {"transport": transport, "type": transport, "env": scalars, "headers": scalars}
    listed = {"type": "array", "items": _ref("Server")}
    servers = _either(listed, text, {"type": "object", "additionalProperties": anything})
    sections["Mcp"]["properties"] |= {"servers": servers, "mcp_servers": servers}

    fields |= {
        "adapter": text,
        "env": scalars,
        "model": text,
        "mcp": _either(_ref("Mcp"), listed, text),
        "output_schema": anything,
    }
    for name in adapter_names():
        fields = {key: {} for key in adapter_class(name).capabilities.arguments} | fields
    entry = _either(text, _ref("Adapter"))
    chain = {"type": "array", "minItems": 1, "items": entry}
    whole = {"adapter": _either(text, chain), "max_concurrency": {"type": "integer", "minimum": 1}}
    temporal = dict.fromkeys(("address", "namespace", "task_queue", "profile", "api_key", "storage"), text)
    temporal |= {"tls": {"type": "boolean"}, "heartbeat_timeout": {"type": "number"}}
    temporal |= {"attempts": {"type": "integer"}}
    sections["Temporal"] = {"type": "object", "additionalProperties": False, "properties": temporal}
    whole |= {"temporal": _either(text, {"type": "boolean"}, _ref("Temporal")), "repo_url": text, "ref": text}
    closed = {"type": "object", "additionalProperties": False}
    sections["Adapter"] = {**closed, "properties": fields, "required": ["adapter"]}
    sections["Agent"] = {**closed, "properties": {**fields, **whole, "store": {"type": "null"}}}
    for name, section in sections.items():
        known = section.get("properties", {})
        if name in ("Adapter", "Agent"):  # null means not given
            known = {key: _either(field, {"type": "null"}) for key, field in known.items()}
        aliases = {to_camel(key): _ref(f"{name}/properties/{key}") for key in known}
        section["properties"] = aliases | known
    return {"$schema": _DIALECT, "title": "Config", **_either(_ref("Agent"), chain), "$defs": sections}


def _ref(name: str) -> dict[str, Any]:
    return {"$ref": f"#/$defs/{name}"}


def _either(*schemas: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": list(schemas)}
