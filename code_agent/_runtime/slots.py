"""Counts running tasks: against an agent's `max_concurrency`, and so that an idle adapter is closed."""

import asyncio
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from code_agent.adapter import Adapter

IDLE_SECONDS = 60.0
"""After this long without a task, what an adapter's connections share is closed."""


class Slots:
    """A first-come, first-served semaphore that works across threads and event loops."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._running = 0
        self._waiting: dict[Future[None], None] = {}

    @contextmanager
    def take(self) -> Iterator[Future[None]]:
        """Join the line. The future is done when it is this caller's turn."""
        slot: Future[None] = Future()
        slot.set_running_or_notify_cancel()
        with self._lock:
            self._waiting[slot] = None
            self._admit()
        try:
            yield slot
        finally:
            with self._lock:
                self._running -= slot.done()
                self._waiting.pop(slot, None)
                self._admit()

    def _admit(self) -> None:
        while self._waiting and (self._limit is None or self._running < self._limit):
            del self._waiting[slot := next(iter(self._waiting))]
            self._running += 1
            slot.set_result(None)


@dataclass(slots=True)
class _Use:
    tasks: int = 0
    idle_since: float = 0.0
    watched: bool = False


_uses: "WeakKeyDictionary[asyncio.AbstractEventLoop, WeakKeyDictionary[Adapter, _Use]]" = WeakKeyDictionary()
_closing: set[asyncio.Task[None]] = set()


def _use(adapter: Adapter) -> _Use:
    return _uses.setdefault(asyncio.get_running_loop(), WeakKeyDictionary()).setdefault(adapter, _Use())


@contextmanager
def in_use(adapter: Adapter) -> Iterator[None]:
    """Keep the adapter open on this event loop; several agents may share it."""
    use = _use(adapter)
    use.tasks += 1
    try:
        yield
    finally:
        use.tasks -= 1
        if not use.tasks:
            use.idle_since = time.monotonic()
            if not use.watched:
                _watch(adapter)


def _watch(adapter: Adapter) -> None:
    use = _use(adapter)
    left = use.idle_since + IDLE_SECONDS - time.monotonic()
    use.watched = not use.tasks and left > 0
    if use.watched:
        asyncio.get_running_loop().call_later(left, _watch, adapter)
    elif not use.tasks:
        _closing.add(closing := asyncio.create_task(close_if_idle(adapter)))
        closing.add_done_callback(_closing.discard)


async def close_if_idle(adapter: Adapter) -> None:
    if not _use(adapter).tasks:
        await adapter.aclose()
