"""Takes in what the model says on one connection: text, retries and usage."""

import time
from collections.abc import Callable

from code_agent._runtime.notices import Spent
from code_agent._runtime.state import TaskState
from code_agent.adapter import Step
from code_agent.errors import TaskError
from code_agent.events import ErrorEvent, Event, StatusEvent

_PAUSES = ("retrying", "compacting")
"""Phases whose end no vendor reports. They are over when the model speaks."""


class Replies:
    """Implements `adapter.Listener`, which documents its methods."""

    def __init__(
        self,
        task: TaskState,
        parent_call_id: str | None = None,
        on_compacting: Callable[[], None] = lambda: None,
    ) -> None:
        self._task, self.parent_call_id, self._on_compacting = task, parent_call_id, on_compacting
        self.closed = False
        self.heard = False
        """Whether the vendor has reported anything."""
        self.ended_calls: set[str] = set()
        self._unreported: Step | None = None
        self._message_id: str | None = None
        self._message: list[str] = []
        self._before = ""
        self._recorded = 0
        """How many pieces of the current message the session has."""
        self._goes_on = False
        """Whether another request follows the reply that is not reported yet, for calls or steering."""
        self._said_this_turn = False

    @property
    def text(self) -> str:
        """The model's last message."""
        return "".join(self._message) or self._before

    @property
    def fresh_text(self) -> str:
        """The last message, if it belongs to the latest turn and no call came after it."""
        return self.text if self._said_this_turn else ""

    def begin_turn(self) -> None:
        self._said_this_turn = False

    def steered(self) -> None:
        self.record_text()
        self._goes_on = True

    def called(self, call_id: str) -> None:
        self.steered()
        self.begin_turn()
        self.ended_calls.discard(call_id)

    def record_text(self) -> None:
        """Keep in the session what the model has said so far."""
        if self.parent_call_id is None and (pieces := self._message[self._recorded :]):
            self._task.recorder.assistant(self._task.plan.conceal("".join(pieces)))
        self._recorded = len(self._message)

    def emit(self, event: Event) -> None:
        if self.closed:
            return
        task = self._task
        event.parent_call_id, self.heard = self.parent_call_id, True
        if task.stream.phase in _PAUSES and event.type in ("token", "reasoning", "tool_call"):
            task.stream.push(StatusEvent(phase="running", parent_call_id=self.parent_call_id))
        if event.type != "token" and event.type != "reasoning":
            task.report(event)
            if event.type == "status" and event.phase == "compacting":
                self._on_compacting()
            return
        if not event.content.isascii():
            event.content = event.content.encode(errors="replace").decode()
        if event.type == "token":
            if event.message_id != self._message_id:
                self.record_text()
                self._before, self._message_id = self.text, event.message_id
                self._message, self._recorded = [], 0
                task.seconds_to_token = task.seconds_to_token or time.monotonic() - task.started
            self._message.append(event.content)
            self._said_this_turn = True
        task.stream.push(event)

    def retrying(self, error: TaskError, message_id: str | None = None) -> None:
        if message_id is not None and message_id == self._message_id:
            self._message, self._recorded = [], 0
        self.emit(ErrorEvent(code=error.code, message=self._task.plan.conceal(error.message), retryable=True))
        self.emit(StatusEvent(phase="retrying", detail=error.code, message_id=message_id))

    def spent(self, step: Step) -> None:
        self.report_step(now=True)
        self.record_text()
        task = self._task
        task.meter.add(step)
        task.log.debug("Step on %s: %d tokens in, %d out.", step.model, step.input_tokens, step.output_tokens)
        task.notify(Spent(step, self.parent_call_id))
        self._unreported = step
        self.report_step()

    def stderr(self, line: str) -> None:
        self._task.log.stderr(line)

    def report_step(self, *, now: bool = False) -> None:
        """Vendors give a reply's usage before, among or after its calls; its metrics always come after."""
        task, step = self._task, self._unreported
        if step and (now or self.ended_calls.issuperset(step.call_ids)):
            self._unreported = None
            task.stream.push_when(task.meter.ready(), lambda: task.meter.metrics(step, self.parent_call_id))
            goes_on, self._goes_on = self._goes_on, False
            if goes_on and (error := task.limits.reached()):
                task.stop(error)

    def close(self) -> None:
        """Nothing more is reported afterwards."""
        self.record_text()
        self._goes_on = False
        self.report_step(now=True)
        self.closed = True
