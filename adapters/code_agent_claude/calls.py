"""The model's tool calls: their canonical form, and whose turn it is."""

import asyncio
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from code_agent.adapter import Host
from code_agent.permissions.calls import ESCALATE, Call

_DEFAULT_OFF = {"Edit": "replace_all", "Read": "allow_large", "Bash": ESCALATE}


def canonical(call_id: str, name: str, arguments: Mapping[str, Any]) -> Call:
    """A call by Claude Code's name for the tool, as the core knows it."""
    kept = {
        key: value
        for key, value in arguments.items()
        if (name, key) != ("Bash", "description") and (value or key != _DEFAULT_OFF.get(name))
    }
    plain = name.removeprefix("mcp__").replace("__", ".", 1) if name.startswith("mcp__") else name
    return Call(call_id, plain, kept, name)


@dataclass(slots=True)
class _Entry:
    call: Call | None = None
    due: asyncio.Event = field(default_factory=asyncio.Event)
    refusal: str | None = None
    abandoned: bool = False


class CallQueue:
    """Gives calls their turns one by one, in the model's order, once their reply is whole.

    Claude Code starts a call while the reply is still streaming, and reads side by side. Events would then
    come in no fixed order, and a call could run although its reply is then abandoned.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self._entries: dict[str, _Entry] = {}
        self._held: list[str] = []
        self._line: deque[str] = deque()

    def hold(self, call: Call) -> None:
        """Note a call of the reply that is arriving."""
        self._entries.setdefault(call.id, _Entry()).call = call
        self._held.append(call.id)

    @property
    def held(self) -> tuple[str, ...]:
        return tuple(self._held)

    def release(self) -> None:
        """The reply stands, so its calls may run."""
        self._line.extend(self._held)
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
        await entry.due.wait()
        return None if entry.abandoned or entry.refusal is not None else entry.call

    def refuse(self, call_id: str, message: str) -> None:
        """Claude Code answered a call by itself. It is reported in its turn."""
        if entry := self._entries.get(call_id):
            entry.refusal = message
            self._advance()

    def end(self, call_id: str) -> None:
        """The core has reported the call whose turn it was."""
        if self._line and self._line[0] == call_id:
            del self._entries[self._line.popleft()]
            self._advance()

    def _advance(self) -> None:
        while self._line:
            entry = self._entries[self._line[0]]
            entry.due.set()
            if entry.refusal is None or entry.call is None:
                return
            del self._entries[self._line.popleft()]
            self._host.rejected(entry.call, entry.refusal)
