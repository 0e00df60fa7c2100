"""Sends a task's prompts to the adapter. Picks the connection, replays history on resume, and fails over."""

import asyncio
import shutil
from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from code_agent._runtime.calls import Calls
from code_agent._runtime.commands import TempDirs
from code_agent._runtime.connection import ManagedConnection
from code_agent._runtime.feature import Feature
from code_agent._runtime.hooks import TurnHooks
from code_agent._runtime.notices import Prompted, Steered
from code_agent._runtime.plan import checked_parts
from code_agent._runtime.replies import Replies
from code_agent._runtime.resources import Resources, open_spare
from code_agent._runtime.setups import Setups
from code_agent._runtime.state import TaskState
from code_agent._runtime.workspace import Workspace
from code_agent.adapter import JournalLost, Setup
from code_agent.errors import CodeAgentError, ConfigError, TaskError, UnsupportedError
from code_agent.events import StatusEvent
from code_agent.prompts import Parts, carry_on
from code_agent.sessions.handoff import handoff, untold
from code_agent.sessions.records import REMINDER
from code_agent.tools.output import Output
from code_agent.tools.tool import Tool

FAILOVER = ("auth", "quota", "rate_limit", "unavailable")
SPARE_DELAY = 0.5
"""The next spare opens this long into a task, or at its end: not beside its first token."""


