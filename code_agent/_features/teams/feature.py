"""What the option `team` adds to a task."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from code_agent._features.teams.roster import Roster, with_team
from code_agent._features.teams.team import RunningTeam
from code_agent._features.teams.tools import leader_tools
from code_agent._runtime.feature import Feature, PreparedTask, RunningTask
from code_agent._runtime.notices import Notice, Steered, WorkEnded
from code_agent._runtime.plan import Plan
from code_agent.events import Event
from code_agent.tools.tool import Tool


class Teams(Feature):
    _roster: Roster

    def __init__(self, prepare: Callable[[Plan], PreparedTask]) -> None:
        """`prepare` gives a teammate its own features. It blocks."""
        self._prepare = prepare
        self._crew: RunningTeam | None = None

    def check(self, plan: Plan) -> Plan:
        plan, self._roster = with_team(plan)
        return plan

    async def tools(self, task: RunningTask | None) -> Sequence[Tool]:
        self._crew = RunningTeam(task, self._roster, self._prepare) if task else None
        return leader_tools(self._roster, self._crew)

    def on_event(self, event: Event | Notice) -> None:
        if self._crew and isinstance(event, Steered):
            self._crew.hear_the_user()
        elif self._crew and isinstance(event, WorkEnded):
            self._crew.halt()

    async def aclose(self) -> Mapping[str, Any]:
        if not self._crew:
            return {}
        await self._crew.task.state.attempt(self._crew.close())
        return {"team": self._crew.results}
