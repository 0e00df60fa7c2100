"""The caller's hooks, in Claude Code's shape on every adapter."""

import difflib
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic.alias_generators import to_camel

from code_agent._system.callbacks import invoke
from code_agent.errors import ConfigError, unknown
from code_agent.permissions.calls import BUILT_IN, SHELL, WRITERS, Deny

TOOL_EVENTS = ("PreToolUse", "PostToolUse")
TURN_EVENTS = ("UserPromptSubmit", "Stop", "PreCompact")

_REASONS = ("permissionDecisionReason", "reason", "message", "stopReason")
_REPLACES = ("updatedtooloutput", "updatedmcptooloutput")
_LIST = re.compile(r"[\w|, -]+")


@dataclass(frozen=True, slots=True)
class Hook:
    """One function, and the tools that it is for."""

    function: Callable[..., Any]
    matcher: str | None = None
    timeout: float = 60
    travels: bool = False
    """Whether it was written for another adapter, whose name for a tool must match too."""
    blocks_on_failure: bool = False

    def matches(self, *names: str) -> bool:
        """As in Claude Code: a list of names matches exactly, and any other pattern anywhere in a name."""
        if not self.matcher or self.matcher == "*":
            return True
        names += ("Task",) if "Agent" in names else ()
        names += _other_names(names[0]) if self.travels else ()
        names += (f"mcp__{names[0].replace('.', '__', 1)}",) if "." in names[0] else ()
        if _LIST.fullmatch(self.matcher):
            return any(each.strip() in names for each in re.split(r"[|,]", self.matcher))
        return any(re.search(self.matcher, name) for name in names)

    def check_matcher(self, custom: Collection[str]) -> None:
        """Refuse a slip that would keep the hook from running. `custom` is as for a rule.

        A name like no other is accepted: it may be a tool that only some runs have.
        """
        matcher, known = self.matcher or "", [*sorted(BUILT_IN), "Task", *custom]
        for part in re.split(r"\|(?![^(]*\))|,(?![^({]*[)}])", matcher):
            name, meant = part.strip(), None
            if name in known:
                if part != name and not _LIST.fullmatch(matcher):
                    meant = name
                elif "," in matcher and not _LIST.fullmatch(matcher):
                    meant = matcher.replace(",", "|")
            elif f"{name.removeprefix('mcp__')}.*" in custom:
                meant = f"{name}{'__' if name.startswith('mcp__') else ''}.*"
            elif (rule := re.fullmatch(r"(\w+)\(.*\)", name)) and rule[1] in known:
                meant = None if any(re.search(name, each) for each in known) else rule[1]
            elif len(words := name.strip("\"'[]").split()) > 1 or name != name.strip("\"'"):
                meant = "|".join(words) if set(words) <= set(known) else None
            elif _LIST.fullmatch(matcher):
                names = {each.lower(): each for each in known}
                near = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.75)
                meant = names[near[0]] if near and len(name) - len(near[0]) in (-1, 0, 1) else None
            if meant:
                raise ConfigError(
                    f'In the hook matcher "{matcher}", "{part}" matches no tool; did you mean "{meant}"?'
                )

    async def __call__(self, payload: Mapping[str, Any], call_id: str | None) -> Mapping[str, Any]:
        """Call it with as many of `(payload, call_id, context)` as it takes."""
        signature = inspect.signature(self.function)
        arguments: list[Any] = [payload, call_id, {"signal": None}]
        while len(arguments) > 1:
            try:
                signature.bind(*arguments)
                break
            except TypeError:
                arguments.pop()
        try:
            answer = await invoke(self.function, *arguments, timeout=self.timeout)
        except Exception as error:
            if not self.blocks_on_failure:
                raise
            answer = Deny(f"A hook failed with {type(error).__name__}.")
        # An approver's or a guard's way of saying no must not pass for silence.
        if answer is False or isinstance(answer, Deny) or getattr(answer, "behavior", None) == "deny":
            return {"decision": "block", "reason": getattr(answer, "reason", getattr(answer, "message", ""))}
        return answer if isinstance(answer, Mapping) else {}


@dataclass(frozen=True, slots=True)
class Answer:
    """What a hook answered, in any of the spellings that Claude Code's hooks and callbacks have."""

    decisions: set[Any]
    reason: str
    ends_task: bool
    context: str
    """For the model."""
    input: Mapping[str, Any] | None
    replaces: str | None
    """The key by which it tries to replace a tool's output."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        outer = {to_camel(key): value for key, value in given.items()}
        inner = {to_camel(key): value for key, value in (outer.get("hookSpecificOutput") or outer).items()}
        reasons = (each.get(key) for key in _REASONS for each in (inner, outer))
        replaced = (key for key in inner if key.lower() in _REPLACES and inner[key] is not None)
        return cls(
            decisions={inner.get("permissionDecision"), outer.get("decision"), outer.get("behavior")}
            - {None},
            reason=str(next(filter(None, reasons), "")),
            ends_task=False in (outer.get("continue"), outer.get("continue_")),
            context=str(inner.get("additionalContext") or ""),
            input=inner.get("updatedInput"),
            replaces=next(replaced, None),
        )

    @property
    def refuses(self) -> bool:
        return not self.decisions.isdisjoint(("deny", "block"))


def _other_names(tool: str) -> tuple[str, ...]:
    flat = tool.replace(".", "__")
    own = ("apply_patch",) if tool in WRITERS else ("shell", "exec_command") if tool == SHELL else ()
    return (flat, f"mcp__{flat}", f"mcp__code_agent__{flat}", *own)


def parse_hooks(table: object, where: str, events: Collection[str] = TOOL_EVENTS) -> dict[str, list[Hook]]:
    """Read `{event: [{"matcher": ..., "hooks": [function], "timeout": ...}]}`; entries may be objects."""
    shape = ConfigError(f'{where} must look like {{"PreToolUse": [{{"hooks": [function]}}]}}.')
    if not isinstance(table, Mapping):
        raise shape
    hooks: dict[str, list[Hook]] = {}
    for event, entries in table.items():
        if event not in events:
            raise unknown("hook event", str(event), events, where)
        if not isinstance(entries, list | tuple):
            raise shape
        for entry in entries:
            fields = entry if isinstance(entry, Mapping) else getattr(entry, "__dict__", {})
            for key in fields.keys() - (keys := ("matcher", "hooks", "timeout", "on_failure")):
                raise unknown("key", str(key), keys, f"{where}.{event}")
            functions, matcher = fields.get("hooks"), fields.get("matcher")
            if not isinstance(functions, list | tuple) or not all(map(callable, functions)):
                raise shape
            if not isinstance(matcher, str | None):
                raise ConfigError(f'The matcher {matcher!r} in {where} must be text, such as "Write|Edit".')
            try:
                re.compile("" if matcher in (None, "*") else str(matcher))
            except re.error as error:
                raise ConfigError(f"The matcher {matcher!r} in {where} is not valid: {error}.") from error
            timeout, on_failure = fields.get("timeout") or 60, fields.get("on_failure") or "continue"
            if type(timeout) not in (int, float) or not timeout > 0:
                raise ConfigError(f"The timeout {timeout!r} in {where} must be a number of seconds.")
            if on_failure not in ("continue", "block"):
                raise unknown("on_failure", str(on_failure), ("continue", "block"), where)
            hooks.setdefault(event, []).extend(
                Hook(function, matcher, timeout, blocks_on_failure=on_failure == "block")
                for function in functions
            )
    return hooks
