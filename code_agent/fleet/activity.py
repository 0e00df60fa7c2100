"""The activity: one worker takes a task, from its request or from its checkpoint."""

import asyncio
import base64
import dataclasses
import logging
import math
import time
from collections.abc import AsyncGenerator, Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any

from pydantic import ValidationError
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError

from code_agent._workspace.worktree import remove_tree
from code_agent.adapter import Adapter
from code_agent.agent import Agent, Budget, Checkpoints
from code_agent.errors import CodeAgentError, ConfigError, TaskError, UnsupportedError
from code_agent.fleet import cloning
from code_agent.fleet.ceiling import Ceiling
from code_agent.fleet.connection import reason
from code_agent.fleet.log import TaskLog, with_retries
from code_agent.fleet.outbox import Outbox
from code_agent.fleet.request import TaskRequest
from code_agent.fleet.state import ENDED_OUTSIDE, ControlMessage, LogState
from code_agent.fleet.workflows import Job, Summary, gave_up
from code_agent.prompts import carry_on
from code_agent.sessions.records import Message
from code_agent.task import Task

log = logging.getLogger("code_agent")

SUMMARY_PATCH = 128 * 1024
_MOVED = "Its worker was shut down, or lost touch with the server."

Agents = dict[tuple[Adapter, ...], Agent]


