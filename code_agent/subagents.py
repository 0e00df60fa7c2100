"""Sub-agents: further connections of the same task, behind the same gate, on every adapter."""

import asyncio
import fnmatch
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from code_agent.errors import TaskError
from code_agent.options import SubAgent
from code_agent.permissions.calls import OUTPUT, TEAM
from code_agent.tools.tool import Tool, ToolContext, ToolOutput

if TYPE_CHECKING:
    from code_agent.run import Run

MAX_AT_ONCE = 8

_GENERAL = "general-purpose"
_GENERAL_AGENT = SubAgent.model_construct(
    description="Researches a question or does a piece of work of several steps.", prompt=""
)
_ROLE = (
    "You are a sub-agent: another agent gave you this task, and sees only your last message. "
    "End with a complete report."
)


def agent_tool(own: Mapping[str, SubAgent], run: "Run | None") -> Tool:
    """The `Agent` tool. Without a run it serves only to describe a spare connection."""
    agents = {_GENERAL: _GENERAL_AGENT, **own}
    places = asyncio.Semaphore(MAX_AT_ONCE)

    async def delegate(arguments: Mapping[str, Any], context: ToolContext) -> ToolOutput:
        assert run
        prompt, kind = arguments.get("prompt"), str(arguments.get("subagent_type") or _GENERAL)
        if not isinstance(prompt, str) or not prompt.strip():
            return ToolOutput("Agent needs a prompt.", is_error=True)
        if kind not in agents:
            return ToolOutput(f"There is no sub-agent {kind}. Use one of {', '.join(agents)}.", is_error=True)
        async with places:
            return await _converse(run, agents[kind], prompt, context.call_id)

    kinds = "\n".join(f"- {name}: {agent.description}" for name, agent in agents.items())
    description = (
        "Hand a self-contained task to a sub-agent, which sees nothing of this conversation and returns its "
        f"report. Several calls in one reply run at the same time. The kinds:\n{kinds}"
    )
    properties = {
        "description": {"type": "string", "description": "The task in a few words."},
        "prompt": {"type": "string", "description": "The whole task."},
        "subagent_type": {"type": "string", "enum": list(agents)},
    }
    schema = {"type": "object", "properties": properties, "required": ["prompt"]}
    # Marked read-only so that several run together; each of a sub-agent's own calls is judged.
    return Tool("Agent", description, schema, delegate, read_only=True)


async def _converse(run: "Run", agent: SubAgent, prompt: str, call_id: str) -> ToolOutput:
    def offered(tool: Tool) -> bool:
        listed = agent.tools is None or any(fnmatch.fnmatchcase(tool.name, each) for each in agent.tools)
        return listed and tool.name not in ("Agent", OUTPUT, *(TEAM if run.plan.options.team else ()))

    if error := run.limits.reached():
        run.stop(error)
        return ToolOutput(error.message, is_error=True)
    assert run.dialogue.link and run.site
    parent, policy = run.dialogue.link.setup, run.plan.policy
    setup = replace(
        parent,
        workspace=parent.workspace if policy.mounts else policy.folders[0],  # a leader may have moved
        model=parent.model if agent.model == "inherit" else agent.model,
        instructions="\n\n".join(filter(None, [parent.instructions, _ROLE, agent.prompt])),
        tools={name: tool for name, tool in run.setups.tools.items() if offered(tool)},
        private=run.site.private(),
        journal=None,
        resume=False,
    )
    try:
        return ToolOutput(await run.aside(setup, prompt, call_id) or "The sub-agent said nothing.")
    except TaskError as error:
        return ToolOutput(f"The sub-agent failed. {error}", is_error=True)
