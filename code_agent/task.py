"""The caller's handle on a running or finished task."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from code_agent.callbacks import invoke
from code_agent.errors import CodeAgentError, ConfigError
from code_agent.events import Event, Phase
from code_agent.loops import on_loop
from code_agent.prompts import parts_of
from code_agent.result import Result
from code_agent.stream import EventStream

if TYPE_CHECKING:
    from code_agent.run import Run

log = logging.getLogger("code_agent")

_delivering: ContextVar["Task | None"] = ContextVar("delivering", default=None)


class Task:
    """It runs whether or not anyone reads its stream. `task_id, stream = task` unpacks it."""

    def __init__(self, run: "Run", on_finish: Callable[["Task", Result], None]) -> None:
        self.id: str = run.task_id
        self.session_id: str = run.recorder.session_id
        self.stream: EventStream = run.stream
        self._run: Run | None = run
        self._loop = asyncio.get_running_loop()
        self._result = asyncio.create_task(self._finish(run, on_finish))
        listener = run.plan.options.on_event
        self._listening = asyncio.create_task(self._deliver(listener)) if listener else None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.id, self.stream))

    def __repr__(self) -> str:
        return f"<Task {self.id} {self.status}>"

    @property
    def status(self) -> Phase:
        """The latest phase."""
        return self.stream.phase

    async def wait(self, timeout: float | None = None) -> Result:
        """The Result, once `on_event` has seen every event. On TimeoutError the task goes on."""
        waiting: list[asyncio.Task[Any]] = [self._result]
        if self._listening and _delivering.get() is not self:
            waiting.append(self._listening)
        if not all(each.done() for each in waiting):
            _, pending = await on_loop(self._loop, asyncio.wait(waiting, timeout=timeout))
            if pending:
                raise TimeoutError(f"The task {self.id} did not end within {timeout} s; it goes on.")
        return self._result.result()

    async def cancel(self) -> Result:
        """Stop the task, and return once its processes are gone. A finished task keeps its Result."""
        if not self._loop.is_closed():
            await on_loop(self._loop, self._cancel())
        return self._result.result()

    async def send(self, text: str) -> None:
        """Steer the task: the model gets the text at its next request. Raises if the task has ended."""
        if not isinstance(text, str):
            raise ConfigError("send takes text.")
        if self._run is None:
            raise CodeAgentError("The task has ended; resume its session to say more.")
        await on_loop(self._loop, self._run.dialogue.send(str(parts_of(text)[0])))

    async def _wait_or_cancel(self) -> Result:
        try:
            return await self.wait()
        except asyncio.CancelledError:
            await self.cancel()
            raise

    async def _cancel(self) -> None:
        if self._run:
            self._run.stop()
        await asyncio.wait([self._result])
        if self._listening and _delivering.get() is not self:
            await asyncio.wait([self._listening], timeout=1)
            self._listening.cancel()  # a callback that hangs must not make the task uncancellable

    async def _finish(self, run: "Run", on_finish: Callable[["Task", Result], None]) -> Result:
        result = await run.result()
        self._run = None
        on_finish(self, result)
        return result

    async def _deliver(self, listener: Callable[[Event], Any]) -> None:
        _delivering.set(self)
        seen = 0

        def tell(events: Sequence[Event]) -> Any:
            """Many events for one thread hop; it stops at an answer that has to be awaited."""
            nonlocal seen
            for event in events:
                seen += 1
                if inspect.isawaitable(answer := listener(event)):
                    return answer
            return None

        is_async = inspect.iscoroutinefunction(listener)
        while await self.stream.beyond(seen):
            try:
                if is_async:
                    await tell(self.stream.events[seen : seen + 1])
                    if seen % 1000 == 0:
                        await asyncio.sleep(0)
                else:
                    await invoke(tell, self.stream.events[seen : seen + 1000])
            except Exception:
                log.exception("on_event raised; the task goes on.")
