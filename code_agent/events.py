"""What a task reports while it runs: a union of slotted dataclasses, tagged by `type`."""

from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from code_agent.errors import ErrorCode

Outcome = Literal["completed", "failed", "cancelled"]
Phase = Literal[
    "queued", "starting", "running", "awaiting_approval", "retrying", "compacting", "switching", Outcome
]

MAX_EVENT_TEXT = 100_000
"""Tool output and diffs longer than this many characters are cut in events, and flagged `truncated`."""
ChangeKind = Literal["added", "modified", "deleted", "renamed"]


@dataclass(slots=True, frozen=True)
class Hunk:
    """One `@@` block of a unified diff."""

    old_start: int
    old_lines: int
    new_start: int
    new_lines: int
    lines: list[str]
    """Each with its leading space, `+`, `-` or backslash, and without its line feed."""


@dataclass(slots=True, frozen=True)
class FileChange:
    """What happened to one file. Every string is valid Unicode, whatever bytes the file holds."""

    path: str
    """Relative to the workspace."""
    change: ChangeKind
    old_path: str | None = None
    """Where a renamed file was."""
    diff: str = ""
    """A unified diff. A binary file has a one-line notice for a body; an unreadable one has nothing."""
    added: int = 0
    removed: int = 0
    hunks: list[Hunk] = field(default_factory=list)
    binary: bool = False


@dataclass(slots=True, kw_only=True)
class _Stamped:
    """The fields that the task fills in; whoever makes an event leaves them out."""

    task_id: str = ""
    seq: int = 0
    """The event's place in its task, from 0."""
    time: float = 0.0
    """Seconds since the epoch."""
    parent_call_id: str | None = None
    """Inside a sub-agent, the `Agent` call that started it."""


@dataclass(slots=True, kw_only=True)
class StatusEvent(_Stamped):
    """The task entered a phase. `completed`, `failed` or `cancelled` is its last event."""

    type: Literal["status"] = "status"
    phase: Phase
    detail: str = ""
    message_id: str | None = None
    """With `retrying`, the message whose tokens are abandoned."""


@dataclass(slots=True, kw_only=True)
class TokenEvent(_Stamped):
    """The next piece of a message's text."""

    type: Literal["token"] = "token"
    content: str
    message_id: str


@dataclass(slots=True, kw_only=True)
class ReasoningEvent(_Stamped):
    """The next piece of the model's visible reasoning."""

    type: Literal["reasoning"] = "reasoning"
    content: str
    message_id: str


@dataclass(slots=True, kw_only=True)
class ToolCallEvent(_Stamped):
    """The model asked for a tool; the gate has not judged it yet."""

    type: Literal["tool_call"] = "tool_call"
    call_id: str
    name: str
    """The canonical name."""
    input: dict[str, Any]
    """The canonical arguments."""
    vendor_name: str


@dataclass(slots=True, kw_only=True)
class ToolResultEvent(_Stamped):
    """How a call ended. Each call has exactly one, denied and interrupted calls too."""

    type: Literal["tool_result"] = "tool_result"
    call_id: str
    name: str
    output: str
    is_error: bool = False
    denied: bool = False
    truncated: bool = False
    title: str | None = None
    """A Python tool's own short label for this result."""
    metadata: dict[str, Any] | None = None
    """What a Python or MCP tool attached for the caller."""


@dataclass(slots=True, kw_only=True)
class FileWriteEvent(_Stamped):
    """A file changed on disk."""

    type: Literal["file_write"] = "file_write"
    path: str
    """Relative to the workspace."""
    change: Literal["added", "modified", "deleted", "renamed"]
    old_path: str | None = None


@dataclass(slots=True, kw_only=True)
class DiffEvent(_Stamped):
    """What one step did to one file."""

    type: Literal["diff"] = "diff"
    path: str
    diff: str
    added: int
    removed: int
    hunks: list[Hunk] = field(default_factory=list)
    """Empty when the diff is truncated."""
    truncated: bool = False


@dataclass(slots=True, frozen=True)
class Todo:
    """One entry of the model's plan."""

    content: str
    status: Literal["pending", "in_progress", "completed"] = "pending"


@dataclass(slots=True, kw_only=True)
class TodoEvent(_Stamped):
    """The model rewrote its plan."""

    type: Literal["todo"] = "todo"
    todos: list[Todo]


@dataclass(slots=True, kw_only=True)
class MetricEvent(_Stamped):
    """A measurement of one model step or of the task."""

    type: Literal["metric"] = "metric"
    name: str
    value: float
    unit: Literal["tokens", "usd", "s"]


@dataclass(slots=True, kw_only=True)
class ErrorEvent(_Stamped):
    """Something failed. The status that follows says whether the task goes on."""

    type: Literal["error"] = "error"
    code: ErrorCode
    message: str
    retryable: bool = False


Event = (
    StatusEvent
    | TokenEvent
    | ReasoningEvent
    | ToolCallEvent
    | ToolResultEvent
    | FileWriteEvent
    | DiffEvent
    | TodoEvent
    | MetricEvent
    | ErrorEvent
)


@cache
def event_json() -> TypeAdapter[Event]:
    """The pydantic adapter for events: `dump_json`, `validate_json` and `json_schema`."""
    return TypeAdapter(Annotated[Event, Field(discriminator="type")], config=ConfigDict(title="Event"))
