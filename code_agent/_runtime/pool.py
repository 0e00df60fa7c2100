"""Connections that wait for a task: spares, and those that a conversation keeps between its turns."""

import asyncio
import contextvars
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from code_agent._runtime.commands import TempDirs
from code_agent._runtime.connection import ManagedConnection
from code_agent.adapter import Adapter, Setup

MAX_SPARES = 4
MAX_CONVERSATIONS = 16
"""How many idle conversations stay connected. Others resume from their journal."""
IDLE_SECONDS = 300.0

Describe = Callable[[TempDirs, Path], Setup]
"""The setup that a task wants, were it given this dirs and this private folder."""


@dataclass(slots=True, eq=False)
class _Waiting:
    connection: ManagedConnection
    after: str | None
    """For a conversation, the task that it served last; None for a spare, which has served none."""
    folder: tuple[int, int] | None
    taken: asyncio.Future[bool]
    """Done when the wait is over: True if a task has the connection, False if it is to be closed."""


class Pool:
    """One agent's, on one event loop.

    A connection is given only to a task whose whole setup equals the one that it was opened with:
    credentials, variables, tools and the repo's instructions included. So it is never stale.
    """

    def __init__(self) -> None:
        self._waiting: list[_Waiting] = []
        self._keepers: dict[_Waiting, asyncio.Task[None]] = {}
        self._seen: dict[Path, None] = {}

    def seen_before(self, workspace: Path) -> bool:
        """Note a task's folder. A spare is worth opening only where tasks have come twice."""
        before = workspace in self._seen
        self._seen.pop(workspace, None)
        self._seen[workspace] = None
        if len(self._seen) > MAX_SPARES:
            del self._seen[next(iter(self._seen))]
        return before

    def find(
        self, adapter: Adapter, describe: Describe, after: str | None = None
    ) -> ManagedConnection | None:
        for each in self._waiting:
            connection = each.connection
            if each.after == after and connection.adapter is adapter and connection.alive:
                wanted = replace(
                    describe(connection.dirs, connection.setup.private), resume=connection.setup.resume
                )
                if wanted == connection.setup and each.folder == _identity(wanted.workspace):
                    return connection
        return None

    def take(
        self, adapter: Adapter, describe: Describe, after: str | None = None
    ) -> ManagedConnection | None:
        connection = self.find(adapter, describe, after)
        for each in list(self._waiting):
            if each.connection is connection or (after is not None and each.after == after):
                self._release(each, taken=each.connection is connection)
        return connection

    def put(self, connection: ManagedConnection, after: str | None = None) -> None:
        connection.attach()
        loop = asyncio.get_running_loop()
        self._waiting.append(
            entry := _Waiting(connection, after, _identity(connection.setup.workspace), loop.create_future())
        )
        self._keepers[entry] = keeper = loop.create_task(self._keep(entry), context=contextvars.Context())
        keeper.add_done_callback(lambda _: self._keepers.pop(entry))
        alike = [each for each in self._waiting if (each.after is None) == (after is None)]
        for each in alike[: -(MAX_SPARES if after is None else MAX_CONVERSATIONS)]:
            self._release(each)

    def discard(self, after: str | None = None) -> None:
        """Start closing the connection that one task left, or all."""
        for each in list(self._waiting):
            if after is None or each.after == after:
                self._release(each)

    async def aclose(self, after: str | None = None) -> None:
        self.discard(after)
        if closing := [keeper for entry, keeper in self._keepers.items() if entry.taken.done()]:
            await asyncio.wait(closing)

    def _release(self, entry: _Waiting, *, taken: bool = False) -> None:
        if not entry.taken.done():
            self._waiting.remove(entry)
            entry.taken.set_result(taken)

    async def _keep(self, entry: _Waiting) -> None:
        """Unless a task takes it, close it: when it is discarded, dies or expires, or the event loop ends."""
        ends: list[asyncio.Future[Any]] = [entry.taken, entry.connection.ended]
        try:
            await asyncio.wait(ends, timeout=IDLE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._release(entry)
            if not entry.taken.result():
                try:
                    await entry.connection.close()
                finally:
                    await entry.connection.dirs.remove()


def _identity(folder: Path) -> tuple[int, int] | None:
    """A folder that was deleted and made again has the same path, but a process in the old one is lost."""
    try:
        status = os.stat(folder)
    except OSError:
        return None
    return status.st_dev, status.st_ino
