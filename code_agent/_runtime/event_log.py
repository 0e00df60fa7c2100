"""A task's events, kept so that any number of readers can each start from the first."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress

from code_agent.events import Event, Phase


class EventStream:
    """Iterate it with `async for`, as often as you like. Leaving early harms nothing."""

    def __init__(self, task_id: str) -> None:
        self._task_id = task_id
        self.events: list[Event] = []
        self.phase: Phase = "starting"
        self.observers: list[Callable[[Event], None]] = []
        """Told of each event at once, also of one that must wait to be published."""
        self._closed = False
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._backlog: deque[Event | tuple[asyncio.Future[None], Callable[[], Iterable[Event]]]] = deque()

    def __aiter__(self) -> AsyncIterator[Event]:
        return _Reader(self)

    async def beyond(self, count: int) -> bool:
        """Wait until there are more than `count` events. False if there never will be."""
        while len(self.events) <= count:
            if self._closed:
                return False
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            if len(self.events) <= count and not self._closed:  # the task may be in another thread
                await waiter
        return True

    def push(self, event: Event, at: float | None = None) -> None:
        """`at` is when it happened, if that was on another machine."""
        event.time = at or time.time()
        for observer in self.observers:
            observer(event)
        if event.type == "status" and not self._closed:
            self.phase = event.phase
        self.relay(event)

    def relay(self, event: Event) -> None:
        """Publish an event that is another task's to log and trace, and that leaves the phase as it is."""
        if self._backlog:
            self._backlog.append(event)
        elif not self._closed:
            self._publish(event)

    def push_when(self, ready: asyncio.Future[None], make: Callable[[], Iterable[Event]]) -> None:
        """Keep a place for events that can be made only once `ready` is done. Later ones wait behind it."""
        self._backlog.append((ready, make))
        if ready.done():
            self.flush()
        else:
            ready.add_done_callback(lambda _: self.flush())

    def flush(self) -> None:
        while self._backlog:
            entry = self._backlog[0]
            if not isinstance(entry, tuple):
                self._publish(entry)
            elif not entry[0].done():
                return
            else:
                for event in entry[1]():
                    event.time = self.events[-1].time
                    self._publish(event)
            self._backlog.popleft()

    def close(self) -> None:
        self._closed = True
        self._wake()

    def _publish(self, event: Event) -> None:
        event.task_id, event.seq = self._task_id, len(self.events)
        self.events.append(event)
        if self._waiters:
            self._wake()

    def _wake(self) -> None:
        here = asyncio.get_running_loop()
        for _ in range(len(self._waiters)):
            waiter = self._waiters.popleft()
            if (loop := waiter.get_loop()) is here:
                _release(waiter)
            else:
                with suppress(RuntimeError):  # the reader's loop has closed
                    loop.call_soon_threadsafe(_release, waiter)


def _release(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class _Reader:
    """Not a generator, so that one which is abandoned needs no closing."""

    __slots__ = ("_next", "_stream")

    def __init__(self, stream: EventStream) -> None:
        self._stream, self._next = stream, 0

    def __aiter__(self) -> "_Reader":
        return self

    async def __anext__(self) -> Event:
        stream, index = self._stream, self._next
        if index >= len(stream.events) and not await stream.beyond(index):
            raise StopAsyncIteration
        if index % 1000 == 999:
            await asyncio.sleep(0)  # a reader that is far behind must not hold the event loop
        self._next += 1
        return stream.events[index]
