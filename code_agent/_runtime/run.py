"""One task's life: it waits in line, gathers its tools, runs its turns and cleans up, however that ended."""

import asyncio
import time
import traceback
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from code_agent._runtime.calls import Calls
from code_agent._runtime.feature import Created, Feature, PreparedTask
from code_agent._runtime.gate import Gate
from code_agent._runtime.isolation import run_check
from code_agent._runtime.notices import Concluding, Delegated, Ended, WorkEnded
from code_agent._runtime.plan import Candidate
from code_agent._runtime.replies import Replies
from code_agent._runtime.resources import Resources, gather_tools
from code_agent._runtime.setups import Setups
from code_agent._runtime.state import TaskState
from code_agent._runtime.turn_loop import TurnLoop
from code_agent._runtime.usage import Budget
from code_agent._runtime.workspace import Workspace
from code_agent._runtime.workspaces import PrivateCopy, workspace_for
from code_agent._workspace.changes import Changes
from code_agent._workspace.mirror import Mirror
from code_agent.adapter import Step
from code_agent.errors import TaskError
from code_agent.events import MetricEvent, Outcome, StatusEvent
from code_agent.result import Check, Delivery, Result
from code_agent.sessions.catalog import Sessions
from code_agent.sessions.changes import change_log
from code_agent.sessions.recorder import Recorder
from code_agent.tools.tool import Tool


@dataclass(frozen=True, slots=True)
class Earlier:
    """What a task has behind it, if it began in another process."""

    task_id: str = ""
    steps: Sequence[Step] = ()
    seconds: float = 0.0
    text: str = ""


