"""A leader's teammates, their messages and their list, for as long as its task runs."""

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from code_agent._features.teams.board import LEADER, Board
from code_agent._features.teams.delivery import summary
from code_agent._features.teams.leader_worktree import LeaderWorktree
from code_agent._features.teams.roster import Roster
from code_agent._features.teams.teammate import Teammate
from code_agent._runtime.feature import PreparedTask, RunningTask
from code_agent._runtime.plan import Plan
from code_agent._runtime.slots import close_if_idle
from code_agent.result import Result
from code_agent.tools.builtin.declare import Refusal
from code_agent.tools.tool import Tool


class RunningTeam:
    def __init__(self, task: RunningTask, roster: Roster, prepare: Callable[[Plan], PreparedTask]) -> None:
        self.task, self._roster, self._prepare = task, roster, prepare
        self.results: dict[str, Result] = {}
        """The work that was not brought home, once the team has ended."""
        self.board, self.detour = Board(), LeaderWorktree(task, self.results)
        self.news = asyncio.Event()
        self._teammates: dict[str, Teammate] = {}
        self._inbox: list[str] = []
        self._starting = asyncio.Lock()
        self._steered = False

    async def start(self, name: str, prompt: str, adapter: str, call_id: str, tools: Sequence[Tool]) -> str:
        plans = self._roster.plans
        if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,39}", name, re.ASCII):
            raise Refusal("A name is 1 to 40 letters, digits, - and _, and starts with a letter or digit.")
        if not prompt.strip():
            raise Refusal("A teammate needs a prompt.")
        if (plan := plans.get(adapter or next(iter(plans)))) is None:
            raise Refusal(f'Teammates cannot run on "{adapter}". Use one of {", ".join(plans)}.')
        async with self._starting:
            if name == LEADER or name in self._teammates:
                raise Refusal(f'The name "{name}" is taken; choose another.')
            if sum(each.result is None for each in self._teammates.values()) >= self._roster.size:
                raise Refusal(
                    f"The team is full, at {self._roster.size}. Give an idle teammate more work with "
                    "SendMessage, or end one with TeamDelete."
                )
            teammate = Teammate(self.task, name, prompt, call_id, self.post)
            await teammate.start(plan, tools, self._prepare)
            teammate.ended.add_done_callback(lambda _: self._note_end(name))
            self._teammates[name] = teammate
        with self.task.state.limits.waiting():
            await asyncio.wait([teammate.copied])  # the leader's next edit must not be in the copy
        if teammate.result and teammate.result.error:
            raise Refusal(f"{name} could not start. {teammate.result.error}")
        return f"{name} has started, in a copy of your files as they are now. TeamWait gives its report."

    async def send(self, sender: str, to: str, message: str) -> str:
        if not message.strip():
            raise Refusal("The message is empty.")
        if to == sender:
            raise Refusal("That is you; name someone else.")
        text = f"Message from {sender}:\n{message}"
        if to == LEADER:
            self.post(text)
        else:
            await self.find(to, besides=sender).tell(text)
        return f"Sent to {to}."

    def post(self, text: str) -> None:
        """Leave a message for the leader."""
        self._inbox.append(text)
        self.news.set()

    async def wait(self, *, everyone: bool, seconds: int) -> str:
        teammates = self._teammates.values()
        with self.task.state.limits.waiting(), suppress(TimeoutError):
            async with asyncio.timeout(seconds or None):
                while any(each.working for each in teammates) and (everyone or not self._inbox):
                    if self._steered:  # the model gets steering only once this call has ended
                        self._inbox.append("The wait ended early, since the user has said more.")
                        break
                    self.news.clear()
                    await self.news.wait()
        heard, self._inbox, self._steered = self._inbox or ["No new message."], [], False
        states = ", ".join(f"{each.name} ({each.state})" for each in teammates)
        return "\n\n".join([*heard, f"Teammates: {states or 'none'}."])

    async def delete(self, name: str) -> str:
        chosen = [self.find(name)] if name else [each for each in self._teammates.values() if not each.result]
        await asyncio.gather(*(each.stop() for each in chosen))
        lines = []
        for each in chosen:
            left = summary(await each.unapplied())
            lines.append(f"{each.name} has ended.{left and f' TeamApply can still bring home: {left}.'}")
        return "\n".join(lines) or "There is no teammate to end."

    async def bring_home(self, name: str, call_id: str) -> str:
        return await self.find(name).bring_home(call_id, lambda: setattr(self.detour, "has_teamwork", True))

    def _note_end(self, name: str) -> None:
        self.board.release(name)
        self.news.set()

    def find(self, name: str, besides: str = LEADER) -> Teammate:
        if name not in self._teammates:
            known = ", ".join(each for each in (LEADER, *self._teammates) if each != besides)
            advice = f"Use one of {known}." if known else "Start one with TeamCreate."
            raise Refusal(f'There is no teammate "{name}". {advice}')
        return self._teammates[name]

    def hear_the_user(self) -> None:
        self._steered = True
        self.news.set()

    def halt(self) -> None:
        """When the leader's work is over: no teammate goes on spending while its connection closes."""
        for each in self._teammates.values():
            if each.working:
                each.dismiss()

    async def close(self) -> None:
        """End everyone."""
        try:
            await asyncio.gather(*(each.stop() for each in self._teammates.values()))
        finally:
            self.results |= {name: each.result for name, each in self._teammates.items() if each.result}
            await self.detour.close()
        # The agent closes only its own adapters.
        used = {
            candidate.adapter
            for each in self._teammates.values()
            for candidate in each.task.state.plan.candidates
        }
        await asyncio.gather(
            *map(close_if_idle, used - {candidate.adapter for candidate in self.task.state.plan.candidates})
        )
