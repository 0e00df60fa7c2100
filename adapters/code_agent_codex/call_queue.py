"""Lines a reply's calls up in the core's scheduler, in the model's order.

Codex starts each call as a task of its own, so calls that arrive together reach us in any order. It holds a
lock meanwhile, which a patch must have alone, so a call that comes too early cannot just be kept waiting.
"""

import asyncio
import json
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from code_agent.adapter import Place
from code_agent_codex.settings import Json
from code_agent_codex.tool_bridge import ToolBridge


@dataclass(slots=True)
class _QueuedCall:
    """One call's place in the line, and its answer."""

    turn: Place
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    answer: Json | None = None

    def end(self) -> None:
        self.ended.set()
        self.turn.end()


class CallQueue:
    """`start` runs work beside the stream. With `ahead`, a call may run before Codex asks for it."""

    def __init__(
        self, bridge: ToolBridge, start: Callable[[Coroutine[Any, Any, None]], None], *, ahead: bool
    ) -> None:
        self._bridge = bridge
        self._start = start
        self._ahead = ahead
        self._places: dict[str, _QueuedCall] = {}
        self._unasked: dict[str, str] = {}
        """The text of each patch that Codex has not come to yet."""

    def listed(self, call_id: str, name: str, payload: str, *, freeform: bool) -> None:
        """Line up a direct call, as the model makes it."""
        if not self._ahead:
            return
        if name == "apply_patch" and freeform and self._bridge.patches:
            self._line_up(call_id, name)
            self._unasked[call_id] = payload
        elif self._bridge.offers(name) and not freeform:
            try:
                arguments = json.loads(payload.strip() or "{}")
            except (ValueError, RecursionError):
                return  # Codex refuses it
            self._start(self._run_tool(self._line_up(call_id, name), call_id, name, arguments))
        elif not name.startswith("mcp__") or not self._bridge.trusts_repo:
            self._start(self._reject(self._line_up(call_id, name), call_id, name, payload, freeform))

    def reached(self, call_id: str) -> None:
        """Codex has come to a call. The patches that it has overtaken cannot start now, so we apply them."""
        if call_id in self._places:
            for earlier in self._places:
                patch = self._unasked.pop(earlier, None)
                if earlier == call_id:
                    break
                if patch is not None:
                    self._start(self._apply(self._places[earlier], earlier, patch))
                    self._places[earlier].answer = {}

    async def result_of(self, call_id: str, name: str, arguments: Any) -> Json:
        """The answer to Codex's request for one of our tools."""
        if place := self._places.get(call_id):
            await place.ended.wait()
        else:
            await self._run_tool(place := self._line_up(call_id, name), call_id, name, arguments)
        del self._places[call_id]
        return place.answer or {}

    async def before(self, call_id: str, name: str, arguments: Any) -> Json:
        """The PreToolUse hook's answer for a tool of Codex's own."""
        place = self._places.get(call_id)
        if place and place.answer is not None:
            await place.ended.wait()
            return self._bridge.replay(call_id, place.answer)
        if place:
            await place.turn.reached()
        return await self._bridge.before(call_id, name, arguments, place.end if place else lambda: None)

    def answered(self, call_id: str) -> None:
        """Codex has given the model a direct call's output."""
        self._unasked.pop(call_id, None)
        if place := self._places.pop(call_id, None):
            place.end()

    def _line_up(self, call_id: str, name: str) -> _QueuedCall:
        self._places[call_id] = place = _QueuedCall(self._bridge.line_up(name))
        return place

    async def _run_tool(self, place: _QueuedCall, call_id: str, name: str, arguments: Any) -> None:
        await place.turn.reached()
        place.answer = await self._bridge.run_tool(call_id, name, arguments)
        place.end()

    async def _apply(self, place: _QueuedCall, call_id: str, patch: str) -> None:
        await place.turn.reached()
        place.answer = await self._bridge.apply(call_id, patch)
        place.end()

    async def _reject(
        self, place: _QueuedCall, call_id: str, name: str, payload: str, freeform: bool
    ) -> None:
        await place.turn.reached()
        self._bridge.unavailable(call_id, name, payload if freeform else literal(payload))
        place.end()


def literal(source: str) -> Any:
    """The JSON value that a text starts with."""
    try:
        return json.JSONDecoder().raw_decode(source)[0]
    except (ValueError, RecursionError):
        return {}
