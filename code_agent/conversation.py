"""Several turns of one session, on a connection that stays open between them."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self, Unpack

from code_agent._system.loops import shielded
from code_agent.errors import ConfigError
from code_agent.options import OPTIONS, spellings
from code_agent.prompts import Prompt
from code_agent.result import Result
from code_agent.sessions.catalog import Sessions
from code_agent.task import Task

if TYPE_CHECKING:
    from code_agent.run_options import RunOptions

_FIRST_TURN = spellings(name for name, option in OPTIONS.items() if option.session)


class _Agent(Protocol):
    def prepare(self, prompt: Prompt, *levels: Mapping[str, Any]) -> object: ...

    async def _start_turn(
        self, prompt: Prompt, levels: Sequence[Mapping[str, Any]], sessions: Sessions
    ) -> Task: ...

    async def _disconnect(self, task_id: str) -> None: ...


class Conversation:
    """Each turn is a task of its own, with its own events, diff, usage and limits."""

    def __init__(self, agent: _Agent, sessions: Sessions, options: dict[str, Any]) -> None:
        self._agent, self._sessions = agent, sessions
        self._first = {key: options.pop(key) for key in _FIRST_TURN if key in options}
        self._options = options
        self._carried: list[dict[str, Any]] = []
        self._last: Task | None = None
        self._recorded: Task | None = None
        """The latest turn that the session holds. One that ended before its prompt was sent is not there."""
        self._starting = False

    @property
    def session_id(self) -> str | None:
        """None before the first turn, and after `clear`."""
        return self._last.session_id if self._last else None

    async def run(self, prompt: Prompt, **options: Unpack["RunOptions"]) -> Task:
        """Start the next turn. Raises ConfigError while the previous one runs."""
        if self._starting or (self._last and self._last._run):
            raise ConfigError("The previous turn is still running; wait for it, or steer it with send.")
        self._note_last()
        session = {"resume": self._recorded.session_id, "fork": False} if self._recorded else self._first
        self._starting = True
        try:
            levels = [*self._carried, self._options | session, options]
            self._last = await self._agent._start_turn(prompt, levels, self._sessions)
        finally:
            self._starting = False
        return self._last

    async def prompt(self, prompt: Prompt, **options: Unpack["RunOptions"]) -> Result:
        """Run the next turn and wait for it."""
        return await (await self.run(prompt, **options)).wait_or_cancel()

    async def clear(self) -> None:
        """Start afresh, as a new session. The old one stays in the store."""
        await self.aclose()
        self._last, self._recorded, self._first = None, None, {}

    async def aclose(self) -> None:
        """Cancel a running turn, and close the connection."""
        if self._last:
            await self._last.cancel()
            self._note_last()
        if self._recorded:
            with shielded():
                await self._agent._disconnect(self._recorded.id)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _move(self, agent: _Agent, carried: list[dict[str, Any]], options: dict[str, Any]) -> None:
        """Switch to another agent, under the `carried` levels. Raises if `options` would not work there."""
        await asyncio.to_thread(agent.prepare, "-", *carried, self._options, options)
        await self.aclose()
        self._agent, self._carried = agent, carried

    def _note_last(self) -> None:
        if self._last and self._last._prompted:
            self._recorded = self._last
