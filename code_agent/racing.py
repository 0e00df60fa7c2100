"""Gives one task to several agents, each in a private copy, and ranks what they made."""

import asyncio
import math
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from code_agent._system.loops import shielded
from code_agent.adapter.choices import Choice
from code_agent.agent import Agent
from code_agent.create import create_agent
from code_agent.errors import ConfigError, Setting, UnsupportedError
from code_agent.options import OPTIONS, parse_options
from code_agent.prompts import Prompt
from code_agent.result import Result
from code_agent.task import Task

if TYPE_CHECKING:
    from code_agent.agent import PreparedTask
    from code_agent.run_options import RunOptions

Entrant = Agent | Choice | Sequence[Choice]


@dataclass(frozen=True, slots=True)
class Entry:
    """How one entrant did."""

    name: str
    """Its adapter, with the model if one was named, and a number if two are alike."""
    result: Result
    passed: bool
    """Whether it can win: it completed, changed something and passed the check."""

    @property
    def lines(self) -> int:
        """The lines added and removed. A file with neither, such as a binary one, counts as one."""
        return sum(file.added + file.removed or 1 for file in self.result.files)


class Standings(list[Entry]):
    """Every entrant, the best first."""

    @property
    def winner(self) -> Entry | None:
        """None if no entrant passed."""
        return self[0] if self and self[0].passed else None


async def race(
    entrants: Sequence[Entrant],
    prompt: Prompt,
    *,
    first: bool = False,
    require_change: bool = True,
    **options: Unpack["RunOptions"],
) -> Standings:
    """Nothing is applied: call `winner.result.apply()`. Cancelling this cancels every entrant.

    An entrant is an agent, or anything that `create_agent` takes. Among the run options, `check` is a
    command that a good result passes. With `first`, the first to pass wins and the others are cancelled.
    """
    async with started(entrants, prompt, options) as tasks:
        return await judge(tasks, first=first, require_change=require_change)


@asynccontextmanager
async def started(
    entrants: Sequence[Entrant], prompt: Prompt, options: Mapping[str, Any]
) -> AsyncIterator[dict[str, Task]]:
    """The entrants' tasks by name, started once all have passed their checks. Leaving cancels them."""
    if not isinstance(entrants, list | tuple) or not entrants:
        raise ConfigError('A race takes a list of entrants, such as ["claude", "codex"].')
    if isinstance(prompt, AsyncIterable):
        raise ConfigError("Only one entrant could read an async prompt; give a race text.")
    given = parse_options(options)
    if given.isolation == "none" and "isolation" in given.model_fields_set:
        raise ConfigError("The entrants of a race always work in private copies; leave isolation out.")
    ready = await asyncio.to_thread(_prepare, entrants, prompt, {**options, "isolation": "worktree"})
    tasks: dict[str, Task] = {}

    async def finish() -> None:
        await asyncio.gather(*(task.cancel() for task in tasks.values()))
        await asyncio.gather(*(agent.aclose() for agent, _ in ready.values() if agent not in entrants))

    try:
        for name, (agent, prepared) in ready.items():
            tasks[name] = await agent.launch(prepared)
        yield tasks
    finally:
        with shielded():
            await asyncio.shield(finish())


async def judge(tasks: Mapping[str, Task], *, first: bool, require_change: bool) -> Standings:
    """Wait for every task, and rank the results."""
    leader: Entry | None = None

    async def finish(name: str, task: Task) -> Entry:
        nonlocal leader
        result = await task.wait()
        done = result.status == "completed" and result.change == "known"
        made = done and bool(result.files or not require_change)
        entry = Entry(name, result, made and (result.check is None or result.check.passed))
        if entry.passed and first and leader is None:
            leader = entry
            for each in tasks.values():
                group.create_task(each.cancel())
        return entry

    async with asyncio.TaskGroup() as group:
        running = [group.create_task(finish(*each)) for each in tasks.items()]
    entries = [each.result() for each in running]
    return Standings(sorted(entries, key=lambda entry: (entry is not leader, _rank(entry))))


def _rank(entry: Entry) -> tuple[float, ...]:
    result, cost = entry.result, entry.result.usage.cost_usd
    return (
        not entry.passed,
        result.status != "completed",
        not entry.passed and not result.files,
        result.change == "known",
        not (result.check and result.check.passed),
        entry.lines,
        math.inf if cost is None else cost,
        result.duration_s,
    )


def _prepare(
    entrants: Sequence[Entrant], prompt: Prompt, options: Mapping[str, Any]
) -> "dict[str, tuple[Agent, PreparedTask]]":
    ready: dict[str, tuple[Agent, PreparedTask]] = {}
    for number, entrant in enumerate(entrants, 1):
        try:
            agent = entrant if isinstance(entrant, Agent) else create_agent(entrant)
            plan = (prepared := agent.prepare(prompt, options)).plan
        except (ConfigError, UnsupportedError) as error:
            raise type(error)(f"Entrant {number}: ", error) from error
        named = any(OPTIONS[name].session == "names" for name in plan.options.model_fields_set)
        if named or (plan.options.resume and not plan.options.fork):
            raise ConfigError("Entrants cannot share a session; drop session_id, and resume with fork=True.")
        model = plan.candidates[0].options.model
        name = agent.adapter.name + (f":{model}" if isinstance(model, str) else "")
        ready[f"{name}#{number}" if name in ready else name] = agent, prepared
    if len(folders := {str(each.plan.repo_path) for _, each in ready.values()}) > 1:
        raise ConfigError(
            f"The entrants are in {' and '.join(sorted(folders))}; pass ",
            Setting("repo_path"),
            " to the race.",
        )
    if len({each.plan.options.check for _, each in ready.values()}) > 1:
        raise ConfigError(
            "The entrants differ in check, so a worse result could win; pass ",
            Setting("check"),
            " to the race.",
        )
    return ready
