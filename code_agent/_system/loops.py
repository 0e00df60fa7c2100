"""Lets plain threads, and other event loops, use work that lives on one event loop."""

import asyncio
import concurrent.futures
import os
import sys
import threading
from collections.abc import Coroutine
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

T = TypeVar("T")

_background: dict[int, asyncio.AbstractEventLoop] = {}
_lock = threading.Lock()


async def on_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Await the work on the loop that it belongs to."""
    if loop is asyncio.get_running_loop():
        return await work
    if not loop.is_running():
        work.close()
        raise RuntimeError("The task's event loop is not running; use the task on that loop.")
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


def block_on(work: Coroutine[Any, Any, T]) -> T:
    """Run the work and wait for it. Ctrl-C cancels it, and waits until it has cleaned up.

    All such work shares one event loop in a background thread, so a vendor's server serves many calls.
    """
    with _lock:
        if (loop := _background.get(os.getpid())) is None:
            loop = _background[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="code-agent", daemon=True).start()
    if asyncio._get_running_loop() is loop:
        work.close()
        raise RuntimeError("This would wait for its own event loop; in an async callback, await the task.")
    over = threading.Event()

    async def watched() -> T:
        try:
            return await work
        finally:
            over.set()

    future: concurrent.futures.Future[T] = asyncio.run_coroutine_threadsafe(watched(), loop)
    try:
        return future.result()
    finally:
        if future.cancel():
            over.wait(10)


def shielded() -> AbstractContextManager[object]:
    """An anyio cancel scope cancels every await inside it, so a clean-up there must be shielded from it."""
    scope = getattr(sys.modules.get("anyio"), "CancelScope", None)  # with no import, there is no scope
    return scope(shield=True) if scope else nullcontext()
