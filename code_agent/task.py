"""The caller's handle on a running or finished task."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from code_agent.callbacks import being_cancelled, invoke
from code_agent.errors import CodeAgentError, ConfigError
from code_agent.events import Event, Phase
from code_agent.loops import on_loop
from code_agent.prompts import parts_of
from code_agent.result import Result
from code_agent.stream import EventStream

if TYPE_CHECKING:
    from code_agent.run import Run

log = logging.getLogger("code_agent")

_delivering: ContextVar[str] = ContextVar("delivering", default="")
"""Inside `on_event`, the id of its task."""


class Task:
    """It runs whether or not anyone reads its stream. `task_id, stream = task` unpacks it."""

    def __init__(self, run: "Run", on_finish: Callable[["Task", Result], None]) -> None:
        self.id: str = run.task_id
        self.session_id: str = run.recorder.session_id
        self.workspace = run.plan.policy.folders[0]
        """Where it works: `repo_path`, or a private copy that is deleted when it ends."""
        self.stream: EventStream = run.stream
        self._run: Run | None = run
        self._prompted = False
        """Once it has ended, whether it got as far as adding a prompt to its session."""
        self._follow(self._finish(run, on_finish), run.plan.options.on_event)

    def _follow(self, work: Coroutine[Any, Any, Result], listener: Callable[[Event], Any] | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._result = asyncio.create_task(work)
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
        if (run := self._run) and asyncio.current_task() in run.callers:
            raise CodeAgentError("A tool or callback cannot wait for its own task, which is waiting for it.")
        if unfinished := self._unfinished():
            _, pending = await on_loop(self._loop, asyncio.wait(unfinished, timeout=timeout))
            if pending:
                raise TimeoutError(f"The task {self.id} did not end within {timeout} s; it goes on.")
        return self._result.result()

    async def cancel(self) -> Result:
        """Stop the task, and return once its processes are gone. A finished task keeps its Result."""
        if self._unfinished():
            await on_loop(self._loop, self._cancel())
        return self._result.result()

    async def send(self, text: str) -> None:
        """Steer the task: the model gets the text at its next request. Raises if the task has ended."""
        if not isinstance(text, str):
            raise ConfigError("send takes text.")
        if (run := self._run) is None:
            raise CodeAgentError("The task has ended; resume its session to say more.")
        await on_loop(self._loop, run.dialogue.send(str(parts_of(text)[0])))

    def _unfinished(self) -> list[asyncio.Task[Any]]:
        """What a caller has to wait for. `on_event` cannot wait for itself."""
        listening = None if _delivering.get() == self.id else self._listening
        return [each for each in (self._result, listening) if each and not each.done()]

    async def _wait_or_cancel(self) -> Result:
        try:
            return await self.wait()
        except asyncio.CancelledError:
            await self.cancel()
            raise

    def _stop(self) -> None:
        """Start to cancel it. Call this on its own loop."""
        if self._run:
            self._run.stop()

    async def _cancel(self) -> None:
        self._stop()
        await asyncio.wait([self._result])
        for listening in self._unfinished():
            await asyncio.wait([listening], timeout=1)
            listening.cancel()  # a callback that hangs must not make the task uncancellable

    async def _finish(self, run: "Run", on_finish: Callable[["Task", Result], None]) -> Result:
        result = await run.result()
        self._run, self._prompted = None, run.dialogue.prompted
        on_finish(self, result)
        return result

    async def _deliver(self, listener: Callable[[Event], Any]) -> None:
        _delivering.set(self.id)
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
            except (Exception, asyncio.CancelledError) as error:
                if isinstance(error, asyncio.CancelledError) and being_cancelled():
                    raise
                log.exception("on_event raised; the task goes on.")
