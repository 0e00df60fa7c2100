"""The three kinds of workspace."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack

from code_agent import processes
from code_agent._runtime.slots import Slots
from code_agent._runtime.state import TaskState
from code_agent._runtime.workspace import Workspace
from code_agent._workspace.changes import Changes
from code_agent._workspace.folder_lock import FolderLock
from code_agent._workspace.mirror import Mirror
from code_agent._workspace.record import ChangeLog
from code_agent._workspace.reporter import Reporter
from code_agent._workspace.worktree import Worktree
from code_agent.errors import ConfigError
from code_agent.permissions.policy import Policy


def workspace_for(task: TaskState, log: ChangeLog) -> Workspace:
    plan = task.plan
    if plan.mirror:
        return PrivateCopy(task, plan.policy, log, plan.mirror)
    return (InBackend if plan.mounts else InPlace)(task, plan.policy, log, plan.policy.claimed)


class InPlace(Workspace):
    """The user's own folder, or a clone that goes with the task."""

    def _track(self) -> Reporter:
        clone = self.task.plan.repo_id is not None
        return Reporter(self._tracker(None if clone else self._record), self.task.report, alone=clone)


class InBackend(Workspace):
    """Files in backends, perhaps beside the host's disk."""

    def _track(self) -> Reporter:
        from code_agent.backends.tracking import BackendTracker

        assert self.mounts
        host = self._tracker(self._record if self.mounts.local else None)
        tracker = BackendTracker(self.policy, self.mounts, host, processes.temp_root())
        return Reporter(tracker, self.task.report, alone=False)

    def _put_in_session(self, changes: Changes) -> bytes:
        if not changes.restore:
            return super()._put_in_session(changes)
        patch, folder = changes.restore.for_session(self.task.plan.repo_path, changes.public)
        self.task.recorder.backend_patch(patch, folder)
        return patch


class PrivateCopy(Workspace):
    """A copy of a folder, which is deleted at the end. `policy` is the one for the copy."""

    mirror: Mirror

    def __init__(
        self, task: TaskState, policy: Policy, log: ChangeLog, mirror: Mirror, outer: Workspace | None = None
    ) -> None:
        super().__init__(task, policy, log, ())
        self.mirror, self.outer = mirror, outer
        self._worktree = Worktree(mirror, task.plan.options.include_ignored)

    async def acquire(self, slots: Slots, on_start: Callable[[], None]) -> None:
        """Wait for a slot, and copy the folder while no other task can write to it."""
        # The slot first, or a long queue of isolated tasks would keep the folder from everyone else.
        slot = self._held.enter_context(ExitStack())
        await self._take_slot(slots, slot)
        try:
            lock = FolderLock(() if self.mirror.held else [self.mirror.origin], shared=True)
        except ConfigError:  # the task that writes there is waiting for this one
            lock = FolderLock(())
        try:
            if not lock.ready:
                slot.close()  # the task ahead may need it
                await self._wait_for(lock)
                await self._take_slot(slots, slot)
            on_start()
            await self.copy()
        finally:
            lock.release()

    async def copy(self) -> None:
        await self._worktree.make()
        self.policy = self.policy.replace(borrowed=(*self.policy.borrowed, *self._worktree.borrowed))
        self.reporter = self._track() if self.task.plan.can_write else None

    async def remove(self) -> None:
        try:
            await self._worktree.remove()
        finally:
            await super().remove()

    def _track(self) -> Reporter:
        return Reporter(self._tracker(None), self.task.report, alone=True)

    async def _for_the_user(self, changes: Changes) -> Changes:
        return await asyncio.to_thread(self.mirror.to_origin, changes) if changes.patch else changes
