"""Sends an attempt's events and checkpoints to the task's log, in batches."""

import asyncio
import base64
import json
import logging
import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from code_agent._workspace.patch import sections
from code_agent.agent import Checkpoints
from code_agent.events import ErrorEvent
from code_agent.fleet.log import INLINE_PIECE, STORED_PIECE, TaskLog
from code_agent.fleet.state import ControlMessage, Ending, LogEntry, PendingApproval, dump
from code_agent.fleet.storage import SET_STORAGE
from code_agent.permissions.calls import Allow, ApprovalRequest, Deny
from code_agent.permissions.protected import MIN_KEY_LENGTH, is_model_key
from code_agent.result import Result

log = logging.getLogger("code_agent")

BATCH_S = 0.1
_QUIET_S = 1.0
_MUCH = 4 << 20


class Outbox:
    """Each entry holds only what is new, so the log grows as the task does."""

    checkpoints: Checkpoints

    def __init__(self, log: TaskLog, attempt: int, *, patience: float, stores: bool) -> None:
        self._log, self._attempt, self._patience, self._stores = log, attempt, patience, stores
        self.commit = log.state.latest.commit
        self._bytes = 0
        self._only: bytes | None = None if log.state.patches else b""
        """The one patch that the log has, if it has no more."""
        self._heard: list[str] = []
        self._questions: dict[str, PendingApproval] = {}
        self._asked: dict[str, PendingApproval] = {}
        self._answers: dict[str, asyncio.Queue[ControlMessage]] = {}
        self._fault: Exception | None = None
        """Why an entry was lost. None may follow it, or the log would have a gap."""
        self._in_order = asyncio.Lock()
        self._sending: set[asyncio.Task[None]] = set()

    async def keep_sending(self) -> None:
        """Until cancelled. The first event after a pause goes at once."""
        while True:
            self.checkpoints.changed.clear()
            await self.save()
            await asyncio.sleep(BATCH_S)
            if not self.checkpoints.has_news:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_QUIET_S):
                        await self.checkpoints.changed.wait()

    async def save(self) -> None:
        """Send all that is new. Cancelling this does not cut an entry short."""
        await self._send(lambda: None if self.checkpoints.concluded else self._take())

    async def finish(self, result: Result | None) -> None:
        """The last entry. Without a result, it leaves the task for another worker."""

        def last() -> LogEntry:
            entry = self._take(ending=result is not None, always=True)
            assert entry
            if result:
                entry.unreadable += [file.path for file in result.files if not file.diff]
                patch = self._keyless(result.patch, entry)
                same = patch == self._only or not self.checkpoints.restored
                entry.ending = Ending(
                    status=result.status,
                    text=result.text,
                    output=result.output,
                    code=result.error.code if result.error else None,
                    message=result.error.message if result.error else "",
                    patch=None if same else base64.b64encode(patch).decode(),
                    check=result.check,
                    change=result.change,
                    outside_patch=tuple(result.outside_patch),
                )
            return entry

        await self._send(last)

    def close(self) -> None:
        for sending in self._sending:
            sending.cancel()

    def heard(self, id: str) -> None:
        self._heard.append(id)
        self.checkpoints.changed.set()

    def answer(self, control: ControlMessage) -> None:
        if answers := self._answers.get(control.id):
            answers.put_nowait(control)

    async def ask(self, request: ApprovalRequest) -> Allow | Deny:
        """The worker's `on_approval`. Raises TimeoutError once the caller has gone silent."""
        id = uuid.uuid4().hex
        self._answers[id], self._questions[id] = asyncio.Queue(), PendingApproval(request, self._patience)
        try:
            await self.save()
            while True:
                control = await asyncio.wait_for(self._answers[id].get(), self._patience)
                if control.kind != "thinking":
                    return (
                        Allow(control.input, control.always)
                        if control.kind == "allow"
                        else Deny(control.text)
                    )
        finally:
            del self._answers[id], self._questions[id]

    async def _send(self, make: Callable[[], LogEntry | None]) -> None:
        async def send() -> None:
            async with self._in_order:
                if self._fault:
                    raise self._fault
                if entry := make():
                    data = dump(entry)
                    for key in self._keys:
                        data = data.replace(json.dumps(key)[1:-1].encode(), b"[key]")
                    try:
                        await self._write(data)
                    except Exception as error:
                        self._fault = error
                        self.checkpoints.changed.set()
                        raise

        self._sending.add(sending := asyncio.create_task(send()))
        sending.add_done_callback(self._sending.discard)
        sending.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.shield(sending)

    async def _write(self, data: bytes) -> None:
        self._bytes, before = self._bytes + len(data), self._bytes
        if not self._stores and before < _MUCH <= self._bytes:
            log.warning(
                "Task %s puts over 4 MB into Temporal's history. %s",
                self.checkpoints.earlier.task_id,
                SET_STORAGE,
            )
        await self._log.write(self._attempt, data, STORED_PIECE if self._stores else INLINE_PIECE)

    def _take(self, *, ending: bool = True, always: bool = False) -> LogEntry | None:
        """None if nothing is new, unless `always`."""
        new = self.checkpoints.take(ending=ending)
        entry = LogEntry(
            events=new.events,
            steps=new.steps,
            denials=new.denials,
            calls=[replace(call, output="") for call in new.calls],
            usage=new.usage,
            seconds=new.seconds,
            adapter=new.adapter,
            commit=self.commit,
            workspace=new.workspace,
        )
        for patch in filter(None, (self._keyless(each, entry) for each in new.patches)):
            self._only = patch if self._only == b"" else None
            entry.patches.append(base64.b64encode(patch).decode())
        # The next attempt has the pictures in its request, and the net patch in the steps.
        messages = (each for each in new.messages if each.role != "patch")
        entry.messages = [replace(each, images=()).to_json() for each in messages]
        entry.unreadable = [each.path for each in entry.events if each.type == "diff" and not each.diff]
        entry.heard, self._heard = self._heard, []
        if self._questions != self._asked:
            entry.questions = self._asked = dict(self._questions)
        news = entry.events or entry.messages or entry.patches or entry.steps or entry.heard
        return entry if always or news or entry.questions is not None else None

    @cached_property
    def _keys(self) -> set[str]:
        """The task's own, and those of the worker's other adapters."""
        held = (
            value.strip()
            for name, value in os.environ.items()
            if is_model_key(name) or name == "TEMPORAL_API_KEY"
        )
        return {*self.checkpoints.keys, *(key for key in held if len(key) >= MIN_KEY_LENGTH)}

    def _keyless(self, patch: bytes, entry: LogEntry) -> bytes:
        """A patch cannot have a key blanked and still apply, so a file that shows one is left out."""
        keys = [os.fsencode(key) for key in self._keys]
        if not any(key in patch for key in keys):
            return patch
        message = "A changed file holds the worker's key, so its change is left out of the patch."
        entry.events.insert(0, ErrorEvent(code="bad_request", message=message, time=time.time()))
        parts = (bytes(part.whole) for part in sections(patch))
        return b"".join(part for part in parts if not any(key in part for key in keys))