class Attempt:
    """One worker's attempt at a task: it clones the repo, runs the task, writes the log and heartbeats."""

    def __init__(self, job: Job, ceiling: Ceiling, agents: Agents, *, stores: bool) -> None:
        self._job, self._ceiling, self._agents, self._stores = job, ceiling, agents, stores
        info = activity.info()
        self._number, self._id = info.attempt, f"{info.workflow_run_id}/{info.activity_id}"
        self._log = TaskLog(activity.client(), job.task_id, info.task_queue)
        self._seconds: float = next(iter(info.heartbeat_details), 0.0)
        """How long the task has run. The log does not have the time since its last entry."""
        self._task: Task | None = None
        self._starting: asyncio.Task[Task] | None = None
        self._listening: asyncio.Task[None] | None = None
        self._cancelled = self._leaving = self._drained = False
        self._fault: BaseException | None = None
        self._sent = asyncio.Queue[tuple[str, str]]()
        self._exits = AsyncExitStack()

    async def work(self) -> Summary:
        working = asyncio.create_task(self._work())
        patience, stopped = max(self._job.heartbeat_timeout, 1), math.inf
        while not working.done():
            activity.heartbeat(self._outbox.checkpoints.seconds if self._task else self._seconds)
            try:
                await asyncio.wait([working], timeout=patience / 4)
            except asyncio.CancelledError:
                why = activity.cancellation_details()
                self._drained |= bool(why and why.worker_shutdown)
                self._stop(cancel=bool(why and why.cancel_requested))
                stopped = min(stopped, time.monotonic())
            if activity.is_worker_shutdown() and time.monotonic() - stopped > patience:
                working.cancel()  # or a drain would wait for ever for a server that is away
        if working.cancelled():
            raise _retry_elsewhere(_MOVED)
        try:
            return working.result()
        except Exception as error:
            raise await self._leave(error) from error

    async def _leave(self, error: Exception) -> ApplicationError:
        """Tell the next worker why this one gives the task up, and Temporal whether there is to be one."""
        why = reason(error)
        with suppress(RPCError):
            await self._log.tell(
                ControlMessage("left", self._id, why, self._number, code=None if self._drained else "crashed")
            )
        last = not self._drained and self._number - len(self._log.state.drains) > self._job.attempts
        category = (
            error.category if isinstance(error, ApplicationError) else ApplicationErrorCategory.UNSPECIFIED
        )
        return ApplicationError(why, non_retryable=last, category=category)

    def _stop(self, *, cancel: bool) -> None:
        """Cancel the task, or leave it to another worker."""
        self._cancelled |= cancel
        self._leaving |= not cancel
        if self._task:
            self._task.stop()
        elif self._starting and not self._starting.cancelling():
            self._starting.cancel()

    async def _work(self) -> Summary:
        state, task_id = self._log.state, self._job.task_id
        async with self._exits:
            await with_retries(self._log.open if self._number == 1 else self._log.roll)
            begin = ControlMessage("begin", self._id, attempt=self._number, limit=self._job.attempts)
            await with_retries(lambda: self._log.tell(begin))
            controls = self._log.follow()
            self._exits.push_async_callback(controls.aclose)
            async for control in controls:
                state.events.clear()  # they are for the caller
                if control == begin:
                    break
            if state.ending:  # cancelled in the queue, or the last worker died as it reported the end
                return await self._summary()
            if state.owner != self._id:
                message = f"Another workflow is running the task {task_id}; give this one an id of its own."
                return Summary(task_id, "failed", error={"code": "bad_request", "message": message})
            if state.attempt > self._number:
                raise _retry_elsewhere("A later attempt has the task.")
            self._listening = self._in_background(self._listen(controls))
            # One more worker takes a task whose attempts have run out, only to make its patches one.
            lost = TaskError("crashed", gave_up(self._job.attempts, state.last_fault))
            if state.overdue > bool(state.patches):
                return await self._end(
                    ControlMessage("end", text=lost.message, attempt=self._number, code=lost.code)
                )
            log.info("Task %s: attempt %d starts.", task_id, self._number)
            self._outbox = outbox = Outbox(
                self._log, self._number, patience=self._job.heartbeat_timeout, stores=self._stores
            )
            self._exits.callback(outbox.close)
            self._starting = asyncio.create_task(self._start(lost if state.overdue else None))
            if state.cancelled or self._cancelled or self._leaving:
                self._stop(cancel=state.cancelled or self._cancelled)
            try:
                run = await self._starting
            except asyncio.CancelledError:
                if not self._cancelled:
                    raise self._fault or _retry_elsewhere(_MOVED) from None
                return await self._end(ControlMessage("end", attempt=self._number))
            except (ConfigError, UnsupportedError) as error:
                if state.latest.commit:  # it has run before, so another worker may do better
                    raise ApplicationError(str(error)) from None
                return await self._end(
                    ControlMessage("end", text=str(error), attempt=self._number, code="bad_request")
                )
            self._in_background(outbox.keep_sending())
            self._in_background(self._steer(run))
            result = await run.wait_or_cancel()
            if self._fault:
                raise self._fault
            if self._leaving and not self._cancelled and result.status == "cancelled":
                await outbox.finish(None)
                await self._close_if_orphaned()
                raise _retry_elsewhere(_MOVED)
            await outbox.finish(result)
            log.info("Task %s: %s.", task_id, result.status)
            return await self._summary()

    async def _start(self, lost: TaskError | None) -> Task:
        state, outbox = self._log.state, self._outbox
        request = _request(self._job.request)
        folder = cloning.new_folder()
        admitted = await asyncio.to_thread(
            self._ceiling.admit, request, folder, outbox.ask if self._job.approvals else None
        )
        self._exits.push_async_callback(asyncio.to_thread, remove_tree, folder)
        ref = outbox.commit or request.ref
        outbox.commit = await cloning.clone(request.repo_url, ref, folder, repos=self._ceiling.repos)
        if (agent := self._agents.get(key := tuple(admitted.adapters))) is None:
            agent = Agent(admitted.adapters, store=None)
            if any(choice.options for choice in request.adapters):  # these adapters serve this task alone
                self._exits.push_async_callback(agent.aclose)
            else:
                self._agents[key] = agent
        history = await asyncio.to_thread(lambda: [Message.from_json(each) for each in state.messages])
        begun = any(each.role != "user" for each in history)
        prompt = carry_on(admitted.prompt) if begun else admitted.prompt
        prepared = await asyncio.to_thread(admitted.prepare, agent, prompt)
        self._seconds = max(self._seconds, state.latest.seconds)
        outbox.checkpoints = Checkpoints(
            self._job.task_id,
            outbox.save,
            messages=history,
            patches=state.patches,
            steps=state.steps,
            seconds=self._seconds,
            text=state.text,
            failure=lost,
        )
        budget = Budget(tokens=request.budget.tokens, usd=request.budget.usd) if request.budget else None
        self._task = await agent.launch(prepared, budget=budget, checkpoints=outbox.checkpoints)
        self._exits.callback(agent.forget, self._task)
        said = [each.text for each in history if each.role == "user"]
        for id, text in list(state.sent.items()):
            if id not in state.heard or not any(text in each for each in said):
                self._sent.put_nowait((id, text))
        return self._task

    async def _listen(self, controls: AsyncGenerator[ControlMessage | None]) -> None:
        state = self._log.state
        async for control in controls:
            state.events.clear()  # they are for the caller
            if state.ending or state.attempt != self._number:
                self._stop(cancel=False)
                return
            if state.cancelled:
                self._stop(cancel=True)
            elif control and control.kind == "send" and self._task:
                self._sent.put_nowait((control.id, control.text))
            elif control and control.kind in ("thinking", "allow", "deny") and self._task:
                self._outbox.answer(control)

    async def _steer(self, run: Task) -> None:
        with suppress(CodeAgentError):  # it has ended, which the sender learns from the log
            while True:
                id, text = await self._sent.get()
                await run.send(text)
                self._outbox.heard(id)

    async def _close_if_orphaned(self) -> None:
        """A workflow that was terminated sends no next worker, and cannot tell the log's readers so."""
        info = activity.info()
        if info.workflow_id:
            parent = self._log.client.get_workflow_handle(info.workflow_id, run_id=info.workflow_run_id)
            if (await parent.describe()).close_time:
                await self._log.close(ControlMessage("end", text=ENDED_OUTSIDE, code="crashed"))

    async def _end(self, control: ControlMessage) -> Summary:
        await with_retries(lambda: self._log.tell(control))
        return await self._summary()

    async def _summary(self) -> Summary:
        """From the log, so that it says what every reader sees."""
        if self._listening:
            await self._listening
        if not self._log.state.ending:
            raise _retry_elsewhere("A later attempt has the task.")
        await with_retries(lambda: self._log.close(ControlMessage("end")))
        return _summary(self._job.task_id, self._log.state)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run this until the attempt ends. If it fails, the task is left to another worker."""

        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._fault = error
                self._stop(cancel=False)

        async def end() -> None:
            task.cancel()
            await asyncio.wait([task])

        (task := asyncio.create_task(work)).add_done_callback(ended)
        self._exits.push_async_callback(end)
        return task


def _retry_elsewhere(why: str) -> ApplicationError:
    """Temporal tries again, and logs no traceback."""
    return ApplicationError(why, category=ApplicationErrorCategory.BENIGN)


def _request(data: dict[str, Any]) -> TaskRequest:
    try:
        return TaskRequest.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise ConfigError(f"The request's {where} is not valid: {problem['msg']}.") from None


def _summary(task_id: str, state: LogState) -> Summary:
    ending, patch = state.ending, state.patch
    assert ending
    return Summary(
        task_id=task_id,
        status=ending.status,
        text=ending.text,
        output=ending.output,
        error={"code": ending.code, "message": ending.message} if ending.code else None,
        commit=state.latest.commit,
        patch_base64=base64.b64encode(patch).decode() if len(patch) <= SUMMARY_PATCH else None,
        usage=dataclasses.asdict(state.latest.usage),
        check_passed=ending.check.passed if ending.check else None,
    )
