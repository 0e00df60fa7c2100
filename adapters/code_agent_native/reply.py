"""Assembles one streamed reply, on any wire, and reports its deltas as they arrive."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any, Literal

from agents.items import TResponseOutputItem
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseReasoningItem

from code_agent.adapter import Event, ReasoningEvent, TokenEvent

Json = dict[str, Any]
Ending = Literal["whole", "paused", "length", "filtered"]


@dataclass(slots=True)
class Part:
    """A message, a piece of reasoning or a tool call."""

    kind: Literal["message", "reasoning", "call"]
    pieces: list[str] = field(default_factory=list)
    """Its text, or a call's arguments."""
    extra: Json = field(default_factory=dict)
    """Fields that the server wants back with it."""
    call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Reply:
    """One attempt at a reply. A wire fills it in."""

    def __init__(self, emit: Callable[[Event], None], offered: Sequence[str] = ()) -> None:
        self.offered = offered
        """The tools' names."""
        self.parts: list[Part] = []
        self.open: Part | None = None
        """The message or reasoning that deltas are being added to."""
        self.slots: dict[int, Part] = {}
        """The parts by the server's own index."""
        self.message_id = f"msg_{token_hex(12)}"
        self.usage: tuple[int, int, int] | None = None
        """Input, cached input and output tokens."""
        self.cache_write_tokens = 0
        self.ending: Ending | None = None
        """Why the model stopped; None until the server says so."""
        self.closed = False
        """Whether the server has nothing more to send, not even usage."""
        self.notes: Json = {}
        """What the wire carries from one event to the next."""
        self._emit = emit

    def say(self, delta: str) -> None:
        self.passage("message").pieces.append(checked_text(delta))
        self._emit(TokenEvent(content=delta, message_id=self.message_id))

    def think(self, delta: str) -> None:
        self.passage("reasoning").pieces.append(checked_text(delta))
        self._emit(ReasoningEvent(content=delta, message_id=self.message_id))

    def count(self, read: Any, cached: Any, written: Any, cache_written: Any = 0) -> None:
        """Take the server's token counts so far. Raises TypeError or ValueError for what is no count."""
        self.usage, self.cache_write_tokens = (
            (_count(read), _count(cached), _count(written)),
            _count(cache_written),
        )

    def note(self, text: str) -> None:
        """Report as reasoning something that is no part of the history."""
        self._emit(ReasoningEvent(content=text, message_id=self.message_id))

    def malformed(self, text: str) -> None:
        """End with a call that the server could not read. It never runs, and the model is told."""
        call = self.call()
        call.name = next((word for word in re.findall(r"[\w-]+", text[:500]) if word in self.offered), "")
        call.pieces.append(f"(unreadable) {text}")
        self.ending = "whole"

    def passage(self, kind: Literal["message", "reasoning"]) -> Part:
        if self.open is None or self.open.kind != kind:
            self.open = Part(kind)
            self.parts.append(self.open)
        return self.open

    def next_message(self) -> None:
        """Keep what follows apart from any text so far."""
        if any(part.kind == "message" for part in self.parts):
            self.message_id = f"msg_{token_hex(12)}"

    def call(self) -> Part:
        self.open = None
        self.parts.append(part := Part("call"))
        return part

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    @property
    def spoke(self) -> bool:
        return any(part.pieces for part in self.parts if part.kind != "call")

    def check(self) -> None:
        """Raise TypeError or ValueError for a part that would spoil every later request."""
        for part in self.parts:
            checked_text(part.name + part.call_id + part.text)
            json.dumps(part.extra, allow_nan=False)

    def settle(self, used_ids: set[str]) -> None:
        """Give each call an id that is not in `used_ids`, and add it; mark a call that was cut off."""
        calls = self.calls
        for call in calls:
            # Some servers send no id, or "call_0" again in each reply; a result needs an id of its own.
            if not (call.call_id and call.call_id.isprintable()) or call.call_id in used_ids:
                call.call_id = f"call_{token_hex(12)}"
            used_ids.add(call.call_id)
        if calls and self.ending == "length":
            calls[-1].extra["status"] = "incomplete"

    def items(self) -> list[TResponseOutputItem]:
        """The reply as items of the Responses API."""
        return [_item(part) for part in self.parts]


def checked_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{type(value).__name__} in place of text")
    return value


def _count(value: Any) -> int:
    if not (value := value or 0) < 2**40:
        raise ValueError("no model has so many tokens")
    return int(max(value, 0))


def _item(part: Part) -> TResponseOutputItem:
    # No item has an id: nothing is stored on the server, so there is nothing for one to refer to.
    fields: Json
    if part.kind == "call":
        fields = {"call_id": part.call_id, "name": part.name, "arguments": part.text}
        return ResponseFunctionToolCall.model_construct(type="function_call", **fields | part.extra)
    if part.kind == "reasoning":
        fields = {"summary": [{"type": "summary_text", "text": part.text}] if part.pieces else []}
        return ResponseReasoningItem.model_construct(type="reasoning", **fields | part.extra)
    fields = {"role": "assistant", "content": [{"type": "output_text", "text": part.text, "annotations": []}]}
    return ResponseOutputMessage.model_construct(type="message", **fields | part.extra)


def arguments_text(arguments: object) -> str:
    """A call's arguments as JSON text; some servers send the object itself."""
    return arguments if isinstance(arguments, str) else "" if arguments is None else json.dumps(arguments)
