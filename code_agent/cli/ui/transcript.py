"""A task's events and its result, as text for people."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, assert_never

from code_agent.cli.ui.screen import Span, escaped
from code_agent.events import Event, ReasoningEvent, StatusEvent, TokenEvent, ToolCallEvent, ToolResultEvent
from code_agent.permissions.calls import path_arguments
from code_agent.result import Check, Result

_CALL_WIDTH = 300
_OUTPUT_LINES = 6
_DIFF_LINES = 200
_CHECK_LINES = 8
_VOICES = {"token": "", "reasoning": "dim italic"}
_TICKS = {"pending": " ", "in_progress": "~", "completed": "x"}
_OUTCOMES = {"completed": "bold green", "failed": "bold red", "cancelled": "bold yellow"}


def diff_style(line: str) -> str:
    return {"+": "green", "-": "red", "@": "cyan"}.get(line[:1], "")


def diff_spans(diff: str) -> Iterator[Span]:
    """Only a line feed ends a line, so that a file's content cannot pass for the diff's own marks."""
    for line in diff.removesuffix("\n").split("\n"):
        yield from [(line, diff_style(line)), ("\n", "")]


def check_spans(check: Check, subject: str) -> Iterator[Span]:
    """How the check ended, with the end of its output unless it passed."""
    if check.passed:
        yield f"{subject} passed the check.\n", "green"
    else:
        yield f"{subject} did not pass the check:\n", "red"
        yield from ((f"  | {line}\n", "dim") for line in check.output.splitlines()[-_CHECK_LINES:])


class Transcript:
    """Give it one task's events in order."""

    def __init__(self, workspace: Path) -> None:
        self.workspace = os.path.join(os.path.realpath(os.path.expanduser(workspace)), "")
        self._speaking: tuple[str, str] | None = None
        self._mid_line = False
        self._calls: dict[str, str] = {}
        self._latest_call = ""
        self._fault = ""
        self._agents: dict[str, int] = {}
        """Each sub-agent's number, by the call that started it."""
        self._unfinished: dict[str, tuple[tuple[str, str], list[str]]] = {}
        """What each is in the middle of saying. They speak at once, so only whole lines are shown."""

    def spans(self, event: Event) -> Iterator[Span]:
        agent = event.parent_call_id
        if event.type == "token" or event.type == "reasoning":
            yield from self._overheard(agent, event) if agent else self._said(event)
            return
        if event.type == "tool_result":
            yield from self._finish(event.call_id)
        lines = list(self._lines(event))
        if lines or (event.type == "status" and event.phase in (*_OUTCOMES, "awaiting_approval")):
            yield from self._finish(agent)
            yield from self.end_line()
        for line in lines:
            yield from self._line(agent, line)

    def _said(self, event: TokenEvent | ReasoningEvent) -> Iterator[Span]:
        if self._speaking != (event.type, event.message_id):
            yield from self.end_line()
            self._speaking = (event.type, event.message_id)
        if event.content:
            self._mid_line = not event.content.endswith("\n")
            yield event.content, _VOICES[event.type]

    def _overheard(self, agent: str, event: TokenEvent | ReasoningEvent) -> Iterator[Span]:
        message = event.type, event.message_id
        if agent in self._unfinished and self._unfinished[agent][0] != message:
            yield from self._finish(agent)
        for piece in event.content.splitlines(keepends=True):
            self._unfinished.setdefault(agent, (message, []))[1].append(piece)
            if piece.endswith("\n"):
                yield from self._finish(agent)

    def _finish(self, agent: str | None) -> Iterator[Span]:
        if agent in self._unfinished:
            (kind, _), pieces = self._unfinished.pop(agent)
            yield from self.end_line()
            yield from self._line(agent, ("".join(pieces).removesuffix("\n"), _VOICES[kind]))

    def _line(self, agent: str | None, line: Span) -> Iterator[Span]:
        if agent:
            yield f"    [agent {self._number(agent)}] ", "magenta"
        yield from (line, ("\n", ""))

    def _number(self, agent: str) -> int:
        return self._agents.setdefault(agent, len(self._agents) + 1)

    def end_line(self) -> Iterator[Span]:
        if self._mid_line:
            self._mid_line = False
            yield "\n", ""

    def _lines(self, event: Event) -> Iterator[Span]:
        match event.type:
            case "tool_call":
                self._latest_call = event.call_id
                self._calls[event.call_id] = self._headline(event)
                yield f"> {self._calls[event.call_id]}", "bold blue"
            case "tool_result":
                yield from self._outcome(event)
            case "file_write":
                source = f"{event.old_path} -> " if event.old_path else ""
                yield escaped(f"  {event.change} {source}{event.path}"), "bold"
            case "diff":
                _, found, body = event.diff.partition("\n@@")
                lines = f"@@{body}".removesuffix("\n").split("\n") if found else []
                yield from ((f"  {line}", diff_style(line)) for line in lines[:_DIFF_LINES])
                if event.truncated or len(lines) > _DIFF_LINES:
                    yield f"  ... cut here; in all +{event.added} -{event.removed}", "dim"
            case "todo":
                yield from ((f"  [{_TICKS[it.status]}] {escaped(it.content)}", "") for it in event.todos)
            case "error":
                self._fault = event.message
            case "status":
                yield from self._phase(event)
            case "metric" | "token" | "reasoning":
                pass
            case _:
                assert_never(event)

    def _phase(self, event: StatusEvent) -> Iterator[Span]:
        if event.phase in ("queued", "retrying", "compacting", "switching"):
            details = {"retrying": self._fault, "switching": f"to {event.detail}, after: {self._fault}"}
            detail = details.get(event.phase, event.detail)
            yield _cut(escaped(f"[{event.phase}] {detail}".strip())), "yellow"

    def _headline(self, call: ToolCallEvent) -> str:
        if call.name == "Agent" and not call.parent_call_id:
            return _cut(escaped(f"Agent {self._number(call.call_id)}: {call.input.get('prompt', '')}"))
        keys = ("command", "pattern", "url", "query", *path_arguments(call.name))
        words = [str(call.input[key]) for key in keys if key in call.input]
        if path_arguments(call.name):
            words = [f"{word}/".removeprefix(self.workspace)[:-1] or "." for word in words]
        return _cut(escaped(" ".join([call.name, *(words or _other_arguments(call.name, call.input))])))

    def _outcome(self, result: ToolResultEvent) -> Iterator[Span]:
        headline = self._calls.pop(result.call_id, result.name)
        # What a file tool did shows in its diff, and what it read is for the model.
        # A sub-agent's report has been shown as it spoke.
        if not result.is_error and (path_arguments(result.name) or result.name in ("TodoWrite", "Agent")):
            return
        lines = result.output.strip().splitlines()
        if lines and result.call_id != self._latest_call:
            yield f"< {headline}", "blue"
        style = "yellow" if result.denied else "red" if result.is_error else "dim"
        if len(lines) > _OUTPUT_LINES + 1:
            yield f"  | ... {len(lines) - _OUTPUT_LINES} earlier lines", "dim"
            lines = lines[-_OUTPUT_LINES:]
        yield from ((f"  | {_cut(line)}".rstrip(), style) for line in lines)


