"""Keeps the history within the model's window."""

import asyncio
from collections.abc import Callable, Sequence

from code_agent.adapter import Host, StatusEvent, TaskError
from code_agent_native.history import History, excerpt, weight
from code_agent_native.items import kind, text_of, user_message
from code_agent_native.model import StreamingModel
from code_agent_native.prompt import SUMMARY_PROMPT
from code_agent_native.reply import Json
from code_agent_native.settings import Compaction

ASSUMED_WINDOW = 128_000

_LEAST_CUT = 400
"""Fewer tokens than this are not worth a summary, which would be as long."""
_LONGEST_SUMMARY = 4000
_LONGEST_ENTRY = 2000
_SPEAKERS = {"user": "User", "message": "Agent", "function_call": "Call", "function_call_output": "Result"}


class Compactor:
    def __init__(
        self,
        history: History,
        settings: Compaction,
        window: int,
        writer: Callable[[], StreamingModel],
        host: Host,
    ) -> None:
        self._history, self._settings, self._writer, self._host = history, settings, writer, host
        self._stated = window
        self.window: float = window
        """Lowered when the server shows that it takes less."""

    async def make_room(self) -> None:
        """Compact if the next request would pass the threshold."""
        room = self._room()
        if self._history.weight - self._history.floor > room:
            await self._compact(room)

    async def recover(self) -> bool:
        """Compact after the server refused a request as too long. False if nothing is left to cut."""
        history = self._history
        self.window = min(self.window, history.size)
        before = history.weight
        await self._compact(min(self._room(), before - history.floor))
        if history.weight < before:
            return True
        self.window = self._stated
        return False

    def _room(self) -> int:
        """How many tokens are left for the items that can be cut."""
        history = self._history
        window = self.window * history.weight / history.size
        # Without a minimum, a prompt near the threshold would cost a summary at every step.
        return int(max(self._settings.threshold * window - history.floor, window / 8))

    async def _compact(self, room: int) -> None:
        history = self._history
        if history.weight - history.floor < _LEAST_CUT:
            return
        pins = set(map(id, history.pinned))
        old, recent = _split(history.items, pins, self._settings.keep_messages, room // 2)
        kept = [item for item in old if id(item) in pins]
        self._host.emit(StatusEvent(phase="compacting", detail=f"about {history.size:,.0f} tokens"))
        length = min(room // 4, _LONGEST_SUMMARY)
        rest = [item for item in old if id(item) not in pins]
        if sum(map(weight, rest)) > length:
            kept.append(user_message(await self._notes(old, rest, length)))
        else:
            kept = old
        history.replace([*kept, *recent])

    async def _notes(self, old: Sequence[Json], rest: Sequence[Json], length: int) -> str:
        writer, history = self._writer(), self._history
        window = (writer.route.context_window if self._settings.model else None) or self.window
        fits = int(0.7 * window * min(history.weight / history.size, 1))
        record = await asyncio.to_thread(_transcript, old, fits)
        request = f"<record>\n{record}\n</record>\n\nWrite the notes now, in at most {length // 2} words."
        try:
            summary = (await writer.ask(SUMMARY_PROMPT, [user_message(request)])).strip()
            reason = "it was empty"
        except Exception as error:  # a caller's own model may raise anything
            summary, reason = "", error.code if isinstance(error, TaskError) else type(error).__name__
        if summary:
            return f"Earlier steps were replaced by these notes on them:\n\n{excerpt(summary, length)}"
        self._host.emit(
            StatusEvent(phase="compacting", detail=f"truncating, as the summary failed: {reason}")
        )
        record = await asyncio.to_thread(_transcript, rest, length)
        return f"Earlier steps were cut to this excerpt; look again at what you need:\n\n{record}"


def _split(items: list[Json], pins: set[int], keep: int, room: int) -> tuple[list[Json], list[Json]]:
    """The old items, and the latest messages that fit. A reply and its results are one message."""
    kinds = [kind(item) for item in items]
    starts = [
        place
        for place, (before, each) in enumerate(zip(["user", *kinds], kinds, strict=False))
        if each == "user" or (before in ("user", "function_call_output") and each != "function_call_output")
    ]
    cut, left = len(items), room
    for start in reversed(starts[-keep:]):
        size = sum(weight(item) for item in items[start:cut] if id(item) not in pins)
        if size > left:
            if left == room:
                # The model has not seen these results yet, so part of each is better than a summary.
                squeezed = _squeeze(items[start:cut], room)
                return (items[:start], squeezed + items[cut:]) if squeezed else (items[:cut], items[cut:])
            break
        cut, left = start, left - size
    return items[:cut], items[cut:]


def _squeeze(message: list[Json], room: int) -> list[Json]:
    """A reply with its results cut to fit; nothing if it cannot."""
    reply = [item for item in message if kind(item) != "function_call_output"]
    results = message[len(reply) :]
    share = (room - sum(map(weight, reply))) // max(len(results), 1)
    if not results or share < 50:
        return []
    return reply + [
        item if weight(item) <= share else item | {"output": excerpt(text_of(item), share - 20)}
        for item in results
    ]


def _transcript(items: Sequence[Json], limit: int) -> str:
    """As plain text, so that any model can read it, and none takes it for its own turn."""
    for_user = max(limit // 4, 2 * _LONGEST_SUMMARY)  # earlier notes are user messages too
    entries = [
        f"{speaker}: {excerpt(text_of(item), for_user if speaker == 'User' else _LONGEST_ENTRY)}"
        for item in items
        if (speaker := _SPEAKERS.get(kind(item)))
    ]
    return excerpt("\n\n".join(entries), limit)
