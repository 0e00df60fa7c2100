"""One worker's run of a task, which starts where the log's checkpoint ends."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from code_agent.dialogue import _CARRY_ON, Dialogue
from code_agent.equipment import Equipment
from code_agent.errors import CodeAgentError, TaskError
from code_agent.events import Event, Outcome
from code_agent.fleet.record import Record
from code_agent.fleet.request import Budget
from code_agent.images import Image
from code_agent.limits import _NEXT
from code_agent.link import Site
from code_agent.plan import Plan
from code_agent.prompts import Parts
from code_agent.result import Result
from code_agent.run import Run
from code_agent.sessions.catalog import Sessions
from code_agent.sessions.history import interrupted
from code_agent.sessions.recorder import Recorder
from code_agent.sessions.records import Message, Session
from code_agent.workspace.changes import Changes
from code_agent.workspace.disk import listed
from code_agent.workspace.patch import left_out, sections
from code_agent.workspace.reporter import Reporter
from code_agent.workspace.scopes import Scope
from code_agent.workspace.tracker import Tracker
from code_agent.workspace.undo import apply


def carry_on(prompt: Parts) -> Parts:
    """The prompt for a model that the handoff has told about the earlier attempts."""
    return [_CARRY_ON, *(part for part in prompt if isinstance(part, Image))]


def _too_large(paths: Sequence[bytes], outcome: str) -> TaskError:
    return TaskError("limit", f"These changes are too large for a patch: {listed(paths)}. {outcome}")


class Attempt(Run):
    """`save` sends what is new to the log, and returns once the server has it.

    `before` is how many seconds the earlier attempts ran. With `lost`, it restores their work and fails so.
    """

    def __init__(
        self,
        task_id: str,
        plan: Plan,
        equipment: Equipment,
        earlier: Record,
        history: list[Message],
        save: Callable[[], Awaitable[None]],
        *,
        before: float,
        budget: Budget | None,
        lost: TaskError | None,
    ) -> None:
        now = time.time()
        session = Session(task_id, None, None, "", plan.legs[0].adapter.name, plan.repo_path, now, now)
        super().__init__(task_id, plan, Recorder(session, history + interrupted(history)), equipment)
        self.sessions, self.dialogue = Sessions(None), _Resuming(self)
        self.patches: list[bytes] = []
        """One for each step that wrote, until the log takes it."""
        self.checkpoint: tuple[int, list[bytes]] = len(history), []
        """How many messages there were when last the patches matched them, and those patches."""
        self.own_events: int | None = None
        """Once it has ended, how many events came before those that say so."""
        self.restored = not earlier.patches
        """Whether the earlier attempts' changes are in the workspace."""
        self._earlier, self._save, self._before, self._lost = [*earlier.patches], save, before, lost
        self._started -= before
        self.dialogue._earlier_text = earlier.text
        for step in earlier.steps:
            self.meter.add(step)
        if budget:
            self.limits.budget = lambda: self._beyond(budget)

    @property
    def seconds(self) -> float:
        """Over all attempts."""
        return time.monotonic() - self._started

    def begin(self) -> None:
        super().begin()
        self._started -= self._before

    def mark(self) -> None:
        """Move the checkpoint up, unless the transcript tells of a write that has no patch yet."""
        history = self.recorder.history
        if self.restored and not (isinstance(self.reporter, _Steps) and self.reporter.stepping):
            hooked = self.callers and "PostToolUse" in self.plan.overrides.hooks
            if not (hooked and history and history[-1].role == "tool_result"):
                self.checkpoint = len(history), self.checkpoint[1] + self.patches
                self.patches.clear()

    async def restore(self) -> None:
        """Apply the earlier patches after the baseline, so that the net change holds them."""
        if self.restored:
            return
        self.settle(Site())
        assert isinstance(self.reporter, _Steps)
        # To its end even if the task is stopped, or its patch would hold a part of the work.
        work = asyncio.create_task(self.reporter.restore(self.plan.policy.folders[0], self._earlier))
        try:
            await asyncio.shield(work)
        finally:
            await asyncio.wait([work])
            self.restored = not work.exception()

    def _beyond(self, budget: Budget) -> TaskError | None:
        over = budget.tokens is not None and self.meter.total_tokens >= budget.tokens
        if budget.usd is not None:
            if (cost := self.meter.usage().cost_usd) is None:
                return TaskError("limit", "A task's cost is unknown, so give the batch's budget in tokens.")
            over |= cost >= budget.usd
        return (
            TaskError("limit", "The batch reached its budget. Raise it, and run it again.") if over else None
        )

    @property
    def _in_place(self) -> bool:
        return False  # the clone goes with the attempt, so nothing is kept for undo

    def _make_reporter(self, tracker: Tracker) -> Reporter:
        tracker.patches = self.patches
        return _Steps(tracker, self)

    async def _report_shortfall(self, patch: bytes) -> None:
        if paths := await asyncio.to_thread(left_out, patch):
            error = _too_large(
                paths, "They go with the worker's clone; `git apply --exclude=PATH` takes the rest."
            )
            (self.warn if self._work.cancelled() else self._fail)(error)  # a drain must not fail the task

    def _public(self, error: TaskError) -> TaskError:
        if _NEXT in error.message:  # a fleet keeps no session to resume
            error = TaskError(error.code, error.message.replace(_NEXT, "Raise it."))
        return super()._public(error)

    def _conclude(self, status: Outcome, changes: Changes) -> Result:
        self.own_events = len(self.stream.events)
        return super()._conclude(status, changes)


class _Resuming(Dialogue):
    async def have(self) -> None:
        run = self._run
        assert isinstance(run, Attempt)
        await run.restore()
        if run._lost:
            raise run._lost
        if run._before:  # only now, so that the earlier work is restored even if no time is left
            run.limits.set_deadline(run.seconds)
        await super().have()


class _Steps(Reporter):
    def __init__(self, tracker: Tracker, attempt: Attempt) -> None:
        super().__init__(tracker, attempt.report, alone=True)
        self._attempt = attempt
        self._unsaved = False

    @property
    def stepping(self) -> bool:
        return not all(step.done() for step in self._steps)

    async def before_write(self, scope: Scope, named: Sequence[Path] = ()) -> None:
        await super().before_write(scope, named)
        # So only the step in flight can run twice, and a worker that is cut off writes no further.
        if self._unsaved:
            self._unsaved = False
            await self._attempt._save()

    async def after_write(self, scope: Scope, emit: Callable[[Event], None]) -> None:
        await super().after_write(scope, emit)
        self._unsaved = True
        self._attempt.mark()

    async def restore(self, root: Path, patches: Sequence[bytes]) -> None:
        def named() -> list[Path]:
            parts = (part for patch in patches for part in sections(patch))
            names = {name for part in parts for name in (part.old_path, part.new_path) if name}
            return [root / name.decode(errors="surrogateescape") for name in names]

        try:
            await super().before_write(Scope(), await asyncio.to_thread(named))  # they may be ignored files
            for patch in patches:
                if paths := left_out(patch):
                    self._attempt.warn(_too_large(paths, "They were lost when the task moved."))
                    kept = (each for each in sections(patch) if (each.new_path or each.old_path) not in paths)
                    patch = b"".join(each.whole for each in kept)
                if patch:
                    await apply(root, patch)
        except (CodeAgentError, ValueError) as error:
            raise TaskError("internal", f"The checkpoint does not fit the clone: {error}") from error
        await self._tracker.step()
        self._attempt.patches.clear()  # the log has all this
