"""A task's log: signals to a workflow of its own, which readers follow in that workflow's history.

Temporal's workflow streams would poll by update instead. That puts each batch in history once more for each
reader, and needs a live worker to read anything.
"""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowHandle, WorkflowHistoryEventFilterType
from temporalio.common import WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.converter import WorkflowSerializationContext
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from code_agent.fleet.state import ControlMessage, LogState, dump, parsers
from code_agent.fleet.storage import THRESHOLD
from code_agent.fleet.workflows import START_DELAY, TASK_TIMEOUT, LogWorkflow, log_id

log = logging.getLogger("code_agent")

T = TypeVar("T")

INLINE_PIECE = THRESHOLD - 8192
STORED_PIECE = 8 << 20
RUN_SIGNALS, RUN_BYTES = 2000, 4 << 20
"""After this much, the writer asks for a new run. The server allows one 10,000 signals and 50 MB."""
_UNHEARD = 4
_PASSING = {
    *(RPCStatusCode.UNAVAILABLE, RPCStatusCode.RESOURCE_EXHAUSTED, RPCStatusCode.DEADLINE_EXCEEDED),
    *(RPCStatusCode.CANCELLED, RPCStatusCode.ABORTED, RPCStatusCode.UNKNOWN, RPCStatusCode.INTERNAL),
}


class TaskLog:
    """`state` is what `follow` has read."""

    def __init__(self, client: Client, task_id: str, task_queue: str) -> None:
        self.client, self.state, self._task_queue = client, LogState(), task_queue
        self.handle = client.get_workflow_handle(log_id(task_id))
        self._written = self._signals = self._bytes = 0
        self._asked: list[str | None] = []
        context = WorkflowSerializationContext(namespace=client.namespace, workflow_id=self.handle.id)
        self._converter = client.data_converter.with_context(context)

    async def open(self, signal: str | None = None, *arguments: bytes) -> str | None:
        """Make the log unless it exists. A signal sent this way wakes it. Returns its open run's id."""
        with suppress(WorkflowAlreadyStartedError):
            handle = await self.client.start_workflow(
                LogWorkflow.run,
                id=self.handle.id,
                task_queue=self._task_queue,
                task_timeout=TASK_TIMEOUT,
                start_delay=START_DELAY,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                start_signal=signal,
                start_signal_args=arguments,
            )
            return handle.result_run_id
        return None

    async def tell(self, control: ControlMessage) -> None:
        """Add a control message, unless the log is closed."""
        await self._signal("tell", dump(control))

    async def close(self, control: ControlMessage) -> None:
        """Add the last control message."""
        await self.open("close", dump(control))

    async def write(self, attempt: int, entry: bytes, piece: int) -> None:
        """Add an entry, in pieces of at most this many bytes. It waits for a server that is away."""
        for start in range(0, len(entry), piece):
            head = [attempt, self._written, start + piece >= len(entry)]
            await with_retries(partial(self._signal, "write", head, data := entry[start : start + piece]))
            self._written += 1
            self._signals += 1
            self._bytes += len(data)
            if self._signals >= RUN_SIGNALS or self._bytes >= RUN_BYTES:
                await self.roll()

    async def roll(self) -> None:
        """Ask for a new run, and wait for it: a signal to a run that is closing is held up for a second."""
        self._signals = self._bytes = 0
        run_id = await with_retries(partial(self.open, "roll"))
        self._asked = [*self._asked[1 - _UNHEARD :], run_id]
        if not run_id:
            return
        run = self.client.get_workflow_handle(self.handle.id, run_id=run_id)
        # It takes a worker that is not draining. Go on without one, but not past the server's limits.
        with suppress(TimeoutError):
            async with asyncio.timeout(None if self._asked.count(run_id) == _UNHEARD else 1):
                async for _ in history(run, WorkflowHistoryEventFilterType.CLOSE_EVENT):
                    pass

    async def follow(self, until: tuple[str, int] | None = None) -> AsyncGenerator[ControlMessage | None]:
        """Read from the start into `state`, to the end of the task.

        It yields each control message, and None after a piece. It yields nothing before `until`, which is
        a run id and an event id.
        """
        state, handle = self.state, self.handle
        while True:
            last, first = None, handle.run_id is None
            async for last in history(handle):
                started = last.workflow_execution_started_event_attributes
                if first and started.continued_execution_run_id:
                    break
                if last.event_id == 1:
                    run_id = started.original_execution_run_id
                signal, control = last.workflow_execution_signaled_event_attributes, None
                if signal.signal_name in ("tell", "close"):
                    (data,) = await self._converter.decode(signal.input.payloads)
                    control = parsers()[1].validate_python(json.loads(data))
                    state.apply(control, last.event_time.ToMicroseconds() / 1e6)
                elif signal.signal_name == "write":
                    head, piece = await self._converter.decode(signal.input.payloads)
                    state.add(head[0], head[1], head[2], piece)
                if until and run_id == until[0] and last.event_id >= until[1]:
                    until = None
                    yield control
                elif state.ending or (signal.signal_name and not until):
                    yield control
                if state.ending:
                    return
            assert last
            following = last.workflow_execution_continued_as_new_event_attributes.new_execution_run_id
            if not (following := following or started.first_execution_run_id):
                closed = ControlMessage(
                    "end", code="crashed", text="The task's log was closed before the task ended."
                )
                state.apply(closed, last.event_time.ToMicroseconds() / 1e6)
                yield closed
                return
            handle = self.client.get_workflow_handle(handle.id, run_id=following)

    async def _signal(self, name: str, *arguments: Any) -> None:
        try:
            await self.handle.signal(name, args=arguments)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise


async def history(
    handle: WorkflowHandle[Any, Any],
    only: WorkflowHistoryEventFilterType = WorkflowHistoryEventFilterType.ALL_EVENT,
) -> AsyncGenerator[HistoryEvent]:
    """One run's events, as they happen."""
    events = handle.fetch_history_events(wait_new_event=True, event_filter_type=only)
    while event := await with_retries(lambda: anext(events, None)):
        yield event


async def with_retries(call: Callable[[], Awaitable[T]]) -> T:
    """The SDK retries a call for some seconds. A task outlives a longer restart of the server."""
    while True:
        try:
            return await call()
        except RPCError as error:
            if error.status not in _PASSING:
                raise
            log.warning("The Temporal server does not answer (%s); trying again.", error.message)
            await asyncio.sleep(1)
