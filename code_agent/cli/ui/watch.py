"""Runs one task in the foreground: shows its events, puts its questions, and stops it on a signal."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from code_agent.agent import Agent
from code_agent.cli.signals import stopped_by_signals
from code_agent.cli.ui.approval import Approver
from code_agent.cli.ui.screen import Screen, Span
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

    # A worker answers some questions itself, so a status that announces one may be followed by none.
    events, seen, announced = task.stream.events, 0, 0
    while await (_news(task, seen, approver) if announced and approver else task.stream.beyond(seen)):
        batch = []
        for event in events[seen : seen + 5000]:
            batch.append(event)
            if _announces(event):
                announced += 1
                break
        seen += len(batch)
        # In a thread, so that a slow reader holds up neither the task nor Ctrl-C.
        await asyncio.to_thread(show, batch)
        if announced and approver and approver.asked.is_set() and not any(map(_announces, events[seen:])):
            announced -= 1
            await approver.ask()


def _announces(event: Event) -> bool:
    return event.type == "status" and event.phase == "awaiting_approval"


async def _news(task: Task, seen: int, approver: Approver) -> bool:
    """Wait for an event or a question. False once the task has ended."""
    more, asked = asyncio.create_task(task.stream.beyond(seen)), asyncio.create_task(approver.asked.wait())
    try:
        await asyncio.wait([more, asked], return_when=asyncio.FIRST_COMPLETED)
        return more.result() if more.done() else True
    finally:
        more.cancel()
        asked.cancel()
