"""How one task runs, from its checked plan to its Result."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, suppress
from typing import Any

from code_agent import processes
from code_agent.adapter import Setup
from code_agent.dialogue import Dialogue
from code_agent.equipment import Equipment, equip
from code_agent.errors import TaskError
from code_agent.events import ErrorEvent, Event, MetricEvent, Outcome, StatusEvent
from code_agent.host import TaskHost
from code_agent.limits import Limits
from code_agent.link import Link, Site
from code_agent.meter import Meter
from code_agent.permissions.gate import Gate
from code_agent.permissions.sandbox import Sandbox
from code_agent.plan import Plan
from code_agent.result import Denial, Result, ToolCall
from code_agent.sessions.recorder import Recorder
from code_agent.setups import Setups
from code_agent.stream import EventStream
from code_agent.tools.output import Output
from code_agent.workspace.changes import Changes
from code_agent.workspace.reporter import Reporter
from code_agent.workspace.tracker import Tracker
from code_agent.workspace.turns import Turn

log = logging.getLogger("code_agent")


class Run:
    """The work behind a Task, and the state that its connections share.

    It waits in line, gathers its tools, has the `Dialogue`, and then tidies up, however that ended.
    """

    setups: Setups
    sandbox: Sandbox

    def __init__(self, task_id: str, plan: Plan, recorder: Recorder, equipment: Equipment) -> None:
        self.task_id, self.plan, self.recorder, self.equipment = task_id, plan, recorder, equipment
        self.stream = EventStream(task_id)
        self.meter = Meter()
        self.limits = Limits(plan.options, self.meter, self.stream, self.stop)
        self.gate = Gate(
            plan.policy,
            plan.options,
            plan.overrides,
            task_id=task_id,
            session_id=recorder.session_id,
            emit=self.stream.push,
        )
        self.output = Output(plan.shape, self.stop) if plan.shape else None
        self.dialogue = Dialogue(self)
        self.site: Site | None = None
        self.reporter: Reporter | None = None
        self.links: set[Link] = set()
        self.tool_calls: list[ToolCall] = []
        self.denials: list[Denial] = []
        self.tool_state: dict[str, Any] = {}
        self.tool_exits = AsyncExitStack()
        self.ended = threading.Event()
        self.error: TaskError | None = None
        self._turn = Turn(plan.policy.folders if plan.can_write else ())
        self._held = ExitStack()
        self._held.callback(self._turn.release)
        self._started = time.monotonic()
        self._seconds_to_token: float | None = None
        recorder.on_error = self.stop
        self._work = asyncio.create_task(self._converse())

    async def result(self) -> Result:
        """Wait for the work, clean up after it, and end the stream."""
        # Only a closing event loop cancels this. It cancels the work too, which must still be tidied up.
        while not self._work.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([self._work])
        self.ended.set()
        cancelled = self._work.cancelled() or bool(self._work.cancelling())
        if not self._work.cancelled() and (raised := self._work.exception()) and not cancelled:
            self._fail(raised)
        with self._held:
            changes = await self._tidy(completed=not (cancelled or self.error))
        return self._conclude("failed" if self.error else "cancelled" if cancelled else "completed", changes)

    def stop(self, error: TaskError | None = None) -> None:
        """Cancel the task, or fail it with `error`. The first reason stands."""
        if not self._work.done() and not self._work.cancelling():
            self.error = error
            self.ended.set()
            self._work.cancel()
            for link in self.links:
                link.abort()  # now, before the vendor can send one more request

    def settle(self, site: Site) -> None:
        """Take the folders that the first connection has, and start the baseline beside it."""
        self.site, policy = site, self.plan.policy
        policy.scratch = site.scratch
        self.sandbox = self.setups.sandbox(site)
        if self.plan.can_write:
            tracker = Tracker(policy.folders[0], unreadable=policy.unreadable, storage=site.folder)
            self.reporter = Reporter(tracker, self.conceal)

    async def aside(self, setup: Setup, prompt: str, call_id: str) -> str:
        """One turn on a further connection of the current adapter. Returns its last message."""
        assert self.site
        host = TaskHost(self, setup.tools, call_id)
        self.links.add(link := Link(self.dialogue.leg.adapter, setup, self.site))
        link.attach(host)
        try:
            await link.turn([prompt])
        finally:
            try:
                await link.close()
            finally:
                host.close()
            self.links.discard(link)
        return host.text

    def report(self, event: Event) -> None:
        """Publish an event, and keep it in the session."""
        self.stream.push(event)
        if event.parent_call_id is None or event.type == "diff":
            self.recorder.event(event)

    def warn(self, error: TaskError) -> None:
        """Report a fault that the task goes on after."""
        self.stream.push(
            ErrorEvent(code=error.code, message=self.conceal(error.message), retryable=error.retryable)
        )

    def inside(self) -> AbstractContextManager[None]:
        """Marks the caller's code as running on this task's behalf, so that it cannot wait for it."""
        return self._turn.inside()

    def conceal(self, text: str) -> str:
        """The text without any model's key, and safe to encode."""
        for key in self.plan.keys:
            text = text.replace(key, "[key]")
        return text if text.isascii() else text.encode(errors="replace").decode()

    def note_token(self) -> None:
        if self._seconds_to_token is None:
            self._seconds_to_token = time.monotonic() - self._started

    async def _converse(self) -> None:
        await self._wait_in_line()
        self._started = time.monotonic()
        self.stream.push(StatusEvent(phase="starting"))
        with self.limits.running():
            self.setups = await equip(self.plan, self.equipment, self.tool_exits, self)
            await self.dialogue.have()

    async def _wait_in_line(self) -> None:
        # The folder first: a task that held a slot while it waited could starve the one that it waits for.
        if queued := not self._turn.ready:
            self.stream.push(StatusEvent(phase="queued", detail="another task can write to this folder"))
            await self._turn.wait()
        if not self._turn.nested:
            slot = self._held.enter_context(self.equipment.slots.take())
            if not slot.done():
                if not queued:
                    self.stream.push(StatusEvent(phase="queued", detail="max_concurrency tasks are running"))
                await asyncio.wrap_future(slot)

    async def _tidy(self, *, completed: bool) -> Changes:
        """Each step is tried, whatever happened to the one before."""
        changes = Changes()
        kept = self.dialogue.end(completed=completed)
        for link in self.links - {kept}:
            await self._attempt(link.close())
        self.dialogue.close_host()
        await self._attempt(self.tool_exits.aclose())
        if self.site:
            if self.sandbox.unconfined:
                await self._attempt(asyncio.to_thread(processes.kill_strays, self.site.marker))
            self.sandbox.leave()
        if self.reporter:
            changes = await self._attempt(self.reporter.close(self.report)) or changes
        if changes.patch:
            self.recorder.patch(changes.patch, self.plan.policy.folders[0])
        await self._attempt(self.dialogue.save())
        await self._attempt(self.recorder.aclose())
        if kept:
            self.equipment.spares.put(kept, after=self.task_id)
        elif self.site:
            await self._attempt(self.site.remove())
        if self.meter.steps:
            await self._attempt(self.meter.ready())
            self.stream.flush()
        return changes

    async def _attempt(self, work: Awaitable[Any]) -> Any:
        try:
            return await work
        except (Exception, asyncio.CancelledError) as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if not isinstance(error, TaskError):
            log.debug("The task %s failed unexpectedly.", self.task_id, exc_info=error)
            cause, error = error, TaskError("internal", f"{type(error).__name__}: {error}")
            error.__cause__ = cause
        self.error = self.error or error

    def _conclude(self, status: Outcome, changes: Changes) -> Result:
        error, push = self.error, self.stream.push
        duration = time.monotonic() - self._started
        if error:
            if (message := self.conceal(error.message)) != error.message:
                error = TaskError(error.code, message)
            self.warn(error)
        if self._seconds_to_token is not None:
            push(MetricEvent(name="time_to_first_token", value=self._seconds_to_token, unit="s"))
        push(MetricEvent(name="duration", value=duration, unit="s"))
        push(StatusEvent(phase=status))
        self.stream.close()
        plans = (event for event in reversed(self.stream.events) if event.type == "todo")
        return Result(
            task_id=self.task_id,
            session_id=self.recorder.session_id,
            adapter=self.dialogue.leg.adapter.name,
            repo_path=self.plan.policy.folders[0],
            status=status,
            text=self.dialogue.text,
            output=self.output.value if self.output and status == "completed" else None,
            error=error,
            patch=changes.patch,
            files=changes.files,
            tool_calls=self.tool_calls,
            denials=self.denials,
            todos=next((event.todos for event in plans if event.parent_call_id is None), []),
            usage=self.meter.usage(),
            duration_s=duration,
        )
