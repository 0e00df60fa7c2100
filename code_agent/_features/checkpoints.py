"""Lets a task move between processes: it starts where an earlier attempt ended, and tells its progress."""

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from code_agent._runtime.feature import Created, Feature, RunningTask
from code_agent._runtime.notices import Concluding, Finalizing, Notice
from code_agent._runtime.plan import Plan
from code_agent._runtime.run import Earlier
from code_agent._workspace.disk import listed
from code_agent._workspace.patch import left_out, sections
from code_agent._workspace.undo import apply
from code_agent.adapter import Step
from code_agent.errors import CodeAgentError, TaskError
from code_agent.events import Event
from code_agent.permissions.hooks import Hook
from code_agent.result import Denial, ToolCall, Usage
from code_agent.sessions.records import Message
from code_agent.tools.tool import Tool

T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    """What is new since the last look. The last four fields are totals."""

    events: list[Event]
    messages: list[Message]
    patches: list[bytes]
    """One for each step that wrote. They match the messages."""
    steps: list[Step]
    calls: list[ToolCall]
    denials: list[Denial]
    usage: Usage
    seconds: float
    adapter: str
    workspace: str


class Checkpoints(Feature):
    """For `Agent.launch`. The task gets no session in the store; `take` gives what it would have saved.

    The earlier attempts left `messages`, `patches`, `steps` and `text`, and ran for `seconds`. `save` must
    store what `take` gives; a call waits for it if a write is still unsaved. With `failure`, the task only
    restores the patches.
    """

    _task: RunningTask

    def __init__(
        self,
        task_id: str,
        save: Callable[[], Awaitable[None]],
        *,
        messages: Sequence[Message] = (),
        patches: Sequence[bytes] = (),
        steps: Sequence[Step] = (),
        seconds: float = 0.0,
        text: str = "",
        failure: TaskError | None = None,
    ) -> None:
        self.earlier, self.messages = Earlier(task_id, [*steps], seconds, text), [*messages]
        self.restored = not patches
        """Whether the earlier attempts' changes are in the workspace."""
        self.changed = asyncio.Event()
        """Set at each event."""
        self._save, self._restore, self._failure = save, [*patches], failure
        self._patches: list[bytes] = []
        self._finalizing = 0
        self._unsaved = False
        self._own_events: int | None = None
        """Once the task has ended, how many events came before those that say so."""
        self._mark = len(messages), 0
        """How many messages and patches there were when last they matched."""
        self._taken = {"messages": len(messages), "steps": len(steps), "events": 0, "calls": 0, "denials": 0}

    @property
    def concluded(self) -> bool:
        return self._own_events is not None

    @property
    def seconds(self) -> float:
        """Over all attempts."""
        return time.monotonic() - self._task.state.started

    @property
    def keys(self) -> Sequence[str]:
        """The task's model keys, which must not be stored."""
        return self._task.state.plan.keys

    @property
    def has_news(self) -> bool:
        """A request's usage may come with no event, and metrics set off no `changed`."""
        state = self._task.state
        return (len(state.stream.events), len(state.meter.steps)) != (
            self._taken["events"],
            self._taken["steps"],
        )

    def take(self, *, ending: bool = True) -> Progress:
        """Without `ending`, it leaves out the events of the task's end, for a task that moves on."""
        state = self._task.state
        self._move_mark()
        known, count = self._mark
        patches, self._mark = self._patches[:count], (known, 0)
        del self._patches[:count]

        def new(name: str, items: list[T], end: int | None = None) -> list[T]:
            found = items[self._taken[name] : end]
            self._taken[name] += len(found)
            return found

        return Progress(
            events=new("events", state.stream.events, None if ending else self._own_events),
            messages=new("messages", state.recorder.history, known),
            patches=patches,
            steps=new("steps", state.meter.steps),
            calls=new("calls", state.tool_calls),
            denials=new("denials", state.denials),
            usage=state.meter.usage(),
            seconds=self.seconds,
            adapter=self._task.candidate.adapter.name,
            workspace=str(self._task.workspace.root),
        )

    def check(self, plan: Plan) -> Plan:
        hooks = {**plan.overrides.hooks}
        hooks["PreToolUse"] = [*hooks.get("PreToolUse", ()), Hook(self._catch_up, timeout=math.inf)]
        return replace(plan, merged=replace(plan.merged, overrides=replace(plan.overrides, hooks=hooks)))

    async def tools(self, task: RunningTask | None) -> Sequence[Tool]:
        # To its end even if the task is stopped, or its patch would hold a part of the work.
        work = asyncio.create_task(self._apply_earlier())
        try:
            await asyncio.shield(work)
        finally:
            await asyncio.wait([work])
        if self._failure:
            raise self._failure
        return ()

    def on_event(self, event: Event | Notice) -> None:
        if isinstance(event, Created):
            self._task = event.task
        elif isinstance(event, Finalizing):
            self._finalizing += -1 if event.done else 1
            self._move_mark()
            self._unsaved |= bool(self._patches)
        elif isinstance(event, Concluding):
            self._own_events, self._finalizing = len(self._task.state.stream.events), 0
        elif not isinstance(event, Notice):
            self.changed.set()

    def _move_mark(self) -> None:
        """Unless the transcript tells of a write that has no patch yet."""
        if self.restored and not self._finalizing:
            self._mark = len(self._task.state.recorder.history), len(self._patches)

    async def _catch_up(self, _: object) -> None:
        """So only the step in flight can run twice, and a worker that is cut off writes no further."""
        if self._unsaved:
            self._unsaved = False
            await self._save()

    async def _apply_earlier(self) -> None:
        """After the baseline, so that the net change holds them."""
        workspace, state = self._task.workspace, self._task.state
        if self._restore:
            try:
                parts = await asyncio.to_thread(lambda: [list(sections(patch)) for patch in self._restore])
                names = {
                    name for each in parts for part in each for name in (part.old_path, part.new_path) if name
                }
                async with workspace.writing(
                    [workspace.root / os.fsdecode(name) for name in names], lambda _: None
                ):
                    for patch, each in zip(self._restore, parts, strict=True):
                        if paths := left_out(patch):
                            lost = f"These changes are too large for a patch: {listed(paths)}."
                            state.warn(TaskError("limit", f"{lost} They were lost when the task moved."))
                        kept = (part for part in each if (part.new_path or part.old_path) not in paths)
                        await apply(workspace.root, b"".join(part.whole for part in kept))
            except (CodeAgentError, ValueError) as error:
                raise TaskError("internal", f"The checkpoint does not fit the clone: {error}") from error
        self.restored = True
        if workspace.reporter:
            workspace.reporter.collect_patches(self._patches)
