"""Runs one task in the foreground: shows its events, puts its questions, and stops it on a signal."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from code_agent.agent import Agent
from code_agent.cli.approval import Approver
from code_agent.cli.screen import Screen, Span
from code_agent.cli.signals import stopped_by_signals
from code_agent.events import Event
from code_agent.prompts import Prompt
from code_agent.result import Result
from code_agent.task import Task

Render = Callable[[Event], Iterable[Span]]


def watch(
    agent: Agent,
    prompt: Prompt,
    screen: Screen,
    render: Render,
    *,
    ask: bool = False,
    started: Callable[[Task], None] = lambda _: None,
    **options: Any,
) -> Result:
    """Run the task and close the agent. With `ask`, the person at the terminal approves calls."""

    async def work() -> Result:
        approver = Approver() if ask else None
        if approver:
            options["on_approval"] = approver.approve
        async with agent:
            task = await agent.run(prompt, **options)
            with stopped_by_signals(task.cancel):
                started(task)
                await follow(task, screen, render, approver)
                return await task.wait()

    # Until there is a task, both signals raise KeyboardInterrupt.
    return asyncio.run(work())


async def follow(task: Task, screen: Screen, render: Render, approver: Approver | None) -> None:
    def show(events: list[Event]) -> None:
        screen.show(span for event in events for span in render(event))

    seen = 0
    while await task.stream.beyond(seen):
        batch, question = [], False
        for event in task.stream.events[seen : seen + 5000]:
            batch.append(event)
            if question := event.type == "status" and event.phase == "awaiting_approval":
                break
        seen += len(batch)
        # In a thread, so that a slow reader holds up neither the task nor Ctrl-C.
        await asyncio.to_thread(show, batch)
        if question and approver:
            await approver.ask()
