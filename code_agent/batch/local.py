"""A batch that has passed its checks, and runs on this machine."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from code_agent._system.callbacks import invoke
from code_agent._system.loops import shielded
from code_agent.agent import Agent, Budget, load_prices
from code_agent.batch.folder import OutputFolder, Spending
from code_agent.batch.lines import BatchLine, Levels
from code_agent.errors import CodeAgentError, TaskError
from code_agent.result import Result
from code_agent.task import Task

log = logging.getLogger("code_agent")

ResultRecord = dict[str, Any]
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


class Batch:
    def __init__(
        self,
        agent: Agent,
        lines: list[BatchLine],
        levels: Levels,
        folder: OutputFolder,
        disk: ThreadPoolExecutor,
        concurrency: int,
        usd: float | None,
        tokens: int | None,
    ) -> None:
        self._agent, self._levels, self._folder, self._disk = agent, levels, folder, disk
        self._concurrency = concurrency
        self._budget = Budget(tokens=tokens, usd=usd, spent=folder.spent.usage) if usd or tokens else None
        self._total, self._closes = len(lines), agent.times_closed
        self._pending = [line for line in lines if line.key not in folder.finished]
        self._finished = self._failed = 0
        self._settled = folder.spent
        self._fault: OSError | None = None
        self.cancelled = False
        self.running: list[Task] = []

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

    async def run(self, on_result: Callable[[ResultRecord], Any] | None) -> BatchSummary:
        lines, count = iter(self._pending), min(self._concurrency, len(self._pending))
        workers = [asyncio.create_task(self._work(lines, on_result)) for _ in range(count)]
        try:
            await asyncio.shield(asyncio.gather(*workers))
        except BaseException:
            self.stop()
            with shielded():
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
            task.stop()

    async def _work(
        self, lines: Iterator[BatchLine], on_result: Callable[[ResultRecord], Any] | None
    ) -> None:
        for line in lines:
            if self.cancelled or self._agent.times_closed != self._closes or not self._may_start(line):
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

    def _may_start(self, line: BatchLine) -> bool:
        return not self._exhausted()

    async def _start(self, line: BatchLine) -> Task:
        self.running.append(
            task := await self._agent.start(line.prompt, *self._levels, line.options, budget=self._budget)
        )
        return task

    async def _attempt(self, line: BatchLine) -> tuple[ResultRecord, bytes | None]:
        try:
            task = await self._start(line)
        except Exception as error:  # what was checked has changed since, such as a folder that is gone
            code = "bad_request" if isinstance(error, CodeAgentError) else "internal"
            return self._record(line, None) | {"error": {"code": code, "message": str(error)}}, None
        if self.cancelled:
            task.stop()
        async for event in task.stream:
            # After each reply, so that a kill loses no more than the requests in flight.
            if event.type == "metric" and event.name == "output_tokens":
                await self._save_spending()
        result = await task.wait()
        self.running.remove(task)
        self._settled += Spending.of(result.usage)
        self._agent.forget(task)
        await self._save_spending()
        return self._record(line, result), result.patch

    async def _save_spending(self) -> None:
        await self._save(self._folder.note, self._spent())

    def _record(self, line: BatchLine, result: Result | None) -> ResultRecord:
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
        return sum((Spending.of(task.usage) for task in self.running), self._settled)

    def _exhausted(self) -> TaskError | None:
        return self._budget.exhausted(self._spent().usage) if self._budget else None


def _record(line: BatchLine) -> ResultRecord:
    """The record of a task that did not start. It has every key, so that all lines are alike."""
    later = (
        "task_id session_id adapter repo_path applied patch files change outside_patch unrestorable team "
        "text output check denials usage duration_s"
    )
    known = {"id": line.id, "line": line.number, "status": "failed", "finished": False, "error": None}
    return {**known, **dict.fromkeys(later.split()), "key": line.key}


def _outcome(result: Result) -> ResultRecord:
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
