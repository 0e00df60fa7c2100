"""The SDK's permission modes, `allowed_tools`, `can_use_tool` and hooks, on top of the core's gate."""

import asyncio
import copy
import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from claude_agent_sdk import (
    ClaudeAgentOptions,
    PermissionResultAllow,
    PermissionResultDeny,
    ToolPermissionContext,
)

from code_agent.adapter import invoke
from code_agent.errors import UnsupportedError
from code_agent.options import Mode
from code_agent.permissions import shell
from code_agent.permissions.calls import ESCALATE, MCP_RESOURCES, SHELL, WRITERS, Allow, ApprovalRequest, Deny
from code_agent.permissions.hooks import TOOL_EVENTS, Answer, Hook, parse_hooks
from code_agent.task import Task

MODES: dict[str, Mode] = {
    "default": "strict",
    "dontAsk": "strict",
    "plan": "strict",
    "acceptEdits": "auto",
    "bypassPermissions": "permissive",
}
# These run without a question, as in Claude Code. The sandbox, not this list, keeps them harmless.
_READING = """
    basename cat cd cut date diff dirname du echo false file find grep head ls printf pwd realpath rg sleep
    sort stat tail tr tree true uniq wc which
    """.split()  # noqa: SIM905
_GIT_READING = ("blame", "diff", "grep", "log", "ls-files", "rev-parse", "show", "status")
_EDITING = ("cp", "mkdir", "mv", "rm", "rmdir", "sed", "touch")
_WILD = "WILDCARD"
_ALWAYS_ASKED = ("rule", "possible_rule", "runs_later")
"""The causes of a question that neither a tool's name in `allowed_tools` nor a hook's "allow" answers."""


def sdk_name(name: str) -> str:
    server, dot, tool = name.partition(".")
    return f"mcp__{server}__{tool}" if dot else name


def our_rule(rule: str, servers: Mapping[str, Any]) -> str:
    """A tool's name or a rule, from the SDK's spelling."""
    if not rule.startswith("mcp__"):
        return "Agent" if rule == "Task" else rule
    rest = rule.removeprefix("mcp__")
    known = [name for name in servers if f"{rest}__".startswith(f"{name}__")]
    server = max(known, key=len, default=rest.partition("__")[0])
    return f"{server}.{rest[len(server) + 2 :] or '*'}"


def _paths(words: shell.Words) -> Sequence[str | None]:
    """The words of a command that may name a file."""
    if words[0] in ("echo", "printf", "tr"):
        return ()
    if words == ("cd",):
        return ["~"]
    return [word and word.rpartition("=")[2] for word in words[1:]]


def _is_inside(word: str, folders: Sequence[Path]) -> bool:
    path = Path(os.path.realpath(folders[0] / os.path.expanduser(word)))
    top = "".join(path.parts[:2])
    is_pattern = _WILD not in top and not os.path.exists(top)  # as in `grep /api/`
    return is_pattern or str(path) == os.devnull or any(map(path.is_relative_to, folders))


