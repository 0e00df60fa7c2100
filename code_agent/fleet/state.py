"""What a task's log holds, and what it adds up to. The caller and the next worker read it the same way."""

import base64
import dataclasses
import json
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from code_agent.adapter import Step
from code_agent.errors import ErrorCode
from code_agent.events import ErrorEvent, Event, Outcome, StatusEvent, Todo, ToolCallEvent, ToolResultEvent
from code_agent.permissions.calls import ApprovalRequest
from code_agent.result import Check, Denial, ToolCall, Usage

ENDED_OUTSIDE = "The task's workflow was ended from outside."
_SILENT = "Its worker stopped answering."
_CUT_OFF = "Interrupted when its worker stopped; it may have run in part."


@dataclass(frozen=True, slots=True)
class ControlMessage:
    """A short message in the log, from a caller, a worker or the workflow."""

    kind: Literal["queued", "begin", "left", "send", "thinking", "allow", "deny", "cancel", "end"]
    id: str = ""
    """Of a `send`, of the question that is being answered, or of the activity that begins."""
    text: str = ""
    attempt: int = 0
    """From a worker, its attempt."""
    limit: int = 0
    """With `begin`, how many attempts may fail."""
    input: dict[str, Any] | None = None
    always: bool = False
    code: ErrorCode | None = None
    """With `end`, why the task failed. Without one, it was cancelled. With `left`, none is a drain."""


