"""The caller's handle on a running or finished task."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

from code_agent._runtime.event_log import EventStream as EventStream
from code_agent._runtime.usage import price
from code_agent._system.callbacks import being_cancelled, invoke
from code_agent._system.loops import on_loop, shielded
from code_agent.errors import CodeAgentError, ConfigError
from code_agent.events import Event, Phase
from code_agent.prompts import parts_of
from code_agent.result import Result, Usage

if TYPE_CHECKING:
    from code_agent._runtime.plan import Candidate
    from code_agent._runtime.run import Run
    from code_agent.adapter import Step

log = logging.getLogger("code_agent")

_delivering: ContextVar[str] = ContextVar("delivering", default="")
"""Inside `on_event`, the id of its task."""


class TaskDetails:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self.options = run.state.plan.options
        """Merged over all levels."""
        self.steps = run.state.meter.steps
        """Each model request, as it was billed."""

    @property
    def tools(self) -> list[str]:
        """Those that the model is offered; none before the task has started."""
        return [tool.name for tool in self._run.tools.values()]

    @property
    def candidate(self) -> "Candidate":
        """The adapter that has the task now, with its own options and credentials."""
        return self._run.candidate

    @property
    def failed_over(self) -> bool:
        return self.candidate is not self._run.state.plan.candidates[0]

    def cost(self, steps: "Sequence[Step]") -> float | None:
        """The list price of these requests in dollars; None if that of any is unknown."""
        costs = [price(step) for step in steps]
        return None if None in costs else sum(filter(None, costs))


class Task:
    """It runs whether or not anyone reads its stream. Leaving `async with task` cancels it.

    `task_id, stream = task` unpacks it.
    """

    def __init__(self, run: "Run", on_finish: Callable[["Task", Result], None]) -> None:
        self.id: str = run.state.id
        self.session_id: str = run.state.recorder.session_id
        self.workspace = run.workspace.root
        """Where it works: `repo_path`, or a private copy that is deleted when it ends."""
        self.stream: EventStream = run.state.stream
        self._run: Run | None = run
        self._prompted = False
        """Once it has ended, whether it got as far as adding a prompt to its session."""
        self._follow(self._finish(run, on_finish), run.state.plan.options.on_event)

    def _follow(self, work: Coroutine[Any, Any, Result], listener: Callable[[Event], Any] | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._result = asyncio.create_task(work)
        self._listening = asyncio.create_task(self._deliver(listener)) if listener else None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.id, self.stream))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.cancel()

    def __repr__(self) -> str:
        return f"<Task {self.id} {self.status}>"

    @property
    def status(self) -> Phase:
        """The latest phase."""
        return self.stream.phase

    @property
    def usage(self) -> Usage:
        """So far."""
        return self._run.state.meter.usage() if self._run else self._result.result().usage

    def details(self) -> "TaskDetails":
        """What no event tells. Ask while it runs; the answer stays up to date, also after the end."""
        if self._run is None:
            raise CodeAgentError("The task has ended, or runs on a fleet.")
        return TaskDetails(self._run)

    async def wait(self, timeout: float | None = None) -> Result:
        """The Result, once `on_event` has seen every event. On TimeoutError the task goes on."""
        if (run := self._run) and run.is_inside():
            raise CodeAgentError("A tool or callback cannot wait for its own task, which is waiting for it.")
        if unfinished := self._unfinished():
            _, pending = await on_loop(self._loop, asyncio.wait(unfinished, timeout=timeout))
            if pending:
                raise TimeoutError(f"The task {self.id} did not end within {timeout} s; it goes on.")
        return self._result.result()

    async def cancel(self) -> Result:
        """Stop the task, and return once its processes are gone. A finished task keeps its Result."""
        if self._unfinished():
            with shielded():
                await on_loop(self._loop, self._cancel())
        return self._result.result()

    async def send(self, text: str) -> None:
        """Steer the task: the model gets the text at its next request. Raises if the task has ended."""
        if not isinstance(text, str):
            raise ConfigError("send takes text.")
        if (run := self._run) is None:
            raise CodeAgentError("The task has ended; resume its session to say more.")
        await on_loop(self._loop, run.turns.send(str(parts_of(text)[0])))

    def _unfinished(self) -> list[asyncio.Task[Any]]:
        """What a caller has to wait for. `on_event` cannot wait for itself."""
        listening = None if _delivering.get() == self.id else self._listening
        return [each for each in (self._result, listening) if each and not each.done()]

    async def wait_or_cancel(self) -> Result:
        """As `wait`, but cancelling this cancels the task, and returns once its processes are gone."""
        try:
            return await self.wait()
        except asyncio.CancelledError:
            await self.cancel()
            raise

    def stop(self) -> None:
        """Start to cancel it, without waiting. Call this on its own event loop."""
        if self._run:
            self._run.state.stop()

    async def _cancel(self) -> None:
        self.stop()
        await asyncio.wait([self._result])
        for listening in self._unfinished():
            await asyncio.wait([listening], timeout=1)
            listening.cancel()  # a callback that hangs must not make the task uncancellable

    async def _finish(self, run: "Run", on_finish: Callable[["Task", Result], None]) -> Result:
        result = await run.result()
        self._run, self._prompted = None, run.turns.prompted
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
