"""The caller's handle on a task that a worker runs. All that it knows, it reads from the task's log."""

import asyncio
import logging
import os
import time
import uuid
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json
from temporalio.api.enums.v1 import EventType, WorkflowTaskFailedCause
from temporalio.exceptions import TemporalError
from temporalio.service import RPCError

from code_agent._system.callbacks import being_cancelled, invoke
from code_agent._system.loops import on_loop
from code_agent.errors import CodeAgentError, ConfigError
from code_agent.events import ErrorEvent, StatusEvent
from code_agent.fleet.connection import explained, reason
from code_agent.fleet.log import TaskLog, history, with_retries
from code_agent.fleet.request import Callbacks
from code_agent.fleet.result import result_of
from code_agent.fleet.state import ENDED_OUTSIDE, ControlMessage, PendingApproval
from code_agent.fleet.storage import SET_STORAGE
from code_agent.permissions.calls import Allow, Deny
from code_agent.prompts import parts_of
from code_agent.result import Result, Usage
from code_agent.task import EventStream, Task

log = logging.getLogger("code_agent")

QUEUED_S = 1.0
"""A task that no worker has taken by then says so."""
_BY_HAND = (
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_TERMINATED,
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_TIMED_OUT,
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_FAILED,
)


class FleetTask(Task):
    """It runs on whether or not this process does."""

    def __init__(
        self,
        task_id: str,
        task_log: TaskLog,
        callbacks: Callbacks,
        on_finish: Callable[[Task, Result], None],
        *,
        on_leave: Callable[[Task], None],
        schema: object = None,
        patience: float,
        until: tuple[str, int] | None = None,
    ) -> None:
        """`until` is where the log stood when this process attached; None if it started the task.

        `on_leave` is called once this process stops following the task, for whatever reason.
        """
        self.id = self.session_id = task_id
        self.workspace = Path(os.devnull)
        """The clone's path on the worker, once there is one."""
        self._usage = Usage()
        self.stream = EventStream(task_id)
        self.stream.phase = "queued"
        self.attached = until is not None
        self._run, self._prompted = None, False
        self._log: TaskLog | None = task_log
        self._approver, self._schema, self._patience = callbacks.get("on_approval"), schema, patience
        self._answering: dict[str, asyncio.Task[None]] = {}
        self._background: set[asyncio.Task[None]] = set()
        self._stopping = self._detached = False
        self._read = asyncio.Event()
        """Set, and replaced, whenever more of the log has been read."""
        self._follow(self._finish_remotely(task_log, until, on_finish), callbacks.get("on_event"))
        self._result.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._result.add_done_callback(lambda _: on_leave(self))

    @property
    def usage(self) -> Usage:
        return self._usage

    @property
    def followed(self) -> bool:
        """False after `detach`, and once the event loop that followed it has stopped."""
        return not self._detached and self._loop.is_running()

    async def caught_up(self) -> None:
        """Right after attaching, wait until the log has been read and `status` is the present one."""
        await self._read.wait()

    async def send(self, text: str) -> None:
        if not isinstance(text, str):
            raise ConfigError("send takes text.")
        await on_loop(
            self._loop, self._send(ControlMessage("send", uuid.uuid4().hex, str(parts_of(text)[0])))
        )

    async def detach(self) -> None:
        """Stop following the task, which goes on. `agent.attach(task.id)` follows it again."""

        async def leave() -> None:
            self._detached = True
            self._result.cancel()
            await asyncio.wait([self._result])

        if not self._result.done():
            await asyncio.sleep(0)  # so that it has started, and will tidy up
            await on_loop(self._loop, leave())

    async def _send(self, control: ControlMessage) -> None:
        if (task_log := self._log) and not (state := task_log.state).ending:
            with explained(task_log.client):
                await task_log.tell(control)
            while control.id not in state.heard and self._log and not state.ending:
                if control.id in state.sent and not state.attempt:
                    return  # it is queued, and will start with this
                await self._read.wait()
            if control.id in state.heard:
                return
        raise CodeAgentError("The task has ended; start another to say more.")

    def stop(self) -> None:
        if self._log and not self._stopping:
            self._stopping = True
            self._in_background(self._cancel_remotely(self._log))

    async def _cancel_remotely(self, task_log: TaskLog) -> None:
        try:
            with explained(task_log.client):
                with suppress(RPCError):  # a team's own workflow runs it
                    await task_log.client.get_workflow_handle(self.id).cancel()
                await task_log.tell(ControlMessage("cancel"))  # the worker hears this at once
                await asyncio.sleep(2 * self._patience)  # it ends before this, unless every worker is gone
                await task_log.close(ControlMessage("end"))
        except ConfigError as error:
            self._give_up(task_log, f"The task could not be cancelled, and may still run. {error}")

    async def _finish_remotely(
        self, task_log: TaskLog, until: tuple[str, int] | None, on_finish: Callable[[Task, Result], None]
    ) -> Result:
        state = task_log.state
        self._reading = asyncio.create_task(self._keep_reading(task_log, until))
        watching = asyncio.create_task(self._watch(task_log))
        try:
            await asyncio.wait([self._reading])
            if not self._reading.cancelled():
                self._reading.result()
            output = self._output(task_log)
            self._publish(task_log)
            self.stream.close()
            result = await asyncio.to_thread(result_of, self.id, state, output)
        except asyncio.CancelledError:
            if not self._detached:
                raise
            raise CodeAgentError(
                f"This process no longer follows the task {self.id}; attach to it."
            ) from None
        finally:
            self.stream.close()
            self._log = None
            self._read.set()
            for each in (others := [self._reading, watching, *self._background]):
                each.cancel()
            await asyncio.wait(others)
        on_finish(self, result)
        return result

    async def _keep_reading(self, task_log: TaskLog, until: tuple[str, int] | None) -> None:
        state = task_log.state
        try:
            async with aclosing(task_log.follow(until)) as controls:
                async for _ in controls:
                    if not state.ending:  # the last events wait until the output is checked
                        self._publish(task_log)
                        self._answer_questions(task_log)
        except TemporalError as error:
            why = reason(error)
            self._give_up(task_log, f"The task's log cannot be read here, though the task may go on. {why}")

    def _give_up(self, task_log: TaskLog, message: str) -> None:
        """End the task for this process alone."""
        task_log.state.apply(ControlMessage("end", text=message, code="internal"), time.time())
        self._reading.cancel()

    def _publish(self, task_log: TaskLog) -> None:
        state = task_log.state
        events, state.events = state.events, []
        self.workspace, self._usage = Path(state.latest.workspace or os.devnull), state.latest.usage
        for event in events:
            self.stream.push(event, event.time)
        self._read.set()
        self._read = asyncio.Event()

    def _output(self, task_log: TaskLog) -> Any:
        """The worker knew only the JSON Schema, so the model's own validators may still fail the task."""
        state, schema = task_log.state, self._schema
        assert state.ending
        if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
            return state.ending.output
        if state.ending.status == "completed":
            try:
                return schema.model_validate_json(to_json(state.ending.output))
            except Exception as error:  # a validator may raise anything
                message = f"The answer is not a valid {schema.__name__}: {error}"
                state.ending = replace(state.ending, status="failed", code="invalid_output", message=message)
                state.events[-1:] = (
                    ErrorEvent(code="invalid_output", message=message),
                    StatusEvent(phase="failed"),
                )
        return None

    async def _watch(self, task_log: TaskLog) -> None:
        """End the log when the task's workflow cannot. Most tasks have no need of this."""
        await asyncio.sleep(QUEUED_S)
        with suppress(RPCError):  # a team's own workflow runs it
            if not (self.attached or task_log.state.attempt):
                await task_log.tell(ControlMessage("queued", text="waiting for a free worker"))
            async for event in history(handle := task_log.client.get_workflow_handle(self.id)):
                cause = event.workflow_task_failed_event_attributes.cause
                if cause == WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_EXTERNAL_STORAGE_FAILURE:
                    if not task_log.state.attempt:
                        text = f"A worker cannot fetch the request from storage. {SET_STORAGE}"
                        await handle.terminate(reason=text)
                        await task_log.close(ControlMessage("end", text=text, code="bad_request"))
                elif event.event_type in _BY_HAND:
                    await task_log.close(ControlMessage("end", text=ENDED_OUTSIDE, code="crashed"))

    def _answer_questions(self, task_log: TaskLog) -> None:
        questions = task_log.state.questions
        for id in self._answering.keys() - questions.keys():
            self._answering.pop(id).cancel()
        for id in questions.keys() - self._answering.keys() if self._approver else ():
            self._answering[id] = self._in_background(self._answer(task_log, id, questions[id]))

    async def _answer(self, task_log: TaskLog, id: str, question: PendingApproval) -> None:
        deciding = asyncio.create_task(self._decide(id, question))
        try:
            while not (await asyncio.wait([deciding], timeout=question.patience / 4))[0]:
                await with_retries(lambda: task_log.tell(ControlMessage("thinking", id)))
            await with_retries(lambda: task_log.tell(deciding.result()))
        finally:
            deciding.cancel()

    async def _decide(self, id: str, question: PendingApproval) -> ControlMessage:
        assert self._approver
        try:
            answer = await invoke(self._approver, question.request)
            if isinstance(answer, Allow):
                return ControlMessage(
                    "allow",
                    id,
                    input=None if answer.input is None else dict(answer.input),
                    always=answer.always,
                )
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and being_cancelled():
                raise
            log.error("Denied a %s call because its check failed.", question.request.name, exc_info=error)
            answer = Deny(f"Its permission check failed with {type(error).__name__}.")
        return ControlMessage(
            "allow" if answer is True else "deny", id, answer.reason if isinstance(answer, Deny) else ""
        )

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.discard)
        return task
