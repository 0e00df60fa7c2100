"""One teammate: an isolated child task whose turns are the messages that it gets."""

import asyncio
import copy
import uuid
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import TYPE_CHECKING

from code_agent.errors import TaskError
from code_agent.events import Event
from code_agent.isolation import new_mirror
from code_agent.plan import Plan
from code_agent.result import Result
from code_agent.run import Run
from code_agent.sessions.recorder import Recorder
from code_agent.sessions.records import RELAYED
from code_agent.task import Task
from code_agent.teams.delivery import deliver, so_far, summary
from code_agent.teams.tools import shared_tools
from code_agent.tools.builtin.declare import Refusal
from code_agent.workspace.changes import Changes

if TYPE_CHECKING:
    from code_agent.teams.crew import Crew

_ROLE = (
    'You are "{name}", a teammate. The leader gave you the task above, and gets your last message as your '
    "report, so end with a complete one. The leader decides whether to take your changes; do not commit. "
    "To wait for an answer, end your turn: a message wakes you."
)
_ENDINGS = ("completed", "failed", "cancelled")


class Teammate:
    def __init__(self, crew: "Crew", name: str, plan: Plan, recorder: Recorder, prompt: str, call_id: str):
        self.name, self._crew, self._call_id = name, crew, call_id
        self.working = True
        self.result: Result | None = None
        self.copied: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done when it has its own files, or has ended."""
        self._mail = [f"For {name}: {prompt}", _ROLE.format(name=name)]
        self._woken = asyncio.Event()
        self._dismissed = False
        self._resting = asyncio.Lock()
        """Held while its patch is read or handed over, so that no turn starts."""
        leader = crew.run
        run = Run(uuid.uuid4().hex, self._in_a_copy(plan), recorder, replace(leader.equipment, live=False))
        run.sessions, run.meter.payer, run.limits.budget = leader.sessions, leader.meter, self._exhausted
        run.gate = leader.gate.under(run.plan.policy, run.plan.overrides, run.stream.push)
        self.run = run
        self.ended = asyncio.create_task(self._follow(Task(run, lambda *_: None)))

    @property
    def state(self) -> str:
        return "ended" if self.result else "working" if self.working else "idle"

    async def tell(self, text: str) -> None:
        if self.working and await self.run.dialogue.steer(RELAYED + text):
            return
        if self._dismissed or self.run.ended.is_set():
            raise Refusal(f"{self.name} has ended, so the message was not sent.")
        self._mail.append(text)
        self.working = True
        self._woken.set()

    async def bring_home(self, call_id: str) -> str:
        async with self._resting:
            if self.run.ended.is_set():
                await asyncio.wait([self.ended])
            if self.working:
                raise Refusal(f"{self.name} is still working. Call TeamWait for its report first.")
            changes = await self.unapplied()
            if not changes.patch:
                return f"{self.name} has no changes to apply."
            return await deliver(self._crew.run, changes, call_id, self._handed_over)

    async def unapplied(self) -> Changes:
        if self.result is None:
            return await so_far(self.run, self.run.plan.mirror)
        return Changes() if self.result.applied else self.result._delivery.changes

    async def _handed_over(self) -> None:
        self._crew.detour.has_teamwork = True
        if self.result:
            # What is in the leader's patch must not be applied a second time.
            delivery = replace(self.result._delivery, changes=Changes())
            self.result = replace(self.result, patch=b"", files=[], outside_patch=(), _delivery=delivery)
            self._crew.run.team[self.name] = self.result
        elif self.run.reporter:
            await self.run.reporter.hand_over()

    async def stop(self) -> None:
        """Return when its processes and its copy are gone. A patch that is on its way home arrives first."""
        async with self._resting:
            self.dismiss()
        await asyncio.wait([self.ended])

    def dismiss(self) -> None:
        self._dismissed = True
        if self.working:
            self.run.stop()
        self._woken.set()  # with no mail, an idle one completes

    def _in_a_copy(self, plan: Plan) -> Plan:
        leader, policy = self._crew.run.plan, copy.copy(plan.policy)
        mirror = new_mirror(
            leader.policy.folders[0], held=True, outer=self._crew.detour.mirror or leader.mirror
        )
        policy.folders, policy.stores = policy.folders[:1], list(policy.stores)
        policy.borrowed = leader.policy.borrowed
        for each in filter(None, (self._crew.detour.mirror, mirror)):
            policy.isolate(each.root)
        options = plan.options.model_copy(update={"include_ignored": leader.options.include_ignored})
        return replace(
            plan,
            prompt=self._turns(),
            merged=replace(plan.merged, options=options),
            policy=policy,
            mirror=mirror,
            tools=[*plan.tools, *shared_tools(self._crew, self.name)],
        )

    def _exhausted(self) -> TaskError | None:
        return self._crew.run.limits.reached()

    async def _turns(self) -> AsyncIterator[str]:
        self.copied.set_result(None)
        while True:
            async with self._resting:
                mail, self._mail = self._mail, []
                self._woken.clear()
            if not mail:
                return
            yield RELAYED + "\n\n".join(mail)
            async with self._resting:
                self._report(
                    f"reports:\n{self.run.dialogue.text}", await so_far(self.run, self.run.plan.mirror)
                )
                self.working = bool(self._mail)
            await self._woken.wait()

    def _report(self, text: str, changes: Changes) -> None:
        waiting = f"\nIts changes, which TeamApply brings home: {summary(changes)}." if changes.patch else ""
        self._crew.post(f"{self.name} {text}{waiting}")

    async def _follow(self, task: Task) -> None:
        leader = self._crew.run
        try:
            async for event in task.stream:
                if _concerns_the_leader(event):
                    leader.stream.relay(replace(event, parent_call_id=event.parent_call_id or self._call_id))
        finally:  # a closing event loop cancels this too
            result = replace(await task.cancel(), repo_path=self._crew.detour.repo_path)
            self.result = leader.team[self.name] = result
            self.working = False
            self._crew.board.release(self.name)
            leader.denials += result.denials
            leader.tool_calls += (
                replace(call, parent_call_id=call.parent_call_id or self._call_id)
                for call in result.tool_calls
            )
            if not self.copied.done():
                self.copied.set_result(None)
            elif result.error:
                self._report(f"failed, and has ended. {result.error}", result._delivery.changes)
            self._crew.news.set()


def _concerns_the_leader(event: Event) -> bool:
    """A stream has one ending, and one figure for each of its times."""
    if event.type == "status":
        return event.phase not in _ENDINGS
    return event.type != "metric" or event.unit != "s"