class Approvals:
    """Has the gate ask wherever Claude Code would, and answers as the SDK's options say."""

    def __init__(self, options: ClaudeAgentOptions, servers: Mapping[str, Any], *, own_mode: bool) -> None:
        """With `own_mode`, the caller chose one of code_agent's modes, and it says what is asked."""
        self.options, self.servers, self.mode = options, servers, options.permission_mode or "default"
        if self.mode not in MODES:
            raise UnsupportedError(
                f'permission_mode "{self.mode}" cannot carry over; use one of {", ".join(MODES)}.'
            )
        rules = [our_rule(rule, servers).replace("Bash(*)", "Bash") for rule in options.allowed_tools]
        if self.mode == "plan":
            rules = [rule for rule in rules if rule.partition("(")[0] not in {SHELL, *WRITERS}]
        self.patterns = [rule for rule in rules if "(" in rule]
        self.task: Task | None = None
        self.halted = False
        """Whether a hook has ended the task."""
        self.refusal: str | None = None
        """The reason, if a hook has refused the prompt."""
        # Claude Code approves by a wildcard only within one named server.
        self._names = [rule for rule in rules if re.fullmatch(r"[\w-]+(\.[^(]+)?", rule)]
        self._asks = not own_mode and self.mode != "bypassPermissions"
        self._hooks_said: dict[str, str] = {}

    def hooks(self) -> dict[str, list[dict[str, Any]]]:
        given = self.options.hooks or {}
        table: dict[str, list[dict[str, Any]]] = {
            event: [{"hooks": [partial(self._relay, hook)], "timeout": hook.timeout} for hook in hooks]
            for event, hooks in parse_hooks(given, "hooks", given).items()
        }
        if self._asks:
            table.setdefault("PreToolUse", []).append({"hooks": [self._ask_like_claude]})
        return table

    async def answer(self, request: ApprovalRequest) -> Allow | Deny:
        said, name = self._hooks_said.pop(request.call_id, None), sdk_name(request.name)
        listed = any(fnmatchcase(request.name, each) for each in self._names)
        must_ask = any(cause.kind in _ALWAYS_ASKED for cause in request.causes)
        if (said == "allow" or (listed and said != "ask")) and not must_ask:
            return Allow()
        if self.options.can_use_tool is None or self.mode in ("plan", "dontAsk"):
            return Deny(f"The user has not granted permission to use {name} for this.")
        shown = self._shown(request.input)
        context = ToolPermissionContext(tool_use_id=request.call_id, decision_reason=request.reason)
        answer = await invoke(self.options.can_use_tool, name, copy.deepcopy(shown), context)
        if isinstance(answer, PermissionResultAllow):
            for update in answer.updated_permissions or ():
                if update.type == "addRules" and update.behavior == "allow":
                    whole = [rule.tool_name for rule in update.rules or () if not rule.rule_content]
                    self._names += [our_rule(each, self.servers) for each in whole]
                else:
                    return Deny(f"can_use_tool's updated_permissions ({update.type}) cannot carry over.")
            return Allow(input=None if answer.updated_input == shown else answer.updated_input)
        if not isinstance(answer, PermissionResultDeny):
            return Deny("can_use_tool must return PermissionResultAllow or PermissionResultDeny.")
        if answer.interrupt:
            self._interrupt()
        return Deny(answer.message)

    def _interrupt(self) -> None:
        # `Task.cancel` would wait for the callback that we are in, and start too late to stop a request.
        if self.task:
            self.task.stop()

    async def _relay(self, hook: Hook, payload: Mapping[str, Any], call_id: str | None) -> Mapping[str, Any]:
        payload = {"transcript_path": "", **payload, "permission_mode": self.mode}
        if "tool_name" in payload:
            payload["tool_name"] = sdk_name(payload["tool_name"])
            payload["tool_input"] = self._shown(payload["tool_input"])
        if (subject := payload.get("tool_name") or payload.get("trigger")) and not hook.matches(subject):
            return {}
        answer = await hook(payload, call_id)
        event, parsed = payload["hook_event_name"], Answer.of(answer)
        if parsed.ends_task and event in TOOL_EVENTS:
            self.halted = True
            self._interrupt()
        if event == "UserPromptSubmit" and (parsed.ends_task or parsed.refuses):
            self.refusal = parsed.reason
        said = (answer.get("hookSpecificOutput") or {}).get("permissionDecision")
        if call_id and said in ("allow", "ask") and self._hooks_said.get(call_id) != "ask":
            self._hooks_said[call_id] = said
        return answer

    async def _ask_like_claude(self, call: Mapping[str, Any]) -> Mapping[str, Any]:
        name, arguments = call["tool_name"], call["tool_input"]
        if "." in name or name in MCP_RESOURCES:
            return {"permissionDecision": "ask"}
        if name == SHELL and not await asyncio.to_thread(self._is_harmless, arguments, call["cwd"]):
            # In the SDK such a command needs approval, and then has the whole machine.
            return {"updatedInput": {**arguments, ESCALATE: True}}
        return {}

    def _is_harmless(self, arguments: Mapping[str, Any], cwd: str) -> bool:
        if SHELL in self._names:
            return False  # approved, so nothing is gained by confining it
        # A wildcard is taken for letters, so that the folder which it lies in can be judged.
        text = arguments["command"]
        line, spelt = shell.parse(text), shell.parse(re.sub(r"[*?]", _WILD, text))
        free = [*_READING, *(_EDITING if self.mode == "acceptEdits" else ())]
        if not line.plain or not all(
            words[0] in free or (words[0] == "git" and len(words) > 1 and words[1] in _GIT_READING)
            for words in line.commands + line.wrapped
        ):
            return False
        paths = [str(arguments.get("workdir") or "."), *(p for each in spelt.commands for p in _paths(each))]
        folders = [Path(each).resolve() for each in (cwd, *self.options.add_dirs)]
        return all(path is not None and _is_inside(path, folders) for path in paths)

    def _shown(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in arguments.items() if key != ESCALATE or not self._asks}
