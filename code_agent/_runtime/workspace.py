"""Where a task works: its folders, policy, sandbox, change tracker, lock and clean-up."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from code_agent import processes
from code_agent._runtime.commands import CommandEnv, TempDirs
from code_agent._runtime.slots import Slots
from code_agent._runtime.state import TaskState
from code_agent._sandbox.sandbox import Sandbox
from code_agent._sandbox.witness import WriteLog, witness
from code_agent._workspace.changes import Changes
from code_agent._workspace.folder_lock import FolderLock
from code_agent._workspace.mirror import Mirror
from code_agent._workspace.record import ChangeLog, Record
from code_agent._workspace.reporter import Emit, Reporter
from code_agent._workspace.scopes import Scope
from code_agent._workspace.shortfall import shortfall
from code_agent._workspace.tracker import Tracker
from code_agent.errors import TaskError
from code_agent.events import StatusEvent
from code_agent.permissions.calls import Call, accesses
from code_agent.permissions.policy import Policy, Reach
from code_agent.permissions.runs_later import agent_entries
from code_agent.tools.tool import ToolContext, ToolOutput


class Workspace(ABC):
    """It is acquired, settled, used, closed and removed, in that order. `workspaces.py` has its kinds."""

    mirror: Mirror | None = None
    """Set for a private copy."""
    outer: "Workspace | None" = None
    """For a copy that a running task has moved into, the workspace that it came from."""

    def __init__(self, task: TaskState, policy: Policy, log: ChangeLog, claimed: Sequence[Path]) -> None:
        self.task, self.policy, self.log, self.mounts = task, policy, log, task.plan.mounts
        self.exits = AsyncExitStack()
        """What tools leave running here, such as background commands."""
        self.dirs: TempDirs | None = None
        self.sandbox: Sandbox | None = None
        self.reporter: Reporter | None = None
        self._record = log.new(task.plan.repo_path, task.recorder.session_id, task.id)
        self._lock = FolderLock(claimed if task.plan.can_write else ())
        self._held = ExitStack()
        self._held.callback(self._lock.release)
        self._callers: set[asyncio.Task[Any] | None] = set()

    @property
    def root(self) -> Path:
        return self.policy.folders[0]

    @abstractmethod
    def _track(self) -> Reporter:
        """Start to tell what the task changes."""

    async def acquire(self, slots: Slots, on_start: Callable[[], None]) -> None:
        """Wait for the folder and for a slot."""
        # The folder first: a task that held a slot while it waited could starve the one that it waits for.
        queued = await self._wait_for(self._lock)
        await self._take_slot(slots, self._held, quietly=queued)
        on_start()
        self.reporter = self._track() if self.task.plan.can_write else None

    def settle(self, dirs: TempDirs, variables: CommandEnv) -> None:
        """Create the sandbox, in the temporary folders of the task's first connection."""
        self.dirs, self.policy = dirs, self.policy.replace(scratch=dirs.scratch)
        self.sandbox = variables.sandbox(self.policy, dirs, self.mirror)

    async def before_connecting(self) -> None:
        own = (self.root / name for name in agent_entries())
        if self.reporter and self.task.plan.options.trust_repo and any(map(os.path.lexists, own)):
            await self.reporter.before_write(Scope())  # the vendor runs the repo's hooks, at any time

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Marks the caller's code as running on this task's behalf, so that it cannot wait for the task."""
        home = self.outer or self
        home._callers.add(current := asyncio.current_task())
        try:
            with home._lock.inside():
                yield
        finally:
            home._callers.discard(current)

    def is_inside(self) -> bool:
        return asyncio.current_task() in self._callers

    async def begin(self, call: Call, key: str, reach: Reach, *, writes: bool, anywhere: bool) -> "Effects":
        """Have the sandbox and the baseline ready for a call. With `anywhere`, it may change any file."""
        touched = accesses(call.name, call.input)
        targets = [*{Path(self.policy.real(*each)): None for each in touched if each[1] != "read"}]
        effects, reporter, seen = Effects(self, key, targets), self.reporter if writes else None, None
        if reporter:
            await reporter.ready()
        if call.kind == "execute" and self.policy.runs_here(call.input):
            effects.reach = reach
            watched = bool(reporter and not reporter.alone)
            effects.wrapper, seen = await asyncio.to_thread(self._confine, key, reach, watched=watched)
        if reporter:
            scope = Scope() if anywhere else Scope(targets or None, seen)
            # MCP servers and the caller's functions still work in the folder that the task came from.
            behind = self.outer.reporter if self.outer and call.kind == "other" else None
            for each in filter(None, (reporter, behind)):
                await each.before_write(scope, targets)
                effects.scopes.append((each, scope))
        return effects

    def context(self, call_id: str, effects: "Effects", emit: Emit, state: dict[str, Any]) -> ToolContext:
        assert self.sandbox
        return ToolContext(
            task_id=self.task.id,
            call_id=call_id,
            workspace=self.root,
            cancelled=self.task.ended,
            env=self.sandbox.env,
            wrapper=effects.wrapper,
            unreadable=self.policy.unreadable,
            mounts=self.mounts,
            private_addresses=self.task.plan.options.private_addresses,
            emit=emit,
            state=state,
            exits=self.exits,
            goes_on=effects.goes_on,
        )

    @asynccontextmanager
    async def writing(
        self, paths: Sequence[Path], emit: Emit, *, anywhere: bool = False
    ) -> AsyncIterator[None]:
        """What happens to these files in the block is the task's change."""
        scope = Scope(None if anywhere else paths)
        if self.reporter:
            await self.reporter.before_write(scope, paths)
        try:
            yield
        finally:
            if self.reporter:
                await self.reporter.after_write(scope, emit)

    async def so_far(self) -> Changes:
        """The net change of a task that goes on."""
        return await self._for_the_user(await self.reporter.so_far() if self.reporter else Changes())

    async def close(self) -> Changes:
        """End what runs here, and give the net change."""
        task = self.task
        await task.attempt(self.exits.aclose())
        await task.side_work_ended()
        await task.attempt(self.close_sandbox())
        if self.outer and self.reporter:  # whoever wanted this copy's change has taken it
            await self.reporter.discard()
            return Changes()
        changes = await task.attempt(self.reporter.close(task.fail)) if self.reporter else Changes()
        return await self._for_the_user(changes or Changes(known=False))

    async def close_sandbox(self) -> None:
        if self.sandbox and self.dirs:
            if self.outer and self.outer.sandbox:  # the two share a marker, and that one's commands go on
                self.outer.sandbox.unconfined |= self.sandbox.unconfined
            elif self.sandbox.unconfined:
                await asyncio.to_thread(processes.kill_strays, self.dirs.marker)
            if note := await asyncio.to_thread(self.sandbox.close):
                self.task.warn(TaskError("bad_request", note))

    async def keep(self, changes: Changes) -> None:
        """Put the net change in the session and in the undo record, and tell the caller what they lack."""
        task, plan, isolated = self.task, self.task.plan, self.mirror is not None
        patch = self._put_in_session(changes)
        if patch and (
            error := await asyncio.to_thread(shortfall, patch, self.mirror, clone=bool(plan.repo_id))
        ):
            # In the user's own folder the work is on disk, and a drain must not fail a worker's task.
            lost = task.cancelled is None if plan.repo_id else isolated
            (task.fail if lost else task.warn)(error)
        if not (plan.repo_id or self.policy.virtual) and (self._record.state or changes != Changes()):
            await asyncio.to_thread(self._record.close, changes, isolated=isolated)

    async def remove(self) -> None:
        """Let go of the folder."""
        self._held.close()

    def _put_in_session(self, changes: Changes) -> bytes:
        folder = None if self.mirror else self.task.plan.repo_path
        self.task.recorder.patch(patch := changes.public, folder, lacks=changes.lacks, known=changes.known)
        return patch

    async def _for_the_user(self, changes: Changes) -> Changes:
        return changes

    def _tracker(self, record: Record | None) -> Tracker:
        ours = processes.temp_root()
        return Tracker(
            self.root,
            unreadable=self.policy.is_secret,
            keys=self.task.plan.keys,
            storage=ours,
            private=[*self.policy.stores, ours],
            record=record,
        )

    def _confine(self, key: str, reach: Reach, *, watched: bool) -> tuple[tuple[str, ...], WriteLog | None]:
        assert self.sandbox and self.dirs
        words = self.sandbox.enter(key, reach)
        watched = watched and self.sandbox.confines(reach)
        seen = witness(self.policy.folders, self.sandbox.env, self.dirs.folder) if watched else None
        return (*(seen.words if seen else ()), *words), seen

    async def _wait_for(self, lock: FolderLock) -> bool:
        """Whether it had to wait."""
        if queued := not lock.ready:
            self.task.stream.push(StatusEvent(phase="queued", detail="another task can write to this folder"))
            await lock.wait()
        return queued

    async def _take_slot(self, slots: Slots, until: ExitStack, *, quietly: bool = False) -> None:
        # A task that another one waits for needs none, or neither could end.
        if not self._lock.nested and not (slot := until.enter_context(slots.take())).done():
            if not quietly:
                self.task.stream.push(StatusEvent(phase="queued", detail="max_concurrency tasks are running"))
            await asyncio.wrap_future(slot)


