"""What an agent lends to its tasks, and the tools that a task gathers with it."""

import asyncio
import difflib
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from code_agent.callbacks import being_cancelled
from code_agent.errors import ConfigError, TaskError
from code_agent.link import Link, Site
from code_agent.meter import load_prices
from code_agent.plan import Plan
from code_agent.setups import Setups
from code_agent.slots import Slots
from code_agent.spares import Spares
from code_agent.subagents import agent_tool
from code_agent.tools.mcp.bridge import Bridge
from code_agent.tools.output import Output
from code_agent.tools.tool import Tool

if TYPE_CHECKING:
    from code_agent.run import Run


@dataclass(frozen=True, slots=True, kw_only=True)
class Equipment:
    slots: Slots
    spares: Spares
    bridge: Bridge
    stores: bool
    """Whether sessions are kept, and so the vendor's journal."""
    live: bool = False
    """Whether the task is one turn of a conversation, whose connection and MCP servers stay open."""


async def equip(plan: Plan, equipment: Equipment, exits: AsyncExitStack, run: "Run | None" = None) -> Setups:
    """Connect the MCP servers for as long as `exits` lasts, and describe the task as it stands now."""
    merged = plan.merged
    if plan.policy.mounts:
        from code_agent.backends.briefing import brief

        await brief(plan.policy.mounts, plan.policy.unreadable)
    tools = [*plan.tools, agent_tool(plan.options.agents, run)]
    if plan.team:
        tools += plan.team.tools(run, exits)
    if plan.memory:
        tools += plan.memory.tools(plan.conceal)
    if plan.shape:
        tools.append((run.output if run and run.output else Output(plan.shape, lambda _: None)).tool)
    if merged.servers or merged.allow_tools:
        lasting = [server.id for server in merged.servers] if equipment.live else merged.lasting
        connecting = equipment.bridge.tools(
            merged.servers,
            merged.allow_tools,
            keep=[] if plan.mirror else lasting,  # a server does not outlive its folder
            workspace=plan.policy.folders[0],
            on_elicitation=plan.options.on_elicitation,
            warn=run.warn if run else lambda _: None,
        )
        tools += (bridged := await exits.enter_async_context(connecting))
        if not merged.allow_tools:
            _check_spelling(plan, bridged)
    return Setups(plan, tools, journal=equipment.stores)


def open_spare(plan: Plan, setups: Setups, spares: Spares) -> Link | None:
    """The spare for a task like this one, opened now if there is none.

    A trusted repo gets none: the vendor loads its hooks and servers when it opens, and they may change.
    """
    leg = plan.legs[0]
    if plan.options.trust_repo:
        return None
    link = spares.find(leg.adapter, lambda site, private: setups.make(leg, site, private))
    if link is None:
        site = Site()
        spares.put(link := Link(leg.adapter, setups.make(leg, site, site.private()), site))
    return link


async def warm(plan: Plan, equipment: Equipment, wanted: Callable[[], bool]) -> None:
    """Have all that can be ready before the prompt is known, if it is still `wanted` by then."""
    if plan.mirror:
        raise ConfigError("An isolated task has a new folder each time, so nothing can be warmed for it.")
    async with AsyncExitStack() as exits:
        setups = await equip(plan, equipment, exits)
        link = open_spare(plan, setups, equipment.spares) if wanted() else None
    await asyncio.to_thread(load_prices)
    if link:
        try:
            await link.opened()
        except TaskError as error:
            raise TaskError(error.code, plan.conceal(error.message)) from None
        except asyncio.CancelledError:
            if being_cancelled():  # and not just the spare, by `aclose` or to make room
                raise


def _check_spelling(plan: Plan, tools: list[Tool]) -> None:
    """A misspelt rule would leave its tool open, and a server's tools are known only once it has started."""
    names = [tool.name for tool in tools]
    for rule in plan.policy.deny + plan.policy.ask:
        server, dot, tool = rule.text.strip().partition(".")
        if rule.bare and dot and not rule.source and not any(map(rule.covers, names)):
            own = [name.partition(".")[2] for name in names if name.startswith(f"{server}.")]
            for near in difflib.get_close_matches(tool, own, n=1, cutoff=0.8):
                raise TaskError(
                    "mcp", f'The rule "{rule.text}" matches no tool; did you mean "{server}.{near}"?'
                )
