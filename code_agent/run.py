"""How one task runs, from its checked plan to its Result."""

import asyncio
import os
import threading
import time
import traceback
from collections.abc import Awaitable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from typing import Any

from code_agent import processes
from code_agent.adapter import Setup
from code_agent.dialogue import Dialogue
from code_agent.equipment import Equipment, equip
from code_agent.errors import TaskError
from code_agent.events import ErrorEvent, Event, MetricEvent, Outcome, StatusEvent
from code_agent.host import TaskHost
from code_agent.isolation import run_check, take_copy
from code_agent.limits import Limits
from code_agent.link import Link, Site
from code_agent.logs import TaskLog
from code_agent.meter import Meter
from code_agent.permissions.autorun import AGENT_FOLDERS, SERVER_LIST
from code_agent.permissions.gate import Gate
from code_agent.permissions.sandbox import Sandbox
from code_agent.plan import Plan
from code_agent.result import Check, Delivery, Denial, Result, ToolCall
from code_agent.sessions.catalog import Sessions
from code_agent.sessions.changes import change_log
from code_agent.sessions.recorder import Recorder
from code_agent.setups import Setups
from code_agent.stream import EventStream
from code_agent.tools.output import Output
from code_agent.tracing import start_trace
from code_agent.workspace.changes import Changes
from code_agent.workspace.record import ChangeLog, Record
from code_agent.workspace.reporter import Reporter
from code_agent.workspace.scopes import Scope
from code_agent.workspace.shortfall import shortfall
from code_agent.workspace.tracker import Tracker
from code_agent.workspace.turns import Turn
from code_agent.workspace.worktree import Worktree


