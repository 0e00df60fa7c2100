"""What a task tells its features besides its events. Callers never see these."""

from collections.abc import Sequence
from dataclasses import dataclass

from code_agent.adapter import Step
from code_agent.images import Image
from code_agent.result import Result


class Notice:
    type = "notice"
    """As events have, so that a feature can test either kind by it."""


@dataclass(frozen=True)
class Prompted(Notice):
    """A prompt is on its way to the model."""

    parts: Sequence[str | Image]


class Steered(Notice):
    """The running turn has taken in one more message."""


@dataclass(frozen=True)
class Spent(Notice):
    step: Step
    parent_call_id: str | None


@dataclass(frozen=True)
class Delegated(Notice):
    """A call has opened a connection of its own."""

    call_id: str


@dataclass(frozen=True)
class Executing(Notice):
    """A tool is about to run. It is told in that call's own asyncio task."""

    call_id: str
    parent_call_id: str | None


@dataclass(frozen=True)
class Finalizing(Notice):
    """A call has its result, and its diff is still to come; or, once `done`, has come."""

    done: bool


class WorkEnded(Notice):
    """The task asks the model nothing more, and starts to clean up."""


class Concluding(Notice):
    """Only the events that tell of the task's end are still to come."""


@dataclass(frozen=True)
class Ended(Notice):
    result: Result
