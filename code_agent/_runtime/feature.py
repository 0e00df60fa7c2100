"""How teams, memory, sub-agents, tracing and checkpoints attach to a task. The runtime knows none of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from code_agent._runtime.calls import Calls
from code_agent._runtime.notices import Notice
from code_agent._runtime.plan import Candidate, Plan
from code_agent._runtime.state import TaskState
from code_agent._runtime.workspace import Workspace
from code_agent._workspace.mirror import Mirror
from code_agent.events import Event
from code_agent.result import Result
from code_agent.sessions.catalog import Sessions
from code_agent.tools.tool import Tool


class Feature(Protocol):
    """One object serves one task. A subclass overrides only what it needs."""

    def check(self, plan: Plan) -> Plan:
        """Refuse the run before any work, or give the plan as the feature needs it. It may block."""
        return plan

    async def tools(self, task: "RunningTask | None") -> Sequence[Tool]:
        """Called once the task has its workspace. With no task, they only describe a spare connection."""
        return ()

    async def preface(self, connection: object) -> str:
        """Text for the model before the task's first prompt on this connection."""
        return ""

    def on_event(self, event: Event | Notice) -> None:
        """Told of each event and notice as it happens, `Created` first."""
        return

    async def aclose(self) -> Mapping[str, Any]:
        """Called when the model has stopped, before the workspace closes. Gives fields for the Result."""
        return {}


@dataclass(frozen=True, slots=True)
class PreparedTask:
    """A run that has passed every check, and can be started once."""

    plan: Plan
    features: Sequence[Feature]


class RunningTask(Protocol):
    """All that a feature may do with a task."""

    state: TaskState
    sessions: Sessions
    workspace: Workspace
    """The present one. Setting it moves the task."""

    @property
    def candidate(self) -> Candidate:
        """The adapter that has the task now."""

    @property
    def text(self) -> str:
        """The model's last message."""

    @property
    def tools(self) -> Mapping[str, Tool]:
        """Those that the model is offered; none before the task has started."""

    def said(self) -> tuple[str, ...]:
        """The user's words in this session."""

    async def steer(self, text: str) -> bool:
        """Whether a turn is running, and took the text in."""

    async def result(self) -> Result:
        """Wait for the end, and clean up. Whoever started the task calls this, once."""

    def calls(self, parent_call_id: str) -> Calls:
        """For passing calls through the gate on a call's behalf. It takes no diffs. Close it."""

    async def delegate(
        self,
        call_id: str,
        prompt: str,
        *,
        instructions: str,
        model: str | None,
        offers: Callable[[Tool], bool],
    ) -> str:
        """One turn on a further connection of the current adapter. Returns its last message."""

    async def copy_workspace(self, mirror: Mirror) -> Workspace:
        """A private copy of the present workspace, ready to be moved into. Close and remove it."""

    async def start_child(self, prepared: PreparedTask) -> "RunningTask":
        """Another task, with a session of its own, that asks this task's approver and spends its budget."""


@dataclass(frozen=True)
class Created(Notice):
    """The task exists, and may be about to wait in line."""

    task: RunningTask
