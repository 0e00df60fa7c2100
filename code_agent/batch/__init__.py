"""Runs many tasks, a few at a time, within one budget, and keeps each result on disk as it comes."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from code_agent._system.loops import shielded
from code_agent.agent import Agent
from code_agent.batch.folder import OutputFolder
from code_agent.batch.lines import Tasks, checked_lines
from code_agent.batch.local import Batch, BatchSummary, ResultRecord
from code_agent.batch.remote import FleetBatch
from code_agent.errors import ConfigError
from code_agent.fleet.agent import FleetAgent
from code_agent.fleet.request import check_defaults
from code_agent.options import parse_options

if TYPE_CHECKING:
    from code_agent.run_options import RunOptions

__all__ = ["Batch", "BatchSummary", "ResultRecord", "opened", "run_batch"]

CONCURRENCY = 4


async def run_batch(
    agent: Agent,
    tasks: Tasks,
    out: str | os.PathLike[str],
    *,
    concurrency: int = CONCURRENCY,
    budget_usd: float | None = None,
    budget_tokens: int | None = None,
    on_result: Callable[[ResultRecord], Any] | None = None,
    **options: Unpack["RunOptions"],
) -> BatchSummary:
    """Run the tasks that the folder `out` does not show as finished. See docs/batch.md.

    `tasks` is the path of a JSON Lines file, or its lines as prompts and mappings. `options` are run options
    for every line. Cancelling this cancels the running tasks, and saves their results first.
    """
    async with opened(agent, tasks, out, options, concurrency, budget_usd, budget_tokens) as batch:
        return await batch.run(on_result)


@asynccontextmanager
async def opened(
    agent: Agent,
    tasks: Tasks,
    out: str | os.PathLike[str],
    options: Mapping[str, Any],
    concurrency: int,
    usd: float | None,
    tokens: int | None,
) -> AsyncIterator["Batch"]:
    """A batch that has passed every check and holds its folder."""
    if not isinstance(agent, Agent):
        raise ConfigError('A batch takes an agent first, such as create_agent("codex").')
    if not (isinstance(out, str | os.PathLike) and os.fspath(out)):
        raise ConfigError("out must be the path of a folder for the results.")
    for name, count in (("concurrency", concurrency), ("budget_tokens", 1 if tokens is None else tokens)):
        if type(count) is not int or count < 1:
            raise ConfigError(f"{name} must be a whole number from 1.")
    if usd is not None and not (type(usd) in (int, float) and 0 < usd < math.inf):
        raise ConfigError("budget_usd must be a number above 0.")
    kind: type[Batch] = Batch
    levels: list[Mapping[str, Any]] = [options]
    if isinstance(agent, FleetAgent):
        kind = FleetBatch
        await asyncio.to_thread(check_defaults, None, levels)
    else:
        parse_options(options)  # a bad one is no line's fault
        if not any("isolation" in each.options.model_fields_set for each in agent.merged_defaults()):
            levels.insert(0, {"isolation": "worktree"})
    # Passing the budget as a cost limit makes the checks refuse a model with no known price.
    lines = await checked_lines(agent, tasks, [{"max_cost_usd": usd}, *levels])
    folder, held = OutputFolder(Path(out).expanduser().absolute()), ExitStack()
    # One thread keeps the writes in order, and lets go of the folder only after the last of them.
    disk, loop = ThreadPoolExecutor(1, "code-agent-batch"), asyncio.get_running_loop()
    try:
        await loop.run_in_executor(disk, held.enter_context, folder.opened())
        if usd and folder.spent.cost_usd is None:
            raise ConfigError(
                f"The cost of an earlier run in {folder.path} is unknown; give the budget in tokens."
            )
        batch = kind(agent, lines, levels, folder, disk, concurrency, usd, tokens)
        await batch.prepare()
        yield batch
    finally:
        closing = loop.run_in_executor(disk, held.close)
        disk.shutdown(wait=False)
        with shielded():
            await asyncio.shield(closing)
