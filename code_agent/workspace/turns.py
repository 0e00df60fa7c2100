"""Makes tasks that can write to overlapping folders take turns, across a process's threads and loops."""

import asyncio
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from code_agent.errors import ConfigError

_lock = threading.Lock()
_queue: dict["Turn", None] = {}
_inside: ContextVar[tuple["Turn", ...]] = ContextVar("turns", default=())


class Turn:
    """A place in the queue. It is granted once every earlier turn that overlaps it has been released."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)
        self._granted: Future[None] = Future()
        self._granted.set_running_or_notify_cancel()  # So that a cancelled waiter cannot cancel it.
        with _lock:
            self._hosts = [turn for turn in _inside.get() if turn in _queue]
            if host := next((turn for turn in self._hosts if self._overlaps(turn)), None):
                raise ConfigError(
                    f"This task was started from a tool or callback of a task that is working in "
                    f"{host._folders[0]}, so each would wait for the other. Give it a folder of its own, "
                    "or start it after that task ends."
                )
            _queue[self] = None
            self._advance()

    @property
    def ready(self) -> bool:
        return self._granted.done()

    async def wait(self) -> None:
        if not self.ready:
            await asyncio.wrap_future(self._granted)

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Mark the current context as running in this turn's tool or callback."""
        token = _inside.set((*_inside.get(), self))
        try:
            yield
        finally:
            _inside.reset(token)

    def release(self) -> None:
        with _lock:
            _queue.pop(self, None)
            for turn in _queue:
                turn._advance()

    def _advance(self) -> None:
        if self.ready:
            return
        for turn in _queue:
            if turn is self:
                break
            if self._overlaps(turn):
                return
        self._granted.set_result(None)

    def _overlaps(self, other: "Turn") -> bool:
        return any(a.startswith(b) or b.startswith(a) for a in self._folders for b in other._folders)
