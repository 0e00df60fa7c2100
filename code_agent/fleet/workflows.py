"""The workflow code. It imports nothing of the core, so it is safe in Temporal's sandbox.

Histories that are stored must go on replaying: put a change to the commands behind `workflow.patched`.
"""

import asyncio
import base64
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, FailureError

ACTIVITY = "code_agent.run_task"
TASK_TIMEOUT = timedelta(seconds=5)
"""Signals wait behind a workflow task, so a worker that dies in one holds a log up for this long."""
START_DELAY = timedelta(minutes=10)
"""Each run of a log starts with this delay, in which a signal is one event and no worker's work, where it
would be four and a workflow task. Only a signal-with-start ends the delay early."""
_FOREVER = timedelta(days=365)
_IDLE = timedelta(days=30)
_SIGNALS_AWAKE = 100
_DRAINS = 100


@dataclass(frozen=True)
class Job:
    """The activity's input."""

    task_id: str
    request: dict[str, Any]
    heartbeat_timeout: float = 30
    attempts: int = 5
    """Workers count these in the log, since Temporal would count a drain too."""
    approvals: bool = False
    """Whether a caller answers them. If not, a call that needs one is denied."""
    storage: bool = True
    """Whether those who read the task have the workers' storage."""


@dataclass(frozen=True)
class Summary:
    """The activity's result. `agent.attach(task_id)` gives the events and the whole Result."""

    task_id: str
    status: str
    """`completed`, `failed` or `cancelled`."""
    text: str = ""
    output: Any = None
    error: dict[str, str] | None = None
    """Its `code` and `message`."""
    commit: str = ""
    patch_base64: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    check_passed: bool | None = None

    @property
    def patch(self) -> bytes | None:
        """None if it is too large for a workflow's history, or no worker finished the task."""
        return None if self.patch_base64 is None else base64.b64decode(self.patch_base64)


def log_id(task_id: str) -> str:
    return f"{task_id}/log"


def gave_up(attempts: int, why: str) -> str:
    return f"No worker finished the task within its {attempts} attempts. The last one: {why}"


async def run_task(
    prompt: str,
    *,
    repo_url: str,
    ref: str | None = None,
    adapter: str | Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
    task_queue: str = "code-agent",
    task_id: str | None = None,
    heartbeat_timeout: float = 30,
    attempts: int = 5,
    approvals: bool = False,
) -> Summary:
    """In a workflow: run one task on the workers of `task_queue`. A task that fails does not raise."""
    env = (options or {}).get("env") or ()
    keys = [f"env.{name}" for name in env if str(name).endswith(("_KEY", "_TOKEN"))]
    for name in (*{"api_key", "apiKey", "auth"} & {*(options or ())}, *keys):
        raise ApplicationError(f"{name} would enter history; give it to the worker.", non_retryable=True)
    if heartbeat_timeout < 1 or attempts < 1:
        raise ApplicationError("heartbeat_timeout and attempts must be 1 or more.", non_retryable=True)
    adapters = [adapter] if isinstance(adapter, str) else list(adapter)
    request = {"prompt": [prompt], "repo_url": repo_url, "ref": ref, "adapters": adapters}
    request |= {"options": [dict(options or {})]}  # type: ignore[list-item]
    job = Job(task_id or workflow.uuid4().hex, request, heartbeat_timeout, attempts, approvals)
    return await _run(job, task_queue)


async def _run(job: Job, task_queue: str) -> Summary:
    async def tell(signal: str, **fields: str) -> None:
        with suppress(FailureError):  # no worker has opened the log, or it is closed
            log = workflow.get_external_workflow_handle(log_id(job.task_id))
            await log.signal(signal, json.dumps(fields).encode())

    activity: workflow.ActivityHandle[Summary] = workflow.start_activity(
        ACTIVITY,
        job,
        result_type=Summary,
        task_queue=task_queue,
        start_to_close_timeout=_FOREVER,
        heartbeat_timeout=timedelta(seconds=job.heartbeat_timeout),
        retry_policy=RetryPolicy(
            timedelta(seconds=0.1),
            maximum_interval=timedelta(seconds=2),
            maximum_attempts=job.attempts + _DRAINS,
        ),
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )
    try:
        await workflow.wait([activity])
        return activity.result()
    except asyncio.CancelledError:
        await tell("tell", kind="cancel")  # the activity's own cancellation waits for its next heartbeat
        activity.cancel()
        with suppress(ActivityError, asyncio.CancelledError):
            await activity
        await tell("close", kind="end")
        raise
    except ActivityError as error:
        why = error.cause.message if isinstance(error.cause, FailureError) else error.message
        await tell("close", kind="end", code="crashed", text=(text := gave_up(job.attempts, why)))
        return Summary(job.task_id, "failed", error={"code": "crashed", "message": text})


# Not sandboxed: that would import this module again for each task.
@workflow.defn(name="code_agent.task", sandboxed=False)
class TaskWorkflow:
    """What `agent.run` starts. Its id is the task's."""

    @workflow.run
    async def run(self, job: Job) -> Summary:
        return await _run(job, workflow.info().task_queue)


@workflow.defn(name="code_agent.log", sandboxed=False)
class LogWorkflow:
    """Takes signals so that its history holds them, and starts a new run before that grows too long."""

    def __init__(self) -> None:
        self._signals, self._closed, self._full = 0, False, False

    @workflow.signal(dynamic=True)
    def take(self, name: str, arguments: Sequence[RawValue]) -> None:
        self._signals += 1
        self._closed |= name == "close"
        self._full |= name == "roll" or self._signals >= _SIGNALS_AWAKE

    @workflow.run
    async def run(self) -> None:
        with suppress(TimeoutError):
            await workflow.wait_condition(lambda: self._closed or self._full, timeout=_IDLE)
        if self._signals and not self._closed:
            workflow.continue_as_new(backoff_start_interval=START_DELAY)
