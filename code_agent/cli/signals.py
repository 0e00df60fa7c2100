"""What Ctrl-C, SIGTERM and SIGHUP do while a command is at work."""

import os
import signal
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from code_agent.cli import exits


def _signals() -> list[signal.Signals]:
    """A closed terminal stops the work too, unless the program was started with `nohup`."""
    hung_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hung_up]


@contextmanager
def stopped_by_signals(stop: Callable[[], Coroutine[Any, Any, object]]) -> Iterator[None]:
    import asyncio  # too slow for --help

    loop = asyncio.get_running_loop()
    first: list[tuple[float, asyncio.Task[object]]] = []

    def interrupt() -> None:
        if not first:
            first.append((time.monotonic(), loop.create_task(stop())))
        # A wrapper such as `timeout` delivers one signal twice. A later one means "now"; the lifeline tidies.
        elif time.monotonic() - first[0][0] > 1:
            os._exit(exits.INTERRUPTED)

    signals = _signals()
    for each in signals:
        loop.add_signal_handler(each, interrupt)
    try:
        yield
    finally:
        for each in signals:
            loop.remove_signal_handler(each)
            signal.signal(each, signal.default_int_handler)


@contextmanager
def unstoppable() -> Iterator[None]:
    """For apply and undo. Stopped, they would still move the files, but the session would not know."""
    before = {each: signal.signal(each, signal.SIG_IGN) for each in _signals()}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
