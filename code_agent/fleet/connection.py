"""Reaches the Temporal server, by Temporal's own conventions."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client
from temporalio.converter import DataConverter
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import TemporalError
from temporalio.service import RPCError

from code_agent.errors import ConfigError
from code_agent.fleet.settings import TemporalSettings
from code_agent.fleet.storage import external_storage

PATIENCE_S = 5.0
_STARTING_S = 2.0
"""How long a worker that has just been started gets to show up."""
_POLL_S = 90.0
"""A live worker asks for work at least once a minute. The server lists a dead one for five."""


async def connect(temporal: TemporalSettings) -> Client:
    """A client that keeps large payloads in the storage. Raises ConfigError."""
    storage = await asyncio.to_thread(external_storage, temporal.storage)
    if temporal.client:
        config = temporal.client.config()
        if temporal.storage or not config["data_converter"].external_storage:
            config["data_converter"] = replace(config["data_converter"], external_storage=storage)
        return Client(**config)
    options = await asyncio.to_thread(_options, temporal)
    try:
        async with asyncio.timeout(PATIENCE_S):
            return await Client.connect(**options, data_converter=DataConverter(external_storage=storage))
    except (RuntimeError, ValueError, TimeoutError) as error:
        why = "Connection refused" if "ConnectionRefused" in str(error) else str(error) or "No answer"
        raise ConfigError(
            f"Cannot reach the Temporal server at {options['target_host']}: {why}. Check the address and "
            "the TLS settings, or start one with: temporal server start-dev"
        ) from error


def _options(temporal: TemporalSettings) -> dict[str, Any]:
    try:
        options: dict[str, Any] = {**ClientConfig.load_client_connect_config(temporal.profile)}
    except (RuntimeError, OSError) as error:
        raise ConfigError(f"Temporal's own configuration cannot be used: {error}") from error
    given = {
        "target_host": temporal.address,
        "namespace": temporal.namespace,
        "api_key": temporal.api_key and temporal.api_key.get_secret_value(),
        "tls": temporal.tls and (options.get("tls") or True),
    }
    return {"target_host": "localhost:7233", **options, **{k: v for k, v in given.items() if v is not None}}


async def pollers(client: Client, task_queue: str) -> int:
    """How many workers the queue has. Raises ConfigError if the server does not answer or refuses."""
    # Count workflow pollers: a worker whose slots are all taken does not poll for activities.
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=task_queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    with explained(client):
        async with asyncio.timeout(PATIENCE_S):
            found = await client.workflow_service.describe_task_queue(request, retry=True)
    return sum(time.time() - each.last_access_time.seconds < _POLL_S for each in found.pollers)


async def need_workers(client: Client, task_queue: str) -> None:
    """Raises ConfigError if a task would wait for ever."""
    deadline = time.monotonic() + _STARTING_S
    while not await pollers(client, task_queue):
        if time.monotonic() > deadline:
            raise ConfigError(
                f'No worker serves the task queue "{task_queue}" in the namespace "{client.namespace}". '
                f"Start one with: code-agent worker --temporal {client.service_client.config.target_host}"
            )
        await asyncio.sleep(0.1)


@contextmanager
def explained(client: Client) -> Iterator[None]:
    """Turns the faults of a call to the server into ConfigError."""
    address = client.service_client.config.target_host
    try:
        yield
    except RPCError as error:
        raise ConfigError(f"A call to the Temporal server at {address} failed: {error.message}") from error
    except TimeoutError as error:
        raise ConfigError(f"The Temporal server at {address} does not answer.") from error
    except TemporalError as error:
        raise ConfigError(reason(error)) from error


def reason(error: BaseException) -> str:
    """Temporal's SDK wraps the storage's errors in one of its own, which says less."""
    wrapped = isinstance(error, TemporalError) and isinstance(error.__cause__, ConfigError)
    return str(error.__cause__ if wrapped else error)
