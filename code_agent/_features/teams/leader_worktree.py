"""A leader's own time in a worktree, between EnterWorktree and ExitWorktree."""

import asyncio
import uuid

from code_agent._features.teams.board import LEADER
from code_agent._features.teams.delivery import deliver
from code_agent._runtime.feature import RunningTask
from code_agent._runtime.isolation import new_mirror
from code_agent._runtime.workspace import Workspace
from code_agent.result import Delivery, Result, Usage
from code_agent.sessions.records import RELAYED
from code_agent.tools.builtin.declare import Refusal


class LeaderWorktree:
    def __init__(self, task: RunningTask, results: dict[str, Result]) -> None:
        """Work that is left in a worktree goes to `results`."""
        self._task, self._results, self._home = task, results, task.workspace
        self._copy: Workspace | None = None
        self.has_teamwork = False
        """Whether a teammate has handed work over since the leader moved, of which there is no other copy."""
        self._delivered = False
        self._busy = asyncio.Lock()

    async def enter(self) -> str:
        async with self._busy:
            if self._copy:
                raise Refusal("You are in a worktree already; leave it with ExitWorktree first.")
            task, home = self._task, self._home
            with task.state.limits.waiting():
                task.workspace = self._copy = await task.copy_workspace(
                    new_mirror(home.root, outer=home.mirror)
                )
            self._delivered = self.has_teamwork = False
            return (
                f"The workspace is now {self._copy.root}, a private copy of {home.root}. Commands and "
                "relative paths start there; use no path in the original until ExitWorktree. Call that "
                "before your turn ends, or the copy is deleted and your next turn is in the original."
            )

    async def exit(self, *, keep: bool, call_id: str) -> str:
        async with self._busy:
            if (copy := self._copy) is None:
                raise Refusal("You are not in a worktree.")
            task, outcome = self._task, "Nothing was applied."
            await copy.exits.aclose()
            try:
                if keep and (changes := await copy.so_far()).patch:
                    task.workspace = self._home
                    outcome = await deliver(task, changes, call_id, self._note_delivery)
                elif not keep and self.has_teamwork:
                    await self._keep(copy)
            except BaseException as error:
                task.workspace = copy
                if isinstance(error, Refusal):
                    raise Refusal(f"You are still in the worktree. {error}") from None
                raise
            await self._leave(copy)
            return f"{outcome}\nThe workspace is {self._home.root} again, and the worktree is deleted."

    async def close(self) -> None:
        """If the task ends in a worktree, its work there becomes a patch that waits for the caller."""
        async with self._busy:
            if copy := self._copy:
                try:
                    await copy.exits.aclose()
                    if not self._delivered:
                        await self._keep(copy)
                finally:
                    await self._leave(copy)

    async def _note_delivery(self) -> None:
        self._delivered = True

    async def _leave(self, copy: Workspace) -> None:
        self._task.workspace, self._copy = self._home, None
        try:
            await copy.close()
        finally:
            await copy.remove()

    async def _keep(self, copy: Workspace) -> None:
        task, task_id = self._task, uuid.uuid4().hex
        if not (changes := await copy.so_far()).patch:
            return
        folder, adapter = task.state.plan.repo_path, task.candidate.adapter.name
        recorder = await task.sessions.open(resume=None, fork=False, session_id=None, repo_path=folder)
        await asyncio.to_thread(
            copy.log.new(folder, recorder.session_id, task_id).close, changes, isolated=True
        )
        earlier = sum(name.partition(" ")[0] == LEADER for name in self._results)
        self._results[f"{LEADER} {earlier + 1}" if earlier else LEADER] = Result(
            task_id=task_id,
            session_id=recorder.session_id,
            adapter=adapter,
            repo_path=folder,
            status="cancelled",
            text="",
            output=None,
            error=None,
            patch=changes.public,
            files=changes.files,
            outside_patch=changes.outside_patch,
            tool_calls=[],
            denials=[],
            todos=[],
            usage=Usage(),
            duration_s=0,
            _isolated=True,
            _delivery=Delivery(task.sessions, False, changes, copy.log),
        )
        recorder.begin(task_id, adapter)
        recorder.user([f"{RELAYED}A worktree of session {task.state.recorder.session_id}"])
        recorder.patch(changes.public, None, lacks=changes.lacks)
        await recorder.aclose()