class Run:
    """The work behind a Task. Implements `feature.RunningTask`, which documents those methods."""

    def __init__(
        self,
        prepared: PreparedTask,
        sessions: Sessions,
        recorder: Recorder,
        resources: Resources,
        *,
        budget: Budget | None = None,
        parent: "Run | None" = None,
        earlier: Earlier = Earlier(),
    ) -> None:
        plan, self._features = prepared.plan, prepared.features
        self.sessions, self._resources, self._earlier = sessions, resources, earlier
        task_id, above = earlier.task_id or uuid.uuid4().hex, parent.state if parent else None
        self.state: TaskState = TaskState(
            task_id, plan, recorder, self._interrupt, budget=budget, parent=above
        )
        state = self.state
        for step in earlier.steps:
            state.meter.add(step)
        state.started -= earlier.seconds
        self._home: Workspace = workspace_for(state, change_log(sessions.store))
        self.workspace: Workspace = self._home
        self._gate: Gate = Gate(state, self.said, parent._gate if parent else None)
        self.turns = TurnLoop(
            state,
            self._home,
            lambda: self.workspace,
            resources,
            self._features,
            self._new_calls,
            earlier.text,
        )
        self._tool_state = resources.tool_state(recorder.session_id)
        self._exits = AsyncExitStack()
        self._check: asyncio.Task[Check] | None = None
        self._interrupted = False
        for feature in self._features:
            if type(feature).on_event is not Feature.on_event:
                state.listen(feature.on_event)
        state.notify(Created(self))
        self._work = asyncio.create_task(self._converse())

    @property
    def candidate(self) -> Candidate:
        return self.turns.candidate

    @property
    def text(self) -> str:
        return self.turns.text

    @property
    def tools(self) -> Mapping[str, Tool]:
        return self.turns.setups.tools if self.turns.setups else {}

    def said(self) -> tuple[str, ...]:
        return self.turns.said()

    async def steer(self, text: str) -> bool:
        return await self.turns.steer(text)

    def calls(self, parent_call_id: str) -> Calls:
        return self._new_calls(Replies(self.state, parent_call_id), self.tools, tracked=False)

    async def delegate(
        self,
        call_id: str,
        prompt: str,
        *,
        instructions: str,
        model: str | None,
        offers: Callable[[Tool], bool],
    ) -> str:
        tools = {name: tool for name, tool in self.tools.items() if offers(tool)}
        self.state.notify(Delegated(call_id))
        calls = self._new_calls(Replies(self.state, call_id), tools)
        await self.turns.run_aside(calls, prompt, tools, instructions, model)
        return calls.replies.text

    async def copy_workspace(self, mirror: Mirror) -> Workspace:
        home, setups = self.workspace, self.turns.setups
        assert home.dirs and setups
        copy = PrivateCopy(self.state, home.policy.isolated(mirror.root), home.log, mirror, outer=home)
        try:
            await copy.copy()
        except BaseException:
            await copy.remove()
            raise
        copy.settle(home.dirs, setups.variables)
        return copy

    async def start_child(self, prepared: PreparedTask) -> "Run":
        recorder = await self.sessions.open(
            resume=None, fork=False, session_id=None, repo_path=prepared.plan.repo_path
        )
        return Run(prepared, self.sessions, recorder, replace(self._resources, live=False), parent=self)

    def is_inside(self) -> bool:
        """Whether the present code is a tool or a callback of this task."""
        return self._home.is_inside()

    async def result(self) -> Result:
        state = self.state
        # Only a closing event loop cancels this. It cancels the work too, which must still be cleaned up.
        while not self._work.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([self._work])
        state.ended.set()
        if self._work.cancelled() or self._work.cancelling():
            state.cancelled = state.cancelled or ""
        elif raised := self._work.exception():
            state.fail(raised)
        state.notify(WorkEnded())
        try:
            changes, fields = await self._clean_up()
        finally:
            await state.attempt(self._home.remove())
        state.notify(Concluding())
        result = self._conclude(changes, fields)
        state.log.debug(
            "Task %s after %.2f s: %d files changed, %s.",
            *(result.status, result.duration_s, len(result.files), result.usage),
        )
        state.notify(Ended(result))
        return result

    def _new_calls(self, replies: Replies, tools: Mapping[str, Tool], *, tracked: bool = True) -> Calls:
        shared = self._tool_state if replies.parent_call_id is None else {}
        return Calls(self.state, self._gate, lambda: self.workspace, replies, tools, shared, tracked=tracked)

    def _interrupt(self) -> None:
        self._interrupted = True
        if self._check and not self._check.cancelling():
            self._check.cancel()
        if not self._work.done() and not self._work.cancelling():
            self._work.cancel()
            self.turns.abort()  # now, before the vendor can send one more request

    async def _converse(self) -> None:
        state, plan, candidate = self.state, self.state.plan, self.candidate
        state.log.debug(
            "Task starts on %s (%s) in %s, %s mode, session %s, credentials from %s.",
            *(candidate.adapter.name, candidate.options.model or "its default model", self._home.root),
            *(plan.policy.mode, state.recorder.session_id, candidate.credentials.source),
        )

        def start() -> None:
            state.started = time.monotonic() - self._earlier.seconds
            state.stream.push(StatusEvent(phase="starting"))

        await self._home.acquire(self._resources.slots, start)
        with state.limits.running(self._earlier.seconds):
            own = [tool for feature in self._features for tool in await feature.tools(self)]
            tools = await gather_tools(plan, self._resources, self._exits, own, self.turns.output, state.warn)
            await self.turns.run(Setups(plan, self._home.policy, tools, journal=self._resources.stores))

    async def _clean_up(self) -> tuple[Changes, dict[str, Any]]:
        """Each step is tried, whatever happened to the one before."""
        state, home, fields = self.state, self._home, dict[str, Any]()
        await self.turns.close()
        await state.attempt(state.log.aclose())
        for feature in self._features:
            if type(feature).aclose is not Feature.aclose:
                fields |= await state.attempt(feature.aclose()) or {}
        await state.attempt(home.exits.aclose())
        await state.attempt(self._exits.aclose())
        changes = await home.close()
        await state.attempt(home.keep(changes))
        await state.attempt(self.turns.save_journal())
        await state.attempt(state.recorder.aclose())
        worth_checking = state.cancelled is None and (changes.patch or not state.error)
        if state.plan.options.check and self.turns.setups and home.dirs and worth_checking:
            self._check = asyncio.create_task(run_check(home, self.turns.setups.variables))
            if self._interrupted and not state.error:
                self._check.cancel()
            fields["check"] = await state.attempt(self._check)
        await self.turns.release()
        if state.meter.steps:
            await state.attempt(state.meter.ready())
            state.stream.flush()
        return changes, fields

    def _conclude(self, changes: Changes, fields: Mapping[str, Any]) -> Result:
        state, isolated = self.state, self._home.mirror is not None
        status: Outcome = "failed" if state.error else "completed" if state.cancelled is None else "cancelled"
        error, push = self._public(state.error) if state.error else None, state.stream.push
        duration = time.monotonic() - state.started
        if error:
            state.warn(error)
        if state.seconds_to_token is not None:
            push(MetricEvent(name="time_to_first_token", value=state.seconds_to_token, unit="s"))
        push(MetricEvent(name="duration", value=duration, unit="s"))
        push(StatusEvent(phase=status, detail=state.plan.conceal(state.cancelled or "")))
        state.stream.close()
        plans = (event for event in reversed(state.stream.events) if event.type == "todo")
        return Result(
            task_id=state.id,
            session_id=state.recorder.session_id,
            adapter=self.candidate.adapter.name,
            repo_path=state.plan.repo_path,
            status=status,
            text=self.text,
            output=self.turns.output.value if self.turns.output and status == "completed" else None,
            error=error,
            patch=changes.public,
            files=changes.files,
            change="known" if changes.known else "unknown",
            outside_patch=changes.outside_patch,
            unrestorable=changes.unrestorable,
            tool_calls=state.tool_calls,
            denials=state.denials,
            todos=next((event.todos for event in plans if event.parent_call_id is None), []),
            usage=state.meter.usage(),
            duration_s=duration,
            _isolated=isolated,
            _delivery=Delivery(self.sessions, not isolated, changes, self._home.log),
            **fields,
        )

    def _public(self, error: TaskError) -> TaskError:
        """A copy for the Result. The original's frames and causes hold the keys, and all of this run."""
        conceal = self.state.plan.conceal
        copy = error.edited(conceal)
        if error.code == "internal" and error.__cause__:
            copy.add_note(conceal("".join(traceback.format_exception(error.__cause__))))
        return copy
