"""The model's tool calls: their canonical form, and whose turn it is."""

import asyncio
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from code_agent.adapter import Host
from code_agent.permissions.calls import ESCALATE, Call
from code_agent.tools.names import dotted

_DEFAULT_OFF = {"Edit": ("replace_all",), "Bash": (ESCALATE, "run_in_background")}
_PATIENCE = 0.25
"""Seconds for which reads wait for the rest of their group, which Claude Code may be holding back."""


def canonical(call_id: str, name: str, arguments: Mapping[str, Any]) -> Call:
    """A call by Claude Code's name for the tool, as the core knows it."""
    kept = {
        key: value
        for key, value in arguments.items()
        if (name, key) != ("Bash", "description") and (value or key not in _DEFAULT_OFF.get(name, ()))
    }
    return Call(call_id, dotted(name), kept, name)


@dataclass(slots=True, eq=False)
class _Entry:
    call: Call | None = None
    asked: bool = False
    due: asyncio.Event = field(default_factory=asyncio.Event)
    refusal: str | None = None
    abandoned: bool = False


class CallQueue:
    """Gives calls their turns in the model's order, once their reply is whole; reads in a row share one.

    Claude Code starts a call while the reply is still streaming. Events would then come in no fixed order,
    and a call could run although its reply is then abandoned.
    """

    def __init__(self, host: Host, overlapping: Collection[str]) -> None:
        self._host, self._overlapping = host, overlapping
        self._entries: dict[str, _Entry] = {}
        self._held: list[str] = []
        self._line: deque[_Entry] = deque()
        self._timer: asyncio.TimerHandle | None = None

    def hold(self, call: Call) -> None:
        """Note a call of the reply that is arriving."""
        self._entries.setdefault(call.id, _Entry()).call = call
        self._held.append(call.id)

    @property
    def held(self) -> tuple[str, ...]:
        return tuple(self._held)

    def release(self) -> None:
        """The reply stands, so its calls may run."""
        self._line.extend(self._entries[call_id] for call_id in self._held)
        self._held.clear()
        self._advance()

    def abandon(self) -> None:
        """The reply is being asked for again."""
        for call_id in self._held:
            self._entries[call_id].abandoned = True
            self._entries[call_id].due.set()
        self._held.clear()

    async def turn(self, call_id: str) -> Call | None:
        """Wait for a call's turn. Returns it as the model made it, or None if it must not run."""
        entry = self._entries.setdefault(call_id, _Entry())
        entry.asked = True
        asyncio.get_running_loop().call_soon(self._advance)  # once this one waits too, so all wake in order
        await entry.due.wait()
        return None if entry.abandoned or entry.refusal is not None else entry.call

    def refuse(self, call_id: str, message: str) -> None:
        """Claude Code answered a call by itself. It is reported in its turn."""
        if entry := self._entries.get(call_id):
            entry.refusal = message
            self._advance()

    def end(self, call_id: str) -> None:
        """The core has reported a call."""
        if (entry := self._entries.get(call_id)) and entry in self._line:
            self._line.remove(self._entries.pop(call_id))
            self._advance()

    def _advance(self, patient: bool = True) -> None:
        while self._line and (call := self._line[0].call) and (refusal := self._line[0].refusal) is not None:
            self._line.popleft()
            self._entries.pop(call.id).due.set()
            self._host.rejected(call, refusal)
        if self._timer:
            self._timer.cancel()
        if not self._line:
            return
        group = list(takewhile(self._reads, self._line)) or [self._line[0]]
        ready = list(takewhile(lambda entry: entry.asked, group))
        if patient and 0 < len(ready) < len(group):
            self._timer = asyncio.get_running_loop().call_later(_PATIENCE, self._advance, False)
            return
        for entry in ready:
            entry.due.set()

    def _reads(self, entry: _Entry) -> bool:
        return (
            entry.refusal is None and entry.call is not None and entry.call.vendor_name in self._overlapping
        )
