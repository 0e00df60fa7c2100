"""How one task runs, from its checked plan to its Result."""

import asyncio
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Awaitable
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, suppress
from pathlib import Path
from typing import Any

from code_agent import processes
from code_agent.adapter import Setup
from code_agent.errors import TaskError
from code_agent.events import ErrorEvent, MetricEvent, Outcome, StatusEvent
from code_agent.host import TaskHost
from code_agent.instructions import repo_instructions
from code_agent.meter import Meter
from code_agent.options import Replace
from code_agent.permissions.gate import Gate
from code_agent.permissions.protected import MIN_KEY_LENGTH, inherited_variables
from code_agent.permissions.sandbox import Sandbox
from code_agent.plan import Plan
from code_agent.result import Denial, Result, ToolCall
from code_agent.slots import Slots, in_use
from code_agent.stream import EventStream
from code_agent.workspace.changes import Changes
from code_agent.workspace.reporter import Reporter
from code_agent.workspace.tracker import Tracker
from code_agent.workspace.turns import Turn

log = logging.getLogger("code_agent")


class Run:
    """The work behind a Task, and the state that its connections share."""

    sandbox: Sandbox

    def __init__(self, plan: Plan, slots: Slots, task_id: str, session_id: str) -> None:
        self.plan, self.task_id, self.session_id = plan, task_id, session_id
        self.stream = EventStream(task_id)
        self.meter = Meter()
        self.gate = Gate(
            plan.policy,
            plan.options,
            plan.overrides,
            task_id=task_id,
            session_id=session_id,
            emit=self.stream.push,
        )
        self.reporter: Reporter | None = None
        self.tool_calls: list[ToolCall] = []
        self.denials: list[Denial] = []
        self.tool_state: dict[str, Any] = {}
        self.tool_exits = AsyncExitStack()
        self.ended = threading.Event()
        self._host = TaskHost(self, plan.tools)
        self._slots = slots
        self._turn = Turn(plan.policy.folders if plan.can_write else ())
        self._held = ExitStack()
        self._held.callback(self._turn.release)
        self._folder: Path | None = None
        self._started = time.monotonic()
        self._seconds_to_token: float | None = None
        self._error: TaskError | None = None
        self._work = asyncio.create_task(self._converse())

    async def result(self) -> Result:
        """Wait for the work, clean up after it, and end the stream."""
        # Only a closing event loop cancels this. It cancels the work too, which must still be tidied up.
        while not self._work.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([self._work])
        return await self._tidy()

    def stop(self, error: TaskError | None = None) -> None:
        """Cancel the task, or fail it with `error`. The first reason stands."""
        if not self._work.done() and not self._work.cancelling():
            self._error = error
            self.ended.set()
            self._work.cancel()

    def inside(self) -> AbstractContextManager[None]:
        """Marks the caller's code as running on this task's behalf, so that it cannot wait for it."""
        return self._turn.inside()

    def conceal(self, text: str) -> str:
        """The text without the model's key, and safe to encode."""
        key = self.plan.credentials.api_key
        text = text if text.isascii() else text.encode(errors="replace").decode()
        return text.replace(key, "[key]") if key and len(key) >= MIN_KEY_LENGTH else text

    def note_token(self) -> None:
        if self._seconds_to_token is None:
            self._seconds_to_token = time.monotonic() - self._started

    async def _converse(self) -> None:
        plan = self.plan
        await self._wait_in_line()
        self._started = time.monotonic()
        self.stream.push(StatusEvent(phase="starting"))
        self._held.enter_context(in_use(plan.adapter))
        self._folder = Path(tempfile.mkdtemp(prefix="task-", dir=processes.temp_root()))
        setup = self._setup(self._folder)
        if plan.can_write:
            tracker = Tracker(setup.workspace, unreadable=plan.policy.unreadable, storage=setup.private)
            self.reporter = Reporter(tracker, self.conceal)
        async with plan.adapter.open(setup, self._host) as connection:
            self.stream.push(StatusEvent(phase="running"))
            await connection.turn(plan.prompt)

    async def _wait_in_line(self) -> None:
        # The folder first: a task that held a slot while it waited could starve the one that it waits for.
        if queued := not self._turn.ready:
            self.stream.push(StatusEvent(phase="queued", detail="another task can write to this folder"))
            await self._turn.wait()
        if not self._turn.nested:
            slot = self._held.enter_context(self._slots.take())
            if not slot.done():
                if not queued:
                    self.stream.push(StatusEvent(phase="queued", detail="max_concurrency tasks are running"))
                await asyncio.wrap_future(slot)

    def _setup(self, folder: Path) -> Setup:
        plan, options, policy = self.plan, self.plan.options, self.plan.policy
        scratch, private = folder / "tmp", folder / "private"
        scratch.mkdir()
        private.mkdir()
        policy.scratch = scratch
        permissive = policy.mode == "permissive"
        env = inherited_variables(os.environ, secrets=permissive, key=plan.credentials.api_key)
        env |= {} if permissive else {"TMPDIR": str(scratch)}
        env |= {
            "PWD": str(policy.folders[0]),
            **options.env,
            processes.MARKER: processes.marker(self.task_id),
        }
        self.sandbox = Sandbox(policy, plan.wrap, scratch, env, options.env)
        own = options.system_prompt
        others = ", ".join(map(str, policy.folders[1:]))
        instructions = [
            self.sandbox.terms() if "Bash" in plan.tools else "",
            others and f"These folders belong to the workspace too: {others}",
            repo_instructions(policy.folders[0], policy.unreadable),
            own if isinstance(own, str) else "",
        ]
        return Setup(
            workspace=policy.folders[0],
            directories=tuple(policy.folders[1:]),
            credentials=plan.credentials,
            model=options.model,
            reasoning=options.reasoning,
            system_prompt=own.replace if isinstance(own, Replace) else None,
            instructions="\n\n".join(filter(None, instructions)),
            tools=plan.tools,
            env=self.sandbox.env,
            scratch=scratch,
            private=private,
            trust_repo=options.trust_repo,
            hooks=plan.overrides.hooks,
            own=plan.overrides.own,
        )

    async def _tidy(self) -> Result:
        self.ended.set()
        cancelled = self._work.cancelled() or bool(self._work.cancelling())
        if not self._work.cancelled() and (raised := self._work.exception()) and not cancelled:
            self._fail(raised)
        self._host.close()
        changes = Changes()
        with self._held:
            await self._attempt(self.tool_exits.aclose())
            if hasattr(self, "sandbox"):
                if self.sandbox.unconfined:
                    await self._attempt(asyncio.to_thread(processes.kill_strays, self.task_id))
                self.sandbox.leave()
            if self.reporter:
                changes = await self._attempt(self.reporter.close(self.stream.push)) or changes
            if self._folder:
                await self._attempt(asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True))
        if self.meter.steps:
            await self._attempt(self.meter.ready())
            self.stream.flush()
        return self._conclude("failed" if self._error else "cancelled" if cancelled else "completed", changes)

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
        self._error = self._error or error

    def _conclude(self, status: Outcome, changes: Changes) -> Result:
        error, push = self._error, self.stream.push
        duration = time.monotonic() - self._started
        if error:
            if (message := self.conceal(error.message)) != error.message:
                error = TaskError(error.code, message)
            push(ErrorEvent(code=error.code, message=error.message, retryable=error.retryable))
        if self._seconds_to_token is not None:
            push(MetricEvent(name="time_to_first_token", value=self._seconds_to_token, unit="s"))
        push(MetricEvent(name="duration", value=duration, unit="s"))
        push(StatusEvent(phase=status))
        self.stream.close()
        plans = (event for event in reversed(self.stream.events) if event.type == "todo")
        return Result(
            task_id=self.task_id,
            session_id=self.session_id,
            adapter=self.plan.adapter.name,
            repo_path=self.plan.policy.folders[0],
            status=status,
            text=self._host.text,
            error=error,
            patch=changes.patch,
            files=changes.files,
            tool_calls=self.tool_calls,
            denials=self.denials,
            todos=next((event.todos for event in plans if event.parent_call_id is None), []),
            usage=self.meter.usage(),
            duration_s=duration,
        )
