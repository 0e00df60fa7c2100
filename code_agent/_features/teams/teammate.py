"""One teammate: an isolated child task whose turns are the messages that it gets."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace

from code_agent._features.teams.delivery import deliver, summary
from code_agent._runtime.feature import PreparedTask, RunningTask
from code_agent._runtime.isolation import new_mirror
from code_agent._runtime.plan import Plan
from code_agent._workspace.changes import Changes
from code_agent.events import Event
from code_agent.result import Result
from code_agent.sessions.records import RELAYED
from code_agent.tools.builtin.declare import Refusal
from code_agent.tools.tool import Tool

_ROLE = (
    'You are "{name}", a teammate. The leader gave you the task above, and gets your last message as your '
    "report, so end with a complete one. The leader decides whether to take your changes; do not commit. "
    "To wait for an answer, end your turn: a message wakes you."
)
_ENDINGS = ("completed", "failed", "cancelled")


class Teammate:
    task: RunningTask
    ended: asyncio.Task[None]

    def __init__(
        self, leader: RunningTask, name: str, prompt: str, call_id: str, post: Callable[[str], None]
    ) -> None:
        """`post` leaves a message for the leader."""
        self.name, self._leader, self._call_id, self._post = name, leader, call_id, post
        self.working = True
        self.result: Result | None = None
        self.copied: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done when it has its own files, or has ended."""
        self._mail = [f"For {name}: {prompt}", _ROLE.format(name=name)]
        self._woken = asyncio.Event()
        self._dismissed = False
        self._resting = asyncio.Lock()
        """Held while its patch is read or handed over, so that no turn starts."""

    async def start(self, plan: Plan, tools: Sequence[Tool], prepare: Callable[[Plan], PreparedTask]) -> None:
        here, policy = self._leader.workspace, plan.policy
        if here.outer and here.mirror:
            policy = policy.isolated(here.mirror.root)
        mirror = new_mirror(here.root, held=True, outer=here.mirror)
        options = plan.options.model_copy(
            update={"include_ignored": self._leader.state.plan.options.include_ignored}
        )
        plan = replace(
            plan,
            prompt=self._turns(),
            merged=replace(plan.merged, options=options, turn_hooks={}),
            policy=policy.isolated(mirror.root).replace(borrowed=here.policy.borrowed),
            mirror=mirror,
            tools=[*plan.tools, *tools],
        )
        self.task = await self._leader.start_child(await asyncio.to_thread(prepare, plan))
        self.ended = asyncio.create_task(self._follow(asyncio.create_task(self.task.result())))

    @property
    def state(self) -> str:
        return "ended" if self.result else "working" if self.working else "idle"

    async def tell(self, text: str) -> None:
        if self.working and await self.task.steer(RELAYED + text):
            return
        if self._dismissed or self.task.state.ended.is_set():
            raise Refusal(f"{self.name} has ended, so the message was not sent.")
        self._mail.append(text)
        self.working = True
        self._woken.set()

    async def bring_home(self, call_id: str, on_applied: Callable[[], None]) -> str:
        async def handed_over() -> None:
            on_applied()
            if self.result:  # what is in the leader's patch must not be applied a second time
                delivery = replace(self.result._delivery, changes=Changes())
                self.result = replace(self.result, patch=b"", files=[], outside_patch=(), _delivery=delivery)
            elif self.task.workspace.reporter:
                await self.task.workspace.reporter.hand_over()

        async with self._resting:
            if self.task.state.ended.is_set():
                await asyncio.wait([self.ended])
            if self.working:
                raise Refusal(f"{self.name} is still working. Call TeamWait for its report first.")
            changes = await self.unapplied()
            if not changes.patch:
                return f"{self.name} has no changes to apply."
            return await deliver(self._leader, changes, call_id, handed_over)

    async def unapplied(self) -> Changes:
        if self.result is None:
            return await self.task.workspace.so_far()
        return Changes() if self.result.applied else self.result._delivery.changes

    async def stop(self) -> None:
        """Return when its processes and its copy are gone. A patch that is on its way home arrives first."""
        async with self._resting:
            self.dismiss()
        await asyncio.wait([self.ended])

    def dismiss(self) -> None:
        self._dismissed = True
        if self.working:
            self.task.state.stop()
        self._woken.set()  # with no mail, an idle one completes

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
                self._report(f"reports:\n{self.task.text}", await self.task.workspace.so_far())
                self.working = bool(self._mail)
            await self._woken.wait()

    def _report(self, text: str, changes: Changes) -> None:
        waiting = f"\nIts changes, which TeamApply brings home: {summary(changes)}." if changes.patch else ""
        self._post(f"{self.name} {text}{waiting}")

    async def _follow(self, ending: asyncio.Task[Result]) -> None:
        leader = self._leader.state
        try:
            async for event in self.task.state.stream:
                if _concerns_the_leader(event):
                    leader.stream.relay(replace(event, parent_call_id=event.parent_call_id or self._call_id))
        finally:  # a closing event loop cancels this too
            self.task.state.stop()
            self.result = result = await ending
            self.working = False
            leader.denials += result.denials
            leader.tool_calls += (
                replace(call, parent_call_id=call.parent_call_id or self._call_id)
                for call in result.tool_calls
            )
            if not self.copied.done():
                self.copied.set_result(None)
            elif result.error:
                self._report(f"failed, and has ended. {result.error}", result._delivery.changes)


def _concerns_the_leader(event: Event) -> bool:
    """A stream has one ending, and one figure for each of its times."""
    if event.type == "status":
        return event.phase not in _ENDINGS
    return event.type != "metric" or event.unit != "s"
