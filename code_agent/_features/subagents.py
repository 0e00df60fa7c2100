"""Sub-agents: further connections of the same task, behind the same gate, on every adapter."""

import asyncio
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

from code_agent._runtime.feature import Feature, RunningTask
from code_agent._runtime.plan import Plan
from code_agent._runtime.preflight import require_prices
from code_agent.errors import TaskError, unknown
from code_agent.options import SubAgent
from code_agent.permissions.calls import BUILT_IN
from code_agent.tools.tool import Tool, ToolContext, ToolOutput

MAX_AT_ONCE = 8

_GENERAL = "general-purpose"
_GENERAL_AGENT = SubAgent.model_construct(
    description="Researches a question or does a piece of work of several steps.", prompt=""
)
_ROLE = (
    "You are a sub-agent: another agent gave you this task, and sees only your last message. "
    "End with a complete report."
)


class SubAgents(Feature):
    def check(self, plan: Plan) -> Plan:
        self._own, known = plan.options.agents, [*sorted(BUILT_IN), *plan.other_names]
        for name, agent in self._own.items():
            for pattern in agent.tools or ():
                if not fnmatch.filter(known, pattern) and f"{pattern.partition('.')[0]}.*" not in known:
                    raise unknown("tool", pattern, known, f"agents.{name}.tools")
        if plan.options.max_cost_usd:
            for candidate in plan.candidates:
                require_prices(
                    candidate, [each.model for each in self._own.values() if each.model != "inherit"]
                )
        return plan

    async def tools(self, task: RunningTask | None) -> Sequence[Tool]:
        return [_agent_tool(self._own, task)]


def _agent_tool(own: Mapping[str, SubAgent], task: RunningTask | None) -> Tool:
    agents = {_GENERAL: _GENERAL_AGENT, **own}
    places = asyncio.Semaphore(MAX_AT_ONCE)

    async def delegate(arguments: Mapping[str, Any], context: ToolContext) -> ToolOutput:
        assert task
        prompt, kind = arguments.get("prompt"), str(arguments.get("subagent_type") or _GENERAL)
        if not isinstance(prompt, str) or not prompt.strip():
            return ToolOutput("Agent needs a prompt.", is_error=True)
        if kind not in agents:
            return ToolOutput(f"There is no sub-agent {kind}. Use one of {', '.join(agents)}.", is_error=True)
        async with places:
            return await _converse(task, agents[kind], prompt, context.call_id)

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
    return Tool("Agent", description, schema, delegate, read_only=True, delegable=False)


async def _converse(task: RunningTask, agent: SubAgent, prompt: str, call_id: str) -> ToolOutput:
    def offers(tool: Tool) -> bool:
        listed = agent.tools is None or any(fnmatch.fnmatchcase(tool.name, each) for each in agent.tools)
        return listed and tool.delegable

    if error := task.state.limits.reached():
        task.state.stop(error)
        return ToolOutput(error.message, is_error=True)
    role, model = (
        "\n\n".join(filter(None, [_ROLE, agent.prompt])),
        None if agent.model == "inherit" else agent.model,
    )
    try:
        report = await task.delegate(call_id, prompt, instructions=role, model=model, offers=offers)
        return ToolOutput(report or "The sub-agent said nothing.")
    except TaskError as error:
        return ToolOutput(f"The sub-agent failed. {error}", is_error=True)
