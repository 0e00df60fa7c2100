"""Runs blocking calls off the event loop, strictly in order."""

import asyncio
import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class SerialThread:
    """A daemon thread that exists only while it has work, and for `linger_s` more; then `rest` is called.

    Not an executor: its threads keep the interpreter alive, and asyncio shuts the default one down.
    """

    _owner: int
    _alive: bool

    def __init__(self, linger_s: float = 0.0, rest: Callable[[], None] = lambda: None) -> None:
        self._linger_s, self._rest = linger_s, rest
        self._reset()

    def run(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """The call is made even if whoever waits for it is cancelled."""
        if self._owner != os.getpid():
            self._reset()
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        with self._wake:
            if not self._alive:
                threading.Thread(target=self._serve, name="code-agent-sessions", daemon=True).start()
                self._alive = True
            self._jobs.append((future, partial(contextvars.copy_context().run, function, *arguments)))
            self._wake.notify()
        return asyncio.wrap_future(future)

    def _reset(self) -> None:
        self._wake = threading.Condition()
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._alive, self._owner = False, os.getpid()

    def _serve(self) -> None:
        while True:
            while self._wait():
                _settle(*self._jobs.popleft())
            self._rest()
            with self._wake:
                if not self._jobs:
                    self._alive = False
                    return

    def _wait(self) -> bool:
        with self._wake:
            return self._wake.wait_for(lambda: bool(self._jobs), self._linger_s)


def _settle(future: Future[Any], call: Callable[[], Any]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:
        # An asyncio future cannot carry StopIteration, and would never finish.
        carried = isinstance(error, Exception) and not isinstance(error, StopIteration)
        future.set_exception(error if carried else RuntimeError(repr(error)))
