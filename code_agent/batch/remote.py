"""A batch on a fleet, whose tasks outlive this process and know only the budget left at their start."""

from contextlib import suppress
from typing import Any

from code_agent._runtime.usage import Budget
from code_agent.batch.folder import Spending
from code_agent.batch.lines import Line
from code_agent.batch.local import Batch, Record
from code_agent.errors import ConfigError, TaskError
from code_agent.fleet.agent import FleetAgent
from code_agent.fleet.result import FleetResult
from code_agent.result import Result
from code_agent.task import Task


class FleetBatch(Batch):
    _agent: FleetAgent

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._strays = dict(self._folder.running)
        """The tasks that a killed run left on the fleet, by their line's key."""
        self._pending.sort(key=lambda line: line.key not in self._strays)
        self._keys: dict[Task, str] = {}
        self._cut: dict[str, TaskError] = {}
        """Why the budget stopped a task, by its id."""

    async def prepare(self) -> None:
        """One quick error, in place of a failure for each line."""
        if self._pending and self._pending[0].key not in self._strays and not self._exhausted():
            await self._agent.require_workers()

    def _may_start(self, line: Line) -> bool:
        return line.key in self._strays or super()._may_start(line)  # only then can the budget stop it

    async def _start(self, line: Line) -> Task:
        task = None
        if stray := self._strays.get(line.key):
            given = {name: value for level in (*self._levels, line.options) for name, value in level.items()}
            own = {name: given.get(name) for name in ("on_event", "on_approval", "output_schema")}
            with suppress(ConfigError):  # the server has forgotten it
                task = await self._agent.attach(stray[0], **own)
                self._settled += Spending(-stray[1].tokens, -(stray[1].cost_usd or 0))
        task = task or await self._agent.start(line.prompt, *self._levels, line.options, budget=self._left())
        self._strays.pop(line.key, None)
        self.running.append(task)
        self._keys[task] = line.key
        await self._note()
        return task

    def _left(self) -> Budget | None:
        """The worker holds the task to this, with no delay and even if this process is gone."""
        budget = self._budget
        return budget and Budget(tokens=budget.tokens, usd=budget.usd, spent=self._spent().usage)

    async def _note(self) -> None:
        self._keys = {task: key for task, key in self._keys.items() if task in self.running}
        if error := self._exhausted():
            for task in self.running:
                if not self.cancelled:
                    self._cut.setdefault(task.id, error)
                task.stop()
        running = {key: (task.id, Spending.of(task.usage)) for task, key in self._keys.items()}
        await self._save(self._folder.note, self._spent(), self._strays | running)

    def _record(self, line: Line, result: Result | None) -> Record:
        record = super()._record(line, result)
        commit = result.commit if isinstance(result, FleetResult) else None
        record |= {"repo_path": line.place[0], "ref": line.place[1], "commit": commit or None}
        if result and (error := self._cut.pop(result.task_id, None)) and result.status == "cancelled":
            record |= {"status": "failed", "error": {"code": error.code, "message": error.message}}
        return record
