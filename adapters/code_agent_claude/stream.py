"""Turns Claude Code's messages into tokens, usage, retries and errors."""

import asyncio
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from code_agent.adapter import Host, ReasoningEvent, StatusEvent, Step, TaskError, TokenEvent
from code_agent.adapter.support import MAX_RETRIES, model_fault, parse_arguments
from code_agent_claude.call_queue import CallQueue, canonical
from code_agent_claude.journal import ClaudeJournal

Json = Mapping[str, Any]

_COUNTS = {
    "input_tokens": "inputTokens",
    "output_tokens": "outputTokens",
    "cache_read_input_tokens": "cacheReadInputTokens",
    "cache_creation_input_tokens": "cacheCreationInputTokens",
}
_HOUR = "ephemeral_1h_input_tokens"
_MENDABLE = re.compile(
    r"beta|thinking|signature|system|extra inputs|effort|context|cache_control|max_tokens|image|tool_use",
    re.I,
)
"""A refusal of something that Claude Code chose to send, and can send otherwise."""


@dataclass(slots=True)
class _Reply:
    id: str = ""
    model: str = ""
    usage: dict[str, int] = field(default_factory=dict)
    streamed: bool = True
    open: bool = False
    arguments: dict[str, list[str]] = field(default_factory=dict)
    """Each call's JSON in pieces, as the model wrote it."""
    pieces: list[str] = field(default_factory=list)
    """Those of the call that is arriving."""

    def count(self, usage: Json | None) -> None:
        self.usage.update({key: value for key, value in (usage or {}).items() if key in _COUNTS and value})
        if written := ((usage or {}).get("cache_creation") or {}).get(_HOUR):
            self.usage[_HOUR] = written


class Stream:
    """Follows one conversation's replies."""

    def __init__(self, host: Host, queue: CallQueue, journal: ClaudeJournal) -> None:
        self._host, self._queue, self._journal = host, queue, journal
        self._reply = _Reply()
        self._counted: Counter[str] = Counter()
        self._retries = 0
        self._timer: asyncio.TimerHandle | None = None

    def event(self, event: Json) -> None:
        """Take one of the Messages API's stream events."""
        kind, reply = event.get("type"), self._reply
        if kind == "content_block_delta":
            if "partial_json" in event["delta"]:
                reply.pieces.append(event["delta"]["partial_json"])
            else:
                self._say(event["delta"])
        elif kind == "content_block_start":
            reply.pieces = reply.arguments[event["content_block"].get("id", "")] = []
        elif kind == "message_start":
            self._begin(event["message"], streamed=True)
        # Claude Code closes a broken stream with events of its own making, which have no stop reason.
        elif kind == "message_delta" and event["delta"].get("stop_reason") and reply.open:
            reply.count(event.get("usage"))
            self._complete()

    def assistant(self, message: Json, uuid: str | None) -> None:
        """Take a finished block. Its text is new only when the request was made without streaming."""
        if message.get("model") == "<synthetic>":
            # Claude Code's own words for a fault. It keeps the calls that arrived whole, and waits for them.
            self._complete()
            return
        if message["id"] != self._reply.id:
            self._begin(message, streamed=False)
        self._journal.note(message, uuid)
        for block in message["content"]:
            if block.get("type") == "tool_use":
                arguments = block["input"]
                if written := "".join(self._reply.arguments.pop(block["id"], ())):
                    with suppress(ValueError):
                        arguments = parse_arguments(written)
                self._queue.hold(canonical(block["id"], block["name"], arguments))
            elif not self._reply.streamed:
                self._say(block)
        if not self._reply.open:
            self._queue.release()
        elif not self._reply.streamed:
            # Such a reply is written in one burst, with nothing to mark its last block.
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(0.02, self._complete)

    def status(self, frame: Json) -> None:
        if frame.get("status") == "compacting":
            self._host.emit(StatusEvent(phase="compacting"))

    def retry(self, error: TaskError) -> None:
        """Report that the request is being repeated, or raise `error` if that was once too often."""
        self._retries += 1
        if self._retries > MAX_RETRIES:
            raise error
        abandoned = self._reply.id if self._reply.open else None
        if abandoned:
            self._journal.abandon(abandoned)
        self._queue.abandon()
        self._host.retrying(error, abandoned)
        self.settle()

    def forbids_repeat(self, status: int | None, said: str) -> bool:
        """Whether a request that failed so must not be sent again."""
        if status is None:
            return self._retries >= MAX_RETRIES
        return model_fault(status, said).code != "context_overflow" and not _MENDABLE.search(said)

    def result(self, frame: Json) -> None:
        """End a turn, and report the requests that were not in the stream, such as compaction."""
        self._complete()
        models = frame.get("modelUsage") or {}
        total = Counter(
            {key: sum(each.get(name, 0) for each in models.values()) for key, name in _COUNTS.items()}
        )
        unseen = total - self._counted
        if unseen.keys() - {"output_tokens"}:  # output alone is its guess at a broken stream's length
            self._spend(self._reply.model or next(iter(models)), unseen)

    def settle(self) -> None:
        """Report what the server has billed for the reply so far."""
        if self._timer:
            self._timer.cancel()
        if self._reply.open:
            self._reply.open = False
            self._spend(self._reply.model, self._reply.usage)

    def _begin(self, message: Json, *, streamed: bool) -> None:
        if self._reply.open and self._reply.streamed:  # after an error event, it retries without saying so
            self.retry(model_fault(None, "the reply broke off"))
        self._complete()
        self._reply = _Reply(message["id"], message["model"], streamed=streamed, open=True)
        self._reply.count(message.get("usage"))

    def _complete(self) -> None:
        if self._reply.open:
            self._retries = 0
            self.settle()
            self._queue.release()

    def _say(self, part: Json) -> None:
        if text := part.get("text"):
            self._host.emit(TokenEvent(content=text, message_id=self._reply.id))
        elif text := part.get("thinking"):
            self._host.emit(ReasoningEvent(content=text, message_id=self._reply.id))

    def _spend(self, model: str, usage: Mapping[str, int]) -> None:
        self._counted.update(usage)
        fresh, output, read, written = (usage.get(key, 0) for key in _COUNTS)
        self._host.spent(
            Step(
                model=model,
                input_tokens=fresh + read + written,
                output_tokens=output,
                cached_input_tokens=read,
                cache_write_tokens=written,
                hour_cache_write_tokens=usage.get(_HOUR, 0),
                call_ids=self._queue.held,
            )
        )


def failure(result: Json, server_said: str | None) -> TaskError:
    """The error for a turn that ended badly. `server_said` is the model server's own message, if known."""
    words = str(result.get("result") or "; ".join(result.get("errors") or ()) or result.get("subtype"))
    status, reason = result.get("api_error_status"), result.get("terminal_reason")
    if result.get("subtype") in ("error_max_turns", "error_max_budget_usd"):
        return TaskError("limit", f"{words.rstrip('.')}. Raise that limit in vendor.anthropic.")
    if reason in ("prompt_too_long", "blocking_limit"):
        return model_fault(status or 400, f"the prompt is too long ({server_said or words})")
    if "Not logged in" in words or "/login" in words:
        return model_fault(status or 401, server_said or words)
    if status or reason == "api_error":
        return model_fault(status, server_said or words)
    return TaskError("internal", f"Claude Code gave up: {words.rstrip('.')}. Run the task again.")
