"""Calls the caller's functions, so that a slow one stalls nothing else."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
from collections.abc import Callable
from typing import Any


async def invoke(function: Callable[..., Any], *arguments: Any, timeout: float | None = None) -> Any:
    """Await an async function, or run a plain one in a thread. Raises TimeoutError after `timeout`."""
    async with asyncio.timeout(timeout):
        if inspect.iscoroutinefunction(function):
            return await function(*arguments)
        answer = await asyncio.wrap_future(_in_thread(function, arguments))
        return await answer if inspect.isawaitable(answer) else answer


def being_cancelled() -> bool:
    """Whether a CancelledError is meant for this task, and did not just escape from the caller's code."""
    current = asyncio.current_task()
    return bool(current and current.cancelling())


def _in_thread(function: Callable[..., Any], arguments: tuple[Any, ...]) -> concurrent.futures.Future[Any]:
    # Not a pool: functions that never return would fill it, and keep the interpreter from exiting.
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            # An asyncio future cannot carry StopIteration, and would never finish.
            future.set_exception(RuntimeError(repr(error)) if isinstance(error, StopIteration) else error)
        except BaseException as error:
            future.set_exception(RuntimeError(repr(error)))

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future
