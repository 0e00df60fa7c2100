"""What an agent lends to its tasks, and the tools that a task gathers with it."""

import asyncio
import difflib
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from code_agent._mcp.bridge import Bridge
from code_agent._runtime.commands import TempDirs
from code_agent._runtime.connection import ManagedConnection
from code_agent._runtime.feature import PreparedTask
from code_agent._runtime.plan import Plan
from code_agent._runtime.pool import Pool
from code_agent._runtime.setups import Setups
from code_agent._runtime.slots import Slots
from code_agent._runtime.usage import load_prices
from code_agent._system.callbacks import being_cancelled
from code_agent.errors import ConfigError, TaskError
from code_agent.tools.builtin.seen import SEEN
from code_agent.tools.output import Output
from code_agent.tools.tool import Tool

REMEMBERED_SESSIONS = 1000


@dataclass(frozen=True, slots=True, kw_only=True)
class Resources:
    slots: Slots
    pool: Pool
    bridge: Bridge
    seen: dict[str, dict[str, bytes]]
    """By session, the files that its model has read, since a person may change one between two turns."""
    stores: bool
    """Whether sessions are kept, and so the vendor's journal."""
    live: bool = False
    """Whether the task is one turn of a conversation, whose connection and MCP servers stay open."""

    def tool_state(self, session_id: str) -> dict[str, Any]:
        """What the calls of a new task share."""
        seen = self.seen[session_id] = self.seen.pop(session_id, {})
        for oldest in list(self.seen)[:-REMEMBERED_SESSIONS]:
            self.seen.pop(oldest, None)
        return {SEEN: seen}


async def gather_tools(
    plan: Plan,
    resources: Resources,
    exits: AsyncExitStack,
    more: Sequence[Tool],
    output: Output | None,
    warn: Callable[[TaskError], None],
) -> list[Tool]:
    """All of a task's tools. Its MCP servers stay connected for as long as `exits` lasts."""
    merged, tools = plan.merged, [*plan.tools, *more, *([output.tool] if output else ())]
    if plan.mounts:
        from code_agent._runtime.backend_prompt import brief

        await brief(plan.mounts, plan.policy.unreadable)
    if merged.servers or merged.allow_tools:
        lasting = [server.id for server in merged.servers] if resources.live else merged.lasting
        connecting = resources.bridge.tools(
            merged.servers,
            merged.allow_tools,
            keep=[] if plan.mirror else lasting,  # a server does not outlive its folder
            workspace=plan.policy.folders[0],
            on_elicitation=plan.options.on_elicitation,
            warn=warn,
        )
        tools += (bridged := await exits.enter_async_context(connecting))
        if not merged.allow_tools:
            _check_spelling(plan, bridged)
    return tools


def open_spare(plan: Plan, setups: Setups, pool: Pool) -> ManagedConnection | None:
    """The spare for a task like this one, opened now if there is none.

    A trusted repo gets none: the vendor loads its hooks and servers when it opens, and they may change.
    """
    candidate = plan.candidates[0]
    if plan.options.trust_repo:
        return None
    connection = pool.find(candidate.adapter, lambda dirs, private: setups.make(candidate, dirs, private))
    if connection is None:
        dirs = TempDirs()
        pool.put(
            connection := ManagedConnection(
                candidate.adapter, setups.make(candidate, dirs, dirs.private()), dirs
            )
        )
    return connection


async def warm(prepared: PreparedTask, resources: Resources, wanted: Callable[[], bool]) -> None:
    """Have all that can be ready before the prompt is known, if it is still `wanted` by then."""
    plan = prepared.plan
    if plan.mirror:
        raise ConfigError("An isolated task has a new folder each time, so nothing can be warmed for it.")
    async with AsyncExitStack() as exits:
        own = [tool for feature in prepared.features for tool in await feature.tools(None)]
        output = Output(plan.shape, lambda _: None) if plan.shape else None
        tools = await gather_tools(plan, resources, exits, own, output, lambda _: None)
        setups = Setups(plan, plan.policy, tools, journal=resources.stores)
        connection = open_spare(plan, setups, resources.pool) if wanted() else None
    await asyncio.to_thread(load_prices)
    if connection:
        try:
            await connection.opened()
        except TaskError as error:
            raise error.edited(plan.conceal) from None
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