def summary(result: Result) -> Iterator[Span]:
    """The net change, and a closing line of time, tokens and cost."""
    yield "\n", ""
    for file in result.files:
        yield escaped(f"{file.change} {f'{file.old_path} -> ' if file.old_path else ''}{file.path}"), ""
        if file.binary:
            yield " (binary)", "dim"
        else:
            yield from [(f" +{file.added}", "green"), (f" -{file.removed}", "red")]
        yield "\n", ""
    yield from (
        (escaped(f"changed {path} (not in the patch)") + "\n", "dim") for path in result.outside_patch
    )
    yield from ((escaped(f"undo cannot bring back {path}") + "\n", "yellow") for path in result.unrestorable)
    if result.check:
        yield from check_spans(result.check, "The change")
    usage, count = result.usage, len(result.files)
    none = "only ignored" if result.outside_patch else "no"
    changed = f"{count or none} file{'' if count == 1 else 's'} changed"
    cached = f" ({usage.cached_input_tokens:,} cached)" if usage.cached_input_tokens else ""
    facts = [
        "change unknown" if result.change == "unknown" else changed,
        f"{usage.input_tokens:,} tokens in{cached}",
        f"{usage.output_tokens:,} out",
        "cost unknown" if usage.cost_usd is None else f"${usage.cost_usd:.4f}",
    ]
    yield result.status.capitalize(), _OUTCOMES[result.status]
    where = result.adapter and f" on {escaped(result.adapter)}"  # none, if a worker refused the task
    yield f" after {result.duration_s:.1f} s{where}: {', '.join(facts)}", "dim"
    yield "\n", ""


def _other_arguments(tool: str, arguments: Mapping[str, Any]) -> list[str]:
    return [json.dumps(arguments, ensure_ascii=False)] if arguments and tool != "TodoWrite" else []


def _cut(text: str) -> str:
    return text if len(text) <= _CALL_WIDTH else f"{text[:_CALL_WIDTH]}..."