class Run:
    """The work behind a Task, and the state that its connections share.

    It waits in line, gathers its tools, has the `Dialogue`, and then tidies up, however that ended.
    """

    setups: Setups
    sandbox: Sandbox
    sessions: Sessions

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
            said=lambda: self.dialogue.said(),
        )
        self.output = Output(plan.shape, self.stop) if plan.shape else None
        self.dialogue = Dialogue(self)
        self.site: Site | None = None
        self.reporter: Reporter | None = None
        self.left_behind: list[Reporter] = []
        """While the task is in a worktree, that of the folder in which its MCP servers still work."""
        self.links: set[Link] = set()
        self.tool_calls: list[ToolCall] = []
        self.denials: list[Denial] = []
        self.team: dict[str, Result] = {}
        self.tool_state: dict[str, Any] = {}
        self.tool_exits = AsyncExitStack()
        self.callers: set[asyncio.Task[Any] | None] = set()
        """The asyncio tasks that are in the caller's code on this task's behalf."""
        self.afterwards: set[asyncio.Task[None]] = set()
        """They take in what background commands did."""
        self.ended = threading.Event()
        self.error: TaskError | None = None
        self.worktree = Worktree(plan.mirror, plan.options.include_ignored) if plan.mirror else None
        self._changes: ChangeLog | None = None
        self._record: Record | None = None
        self._check: Check | None = None
        self._checking: asyncio.Task[Check] | None = None
        self._stopped = False
        self._turn = Turn(plan.policy.claimed if plan.can_write and not plan.mirror else ())
        self._held = ExitStack()
        self._held.callback(self._turn.release)
        self._started = time.monotonic()
        self._cut_short = False
        self._seconds_to_token: float | None = None
        recorder.on_error = self.stop
        self.log = TaskLog(task_id, plan.options, self.conceal)
        self.trace = start_trace(self)
        self.stream.observers += [each.event for each in (self.log.enabled and self.log, self.trace) if each]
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
            if self.worktree:
                cancelled = await self._leave_the_copy(self.worktree, changes, cancelled=cancelled)
        cancelled |= self._cut_short
        result = self._conclude(
            "failed" if self.error else "cancelled" if cancelled else "completed", changes
        )
        self.log.debug(
            "Task %s after %.2f s: %d files changed, %s.",
            result.status,
            result.duration_s,
            len(result.files),
            result.usage,
        )
        if self.trace:
            self.trace.end(result)
        return result

    def stop(self, error: TaskError | None = None) -> None:
        """Cancel the task, or fail it with `error`. The first reason stands."""
        self._stopped = True
        if self._checking and not self._checking.cancelling():
            self._checking.cancel()
        if not self._work.done() and not self._work.cancelling():
            self.error = error
            self.ended.set()
            self._work.cancel()
            for link in self.links:
                link.abort()  # now, before the vendor can send one more request

    def settle(self, site: Site) -> None:
        """Take the folders that the first connection has."""
        self.site, policy = site, self.plan.policy
        policy.scratch = site.scratch
        self.sandbox = self.setups.sandbox(site)
        if self.plan.can_write:
            self._changes = change_log(self.sessions.store)
            self._record = self._changes.new(self.plan.repo_path, self.recorder.session_id, self.task_id)
            tracker = Tracker(
                policy.folders[0],
                unreadable=policy.is_secret,
                keys=self.plan.keys,
                storage=site.folder,
                private=[*policy.stores, processes.temp_root()],
                record=self._record if self._in_place else None,
            )
            self.reporter = self._make_reporter(tracker)

    @property
    def _in_place(self) -> bool:
        return not (self.worktree or self.plan.policy.virtual)

    def _make_reporter(self, tracker: Tracker) -> Reporter:
        if self.plan.policy.mounts and self.site:
            from code_agent.backends.tracking import BackendTracker

            return Reporter(
                BackendTracker(self.plan.policy, tracker, self.site.folder), self.report, alone=False
            )
        return Reporter(tracker, self.report, alone=self.worktree is not None)

    async def before_connecting(self) -> None:
        self.meter.ready()  # the prices load while this process waits for the vendor
        own = (self.plan.policy.folders[0] / name for name in (*AGENT_FOLDERS, SERVER_LIST))
        if self.reporter and self.plan.options.trust_repo and any(map(os.path.lexists, own)):
            await self.reporter.before_write(Scope())  # the vendor runs the repo's hooks, at any time

    async def aside(self, setup: Setup, prompt: str, call_id: str) -> str:
        """One turn on a further connection of the current adapter. Returns its last message."""
        assert self.site
        host = TaskHost(self, setup.tools, call_id)
        if self.trace:
            self.trace.sub_agent(call_id)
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

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Marks the caller's code as running on this task's behalf, so that it cannot wait for it."""
        self.callers.add(current := asyncio.current_task())
        try:
            with self._turn.inside():
                yield
        finally:
            self.callers.discard(current)

    def conceal(self, text: str) -> str:
        return self.plan.conceal(text)

    async def close_sandbox(self, sandbox: Sandbox) -> None:
        if note := await asyncio.to_thread(sandbox.close):
            self.warn(TaskError("bad_request", note))

    def note_token(self) -> None:
        if self._seconds_to_token is None:
            self._seconds_to_token = time.monotonic() - self._started

    def begin(self) -> None:
        """Note that the wait in line is over."""
        self._started = time.monotonic()
        self.stream.push(StatusEvent(phase="starting"))

    async def _converse(self) -> None:
        leg, policy = self.dialogue.leg, self.plan.policy
        self.log.debug(
            "Task starts on %s (%s) in %s, %s mode, session %s, credentials from %s.",
            *(leg.adapter.name, leg.options.model or "its default model", policy.folders[0], policy.mode),
            *(self.recorder.session_id, leg.credentials.source),
        )
        if self.worktree:
            await take_copy(self, self._held, nested=self._turn.nested)
        else:
            await self._wait_in_line()
            self.begin()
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
        await self._attempt(self.log.aclose())
        await self._attempt(self.tool_exits.aclose())
        await self._attempt(asyncio.gather(*self.afterwards))
        if self.site:
            if self.sandbox.unconfined:
                await self._attempt(asyncio.to_thread(processes.kill_strays, self.site.marker))
            await self._attempt(self.close_sandbox(self.sandbox))
        if self.reporter:
            changes = await self._attempt(self.reporter.close(self._fail)) or Changes(known=False)
        if changes.patch and (mirror := self.plan.mirror):
            changes = await asyncio.to_thread(mirror.homeward, changes)
        await self._attempt(self._keep(changes))
        await self._attempt(self.dialogue.save())
        await self._attempt(self.recorder.aclose())
        if kept and not self._cut_short:
            self.equipment.spares.put(kept, after=self.task_id)
        elif self.site and not self.worktree:
            if kept:
                await self._attempt(kept.close())
            await self._attempt(self.site.remove())
        if self.meter.steps:
            await self._attempt(self.meter.ready())
            self.stream.flush()
        return changes

    async def _keep(self, changes: Changes) -> None:
        """Put the net change in the session and the record, and tell the caller what they lack."""
        isolated, patch = self.worktree is not None, changes.public
        if changes.restore:
            patch, folder = changes.restore.for_session(self.plan.repo_path, patch)
            self.recorder.backend_patch(patch, folder)
        else:
            self.recorder.patch(
                patch, None if isolated else self.plan.repo_path, lacks=changes.lacks, known=changes.known
            )
        if patch:
            await self._attempt(self._report_shortfall(patch))
        if (
            (record := self._record)
            and (self._in_place or isolated)
            and (record.state or changes != Changes())
        ):
            await asyncio.to_thread(record.close, changes, isolated=isolated)

    async def _report_shortfall(self, patch: bytes) -> None:
        if error := await asyncio.to_thread(shortfall, patch, self.plan.mirror):
            (self._fail if self.worktree else self.warn)(error)  # in place, the work is on disk

    async def _leave_the_copy(self, worktree: Worktree, changes: Changes, *, cancelled: bool) -> bool:
        """Run the check, now that the patch is made, and delete the copy. Whether the task was cancelled."""
        if self.plan.options.check and self.site and not cancelled and (changes.patch or not self.error):
            self._checking = asyncio.create_task(run_check(self))
            if self._stopped and not self.error:
                self._checking.cancel()
            try:
                self._check = await self._checking
            except asyncio.CancelledError:
                cancelled = True
            except Exception as error:
                self._fail(error)
        if self.site:
            await self._attempt(self.site.remove())
        await self._attempt(worktree.remove())
        return cancelled

    async def _attempt(self, work: Awaitable[Any]) -> Any:
        try:
            return await work
        except asyncio.CancelledError:
            self._cut_short = True  # by a closing event loop
        except Exception as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if not isinstance(error, TaskError):
            self.log.debug("The task failed unexpectedly.", error=error)
            cause, error = error, TaskError("internal", f"{type(error).__name__}: {error}")
            error.__cause__ = cause
        self.error = self.error or error

    def _public(self, error: TaskError) -> TaskError:
        """A copy for the Result. The original's frames and causes hold the keys, and all of this run."""
        copy = TaskError(error.code, self.conceal(error.message))
        if error.code == "internal" and error.__cause__:
            copy.add_note(self.conceal("".join(traceback.format_exception(error.__cause__))))
        return copy

    def _conclude(self, status: Outcome, changes: Changes) -> Result:
        error, push = self._public(self.error) if self.error else None, self.stream.push
        duration = time.monotonic() - self._started
        if error:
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
            repo_path=self.plan.repo_path,
            status=status,
            text=self.dialogue.text,
            output=self.output.value if self.output and status == "completed" else None,
            error=error,
            patch=changes.public,
            files=changes.files,
            change="known" if changes.known else "unknown",
            outside_patch=changes.outside_patch,
            unrestorable=changes.unrestorable,
            tool_calls=self.tool_calls,
            denials=self.denials,
            todos=next((event.todos for event in plans if event.parent_call_id is None), []),
            usage=self.meter.usage(),
            duration_s=duration,
            check=self._check,
            team=self.team,
            _isolated=self.worktree is not None,
            _delivery=Delivery(self.sessions, self.worktree is None, changes, self._changes),
        )
