"""Connections that wait for a task: spares, and those that a conversation keeps between its turns."""

import asyncio
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from code_agent.adapter import Adapter, Setup

if TYPE_CHECKING:
    from code_agent.link import Link, Site

MAX_SPARES = 4
MAX_CONVERSATIONS = 16
"""How many idle conversations stay connected. Others resume from their journal."""
IDLE_SECONDS = 300.0

Describe = Callable[["Site", Path], Setup]
"""The setup that a task wants, were it given this site and this private folder."""


@dataclass(slots=True)
class _Waiting:
    link: "Link"
    after: str | None
    """For a conversation, the task that it served last; None for a spare, which has served none."""
    folder: tuple[int, int] | None
    timer: asyncio.TimerHandle | None = None


class Spares:
    """One agent's, on one event loop.

    A connection is given only to a task whose whole setup equals the one that it was opened with:
    credentials, variables, tools and the repo's instructions included. So it is never stale.
    """

    def __init__(self) -> None:
        self._waiting: list[_Waiting] = []
        self._closing: set[asyncio.Task[None]] = set()
        self._seen: dict[Path, None] = {}

    def seen_before(self, workspace: Path) -> bool:
        """Note a task's folder. A spare is worth opening only where tasks have come twice."""
        before = workspace in self._seen
        self._seen.pop(workspace, None)
        self._seen[workspace] = None
        if len(self._seen) > MAX_SPARES:
            del self._seen[next(iter(self._seen))]
        return before

    def find(self, adapter: Adapter, describe: Describe, after: str | None = None) -> "Link | None":
        for each in self._waiting:
            link = each.link
            if each.after == after and link.adapter is adapter and link.alive:
                wanted = replace(describe(link.site, link.setup.private), resume=link.setup.resume)
                if wanted == link.setup and each.folder == _identity(wanted.workspace):
                    return link
        return None

    def take(self, adapter: Adapter, describe: Describe, after: str | None = None) -> "Link | None":
        link = self.find(adapter, describe, after)
        for each in list(self._waiting):
            if each.link is link:
                self._forget(each)
            elif after is not None and each.after == after:
                self._discard(each)
        return link

    def put(self, link: "Link", after: str | None = None) -> None:
        link.attach(None)
        self._waiting.append(entry := _Waiting(link, after, _identity(link.setup.workspace)))
        entry.timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._discard, entry)
        alike = [each for each in self._waiting if (each.after is None) == (after is None)]
        for each in alike[: -(MAX_SPARES if after is None else MAX_CONVERSATIONS)]:
            self._discard(each)

    async def aclose(self, after: str | None = None) -> None:
        """Close the connection that one task left, or all."""
        for each in list(self._waiting):
            if after is None or each.after == after:
                self._discard(each)
        if self._closing:
            await asyncio.wait(self._closing)

    def close_with(self, owner: object) -> None:
        """Close all when `owner` is dropped, so that an agent for each task leaves no spares behind."""
        loop = asyncio.get_running_loop()

        def discard_all() -> None:
            for each in list(self._waiting):
                self._discard(each)

        def schedule() -> None:
            with suppress(RuntimeError):  # a loop that has closed took its connections with it
                loop.call_soon_threadsafe(discard_all)

        weakref.finalize(owner, schedule).atexit = False

    def _forget(self, entry: _Waiting) -> None:
        self._waiting.remove(entry)
        if entry.timer:
            entry.timer.cancel()

    def _discard(self, entry: _Waiting) -> None:
        async def close() -> None:
            await entry.link.close()
            await entry.link.site.remove()

        self._forget(entry)
        self._closing.add(closing := asyncio.create_task(close()))
        closing.add_done_callback(self._closing.discard)


def _identity(folder: Path) -> tuple[int, int] | None:
    """A folder that was deleted and made again has the same path, but a process in the old one is lost."""
    try:
        status = os.stat(folder)
    except OSError:
        return None
    return status.st_dev, status.st_ino
