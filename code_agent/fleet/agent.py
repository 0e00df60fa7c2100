"""An agent whose tasks run on a fleet of workers. Temporal is imported with its first task."""

import asyncio
import json
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from pydantic.alias_generators import to_snake

from code_agent._system.loading import loading
from code_agent._system.loops import shielded
from code_agent.adapter import Capabilities
from code_agent.agent import Agent, AnyTool
from code_agent.errors import ConfigError, UnsupportedError
from code_agent.fleet.request import BudgetLeft, Callbacks, check_defaults, make_request
from code_agent.fleet.settings import parse_settings
from code_agent.options import AGENT_ONLY, OPTIONS, parse_options
from code_agent.prompts import Prompt
from code_agent.result import Result
from code_agent.sessions.catalog import Sessions

if TYPE_CHECKING:
    from temporalio.client import Client

    from code_agent.agent import Budget
    from code_agent.fleet.task import FleetTask

MAX_REQUEST = 1_900_000
"""Bytes. The server refuses a payload of 2 MiB."""
ATTACH_OPTIONS = ("on_event", "on_approval", "output_schema")
"""The keywords of `FleetAgent.attach`."""
_WORKERS_SEEN_S = 10.0


class FleetAgent(Agent):
    """What `create_agent(..., temporal=...)` gives. It needs no vendor package and no key."""

    def __init__(self, temporal: object, choice: object = None, /, **defaults: Any) -> None:
        self.settings = parse_settings(temporal)
        for name in AGENT_ONLY:
            if defaults.get(name) is not None:
                raise UnsupportedError(
                    f"{name} has no meaning on a fleet: a worker has its concurrency, and keeps no sessions."
                )
        check_defaults(choice, [defaults])
        self._choice, self._defaults = choice, defaults
        self.adapters, self.sessions = [], Sessions(None)
        self._max_concurrency, self.times_closed = None, 0
        self._begin()

    def _begin(self) -> None:
        super()._begin()
        self._client: Client | None = None
        self._workers_seen = -_WORKERS_SEEN_S

    @property
    def capabilities(self) -> Capabilities:
        _refuse("capabilities", "the worker has the adapter")

    def conversation(self, **options: Any) -> NoReturn:
        _refuse("conversation", "a worker keeps no clone or connection between tasks; steer with task.send")

    async def warm(self, **options: Any) -> None:
        _refuse("warm", "nobody knows which worker will take the task")

    def add_tool(self, function: AnyTool) -> AnyTool:
        _refuse("add_tool", "register the function on the worker, and name it in custom_tools")

    def prepare(self, prompt: Prompt, *levels: Mapping[str, Any], **_: Any) -> NoReturn:
        _refuse("race", "it needs a folder on this machine")

    async def attach(
        self,
        task_id: str,
        *,
        on_event: Callable[..., Any] | None = None,
        on_approval: Callable[..., Any] | None = None,
        output_schema: Any = None,
    ) -> "FleetTask":
        """Follow a task from its first event, whoever started it, and also after its end."""
        if not (isinstance(task_id, str) and task_id and task_id.isprintable()):
            raise ConfigError(f"{task_id!r} is not a task's id.")
        given = {"on_event": on_event, "on_approval": on_approval, "output_schema": output_schema}
        parse_options(given := {name: _last(name, [self._defaults, given]) for name in given})
        client = await self._connected()
        from temporalio.service import RPCError, RPCStatusCode

        from code_agent.fleet.connection import explained
        from code_agent.fleet.log import TaskLog

        log = TaskLog(client, task_id, self.settings.task_queue)
        with explained(client):
            try:
                now = await log.handle.describe()
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND or "amespace" in error.message:
                    raise
                raise ConfigError(
                    f'The namespace "{client.namespace}" has no task "{task_id}". Check the id; a task is '
                    "kept for the namespace's retention period."
                ) from None
        schema = given.pop("output_schema")
        task = self._follow(task_id, log, given, schema, (now.run_id, now.history_length))
        await task.caught_up()
        return task

    async def wait_for_completion(self, task_id: str, timeout: float | None = None) -> Result:
        """The Result of any task of the fleet. On TimeoutError the task goes on."""
        return await (await self._known(task_id)).wait(timeout)

    async def cancel(self, task_id: str) -> Result:
        """Stop any task of the fleet, and return once its processes are gone."""
        return await (await self._known(task_id)).cancel()

    async def _known(self, task_id: str) -> "FleetTask":
        return next((each for each in self._followed() if each.id == task_id), None) or await self.attach(
            task_id
        )

    def _followed(self) -> "list[FleetTask]":
        with self._lock:
            tasks: list[Any] = list(self._tasks.values())
        return [task for task in tasks if task.followed]

    def request(self, prompt: Prompt, *levels: Mapping[str, Any]) -> dict[str, Any]:
        """What `start` would send, once it has passed the checks that can be made here. It blocks."""
        return self._request(prompt, [self._defaults, *levels])[0]

    async def require_workers(self) -> None:
        """Raise ConfigError unless a worker listens."""
        client = await self._connected()
        from code_agent.fleet.connection import need_workers

        if time.monotonic() - self._workers_seen > _WORKERS_SEEN_S:
            await need_workers(client, self.settings.task_queue)
            self._workers_seen = time.monotonic()

    async def start(
        self, prompt: Prompt, *options: Mapping[str, Any], budget: "Budget | None" = None
    ) -> "FleetTask":
        """The worker holds the task to what `budget` has left now, even if this process is gone."""
        closes, levels = self.times_closed, [self._defaults, *options]
        request, callbacks = await asyncio.to_thread(self._request, prompt, levels, budget)
        client, settings = await self._connected(), self.settings
        from code_agent.fleet.connection import explained
        from code_agent.fleet.log import TaskLog
        from code_agent.fleet.state import ControlMessage
        from code_agent.fleet.workflows import TASK_TIMEOUT, Job, TaskWorkflow

        await self.require_workers()
        job = Job(
            uuid.uuid4().hex,
            request,
            settings.heartbeat_timeout,
            settings.attempts,
            approvals="on_approval" in callbacks,
            storage=settings.storage is not None,
        )
        log = TaskLog(client, job.task_id, settings.task_queue)

        async def submit() -> "FleetTask":
            start = client.start_workflow(
                TaskWorkflow.run,
                job,
                id=job.task_id,
                task_queue=settings.task_queue,
                task_timeout=TASK_TIMEOUT,
            )
            with explained(client):
                for fault in await asyncio.gather(start, log.open(), return_exceptions=True):
                    if isinstance(fault, BaseException):
                        await log.close(ControlMessage("end"))  # so that neither half goes on alone
                        raise fault
            return self._follow(job.task_id, log, callbacks, _last("output_schema", levels))

        submitting = asyncio.create_task(submit())
        try:
            task = await asyncio.shield(submitting)
        except asyncio.CancelledError:  # nobody would know its id
            with suppress(ConfigError), shielded():
                await (await submitting).cancel()
            raise
        if closes != self.times_closed:
            task.stop()
        return task

    def _request(
        self, prompt: Prompt, levels: Sequence[Mapping[str, Any]], budget: "Budget | None" = None
    ) -> tuple[dict[str, Any], Callbacks]:
        request, callbacks = make_request(prompt, self._choice, levels)
        if refused := sorted(name for name in callbacks if OPTIONS[name].fleet != "callback"):
            _refuse(
                refused[0], "only events and approvals come back from a worker; set it in the worker's config"
            )
        left = budget and BudgetLeft(
            tokens=budget.tokens and budget.tokens - budget.spent.total_tokens,
            usd=budget.usd and budget.usd - (budget.spent.cost_usd or 0),
        )
        data = request.model_copy(update={"budget": left}).model_dump(mode="json")
        if not self.settings.storage and (size := len(json.dumps(data))) > MAX_REQUEST:
            from code_agent.fleet.storage import SET_STORAGE

            raise ConfigError(
                f"The prompt and the options are {size / 1e6:.1f} MB, too much for Temporal. {SET_STORAGE}"
            )
        return data, callbacks

    async def _connected(self) -> "Client":
        if self._client is None:
            await asyncio.to_thread(_load)
            from code_agent.fleet.connection import connect

            self._client = self._client or await connect(self.settings)
        return self._client

    def _follow(
        self,
        task_id: str,
        log: Any,
        callbacks: Callbacks,
        schema: object,
        until: tuple[str, int] | None = None,
    ) -> "FleetTask":
        from code_agent.fleet.task import FleetTask

        patience = self.settings.heartbeat_timeout
        task = FleetTask(
            task_id,
            log,
            callbacks,
            self._remember,
            on_leave=self._untrack,
            schema=schema,
            patience=patience,
            until=until,
        )
        self._track(task, task_id if task_id not in self._tasks else uuid.uuid4().hex)
        return task

    async def _close(self) -> None:
        """A task that was only attached to is someone else's, so it goes on."""
        await asyncio.gather(
            *(each.detach() if each.attached else each.cancel() for each in self._followed())
        )


def _load() -> None:
    with loading("fleet"):
        import code_agent.fleet.task  # noqa: F401
        from code_agent.fleet.state import parsers

        parsers()


def _last(name: str, levels: Sequence[Mapping[str, Any]]) -> Any:
    given = (value for level in reversed(levels) for key, value in level.items() if to_snake(key) == name)
    return next((value for value in given if value is not None), None)


def _refuse(what: str, why: str) -> NoReturn:
    raise UnsupportedError(f"{what} does not work on a fleet: {why}.")
