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

from code_agent._runtime.event_log import EventStream
from code_agent._system.callbacks import being_cancelled, invoke
from code_agent._system.loops import on_loop
from code_agent.errors import CodeAgentError, ConfigError
from code_agent.events import ErrorEvent, StatusEvent
from code_agent.fleet.connection import explained, reason
from code_agent.fleet.log import Log, history, patiently
from code_agent.fleet.record import ENDED_OUTSIDE, Question, Word
from code_agent.fleet.request import Callbacks
from code_agent.fleet.result import result_of
from code_agent.fleet.storage import SET_STORAGE
from code_agent.permissions.calls import Allow, Deny
from code_agent.prompts import parts_of
from code_agent.result import Result, Usage
from code_agent.task import Task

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
        task_log: Log,
        callbacks: Callbacks,
        on_finish: Callable[[Task, Result], None],
        *,
        schema: object = None,
        patience: float,
        until: tuple[str, int] | None = None,
    ) -> None:
        """`until` is where the log stood when this process attached; None if it started the task."""
        self.id = self.session_id = task_id
        self.workspace = Path(os.devnull)
        """The clone's path on the worker, once there is one."""
        self._usage = Usage()
        self.stream = EventStream(task_id)
        self.stream.phase = "queued"
        self.attached = until is not None
        self._run, self._prompted = None, False
        self._log: Log | None = task_log
        self._approver, self._schema, self._patience = callbacks.get("on_approval"), schema, patience
        self._answering: dict[str, asyncio.Task[None]] = {}
        self._errands: set[asyncio.Task[None]] = set()
        self._stopping = self._detached = False
        self._read = asyncio.Event()
        """Set, and replaced, whenever more of the log has been read."""
        self._follow(self._finish_remotely(task_log, until, on_finish), callbacks.get("on_event"))
        self._result.add_done_callback(lambda done: done.cancelled() or done.exception())

    @property
    def usage(self) -> Usage:
        return self._usage

    async def send(self, text: str) -> None:
        if not isinstance(text, str):
            raise ConfigError("send takes text.")
        await on_loop(self._loop, self._send(Word("send", uuid.uuid4().hex, str(parts_of(text)[0]))))

    async def detach(self) -> None:
        """Stop following the task, which goes on. `agent.attach(task.id)` follows it again."""

        async def leave() -> None:
            self._detached = True
            self._result.cancel()
            await asyncio.wait([self._result])

        if not self._result.done():
            await asyncio.sleep(0)  # so that it has started, and will tidy up
            await on_loop(self._loop, leave())

    async def _send(self, word: Word) -> None:
        if (task_log := self._log) and not (record := task_log.record).ending:
            with explained(task_log.client):
                await task_log.tell(word)
            while word.id not in record.heard and self._log and not record.ending:
                if word.id in record.sent and not record.attempt:
                    return  # it is queued, and will start with this
                await self._read.wait()
            if word.id in record.heard:
                return
        raise CodeAgentError("The task has ended; start another to say more.")

    def stop(self) -> None:
        if self._log and not self._stopping:
            self._stopping = True
            self._errand(self._cancel_remotely(self._log))

    async def _cancel_remotely(self, task_log: Log) -> None:
        try:
            with explained(task_log.client):
                with suppress(RPCError):  # a team's own workflow runs it
                    await task_log.client.get_workflow_handle(self.id).cancel()
                await task_log.tell(Word("cancel"))  # the worker hears this at once
                await asyncio.sleep(2 * self._patience)  # it ends before this, unless every worker is gone
                await task_log.close(Word("end"))
        except ConfigError as error:
            self._give_up(task_log, f"The task could not be cancelled, and may still run. {error}")

    async def _finish_remotely(
        self, task_log: Log, until: tuple[str, int] | None, on_finish: Callable[[Task, Result], None]
    ) -> Result:
        record = task_log.record
        self._reading = asyncio.create_task(self._keep_reading(task_log, until))
        watching = asyncio.create_task(self._watch(task_log))
        try:
            await asyncio.wait([self._reading])
            if not self._reading.cancelled():
                self._reading.result()
            output = self._output(task_log)
            self._publish(task_log)
            self.stream.close()
            result = await asyncio.to_thread(result_of, self.id, record, output)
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
            for each in (others := [self._reading, watching, *self._errands]):
                each.cancel()
            await asyncio.wait(others)
        on_finish(self, result)
        return result

    async def _keep_reading(self, task_log: Log, until: tuple[str, int] | None) -> None:
        record = task_log.record
        try:
            async with aclosing(task_log.follow(until)) as words:
                async for _ in words:
                    if not record.ending:  # the last events wait until the output is checked
                        self._publish(task_log)
                        self._answer_questions(task_log)
        except TemporalError as error:
            why = reason(error)
            self._give_up(task_log, f"The task's log cannot be read here, though the task may go on. {why}")

    def _give_up(self, task_log: Log, message: str) -> None:
        """End the task for this process alone."""
        task_log.record.hear(Word("end", text=message, code="internal"), time.time())
        self._reading.cancel()

    def _publish(self, task_log: Log) -> None:
        record = task_log.record
        events, record.events = record.events, []
        self.workspace, self._usage = Path(record.latest.workspace or os.devnull), record.latest.usage
        for event in events:
            self.stream.push(event, event.time)
        self._read.set()
        self._read = asyncio.Event()

    def _output(self, task_log: Log) -> Any:
        """The worker knew only the JSON Schema, so the model's own validators may still fail the task."""
        record, schema = task_log.record, self._schema
        assert record.ending
        if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
            return record.ending.output
        if record.ending.status == "completed":
            try:
                return schema.model_validate_json(to_json(record.ending.output))
            except Exception as error:  # a validator may raise anything
                message = f"The answer is not a valid {schema.__name__}: {error}"
                record.ending = replace(
                    record.ending, status="failed", code="invalid_output", message=message
                )
                record.events[-1:] = (
                    ErrorEvent(code="invalid_output", message=message),
                    StatusEvent(phase="failed"),
                )
        return None

    async def _watch(self, task_log: Log) -> None:
        """End the log when the task's workflow cannot. Most tasks have no need of this."""
        await asyncio.sleep(QUEUED_S)
        with suppress(RPCError):  # a team's own workflow runs it
            if not (self.attached or task_log.record.attempt):
                await task_log.tell(Word("queued", text="waiting for a free worker"))
            async for event in history(handle := task_log.client.get_workflow_handle(self.id)):
                cause = event.workflow_task_failed_event_attributes.cause
                if cause == WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_EXTERNAL_STORAGE_FAILURE:
                    if not task_log.record.attempt:
                        text = f"A worker cannot fetch the request from storage. {SET_STORAGE}"
                        await handle.terminate(reason=text)
                        await task_log.close(Word("end", text=text, code="bad_request"))
                elif event.event_type in _BY_HAND:
                    await task_log.close(Word("end", text=ENDED_OUTSIDE, code="crashed"))

    def _answer_questions(self, task_log: Log) -> None:
        questions = task_log.record.questions
        for id in self._answering.keys() - questions.keys():
            self._answering.pop(id).cancel()
        for id in questions.keys() - self._answering.keys() if self._approver else ():
            self._answering[id] = self._errand(self._answer(task_log, id, questions[id]))

    async def _answer(self, task_log: Log, id: str, question: Question) -> None:
        deciding = asyncio.create_task(self._decide(id, question))
        try:
            while not (await asyncio.wait([deciding], timeout=question.patience / 4))[0]:
                await patiently(lambda: task_log.tell(Word("thinking", id)))
            await patiently(lambda: task_log.tell(deciding.result()))
        finally:
            deciding.cancel()

    async def _decide(self, id: str, question: Question) -> Word:
        assert self._approver
        try:
            answer = await invoke(self._approver, question.request)
            if isinstance(answer, Allow):
                return Word(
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
        return Word(
            "allow" if answer is True else "deny", id, answer.reason if isinstance(answer, Deny) else ""
        )

    def _errand(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._errands.add(errand := asyncio.create_task(work))
        errand.add_done_callback(self._errands.discard)
        return errand