@dataclass(frozen=True, slots=True)
class PendingApproval:
    """An approval that the worker waits for."""

    request: ApprovalRequest
    patience: float
    """The worker gives up on a caller that is silent for this many seconds."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Ending:
    """The part of a Result that only the end of the task gives."""

    status: Outcome
    text: str = ""
    output: Any = None
    code: ErrorCode | None = None
    message: str = ""
    patch: str | None = None
    """In base64. None when it equals the patches of the steps, joined."""
    check: Check | None = None
    change: Literal["known", "unknown"] = "known"
    outside_patch: tuple[str, ...] = ()


@dataclass(slots=True, kw_only=True)
class LogEntry:
    """What a worker has to add since its last entry. All of them together are the checkpoint."""

    events: list[Annotated[Event, Field(discriminator="type")]] = field(default_factory=list)
    messages: list[dict[str, Any]] = field(default_factory=list)
    patches: list[str] = field(default_factory=list)
    """One for each step that wrote, in base64."""
    unreadable: list[str] = field(default_factory=list)
    """Changed files whose text the rules hide."""
    steps: list[Step] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    """Without their output, which the events have."""
    denials: list[Denial] = field(default_factory=list)
    heard: list[str] = field(default_factory=list)
    """The `send` messages that the task took."""
    questions: dict[str, PendingApproval] | None = None
    """All the open ones, if they have changed."""
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0
    """Like `usage`, over all attempts."""
    adapter: str = ""
    commit: str = ""
    workspace: str = ""
    ending: Ending | None = None


def dump(value: LogEntry | ControlMessage) -> bytes:
    """JSON. Not through pydantic, which refuses the lone surrogates that a tool may give."""

    def plain(value: Any) -> Any:
        if not dataclasses.is_dataclass(value):
            return str(value)
        fields = ((each, getattr(value, each.name)) for each in dataclasses.fields(value))
        return {each.name: held for each, held in fields if each.name == "type" or held != each.default}

    return json.dumps(value, default=plain, skipkeys=True, separators=(",", ":")).encode()


@cache
def parsers() -> tuple[TypeAdapter[LogEntry], TypeAdapter[ControlMessage]]:
    """Slow the first time, so call it in a thread."""
    return TypeAdapter(LogEntry), TypeAdapter(ControlMessage)


class LogState:
    """A task as its log has it so far.

    The server puts the log in one order, so all readers agree that an attempt counts until the next begins.
    """

    def __init__(self) -> None:
        self.attempt = 0
        self.owner = ""
        """The activity that runs the task. Another workflow may ask for the same task id."""
        self.workers = 0
        """How many have worked on it."""
        self.drains: set[int] = set()
        self.overdue = 0
        """How many attempts have begun beyond the limit."""
        self.last_fault = _SILENT
        self.latest = LogEntry()
        self.events: list[Event] = []
        """Those that the reader has not taken yet."""
        self.messages: list[dict[str, Any]] = []
        self.patches: list[bytes] = []
        self.unreadable: set[str] = set()
        self.steps: list[Step] = []
        self.calls: list[ToolCall] = []
        self.denials: list[Denial] = []
        self.todos: list[Todo] = []
        self.sent: dict[str, str] = {}
        self.heard: set[str] = set()
        self.questions: dict[str, PendingApproval] = {}
        self.cancelled = False
        self.ending: Ending | None = None
        self._held = False
        """Whether a worker has the task, as far as the log shows."""
        self._pieces: list[bytes] = []
        self._next = 0
        self._open: dict[tuple[str | None, str], ToolCallEvent] = {}
        self._outputs: dict[tuple[str | None, str], str] = {}
        self._unfinished: str | None = None
        """The message that is being streamed."""

    @property
    def patch(self) -> bytes:
        """Once it has ended, the change from the commit."""
        if self.ending and self.ending.patch is not None:
            return base64.b64decode(self.ending.patch)
        return b"".join(self.patches)

    @property
    def text(self) -> str:
        """The model's last message so far."""
        said = (each.get("text", "") for each in reversed(self.messages) if each["role"] == "assistant")
        return next(said, "")

    def apply(self, control: ControlMessage, time: float) -> None:
        if self.ending:
            return
        if control.kind == "begin" and control.attempt > self.attempt and self.owner in ("", control.id):
            self.overdue = max(control.attempt - len(self.drains) - control.limit, 0)
            self._interrupt(time)
            if not self.overdue:
                self.workers, self.last_fault = self.workers + 1, _SILENT
            if self.attempt and not self.overdue:
                message = "Its worker stopped; another goes on from the last checkpoint."
                self.events.append(ErrorEvent(code="crashed", message=message, retryable=True, time=time))
                self._note(StatusEvent(phase="retrying", detail="crashed", message_id=self._unfinished), time)
            self.attempt, self.owner, self._next, self._pieces = control.attempt, control.id, 0, []
            self._held = True
        elif control.kind == "left" and control.id == self.owner:
            self._held &= control.attempt != self.attempt
            if control.code:
                self.last_fault = control.text
            else:
                self.drains.add(control.attempt)
        elif control.kind == "queued" and not self.attempt:
            self._note(StatusEvent(phase="queued", detail=control.text), time)
        elif control.kind == "send":
            self.sent[control.id] = control.text
        elif control.kind == "cancel" and self._held:
            self.cancelled = True
        elif control.kind in ("cancel", "end") and control.attempt in (0, self.attempt):
            self._interrupt(time)
            status: Outcome = "failed" if control.code else "cancelled"
            self.ending = Ending(status=status, text=self.text, code=control.code, message=control.text)
            if control.code:
                self._note(ErrorEvent(code=control.code, message=control.text), time)
            self._note(StatusEvent(phase=status), time)

    def add(self, attempt: int, number: int, last: bool, piece: bytes) -> None:
        """Take a piece of an entry. One that comes twice, or from a replaced attempt, is ignored."""
        if self.ending or (attempt, number) != (self.attempt, self._next):
            return
        self._next += 1
        self._pieces.append(piece)
        if last:
            data, self._pieces = b"".join(self._pieces), []
            self._enter(parsers()[0].validate_python(json.loads(data)))

    def _enter(self, entry: LogEntry) -> None:
        for event in entry.events:
            self._note(event, event.time)
        self.messages += entry.messages
        self.patches += map(base64.b64decode, entry.patches)
        self.unreadable.update(entry.unreadable)
        self.steps += entry.steps
        for call in entry.calls:
            self.calls.append(
                replace(call, output=self._outputs.get((call.parent_call_id, call.call_id), ""))
            )
        self.denials += entry.denials
        self.heard.update(entry.heard)
        self.questions = self.questions if entry.questions is None else entry.questions
        self.latest, self.ending = entry, entry.ending

    def _note(self, event: Event, time: float) -> None:
        event.time = time
        self.events.append(event)
        if event.type == "tool_call":
            self._open[event.parent_call_id, event.call_id] = event
        elif event.type == "tool_result":
            self._open.pop((event.parent_call_id, event.call_id), None)
            self._outputs[event.parent_call_id, event.call_id] = event.output
        elif event.type == "todo" and event.parent_call_id is None:
            self.todos = event.todos
        if event.parent_call_id is None:
            self._unfinished = event.message_id if event.type in ("token", "reasoning") else None

    def _interrupt(self, time: float) -> None:
        """Give every open call its result, the innermost first."""
        for call in reversed(self._open.values()):
            both: dict[str, Any] = {"call_id": call.call_id, "name": call.name, "output": _CUT_OFF}
            both |= {"is_error": True, "parent_call_id": call.parent_call_id}
            self.events.append(ToolResultEvent(**both, time=time))
            self.calls.append(ToolCall(**both, input=call.input, denied=False))
        self._open, self.questions = {}, {}
