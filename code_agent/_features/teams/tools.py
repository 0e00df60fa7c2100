"""A team's tools, as the models see them."""

from dataclasses import replace
from typing import Annotated, Literal

from annotated_types import Ge, Le

from code_agent._features.teams.board import LEADER, Status
from code_agent._features.teams.roster import MOVING, Roster
from code_agent._features.teams.team import RunningTeam
from code_agent.tools.builtin.declare import Declared, Refusal
from code_agent.tools.tool import Tool, ToolContext


def shared_tools(crew: RunningTeam | None, who: str) -> list[Tool]:
    """Those of the leader and of each teammate."""

    async def send(
        context: ToolContext,
        to: Annotated[str, 'A teammate\'s name, or "leader".'],
        message: Annotated[str, "The text."],
    ) -> str:
        """Send a message within the team. A teammate that is working gets it at its next step, and an idle
        one wakes with all that it knew. The leader gets it from TeamWait."""
        assert crew
        return await crew.send(who, to, message)

    async def create(
        context: ToolContext,
        subject: Annotated[str, "The work, in a few words."],
        description: Annotated[str, "What whoever takes it needs to know."] = "",
    ) -> str:
        """Add an item to the team's shared list. Nobody is told; use SendMessage for that."""
        assert crew
        return crew.board.add(subject, description)

    async def update(
        context: ToolContext,
        task_id: Annotated[int, "The item's id."],
        status: Annotated[Status | None, "in_progress claims it, and pending frees it."] = None,
        owner: Annotated[str, "Whom to give it to."] = "",
    ) -> str:
        """Claim, complete, free or assign an item of the shared list. Claim an item before you work on it:
        if someone else has it, this fails."""
        assert crew
        if owner not in ("", LEADER) and crew.find(owner, besides="").result:
            raise Refusal(f"{owner} has ended; name someone else.")
        return crew.board.update(who, task_id, status, owner or None)

    async def show(context: ToolContext) -> str:
        """Show the team's shared list, with each item's id, status and owner."""
        assert crew
        return str(crew.board)

    return _for_the_team(
        Declared("SendMessage", send).tool,
        Declared("TaskCreate", create).tool,
        Declared("TaskUpdate", update).tool,
        Declared("TaskList", show, read_only=True).tool,
    )


def leader_tools(roster: Roster, crew: RunningTeam | None) -> list[Tool]:
    async def create(
        context: ToolContext,
        name: Annotated[str, "What the team calls it: letters, digits, - and _."],
        prompt: Annotated[str, "Its whole task; it sees nothing of this conversation."],
        adapter: Annotated[str, "What it runs on."] = "",
    ) -> str:
        """Start one teammate, which works in the background in a private copy of your current files. Edits to
        the same or nearby lines conflict, so divide the work. Hear them with TeamWait, and take their changes
        with TeamApply before you finish: when your turn ends, so do they."""
        assert crew
        return await crew.start(name, prompt, adapter, context.call_id, shared_tools(crew, name))

    async def wait(
        context: ToolContext,
        all: Annotated[bool, "Wait until no teammate is working, not just for the next message."] = False,
        seconds: Annotated[int, "The longest wait; no limit by default.", Ge(0), Le(10**6)] = 0,
    ) -> str:
        """Wait for the teammates' messages and reports, and get those that have come. It returns at once if
        no teammate is working."""
        assert crew
        return await crew.wait(everyone=all, seconds=seconds)

    async def apply(context: ToolContext, name: Annotated[str, "The teammate."]) -> str:
        """Bring the changes of a teammate that is idle or has ended into your workspace, all or nothing.
        Later calls bring only what it has changed since."""
        assert crew
        return await crew.bring_home(name, context.call_id)

    async def delete(
        context: ToolContext, name: Annotated[str, "The teammate; all of them by default."] = ""
    ) -> str:
        """End a teammate, or the whole team. Changes that you have not taken are kept for TeamApply."""
        assert crew
        return await crew.delete(name)

    async def enter(context: ToolContext) -> str:
        """Move into a private copy of the workspace, to try something without changing the user's files."""
        assert crew
        return await crew.detour.enter()

    async def leave(
        context: ToolContext,
        action: Annotated[Literal["keep", "discard"], "keep applies the changes to the workspace."],
    ) -> str:
        """Leave the copy that EnterWorktree made, and delete it. Its background commands are killed."""
        assert crew
        return await crew.detour.exit(keep=action == "keep", call_id=context.call_id)

    start = Declared("TeamCreate", create).tool
    start.schema["properties"]["adapter"]["enum"] = names = list(roster.plans)
    terms = f" Up to {roster.size} at a time, on {names[0]} unless you say otherwise."
    return _for_the_team(
        replace(start, description=start.description + terms),
        Declared("TeamWait", wait).tool,
        Declared("TeamApply", apply).tool,
        Declared("TeamDelete", delete).tool,
        *shared_tools(crew, LEADER),
        *([Declared(MOVING[0], enter).tool, Declared(MOVING[1], leave).tool] if roster.moves else []),
    )


def _for_the_team(*tools: Tool) -> list[Tool]:
    return [replace(tool, internal=True, delegable=False) for tool in tools]
