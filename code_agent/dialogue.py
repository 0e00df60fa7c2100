"""A task's turns: which connection hears them, what it is told first, and who takes over if it fails."""

import asyncio
import shutil
from collections.abc import AsyncIterable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from code_agent.adapter import JournalLost
from code_agent.equipment import open_spare
from code_agent.errors import CodeAgentError, ConfigError, TaskError, UnsupportedError
from code_agent.events import StatusEvent
from code_agent.host import TaskHost
from code_agent.images import Image
from code_agent.link import Link, Site
from code_agent.prompts import Parts
from code_agent.sessions.handoff import handoff, untold
from code_agent.sessions.records import RELAYED
from code_agent.tools.output import REMINDER

if TYPE_CHECKING:
    from code_agent.run import Run

FAILOVER = ("auth", "quota", "rate_limit", "unavailable")
SPARE_DELAY = 0.5
"""The next spare opens this long into a task, or at its end: not beside its first token."""

_CARRY_ON = (
    "Another agent was cut off in the middle of this. Carry on from where it stopped, and finish the task."
)


class Dialogue:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._legs = iter(run.plan.legs)
        self.leg = next(self._legs)
        self.link: Link | None = None
        self.prompted = False
        """Whether the session has a prompt of this task's."""
        self.on_steer: Callable[[], None] = lambda: None
        self._host: TaskHost | None = None
        self._earlier_text = ""
        self._preface = ""
        """What the connection must be told before its next prompt."""
        self._waited = False
        """Whether the connection was opened ahead of this task."""
        self._sent: list[str] = []
        self._sending = asyncio.Lock()
        self._listening = True
        self._spare: asyncio.TimerHandle | None = None

    @property
    def text(self) -> str:
        return (self._host.text if self._host else "") or self._earlier_text

    def said(self) -> tuple[str, ...]:
        """The user's words in this session. Not a reminder, which may quote the model, or a team's mail."""
        texts = (each.text for each in self._run.recorder.history if each.role == "user")
        return (*(text for text in texts if not text.startswith((REMINDER, RELAYED))), *self._sent)

    async def have(self) -> None:
        run, prompt = self._run, self._run.plan.prompt
        run.recorder.begin(run.task_id, self.leg.adapter.name)
        if not isinstance(prompt, AsyncIterable):
            await self._answer(prompt, last=True)
            return
        turns = aiter(prompt)
        while True:
            try:
                with run.limits.waiting(), run.inside():
                    turn = await anext(turns)
            except StopAsyncIteration:
                break
            try:
                parts = await asyncio.to_thread(run.plan.parts, turn)
            except (ConfigError, UnsupportedError) as error:
                raise TaskError("bad_request", str(error)) from error
            await self._answer(parts, last=False)
        if self.link is None and not self._sent:
            raise TaskError("bad_request", "The prompt gave no turn; yield at least one.")
        await self._answer([], last=True)

    async def send(self, text: str) -> None:
        async with self._sending:
            if not self._listening or self._run.ended.is_set():
                raise CodeAgentError("The task has ended; resume its session to say more.")
            if not await self.steer(text):
                self._sent.append(text)

    async def steer(self, text: str) -> bool:
        """Whether a turn is running, and took the text in."""
        link, host = self.link, self._host
        if not (link and host and await link.steer(text)):
            return False
        host.steered()
        self._run.recorder.user([text])
        self.on_steer()
        return True

    def end(self, *, completed: bool) -> Link | None:
        """Returns the connection if a conversation keeps it for its next turn."""
        run = self._run
        if self._spare:
            self._spare.cancel()
            if completed:
                self._open_spare()
        keep = completed and run.equipment.live and not run.plan.options.trust_repo
        return self.link if keep else None

    def close_host(self) -> None:
        if self._host:
            self._host.close()

    async def save(self) -> None:
        """Store the vendor's journal with the session, if it holds all that was said."""
        run, link = self._run, self.link
        if (
            link
            and link.setup.journal
            and link.spoke
            and not (run.error and run.error.code in ("crashed", "internal"))
        ):
            stored, _ = await run.recorder.journal()
            if stored:
                await asyncio.to_thread(_copy, link.setup.journal, stored)
                await run.recorder.seal()

    async def _answer(self, parts: Parts, *, last: bool) -> None:
        """One prompt, then whatever follows from it: late steering, and requests for a valid output."""
        run = self._run
        if parts and run.output:
            run.output.forget()
        while True:
            if parts:
                await self._turn(parts)
            async with self._sending:
                parts, self._sent = [*self._sent], []
                if (
                    not parts
                    and run.output
                    and self._host
                    and (request := run.output.request(self._host.fresh_text))
                ):
                    parts = [request]
                if not parts:
                    self._listening = not last
                    return

    async def _turn(self, parts: Parts) -> None:
        run, history = self._run, self._run.recorder.history
        known = len(history)
        journal = await self._stored_journal() if self.link is None else None
        run.recorder.user(parts)
        asked, self.prompted = len(history), True
        while True:
            if error := run.limits.reached():
                raise error
            try:
                link = self.link or await self._connect(known, journal)
                if self._sent:  # while the task was queued, connecting or between turns
                    run.recorder.user(self._sent)
                    parts, self._sent, asked = [*parts, *self._sent], [], asked + 1
                preface, self._preface = self._preface, ""
                assert self._host
                self._host.begin_turn()
                if run.reporter:
                    run.reporter.prompted()
                if run.trace:
                    run.trace.turn(parts)
                await link.turn([preface, *parts] if preface else parts)
                self._host.record_text()
                return
            except JournalLost:
                await self._drop()
                journal = None
            except TaskError as error:
                # A connection that died while it waited says nothing about a new one.
                stale = self._waited and error.code == "crashed" and not (self._host and self._host.heard)
                successor = next(self._legs, None) if error.code in FAILOVER else None
                if not stale and successor is None:
                    raise
                await self._drop(after_tools=True)
                if successor:
                    run.warn(error)
                    run.stream.push(StatusEvent(phase="switching", detail=successor.adapter.name))
                    self.leg, journal = successor, None
                    run.recorder.begin(run.task_id, successor.adapter.name)
            if len(history) > asked:
                known = len(history)
                parts = [_CARRY_ON, *(part for part in parts if isinstance(part, Image))]

    async def _stored_journal(self) -> Path | None:
        recorder = self._run.recorder
        if not recorder.history or not self.leg.adapter.capabilities.resumes:
            return None
        stored, current = await recorder.journal()
        return stored if current else None

    async def _connect(self, known: int, journal: Path | None) -> Link:
        """A connection that knows the first `known` messages of the session, or will be told them."""
        run, leg = self._run, self.leg
        past, spares = run.recorder.history[:known], run.equipment.spares
        describe = partial(run.setups.make, leg)
        link, remembers = None, False
        if run.site is None:
            if past:
                last = next((each.task_id for each in reversed(past) if each.role == "user"), None)
                link = spares.take(leg.adapter, describe, last) if run.equipment.live and last else None
                remembers = link is not None
            if link is None and journal is None:
                link = spares.take(leg.adapter, describe)
            run.settle(link.site if link else Site())
            if (
                not (past or run.worktree)
                and spares.seen_before(run.plan.repo_path)
                and not run.equipment.live
            ):
                self._spare = asyncio.get_running_loop().call_later(SPARE_DELAY, self._open_spare)
        self._waited = link is not None
        if link is None:
            assert run.site
            await run.before_connecting()
            setup = describe(run.site, run.site.private())
            if journal and setup.journal:
                await asyncio.to_thread(_copy, journal, setup.journal)
                setup, remembers = replace(setup, resume=True), True
            link = Link(leg.adapter, setup, run.site)
        self.link, self._host = link, TaskHost(run, run.setups.tools)
        run.links.add(link)
        link.attach(self._host)
        if past:
            self._preface = untold(past) if remembers else await asyncio.to_thread(handoff, past)
        if run.plan.memory:
            self._preface = await run.plan.memory.preface(run.plan, link, self._preface)
        await link.opened()
        run.stream.push(StatusEvent(phase="running"))
        return link

    async def _drop(self, *, after_tools: bool = False) -> None:
        link, host = self.link, self._host
        if link and host:
            if after_tools:
                await host.tools_ended()
            await link.close()
            host.close()
            self._run.links.discard(link)
            self._earlier_text = self.text
        self.link = self._host = None

    def _open_spare(self) -> None:
        self._spare = None
        if self.leg is self._run.plan.legs[0] and not (self._run.error or self._run.plan.policy.copy):
            open_spare(self._run.plan, self._run.setups, self._run.equipment.spares)


def _copy(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, symlinks=True)
