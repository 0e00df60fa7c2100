"""What a finished task gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from code_agent.errors import CodeAgentError, TaskError
from code_agent.events import Outcome, Todo
from code_agent.workspace.changes import FileChange
from code_agent.workspace.turns import Turn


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
    tool_calls: list[ToolCall] = field(repr=False)
    denials: list[Denial]
    todos: list[Todo]
    usage: Usage
    duration_s: float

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

    async def undo(self) -> None:
        """Take the change back, all or nothing. Raises ConflictError rather than overwrite a later edit."""
        from code_agent.workspace.undo import undo

        # In turn, or a task that is running there would report the undoing as its own change.
        turn = Turn([self.repo_path])
        try:
            await turn.wait()
            await undo(self.repo_path, self.patch)
        finally:
            turn.release()
