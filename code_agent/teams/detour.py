"""A leader's own time in a worktree, between EnterWorktree and ExitWorktree."""

import asyncio
import uuid
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from code_agent.events import Event
from code_agent.isolation import new_mirror
from code_agent.permissions.sandbox import Sandbox
from code_agent.result import Delivery, Result, Usage
from code_agent.sessions.changes import change_log
from code_agent.sessions.records import RELAYED
from code_agent.teams.board import LEADER
from code_agent.teams.delivery import deliver, so_far
from code_agent.tools.builtin.declare import Refusal
from code_agent.workspace.mirror import Mirror
from code_agent.workspace.reporter import Reporter
from code_agent.workspace.scopes import Scope
from code_agent.workspace.tracker import Tracker
from code_agent.workspace.worktree import Worktree

if TYPE_CHECKING:
    from code_agent.run import Run


@dataclass(frozen=True, slots=True)
class _Place:
    """All of a run that depends on its folder."""

    policy: dict[str, Any]
    sandbox: Sandbox
    reporter: Reporter | None
    left_behind: list[Reporter]

    @classmethod
    def of(cls, run: "Run") -> "_Place":
        return cls(dict(vars(run.plan.policy)), run.sandbox, run.reporter, run.left_behind)

    def take(self, run: "Run") -> None:
        vars(run.plan.policy).update(self.policy)  # in place, since the gate and the sandboxes hold it
        run.sandbox, run.reporter, run.left_behind = self.sandbox, self.reporter, self.left_behind


class Detour:
    _worktree: Worktree
    _home: _Place
    _away: _Place

    def __init__(self, run: "Run") -> None:
        self._run, self._exits = run, run.tool_exits
        self.repo_path = run.plan.repo_path
        """The user's folder. The plan's own answer moves with the leader."""
        self.mirror: Mirror | None = None
        """Set while the leader is in a worktree."""
        self.has_teamwork = False
        """Whether a teammate has handed work over since the leader moved, of which there is no other copy."""
        self._delivered = False
        self._busy = asyncio.Lock()

    async def enter(self) -> str:
        async with self._busy:
            if self.mirror:
                raise Refusal("You are in a worktree already; leave it with ExitWorktree first.")
            run = self._run
            mirror = new_mirror(run.plan.policy.folders[0], outer=run.plan.mirror)
            self._worktree = Worktree(mirror, run.plan.options.include_ignored)
            try:
                with run.limits.waiting():
                    await self._worktree.make()
            except BaseException:
                await self._worktree.remove()
                raise
            await self._move(mirror).before_write(Scope())
            return (
                f"The workspace is now {mirror.workspace}, a private copy of {mirror.origin}. Commands and "
                "relative paths start there; use no path in the original until ExitWorktree. Call that "
                "before your turn ends, or the copy is deleted and your next turn is in the original."
            )

    async def exit(self, *, keep: bool, call_id: str) -> str:
        async with self._busy:
            if (mirror := self.mirror) is None:
                raise Refusal("You are not in a worktree.")
            run, outcome = self._run, "Nothing was applied."
            commands, run.tool_exits = run.tool_exits, self._exits
            await commands.aclose()
            try:
                if keep and (changes := await so_far(run, mirror)).patch:
                    self._home.take(run)
                    outcome = await deliver(run, changes, call_id, self._note_delivery)
                elif not keep and self.has_teamwork:
                    await self._keep()
            except BaseException as error:
                self._away.take(run)
                self._keep_commands_apart()
                if isinstance(error, Refusal):
                    raise Refusal(f"You are still in the worktree. {error}") from None
                raise
            await self._leave()
            return f"{outcome}\nThe workspace is {mirror.origin} again, and the worktree is deleted."

    async def close(self) -> None:
        """If the task ends in a worktree, its work there becomes a patch that waits for the caller."""
        async with self._busy:
            if self.mirror:
                try:
                    if not self._delivered:
                        await self._keep()
                finally:
                    await self._leave()

    def _move(self, mirror: Mirror) -> Reporter:
        run, policy = self._run, self._run.plan.policy
        assert run.site
        self._home = _Place.of(run)
        run.left_behind = [run.reporter] if run.reporter else []
        policy.folders, policy.stores = policy.folders[:1], list(policy.stores)
        policy.borrowed = [*policy.borrowed, *self._worktree.borrowed]
        policy.isolate(mirror.root)
        run.sandbox = run.setups.sandbox(run.site)
        run.sandbox.env = {name: mirror.variable(value) for name, value in run.sandbox.env.items()}
        tracker = Tracker(
            mirror.workspace, unreadable=policy.is_secret, keys=run.plan.keys, storage=run.site.folder
        )
        run.reporter = Reporter(tracker, self._report, alone=True)
        self.mirror, self._away = mirror, _Place.of(run)
        self._delivered = self.has_teamwork = False
        self._keep_commands_apart()
        return run.reporter

    def _report(self, event: Event) -> None:
        if self.mirror:  # what is found as the worktree is deleted is not the task's change
            self._run.report(event)

    def _keep_commands_apart(self) -> None:
        """Background commands that start from now on end with the worktree."""
        run = self._run
        run.tool_exits = commands = AsyncExitStack()

        @commands.push_async_callback
        async def close_the_rest() -> None:
            if run.tool_exits is commands:  # so it is the task that ends
                await self._exits.aclose()

    async def _note_delivery(self) -> None:
        self._delivered = True

    async def _leave(self) -> None:
        away, self.mirror = self._away, None
        self._home.take(self._run)
        self._home.sandbox.unconfined |= away.sandbox.unconfined
        try:
            await self._run.close_sandbox(away.sandbox)
            if away.reporter:
                await away.reporter.close(lambda _: None)
        finally:
            await self._worktree.remove()

    async def _keep(self) -> None:
        run, task_id = self._run, uuid.uuid4().hex
        if not (changes := await so_far(run, self.mirror)).patch:
            return
        folder, adapter = self.repo_path, run.dialogue.leg.adapter.name
        recorder = await run.sessions.open(resume=None, fork=False, session_id=None, repo_path=folder)
        log = change_log(run.sessions.store)
        await asyncio.to_thread(log.new(folder, recorder.session_id, task_id).close, changes, isolated=True)
        earlier = sum(name.partition(" ")[0] == LEADER for name in run.team)
        run.team[f"{LEADER} {earlier + 1}" if earlier else LEADER] = Result(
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
            _delivery=Delivery(run.sessions, False, changes, log),
        )
        recorder.begin(task_id, adapter)
        recorder.user([f"{RELAYED}A worktree of session {run.recorder.session_id}"])
        recorder.patch(changes.public, None, lacks=changes.lacks)
        await recorder.aclose()
