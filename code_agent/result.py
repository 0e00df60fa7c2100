"""What a finished task gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from code_agent.errors import CodeAgentError, ConflictError, TaskError
from code_agent.events import FileChange, Outcome, Todo
from code_agent.permissions.calls import Cause

if TYPE_CHECKING:
    from code_agent._workspace.changes import Changes
    from code_agent._workspace.record import ChangeLog
    from code_agent.sessions.catalog import Sessions


@dataclass(frozen=True, slots=True)
class Usage:
    """What the model server reported for this task alone."""

    input_tokens: int = 0
    """Cached ones included."""
    cached_input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0
    """At list prices; None when a model's price is unknown."""
    requests: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.cached_input_tokens + other.cached_input_tokens,
            self.output_tokens + other.output_tokens,
            None if self.cost_usd is None or other.cost_usd is None else self.cost_usd + other.cost_usd,
            self.requests + other.requests,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    """A call and how it ended."""

    call_id: str
    name: str
    input: Mapping[str, Any]
    """The arguments that it ran with."""
    output: str
    is_error: bool
    denied: bool
    parent_call_id: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Denial:
    """A call that the gate refused."""

    call_id: str
    name: str
    input: Mapping[str, Any]
    reason: str
    rule: str | None = None
    """The `auto_approve` rule that would have let it run, if any would."""
    causes: tuple[Cause, ...] = ()
    """`reason` as data."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Check:
    """How the caller's `check` command ended."""

    passed: bool
    timed_out: bool
    output: str = field(repr=False)
    """Its two ends, and the exit code if that is not 0."""
    duration_s: float


@dataclass(slots=True, repr=False)
class Delivery:
    """Whether a task's change is in the user's folder, and what it takes to move it."""

    sessions: "Sessions | None"
    applied: bool
    changes: "Changes"
    log: "ChangeLog | None" = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A store cannot be pickled, and secrets must not be.
        return Delivery, (None, self.applied, replace(self.changes, patch=b"", files=[]), self.log)


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """The outcome of a task. One that failed or was cancelled still has its diff and usage."""

    task_id: str
    session_id: str
    adapter: str
    repo_path: Path
    status: Outcome
    text: str
    """The model's last message."""
    output: Any
    """With `output_schema`, the valid answer of a completed task: an instance of the model, or JSON data."""
    error: TaskError | None
    patch: bytes = field(repr=False)
    """The exact change, for `git apply` in `repo_path`."""
    files: list[FileChange] = field(repr=False)
    change: Literal["known", "unknown"] = "known"
    """If unknown, the task may have changed any file, though `patch` and `files` are empty."""
    outside_patch: Sequence[str] = ()
    """What else the task changed: ignored files, new repositories, and files that hold secrets."""
    unrestorable: Sequence[str] = ()
    """What the task changed and undo cannot bring back."""
    tool_calls: list[ToolCall] = field(repr=False)
    denials: list[Denial]
    todos: list[Todo]
    usage: Usage
    duration_s: float
    check: Check | None = None
    """None unless the option `check` was given and it ran."""
    team: Mapping[str, "Result"] = field(default_factory=dict, repr=False)
    """Each teammate's result by name. Its patch is the work that the leader did not bring home."""
    _isolated: bool = field(default=False, repr=False)
    _delivery: Delivery = field(repr=False, compare=False)

    @property
    def applied(self) -> bool:
        """Whether the change is in `repo_path`: not before an isolated task's `apply`, or after `undo`."""
        return self._delivery.applied

    @property
    def diff(self) -> str:
        """The change as text for people."""
        return "".join(file.diff for file in self.files)

    def raise_for_status(self) -> None:
        """Raise the error of a failed task, and CodeAgentError for a cancelled one."""
        if self.error:
            raise self.error
        if self.status == "cancelled":
            raise CodeAgentError(f"The task {self.task_id} was cancelled.")

    async def apply(self) -> None:
        """Bring an isolated task's change to `repo_path`, all or nothing. Raises ConflictError."""
        if not self._isolated:
            raise CodeAgentError("This task was not isolated, so it made its change in repo_path itself.")
        await self._deliver(applied=True)

    async def undo(self) -> None:
        """Take the change back, all or nothing. Raises ConflictError rather than overwrite a later edit."""
        await self._deliver(applied=False)

    async def _deliver(self, *, applied: bool) -> None:
        from code_agent._workspace.delivery import Stored, apply, take_back
        from code_agent._workspace.folder_lock import FolderLock

        delivery, restore = self._delivery, self._delivery.changes.restore
        change = Stored(
            self.session_id, self.task_id, self.patch, delivery.changes.lacks, self.change == "known"
        )
        stored = delivery.sessions and delivery.sessions._changes()

        async def work() -> None:
            if stored:  # an apply, undo or redo may have gone through the sessions, as the command line's do
                delivery.applied = await stored.is_applied(change, self.repo_path, delivery.applied)
            if self.files and not (applied or delivery.applied):
                raise CodeAgentError("This change is not applied, so there is nothing to undo.")
            try:
                move = restore or (apply if applied else take_back)
                paths = await move(delivery.log, self.repo_path, change)
            except ConflictError as error:
                if applied and delivery.applied:
                    message = "This change was applied already, so nothing was done."
                    raise ConflictError(message, files=error.files) from None
                raise
            delivery.applied = applied
            if stored and (paths or self.files):
                await stored.note(change, self.repo_path, paths, "apply" if applied else "undo")

        # Under the lock, or a task that is running there would report this as its own change.
        await FolderLock(restore.claimed if restore else [self.repo_path]).do(work)
