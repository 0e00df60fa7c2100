"""What a task has done so far, and whether it goes on."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from code_agent._runtime.event_log import EventStream
from code_agent._runtime.limits import Limits
from code_agent._runtime.logs import DebugLog
from code_agent._runtime.notices import Notice
from code_agent._runtime.plan import Plan
from code_agent._runtime.usage import Budget, Meter
from code_agent.errors import TaskError
from code_agent.events import ErrorEvent, Event
from code_agent.result import Denial, ToolCall
from code_agent.sessions.recorder import Recorder

T = TypeVar("T")


class TaskState:
    """The one object that all parts of a running task share. It knows none of them."""

    def __init__(
        self,
        task_id: str,
        plan: Plan,
        recorder: Recorder,
        on_stop: Callable[[], None],
        *,
        budget: Budget | None,
        parent: "TaskState | None",
    ) -> None:
        self.id, self.plan, self.recorder = task_id, plan, recorder
        self.meter: Meter = Meter(budget, parent.meter if parent else None)
        self.stream: EventStream = EventStream(task_id)
        self.limits: Limits = Limits(
            plan.options,
            self.meter,
            self.stream,
            self.stop,
            parent=parent.limits if parent else None,
            resumable=plan.repo_id is None,
        )
        self.log = DebugLog(task_id, plan.options, plan.conceal)
        self.tool_calls: list[ToolCall] = []
        self.denials: list[Denial] = []
        self.ended = threading.Event()
        """Set once the task starts nothing more."""
        self.error: TaskError | None = None
        self.cancelled: str | None = None
        """Why it was cancelled, if it was; empty if the caller did it."""
        self.started = time.monotonic()
        self.seconds_to_token: float | None = None
        self._on_stop = on_stop
        self._listeners: list[Callable[[Event | Notice], None]] = []
        self._side_work: set[asyncio.Task[None]] = set()
        recorder.on_error = self.stop
        if self.log.enabled:
            self.stream.observers.append(self.log.event)

    def stop(self, error: TaskError | None = None, *, reason: str = "") -> None:
        """Cancel the task, or fail it with `error`. The first cause stands."""
        if not self.ended.is_set():
            self.error, self.cancelled = error, None if error else reason
            self.ended.set()
        self._on_stop()

    def fail(self, error: BaseException) -> None:
        """Note why the task failed, unless a cause is known already."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if not isinstance(error, TaskError):
            self.log.debug("The task failed unexpectedly.", error=error)
            cause, error = error, TaskError("internal", f"{type(error).__name__}: {error}")
            error.__cause__ = cause
        self.error = self.error or error

    async def attempt(self, work: Awaitable[T]) -> T | None:
        """One step of the clean-up, which goes on whatever happens to it."""
        try:
            return await work
        except asyncio.CancelledError:
            self.cancelled = self.cancelled or ""  # by a closing event loop
        except Exception as error:
            self.fail(error)
        return None

    def beside(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start work that nothing waits for but the clean-up."""
        self._side_work.add(task := asyncio.create_task(work))
        task.add_done_callback(self._side_work.discard)
        return task

    async def side_work_ended(self) -> None:
        await self.attempt(asyncio.gather(*self._side_work))

    def listen(self, listener: Callable[[Event | Notice], None]) -> None:
        self._listeners.append(listener)
        self.stream.observers.append(listener)

    def notify(self, notice: Notice) -> None:
        for listener in self._listeners:
            listener(notice)

    def report(self, event: Event) -> None:
        """Publish an event, and keep it in the session."""
        self.stream.push(event)
        if event.parent_call_id is None or event.type == "diff":
            self.recorder.event(event)

    def warn(self, error: TaskError) -> None:
        """Report a fault that the task goes on after."""
        message = self.plan.conceal(error.message)
        self.stream.push(ErrorEvent(code=error.code, message=message, retryable=error.retryable))
