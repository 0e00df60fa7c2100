"""The core's tools as Codex's dynamic tools, and their calls in canonical form."""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from code_agent.adapter import ESCALATE, SHELL, Tool, ToolOutput
from code_agent_codex import patcher
from code_agent_codex.settings import Json

# Codex drops a dynamic tool called `exec_command` or `shell_command`, even with its own shell off.
SHELL_NAME = "shell"
SHELL_NAMES = (SHELL_NAME, "exec_command", "shell_command")

_RESERVED = re.compile(
    r"exec|wait|apply_patch|shell|exec_command|shell_command|tool_search|mcp(__.*)?|clock.*"
    r"|(list|read)_mcp_resource.*|(send|request)_.*_async"
)
_SCHEMA_BYTES = 4000
"""Codex strips a larger schema of its descriptions, and then of its depth."""
_DROPPED = (
    *("default", "format", "pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("multipleOf", "minLength", "maxLength", "minItems", "maxItems", "uniqueItems", "prefixItems"),
)
_HEREDOC = re.compile(r"\A((?:[^\n]*?(?:&&|;))?\s*)apply_patch(?=\s*<<)")
_SHELL_ARGUMENTS = {
    "cmd": {"type": "string", "description": "The bash command to run."},
    "workdir": {"type": "string", "description": "Where to run it; by default, the working directory."},
    "timeout_ms": {"type": "integer", "description": "Stop it after this many milliseconds."},
    "run_in_background": {"type": "boolean", "description": "Return at once, and leave it running."},
    "sandbox_permissions": {
        "type": "string",
        "enum": ["use_default", "require_escalated"],
        "description": f"`require_escalated` asks to run outside the sandbox. It stands for `{ESCALATE}`.",
    },
    "justification": {"type": "string", "description": "With `require_escalated`, why that is needed."},
}


def offered_names(tools: Mapping[str, Tool], *, patches: bool) -> dict[str, str]:
    """For each name that the model sees, the key in `tools`."""
    names: dict[str, str] = {}
    for key in tools:
        if key == SHELL:
            names[SHELL_NAME] = key
        # `Edit` is offered beside `apply_patch`, which refuses a file that is not UTF-8.
        elif not (patches and key == "Write"):
            # Code mode makes JavaScript names of these, and silently drops one that is then taken.
            name = key.replace("-", "_")
            while name in names or _RESERVED.fullmatch(name) or (name != key and name in tools):
                name = f"tool__{name}"
            names[name] = key
    return names


def specification(name: str, tool: Tool) -> Json:
    description, schema = tool.description, tool.schema
    if name == SHELL_NAME:
        description = f"Use this wherever you would use `exec_command`. It returns text.\n{description}"
        schema = {"type": "object", "properties": _SHELL_ARGUMENTS, "required": ["cmd"]}
    kept = _annotated(schema)
    if len(json.dumps(kept, separators=(",", ":"))) > _SCHEMA_BYTES:
        description += f"\nThe JSON Schema of its arguments, in full: {json.dumps(schema)}"
    return {"type": "function", "name": name, "description": description, "inputSchema": kept}


def _annotated(schema: Any) -> Any:
    """A schema whose descriptions repeat the keywords that Codex drops."""
    if isinstance(schema, list):
        return [_annotated(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            result[key] = {name: _annotated(each) for name, each in value.items()}
        elif key in ("items", "additionalProperties", "oneOf", "allOf"):
            result[key] = _annotated(value)
    # Code mode shows no description of a variant, and an optional argument is one.
    variants = [each for each in schema.get("anyOf") or () if isinstance(each, dict)]
    if terms := {
        key: each[key] for each in (*variants, schema) for key in _DROPPED if each.get(key) is not None
    }:
        result["description"] = f"{schema.get('description', '')} {json.dumps(terms)}".lstrip()
    return result


def bash_arguments(arguments: Mapping[str, Any]) -> Json:
    """`Bash`'s arguments from those of any of Codex's shell tools. The ones with no equal are dropped."""
    command = arguments.get("cmd", arguments.get("command"))
    if isinstance(command, list):
        command = shlex.join(map(str, command))
    canonical = {
        "timeout": arguments.get("timeout_ms", arguments.get("timeout")),
        "workdir": arguments.get("workdir"),
        "run_in_background": arguments.get("run_in_background"),
        ESCALATE: arguments.get("sandbox_permissions") == "require_escalated" or arguments.get(ESCALATE),
    }
    return ({} if command is None else {"command": command}) | {k: v for k, v in canonical.items() if v}


def with_patcher(command: str, binary: Path, scratch: Path) -> str:
    """Make `apply_patch <<EOF` work in a command."""
    if not (match := _HEREDOC.match(command)):
        return command
    return match[1] + shlex.quote(str(patcher.program(binary, scratch))) + command[match.end() :]


def response(output: ToolOutput) -> Json:
    images = [{"type": "inputImage", "imageUrl": image.data_url} for image in output.images]
    text = [{"type": "inputText", "text": output.text}] if output.text or not images else []
    return {"success": not output.is_error, "contentItems": text + images}


def without_images(name: str, answer: Json) -> tuple[Json, list[Json]]:
    """An answer for a script, which would get images as base64 text, and a message that shows them."""
    items = answer["contentItems"]
    images = [{"type": "input_image", "image_url": item["imageUrl"]} for item in items if "imageUrl" in item]
    if not images:
        return answer, []
    note = {"type": "inputText", "text": "(Its images follow the script's output.)"}
    label = {"type": "input_text", "text": f"The tool {name} returned:"}
    message = {"type": "message", "role": "user", "content": [label, *images]}
    return answer | {"contentItems": [*(item for item in items if "text" in item), note]}, [message]
