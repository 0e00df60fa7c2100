"""Turns a neutral step into a call to one of the tools that a request offers."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from secrets import token_hex
from typing import Any, assert_never

from code_agent.testing.ledger import Request, Tool
from code_agent.testing.steps import Action, Call, Edit, Patch, Read, Shell, Write
from code_agent.tools.names import hashed_name

Arguments = Mapping[str, Any] | str

NEXT_RESULT = "--- next result ---"
"""Stands between the results of one script's calls."""

# Without the pragma, `exec` returns after 30 s while the call (or its approval) is still pending.
# Results are unwrapped so that the model sees the same text as from direct calls. As with those, a call that
# fails does not stop the next.
_SCRIPT = """// @exec: {"yield_time_ms": 3600000}
const outcomes = [];
const run = async (...calls) => outcomes.push(...await Promise.allSettled(calls.map(async call => call())));
%s
outcomes.forEach(({value: result, reason}, index) => {
  if (index) text(%s);
  if (reason) { if (outcomes.length > 1) text(String(reason)); }
  else if (typeof result?.output === "string") text(`Exit code: ${result.exit_code}\\n${result.output}`);
  else if (Array.isArray(result?.content))
    for (const part of result.content) part.type === "image" ? image(part) : text(part.text ?? part);
  else text(result);
});
for (const {reason} of outcomes) if (reason) throw reason;
"""


@dataclass(frozen=True, slots=True)
class ToolCall:
    tool: Tool
    arguments: Arguments
    id: str = field(default_factory=lambda: token_hex(12))
    nested: Sequence["ToolCall"] = ()
    """For a script, the calls that it makes."""

    @property
    def payload(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(dict(self.arguments))


def render(step: Action, request: Request) -> ToolCall:
    name, arguments = _canonical(step)
    patched = isinstance(step, Edit) and _find("apply_patch", request)
    if from_codex(request) and (patched or not _find(name, request)):
        name, arguments = _for_codex(step, request) or (name, arguments)
    tool = _find(name, request) or _unoffered(name, request)
    sent = next(iter(arguments.values()), "") if tool.freeform else arguments
    if tool.nested and (runner := _code_runner(request)):
        return script(runner, [ToolCall(tool, sent)])
    return ToolCall(tool, sent)


def script(runner: Tool, calls: Sequence[ToolCall]) -> ToolCall:
    """Code mode's form of one reply's calls: in order, and neighbouring sub-agents at the same time."""

    def source(call: ToolCall) -> str:
        literal = json.dumps(call.arguments) if isinstance(call.arguments, str) else call.payload
        return f"() => tools[{json.dumps(call.tool.name)}]({literal})"

    groups = groupby(calls, lambda call: call.tool.name == "Agent" or call.id)
    lines = "\n".join(f"await run({', '.join(map(source, group))});" for _, group in groups)
    return ToolCall(runner, _SCRIPT % (lines, json.dumps(NEXT_RESULT)), nested=calls)


def _canonical(step: Action) -> tuple[str, Mapping[str, Any]]:
    match step:
        case Call():
            return step.name, step.arguments
        case Read():
            return "Read", {"file_path": step.path}
        case Write():
            return "Write", {"file_path": step.path, "content": step.content}
        case Edit():
            return "Edit", {"file_path": step.path, "old_string": step.old, "new_string": step.new}
        case Patch():
            return _patch(step.text)
        case Shell():
            escalation = {"dangerouslyDisableSandbox": True} if step.escalate else {}
            return "Bash", {"command": step.command, **escalation, **_timeout("timeout", step)}
        case _:
            assert_never(step)


def _for_codex(step: Action, request: Request) -> tuple[str, Mapping[str, Any]] | None:
    match step:
        # `write_stdin` marks Codex's own shell, which is how stock Codex reads.
        case Read() if _find("write_stdin", request):
            return "exec_command", {"cmd": f"cat -- {shlex.quote(step.path)}"}
        case Write():
            return _patch(f"*** Add File: {step.path}\n{_marked('+', step.content)}")
        case Edit():
            lines = _marked("-", step.old) + _marked("+", step.new)
            return _patch(f"*** Update File: {step.path}\n@@\n{lines}")
        case Call(name="Bash") if _find("shell", request):
            return "shell", {"cmd" if key == "command" else key: each for key, each in step.arguments.items()}
        case Shell():
            arguments: dict[str, Any] = {"cmd": step.command, **_timeout("timeout_ms", step)}
            if step.escalate:
                arguments["sandbox_permissions"] = "require_escalated"
                arguments["justification"] = "This command needs to run outside the sandbox."
            # A lent tool cannot be called `exec_command`.
            return "shell" if _find("shell", request) else "exec_command", arguments
    return None


def _timeout(key: str, step: Shell) -> dict[str, int]:
    return {} if step.timeout is None else {key: round(step.timeout * 1000)}


def _marked(mark: str, text: str) -> str:
    return "".join(f"{mark}{line}\n" for line in text.removesuffix("\n").split("\n")) if text else ""


def _patch(text: str) -> tuple[str, Mapping[str, Any]]:
    if not text.lstrip().startswith("*** Begin Patch"):
        text = "*** Begin Patch\n" + text.removesuffix("\n") + "\n*** End Patch\n"
    return "apply_patch", {"input": text}


def _find(name: str, request: Request) -> Tool | None:
    """The offered tool of that name, or else one that has it after a prefix."""
    flat = name.replace(".", "__")
    # Codex makes JavaScript identifiers of tool names.
    spellings: tuple[str, ...] = (name, flat, flat.replace("-", "_"))
    if any(tool.full_name.endswith(hashed_name(name)) for tool in request.offered):
        spellings = (hashed_name(name),)
    suffixes = tuple(f"{joint}{spelling}" for spelling in spellings for joint in ("__", "."))
    exact = (tool for tool in request.offered if tool.full_name in spellings)
    prefixed = (tool for tool in request.offered if tool.full_name.endswith(suffixes))
    return next(exact, None) or next(prefixed, None)


def _unoffered(name: str, request: Request) -> Tool:
    """The tool as this client would have named it."""
    server, _, bare = name.rpartition(".")
    if from_codex(request):
        nested = _code_runner(request) is not None
        if server and not nested:
            return Tool(bare, f"mcp__{server}")
        flat = f"mcp__{server}__{bare}".replace("-", "_") if server else name
        return Tool(flat, freeform=name == "apply_patch", nested=nested)
    prefix = "mcp__" if "x-claude-code-session-id" in request.headers else ""
    return Tool(f"{prefix}{server}__{bare}" if server else name)


def _code_runner(request: Request) -> Tool | None:
    return next((tool for tool in request.offered if tool.name == "exec" and tool.freeform), None)


def from_codex(request: Request) -> bool:
    own_tool = any(tool.name in ("exec_command", "apply_patch") for tool in request.offered)
    return own_tool or any(header.startswith("x-codex-") for header in request.headers)