class TurnLoop:
    def __init__(
        self,
        task: TaskState,
        workspace: Workspace,
        present: Callable[[], Workspace],
        resources: Resources,
        features: Sequence[Feature],
        new_calls: Callable[[Replies, Mapping[str, Tool]], Calls],
        earlier_text: str = "",
    ) -> None:
        """`present` gives `workspace`, or the copy that the task has moved into."""
        self._task, self._resources = task, resources
        self._workspace, self._present = workspace, present
        self._features, self._new_calls, self._earlier_text = features, new_calls, earlier_text
        self._candidates = iter(task.plan.candidates)
        self.candidate = next(self._candidates)
        self.output = Output(task.plan.shape, task.stop) if task.plan.shape else None
        self.setups: Setups | None = None
        self.prompted = False
        """Whether the session has a prompt of this task's."""
        self._hooks = TurnHooks(task, present)
        self._connection: ManagedConnection | None = None
        self._open: set[ManagedConnection] = set()
        """That one, and those of sub-agents."""
        self._calls: Calls | None = None
        self._preface = ""
        """What the connection must be told before its next prompt."""
        self._added: list[str] = []
        """What hooks have added to the prompts that are not sent yet."""
        self._pooled = False
        """Whether the connection was opened ahead of this task."""
        self._sent: list[str] = []
        self._sending = asyncio.Lock()
        self._listening = True
        self._spare: asyncio.TimerHandle | None = None

    @property
    def text(self) -> str:
        return (self._calls.replies.text if self._calls else "") or self._earlier_text

    def said(self) -> tuple[str, ...]:
        """The user's words in this session. Not a reminder, which may quote the model, or a team's mail."""
        return (*(each.text for each in self._task.recorder.history if each.from_user), *self._sent)

    async def run(self, setups: Setups) -> None:
        task, prompt, self.setups = self._task, self._task.plan.prompt, setups
        task.recorder.begin(task.id, self.candidate.adapter.name)
        if not isinstance(prompt, AsyncIterable):
            await self._answer(prompt, last=True)
            return
        turns = aiter(prompt)
        while True:
            try:
                with task.limits.waiting(), self._workspace.inside():
                    turn = await anext(turns)
            except StopAsyncIteration:
                break
            try:
                parts = await asyncio.to_thread(checked_parts, turn, task.plan.candidates)
            except (ConfigError, UnsupportedError) as error:
                raise TaskError("bad_request", str(error)) from error
            await self._answer(parts, last=False)
        if self._connection is None and not self._sent:
            raise TaskError("bad_request", "The prompt gave no turn; yield at least one.")
        await self._answer([], last=True)

    async def run_aside(
        self,
        calls: Calls,
        prompt: str,
        tools: Mapping[str, Tool],
        instructions: str,
        model: str | None,
    ) -> None:
        """One turn on a further connection, which is set up like the task's own but for what is given."""
        assert self._connection
        parent, dirs = self._connection.setup, self._connection.dirs
        setup = replace(
            self._placed(parent),
            model=model or parent.model,
            instructions="\n\n".join(filter(None, [parent.instructions, instructions])),
            tools=tools,
            private=dirs.private(),
            journal=None,
            resume=False,
        )
        self._open.add(connection := ManagedConnection(self.candidate.adapter, setup, dirs))
        connection.attach(calls.replies, calls)
        try:
            await connection.turn([prompt])
        finally:
            try:
                await connection.close()
            finally:
                calls.close()
            self._open.discard(connection)

    async def send(self, text: str) -> None:
        async with self._sending:
            if not self._listening or self._task.ended.is_set():
                raise CodeAgentError("The task has ended; resume its session to say more.")
            added = await self._hooks.prompt_submitted([text])
            if added is not None and not await self.steer(text, added):
                self._sent.append(text)
                self._added.append(added)

    async def steer(self, text: str, added: str = "") -> bool:
        connection, calls = self._connection, self._calls
        if not (connection and calls and await connection.steer("\n\n".join(filter(None, [added, text])))):
            return False
        calls.replies.steered()
        self._task.recorder.user([text])
        self._task.notify(Steered())
        return True

    def abort(self) -> None:
        self._hooks.abort()
        for connection in self._open:
            connection.abort()

    async def close(self) -> None:
        """Close the connections, but for the one that a conversation keeps for its next turn."""
        task = self._task
        completed = task.cancelled is None and not task.error
        if self._spare:
            self._spare.cancel()
            if completed:
                self._open_spare()
        keeps = completed and self._resources.live and not task.plan.options.trust_repo
        for connection in self._open - {self._connection if keeps else None}:
            await task.attempt(connection.close())
            self._open.discard(connection)
        if self._calls:
            self._calls.close()

    async def save_journal(self) -> None:
        """Store the vendor's journal with the session, if it holds all that was said."""
        task, connection = self._task, self._connection
        broken = task.error and task.error.code in ("crashed", "internal")
        if connection and connection.setup.journal and connection.spoke and not broken:
            stored, _ = await task.recorder.journal()
            if stored:
                await asyncio.to_thread(_copy, connection.setup.journal, stored)
                await task.recorder.seal()

    async def release(self) -> None:
        """Put a conversation's connection in the pool, or else delete the temporary folders."""
        task, kept = self._task, next(iter(self._open), None)
        if kept and task.cancelled is None:
            self._resources.pool.put(kept, after=task.id)
        elif dirs := self._workspace.dirs:
            if kept:
                await task.attempt(kept.close())
            await task.attempt(dirs.remove())

    async def _answer(self, parts: Parts, *, last: bool) -> None:
        """One prompt, then what follows from it: late steering, requests for a valid output, and hooks."""
        if parts:
            if (added := await self._hooks.prompt_submitted(parts)) is None:
                return
            self._added.append(added)
            if self.output:
                self.output.forget()
        urged = False
        while True:
            if answered := bool(parts):
                await self._turn(parts)
            reminder = None
            if not self._sent and self._calls:
                if self.output and (problem := self.output.request(self._calls.replies.fresh_text)):
                    reminder = f"{REMINDER} {problem}."
                if (
                    answered
                    and not reminder
                    and (reason := await self._hooks.stopping(self.text, again=urged))
                ):
                    reminder, urged = reason, True
            async with self._sending:
                # After a reminder, `_turn` adds what was sent, so that the session has it as the user's.
                parts, self._sent = ([reminder], self._sent) if reminder else ([*self._sent], [])
                if not parts:
                    self._listening = not last
                    return

    async def _turn(self, parts: Parts) -> None:
        task, history = self._task, self._task.recorder.history
        known = len(history)
        journal = await self._stored_journal() if self._connection is None else None
        task.recorder.user(parts)
        asked, self.prompted = len(history), True
        added: list[str] = []
        while True:
            if error := task.limits.reached():
                raise error
            try:
                connection = self._connection or await self._connect(known, journal)
                if self._sent:  # while the task was queued, connecting or between turns
                    task.recorder.user(self._sent)
                    parts, self._sent, asked = [*parts, *self._sent], [], asked + 1
                added, self._added = added + self._added, []
                preface, self._preface = "\n\n".join(filter(None, [self._preface, *added])), ""
                assert self._calls
                self._calls.replies.begin_turn()
                if self._workspace.reporter:
                    self._workspace.reporter.prompted()
                task.notify(Prompted(parts))
                await connection.turn([preface, *parts] if preface else parts)
                self._calls.replies.record_text()
                return
            except JournalLost:
                await self._drop()
                journal = None
            except TaskError as error:
                # A connection that died while it waited says nothing about a new one.
                stale = (
                    self._pooled
                    and error.code == "crashed"
                    and not (self._calls and self._calls.replies.heard)
                )
                successor = next(self._candidates, None) if error.code in FAILOVER else None
                if not stale and successor is None:
                    raise
                await self._drop(after_tools=True)
                if successor:
                    task.warn(error)
                    task.stream.push(StatusEvent(phase="switching", detail=successor.adapter.name))
                    self.candidate, journal = successor, None
                    task.recorder.begin(task.id, successor.adapter.name)
            if len(history) > asked:
                known, parts = len(history), carry_on(parts)

    async def _stored_journal(self) -> Path | None:
        recorder = self._task.recorder
        if not recorder.history or not self.candidate.adapter.capabilities.resumes:
            return None
        stored, current = await recorder.journal()
        return stored if current else None

    async def _connect(self, known: int, journal: Path | None) -> ManagedConnection:
        """A connection that knows the first `known` messages of the session, or will be told them."""
        task, workspace, adapter, setups = self._task, self._workspace, self.candidate.adapter, self.setups
        assert setups
        past, pool, live = task.recorder.history[:known], self._resources.pool, self._resources.live
        describe = partial(setups.make, self.candidate)
        connection, remembers = None, False
        if workspace.dirs is None:
            if past:
                last = next((each.task_id for each in reversed(past) if each.role == "user"), None)
                connection = pool.take(adapter, describe, last) if live and last else None
                remembers = connection is not None
            if connection is None and journal is None:
                connection = pool.take(adapter, describe)
            workspace.settle(connection.dirs if connection else TempDirs(), setups.variables)
            if not (past or workspace.mirror) and pool.seen_before(task.plan.repo_path) and not live:
                self._spare = asyncio.get_running_loop().call_later(SPARE_DELAY, self._open_spare)
        self._pooled = connection is not None
        if connection is None:
            assert workspace.dirs
            task.meter.ready()  # the prices load while this process waits for the vendor
            await workspace.before_connecting()
            setup = self._placed(describe(workspace.dirs, workspace.dirs.private()))
            if journal and setup.journal:
                await asyncio.to_thread(_copy, journal, setup.journal)
                setup, remembers = replace(setup, resume=True), True
            connection = ManagedConnection(adapter, setup, workspace.dirs)
        replies = Replies(task, on_compacting=self._hooks.compacting)
        self._connection, self._calls = connection, self._new_calls(replies, setups.tools)
        self._open.add(connection)
        connection.attach(replies, self._calls)
        told = [await feature.preface(connection) for feature in self._features]
        if past:
            told.append(untold(past) if remembers else await asyncio.to_thread(handoff, past))
        self._preface = "\n\n".join(filter(None, told))
        await connection.opened()
        task.stream.push(StatusEvent(phase="running"))
        return connection

    def _placed(self, setup: Setup) -> Setup:
        """A connection that opens after the task has moved starts in its present folder."""
        return setup if self._workspace.mounts else replace(setup, workspace=self._present().root)

    async def _drop(self, *, after_tools: bool = False) -> None:
        connection, calls = self._connection, self._calls
        if connection and calls:
            if after_tools:
                await calls.all_ended()
            await connection.close()
            calls.close()
            self._open.discard(connection)
            self._earlier_text = self.text
        self._connection = self._calls = None
        self._preface = ""

    def _open_spare(self) -> None:
        plan, self._spare = self._task.plan, None
        if self.setups and self.candidate is plan.candidates[0] and not self._task.error:
            open_spare(plan, self.setups, self._resources.pool)


def _copy(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, symlinks=True)
