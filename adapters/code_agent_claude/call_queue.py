"""The model's tool calls: their canonical form, and when they go to the core's scheduler."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from code_agent.adapter import ESCALATE, SHELL, Call, Host, Place
from code_agent.adapter.support import dotted

_DEFAULT_OFF = {"Edit": ("replace_all",), SHELL: (ESCALATE, "run_in_background")}


def canonical(call_id: str, name: str, arguments: Mapping[str, Any]) -> Call:
    """A call by Claude Code's name for the tool, as the core knows it."""
    kept = {
        key: value
        for key, value in arguments.items()
        if (name, key) != (SHELL, "description") and (value or key not in _DEFAULT_OFF.get(name, ()))
    }
    return Call(call_id, dotted(name), kept, name)


@dataclass(slots=True, eq=False)
class _QueuedCall:
    call: Call | None = None
    place: Place | None = None
    refusal: str | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when its reply is complete, or is abandoned."""


class CallQueue:
    """Holds calls back until their reply is whole, and then lines them up in the core's scheduler.

    Claude Code starts a call while the reply is still streaming. Events would then come in no fixed order,
    and a call could run although its reply is then abandoned.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self._entries: dict[str, _QueuedCall] = {}
        self._held: list[Call] = []

    def hold(self, call: Call) -> None:
        """Note a call of the reply that is arriving."""
        self._entries.setdefault(call.id, _QueuedCall()).call = call
        self._held.append(call)

    @property
    def held(self) -> tuple[str, ...]:
        return tuple(call.id for call in self._held)

    def release(self) -> None:
        """The reply is complete, so its calls may run."""
        held, self._held = self._held, []
        for call in held:
            entry = self._entries[call.id]
            entry.place = self._host.line_up(call.vendor_name)
            entry.settled.set()
            if entry.refusal is not None:
                self.refuse(call.id, entry.refusal)

    def abandon(self) -> None:
        """The reply is being asked for again."""
        for call in self._held:
            self._entries[call.id].settled.set()
        self._held.clear()

    async def turn(self, call_id: str) -> Call | None:
        """Wait for a call's turn. Returns it as the model made it, or None if it must not run."""
        entry = self._entries.setdefault(call_id, _QueuedCall())
        await entry.settled.wait()
        if entry.place:
            await entry.place.reached()
        return entry.call if entry.place and entry.refusal is None else None

    def refuse(self, call_id: str, message: str) -> None:
        """Claude Code answered a call by itself. It is reported in its turn."""
        if entry := self._entries.get(call_id):
            entry.refusal = message
            if entry.place and entry.call:
                del self._entries[call_id]
                entry.place.skip(partial(self._host.rejected, entry.call, message))

    def end(self, call_id: str) -> None:
        """The core has reported a call."""
        if (entry := self._entries.get(call_id)) and entry.place:
            del self._entries[call_id]
            entry.place.end()
