"""Makes tasks that can write to overlapping folders take turns, across threads, loops and processes."""

import asyncio
import os
import random
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

from code_agent._system.loops import shielded
from code_agent._workspace.lock_files import LockFiles
from code_agent.errors import ConfigError

T = TypeVar("T")

_lock = threading.Lock()
_queue: dict["FolderLock", None] = {}
_inside: ContextVar[tuple["FolderLock", ...]] = ContextVar("locks", default=())


def _forget_the_parents() -> None:
    global _lock
    _lock = threading.Lock()
    _queue.clear()


os.register_at_fork(after_in_child=_forget_the_parents)


class FolderLock:
    """A lock on some folders. It is granted once every earlier lock that overlaps it has been released."""

    def __init__(self, folders: Sequence[Path], *, shared: bool = False) -> None:
        """`shared` locks only read, so they do not wait for each other."""
        self._shared = shared
        self._folders = tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)
        self._files = LockFiles(map(Path, self._folders), shared=shared)
        self._granted: Future[None] = Future()
        self._granted.set_running_or_notify_cancel()  # So that a cancelled waiter cannot cancel it.
        self._blocker: FolderLock | None = None
        with _lock:
            self._hosts = [lock for lock in _inside.get() if lock in _queue]
            if self._hosts and self._would_deadlock():
                raise ConfigError(
                    f"A task in {', '.join(map(str, folders))} was started from a tool or callback of a task "
                    "that it would have to wait for, so neither could end. Give it a folder of its own, or "
                    "start it afterwards."
                )
            _queue[self] = None
            self._advance()

    @property
    def ready(self) -> bool:
        return self._granted.done() and self._files.take()

    @property
    def nested(self) -> bool:
        """Whether it was started from a tool or callback of a task that still runs."""
        return bool(self._hosts)

    async def wait(self) -> None:
        if not self._granted.done():
            await asyncio.wrap_future(self._granted)
        # Another process may have the folder. A thread that waited for its lock could not be cancelled.
        while not self.ready:
            await asyncio.sleep(random.uniform(0.01, 0.05))

    async def do(self, work: Callable[[], Awaitable[T]]) -> T:
        """Wait, work and release. Work that has begun is finished, whatever becomes of the caller."""
        try:
            await self.wait()
            working = asyncio.ensure_future(work())
        except BaseException:
            self.release()
            raise
        working.add_done_callback(lambda _: self.release())
        with shielded():
            return await asyncio.shield(working)

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Mark the current context as running in this lock's tool or callback."""
        token = _inside.set((*_inside.get(), self))
        try:
            yield
        finally:
            _inside.reset(token)

    def release(self) -> None:
        self._files.release()
        with _lock:
            _queue.pop(self, None)
            self._blocker, self._hosts = None, []
            for lock in _queue:
                if lock._blocker is self:
                    lock._advance()

    def _advance(self) -> None:
        self._blocker = next(self._ahead(), None)
        if self._blocker is None:
            self._granted.set_result(None)

    def _ahead(self) -> Iterator["FolderLock"]:
        """The earlier locks that overlap this one, nearest first."""
        return filter(self._overlaps, reversed(list(takewhile(lambda lock: lock is not self, _queue))))

    def _would_deadlock(self) -> bool:
        """A lock waits for those ahead of it, and for those that its tools started."""
        awaited, pending = {self}, [self]
        while pending:
            lock = pending.pop()
            found = {*lock._ahead(), *(guest for guest in _queue if lock in guest._hosts)} - awaited
            if not found.isdisjoint(self._hosts):
                return True
            awaited |= found
            pending += found
        return False

    def _overlaps(self, other: "FolderLock") -> bool:
        if self._shared and other._shared:
            return False
        return any(a.startswith(b) or b.startswith(a) for a in self._folders for b in other._folders)
