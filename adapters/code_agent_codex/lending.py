"""The core's tools as Codex's dynamic tools, and their calls in canonical form."""

import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from code_agent.permissions.calls import ESCALATE
from code_agent.tools.tool import Tool, ToolOutput
from code_agent_codex.settings import Json

PATCHED = ("Write", "Edit", "MultiEdit")
"""The tools that `apply_patch` stands in for."""
# Codex drops a dynamic tool called `exec_command` or `shell_command`, even with its own shell off.
SHELL = "shell"
SHELLS = (SHELL, "exec_command", "shell_command")

_RESERVED = re.compile(
    r"exec|wait|apply_patch|shell|exec_command|shell_command|tool_search|mcp(__.*)?|clock.*"
    r"|(list|read)_mcp_resource.*|(send|request)_.*_async"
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


def lent_names(tools: Mapping[str, Tool], *, patches: bool) -> dict[str, str]:
    """For each name that the model sees, the key in `tools`."""
    names: dict[str, str] = {}
    for key in tools:
        if key == "Bash":
            names[SHELL] = key
        elif not (patches and key in PATCHED):
            # Code mode makes JavaScript names of these, and silently drops one that is then taken.
            name = key.replace("-", "_")
            while name in names or _RESERVED.fullmatch(name) or (name != key and name in tools):
                name = f"tool__{name}"
            names[name] = key
    return names


def specification(name: str, tool: Tool) -> Json:
    description, schema = tool.description, tool.schema
    if name == SHELL:
        description = f"Use this wherever you would use `exec_command`. It returns text.\n{description}"
        schema = {"type": "object", "properties": _SHELL_ARGUMENTS, "required": ["cmd"]}
    return {"type": "function", "name": name, "description": description, "inputSchema": schema}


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
    """Make `apply_patch <<EOF` work in a command: Codex's binary is that program when so named."""
    if not (match := _HEREDOC.match(command)):
        return command
    link = scratch / "apply_patch"
    with suppress(FileExistsError):
        link.symlink_to(binary)
    return match[1] + shlex.quote(str(link)) + command[match.end() :]


def response(output: ToolOutput) -> Json:
    images = [{"type": "inputImage", "imageUrl": image.data_url} for image in output.images]
    text = [{"type": "inputText", "text": output.text}] if output.text or not images else []
    return {"success": not output.is_error, "contentItems": text + images}