@dataclass(slots=True)
class Effects:
    """One call's hold on its workspace, from the gate to its diff."""

    workspace: Workspace
    key: str
    targets: Sequence[Path]
    reach: Reach | None = None
    """Set for a command on the host."""
    wrapper: tuple[str, ...] = ()
    scopes: list[tuple[Reporter, Scope]] = field(default_factory=list)
    background: asyncio.Future[Any] | None = None

    def goes_on(self, work: asyncio.Future[Any]) -> None:
        self.background = work

    async def ended(self, output: ToolOutput, *, goes_on: bool) -> list[str]:
        """Tell the sandbox. Returns its notes for the model."""
        sandbox = self.workspace.sandbox
        assert sandbox
        if self.targets and not output.is_error:
            await asyncio.to_thread(sandbox.keep, self.targets)
        if self.reach is None:
            return []
        return ["" if goes_on else await self.leave(), sandbox.explain(self.reach, output.text)]

    async def leave(self) -> str:
        sandbox = self.workspace.sandbox
        return await asyncio.to_thread(sandbox.leave, self.key) if sandbox and self.reach else ""

    async def report(self, emit: Emit) -> None:
        """Take the call's diff."""
        for reporter, scope in self.scopes:
            try:
                await reporter.after_write(scope, emit)
            except TaskError as error:
                self.workspace.task.stop(error)
