"""Runs many tasks, a few at a time, within one budget, and keeps each result on disk as it comes."""

import asyncio
import logging
import math
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from code_agent.agent import Agent
from code_agent.batch.folder import OutputFolder, Spending
from code_agent.batch.lines import Levels, Line, Tasks, checked_lines
from code_agent.callbacks import invoke
from code_agent.errors import CodeAgentError, ConfigError, TaskError
from code_agent.fleet.agent import FleetAgent
from code_agent.fleet.request import check_defaults
from code_agent.meter import load_prices
from code_agent.options import parse_options
from code_agent.result import Result, Usage
from code_agent.task import Task

log = logging.getLogger("code_agent")

CONCURRENCY = 4

Record = dict[str, Any]
"""One line of results.jsonl."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchSummary:
    """How a batch stands. The results themselves are on disk."""

    results: Path
    total: int
    skipped: int
    """Finished by an earlier run."""
    finished: int
    failed: int
    tokens: int
    cost_usd: float | None
    """Like `tokens`, for every run in this output folder. None when a price was unknown."""
    over_budget: bool

    @property
    def left(self) -> int:
        """Not started, or cancelled."""
        return self.total - self.skipped - self.finished - self.failed

    @property
    def ok(self) -> bool:
        return self.skipped + self.finished == self.total


async def run_batch(
    agent: Agent,
    tasks: Tasks,
    out: str | os.PathLike[str],
    *,
    concurrency: int = CONCURRENCY,
    budget_usd: float | None = None,
    budget_tokens: int | None = None,
    on_result: Callable[[Record], Any] | None = None,
    **options: Any,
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
    levels = [options]
    if isinstance(agent, FleetAgent):
        from code_agent.batch.remote import FleetBatch

        kind = FleetBatch
        await asyncio.to_thread(check_defaults, None, levels)
    else:
        parse_options(options)  # a bad one is no line's fault
        if not any("isolation" in each.options.model_fields_set for each in agent.standing()):
            levels.insert(0, {"isolation": "worktree"})
    # As a cost limit, the budget has a model without a price refused now.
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
        await asyncio.shield(closing)


class Batch:
    def __init__(
        self,
        agent: Agent,
        lines: list[Line],
        levels: Levels,
        folder: OutputFolder,
        disk: ThreadPoolExecutor,
        concurrency: int,
        usd: float | None,
        tokens: int | None,
    ) -> None:
        self._agent, self._levels, self._folder, self._disk = agent, levels, folder, disk
        self._concurrency, self._usd, self._tokens = concurrency, usd, tokens
        self._total, self._closes = len(lines), agent._closes
        self._pending = [line for line in lines if line.key not in folder.finished]
        self._finished = self._failed = 0
        self._settled = folder.spent
        self._fault: OSError | None = None
        self.cancelled = False
        self.running: dict[Task, Callable[[], Usage]] = {}

    async def prepare(self) -> None:
        await asyncio.to_thread(load_prices)

    def summary(self) -> BatchSummary:
        spent = self._spent()
        return BatchSummary(
            results=self._folder.results,
            total=self._total,
            skipped=self._total - len(self._pending),
            finished=self._finished,
            failed=self._failed,
            tokens=spent.tokens,
            cost_usd=spent.cost_usd,
            over_budget=self._exhausted() is not None,
        )

    async def run(self, on_result: Callable[[Record], Any] | None) -> BatchSummary:
        lines, count = iter(self._pending), min(self._concurrency, len(self._pending))
        workers = [asyncio.create_task(self._work(lines, on_result)) for _ in range(count)]
        try:
            await asyncio.shield(asyncio.gather(*workers))
        except BaseException:
            self.stop()
            await asyncio.wait(workers)
            raise
        if self._fault:
            raise CodeAgentError(
                f"Cannot write to {self._folder.path}: {self._fault.strerror}. Fix that, and run it again."
            ) from self._fault
        return self.summary()

    def stop(self) -> None:
        """Start no more tasks, and cancel the running ones. `run` returns once their results are saved."""
        self.cancelled = True
        for task in self.running:
            task._stop()

    async def _work(self, lines: Iterator[Line], on_result: Callable[[Record], Any] | None) -> None:
        for line in lines:
            if self.cancelled or self._agent._closes != self._closes or not self._may_start(line):
                return
            record, patch = await self._attempt(line)
            if not await self._save(self._folder.add, record, patch):
                return
            self._finished += record["finished"]
            self._failed += not record["finished"] and record["status"] != "cancelled"
            if on_result:
                try:
                    await invoke(on_result, record)
                except Exception:
                    log.exception("on_result raised; the batch goes on.")

    def _may_start(self, line: Line) -> bool:
        return not self._exhausted()

    async def _start(self, line: Line) -> Task:
        task = await self._agent._start(line.prompt, [*self._levels, line.options], self._agent.sessions)
        if task._run:
            self.running[task], task._run.limits.budget = task._run.meter.usage, self._exhausted
        return task

    async def _attempt(self, line: Line) -> tuple[Record, bytes | None]:
        try:
            task = await self._start(line)
        except Exception as error:  # what was checked has changed since, such as a folder that is gone
            code = "bad_request" if isinstance(error, CodeAgentError) else "internal"
            return self._record(line, None) | {"error": {"code": code, "message": str(error)}}, None
        if self.cancelled:
            task._stop()
        async for event in task.stream:
            # After each reply, so that a kill loses no more than the requests in flight.
            if event.type == "metric" and event.name == "output_tokens":
                await self._note()
        result = await task.wait()
        self.running.pop(task, None)
        self._settled += Spending.of(result.usage)
        self._agent._forget(task)
        await self._note()
        return self._record(line, result), result.patch

    async def _note(self) -> None:
        await self._save(self._folder.note, self._spent())

    def _record(self, line: Line, result: Result | None) -> Record:
        return _record(line) | (_outcome(result) if result else {})

    async def _save(self, write: Callable[..., None], *arguments: Any) -> bool:
        try:
            await asyncio.get_running_loop().run_in_executor(self._disk, write, *arguments)
        except OSError as error:  # further work would be paid for and lost
            self._fault = self._fault or error
            self.stop()
            return False
        return True

    def _spent(self) -> Spending:
        return sum((Spending.of(usage()) for usage in self.running.values()), self._settled)

    def _exhausted(self) -> TaskError | None:
        if not (self._usd or self._tokens):
            return None
        spent = self._spent()
        if self._tokens and spent.tokens >= self._tokens:
            budget = f"{self._tokens:,} tokens"
        elif self._usd and spent.cost_usd is None:
            return TaskError("limit", "A task's cost is unknown, so give the batch's budget in tokens.")
        elif self._usd and spent.cost_usd and spent.cost_usd >= self._usd:
            budget = f"${self._usd:g}"
        else:
            return None
        return TaskError("limit", f"The batch reached its budget of {budget}. Raise it, and run it again.")


def _record(line: Line) -> Record:
    """The record of a task that did not start. It has every key, so that all lines are alike."""
    later = (
        "task_id session_id adapter repo_path applied patch files change outside_patch unrestorable team "
        "text output check denials usage duration_s"
    )
    known = {"id": line.id, "line": line.number, "status": "failed", "finished": False, "error": None}
    return {**known, **dict.fromkeys(later.split()), "key": line.key}


def _outcome(result: Result) -> Record:
    output = result.output
    if isinstance(output, BaseModel):
        output = None
        with suppress(ValueError):  # a field that JSON cannot hold; the answer is in the session
            output = result.output.model_dump(mode="json")
    return {
        "status": result.status,
        "finished": result.status == "completed" and (result.check is None or result.check.passed),
        "error": result.error and {"code": result.error.code, "message": result.error.message},
        "task_id": result.task_id,
        "session_id": result.session_id,
        "adapter": result.adapter,
        "repo_path": str(result.repo_path),
        "applied": result.applied,
        "files": [file.path for file in result.files],
        "change": result.change,
        "outside_patch": list(result.outside_patch),
        "unrestorable": list(result.unrestorable),
        "team": {name: each.session_id for name, each in result.team.items() if each.files},
        "text": result.text,
        "output": output,
        "check": result.check and asdict(result.check),
        "denials": [{"name": each.name, "reason": each.reason} for each in result.denials],
        "usage": asdict(result.usage),
        "duration_s": result.duration_s,
    }
