"""A batch on a fleet, whose tasks outlive this process and know only the budget left at their start."""

from contextlib import suppress
from typing import Any

from code_agent.agent import Budget
from code_agent.batch.folder import Spending
from code_agent.batch.lines import BatchLine
from code_agent.batch.local import Batch, ResultRecord
from code_agent.errors import ConfigError, TaskError
from code_agent.fleet.agent import ATTACH_OPTIONS, FleetAgent
from code_agent.fleet.result import FleetResult
from code_agent.result import Result
from code_agent.task import Task


class FleetBatch(Batch):
    _agent: FleetAgent

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._left_running = dict(self._folder.running)
        """The tasks that a killed run left on the fleet, by their line's key."""
        self._pending.sort(key=lambda line: line.key not in self._left_running)
        self._keys: dict[Task, str] = {}
        self._budget_errors: dict[str, TaskError] = {}
        """Why the budget stopped a task, by its id."""

    async def prepare(self) -> None:
        """One quick error, in place of a failure for each line."""
        if self._pending and self._pending[0].key not in self._left_running and not self._exhausted():
            await self._agent.require_workers()

    def _may_start(self, line: BatchLine) -> bool:
        return line.key in self._left_running or super()._may_start(line)  # only then can the budget stop it

    async def _start(self, line: BatchLine) -> Task:
        task = None
        if earlier := self._left_running.get(line.key):
            given = {name: value for level in (*self._levels, line.options) for name, value in level.items()}
            own = {name: given.get(name) for name in ATTACH_OPTIONS}
            with suppress(ConfigError):  # the server has forgotten it
                task = await self._agent.attach(earlier[0], **own)
                self._settled += Spending(-earlier[1].tokens, -(earlier[1].cost_usd or 0))
        task = task or await self._agent.start(
            line.prompt, *self._levels, line.options, budget=self._budget_now()
        )
        self._left_running.pop(line.key, None)
        self.running.append(task)
        self._keys[task] = line.key
        await self._save_spending()
        return task

    def _budget_now(self) -> Budget | None:
        """The worker holds the task to this, with no delay and even if this process is gone."""
        budget = self._budget
        return budget and Budget(tokens=budget.tokens, usd=budget.usd, spent=self._spent().usage)

    async def _save_spending(self) -> None:
        self._keys = {task: key for task, key in self._keys.items() if task in self.running}
        if error := self._exhausted():
            for task in self.running:
                if not self.cancelled:
                    self._budget_errors.setdefault(task.id, error)
                task.stop()
        running = {key: (task.id, Spending.of(task.usage)) for task, key in self._keys.items()}
        await self._save(self._folder.note, self._spent(), self._left_running | running)

    def _record(self, line: BatchLine, result: Result | None) -> ResultRecord:
        record = super()._record(line, result)
        commit = result.commit if isinstance(result, FleetResult) else None
        record |= {"repo_path": line.place[0], "ref": line.place[1], "commit": commit or None}
        if (
            result
            and (error := self._budget_errors.pop(result.task_id, None))
            and result.status == "cancelled"
        ):
            record |= {"status": "failed", "error": {"code": error.code, "message": error.message}}
        return record
