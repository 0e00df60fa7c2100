"""Shows a race: a live table on a terminal, and a line for each change of status elsewhere."""

import asyncio
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from code_agent.agent import Agent
from code_agent.cli.advice import in_flags
from code_agent.cli.signals import stopped_by_signals
from code_agent.cli.ui.screen import Screen, Span, escaped
from code_agent.cli.ui.transcript import check_spans
from code_agent.prompts import Prompt
from code_agent.racing import Standings, judge, started
from code_agent.result import Result
from code_agent.task import Task

_HEADINGS = ("#", "entrant", "status", "check", "lines", "time", "cost")
_STYLES = {"completed": "green", "passed": "green", "failed": "red", "timed out": "red", "cancelled": "dim"}


@dataclass(slots=True)
class _Row:
    """Until there is a result, the lines are those of every step, added up."""

    name: str
    status: str = "starting"
    check: str = "-"
    added: int = 0
    removed: int = 0
    known: bool = True
    cost: float | None = None
    start: float | None = None
    seconds: float | None = None

    def cells(self, place: object = "") -> list[str]:
        seconds = self.seconds or (time.monotonic() - self.start if self.start else 0)
        cost = "-" if self.cost is None else f"${self.cost:.4f}"
        lines = f"+{self.added} -{self.removed}" if self.known else "unknown"
        return [str(place), escaped(self.name), self.status, self.check, lines, f"{seconds:.1f} s", cost]

    async def follow(self, task: Task, changed: Callable[["_Row"], None]) -> None:
        async for event in task.stream:
            if event.type == "diff":
                self.added, self.removed = self.added + event.added, self.removed + event.removed
            elif event.type == "metric" and event.name == "cost_usd":
                self.cost = (self.cost or 0) + event.value
            elif event.type == "status" and event.phase not in ("completed", "failed", "cancelled"):
                if event.phase == "starting":
                    self.start = time.monotonic()
                self.status = "checking" if event.detail == "check" else event.phase
                self.check = "running" if event.detail == "check" else "-"
                changed(self)
        self._end(await task.wait())
        changed(self)

    def _end(self, result: Result) -> None:
        self.status, self.seconds, self.cost = result.status, result.duration_s, result.usage.cost_usd
        self.added = sum(file.added for file in result.files)
        self.removed = sum(file.removed for file in result.files)
        self.known, self.check = result.change == "known", "-"
        if check := result.check:
            self.check = "passed" if check.passed else "timed out" if check.timed_out else "failed"


async def follow(
    agents: Sequence[Agent], prompt: Prompt, options: Mapping[str, Any], *, first: bool
) -> tuple[Standings, bool]:
    """Run the race and close its agents. Gives the standings, and whether a signal ended it."""
    screen, live = Screen(sys.stdout), sys.stdout.isatty() and os.environ.get("TERM") != "dumb"

    interrupted = asyncio.Event()

    async def stop() -> None:
        interrupted.set()
        await asyncio.gather(*(task.cancel() for task in tasks.values()))

    def changed(row: _Row) -> None:
        if not live:
            screen.line(f"{escaped(row.name)}: {row.status}")

    async with AsyncExitStack() as stack:
        for agent in agents:
            await stack.enter_async_context(agent)
        tasks = await stack.enter_async_context(started(agents, prompt, options))
        stack.enter_context(stopped_by_signals(stop))
        rows = {name: _Row(name) for name in tasks}
        if live:
            from rich.live import Live
            from rich.text import Text

            def table() -> Text:
                spans = _table([row.cells() for row in rows.values()])
                text = Text.assemble(*spans, no_wrap=True, overflow="ellipsis")
                text.rstrip()
                return text

            # What rich would put in the place of sys.stderr has no encoding, so `note` could not write to it.
            shown = Live(get_renderable=table, transient=True, refresh_per_second=8, redirect_stderr=False)
            stack.enter_context(shown)
        standings, _ = await asyncio.gather(
            judge(tasks, first=first, require_change=True),
            asyncio.gather(*(rows[name].follow(task, changed) for name, task in tasks.items())),
        )
    screen.show(_table([rows[entry.name].cells(place) for place, entry in enumerate(standings, 1)]))
    return standings, interrupted.is_set()


def reasons(standings: Standings) -> Iterator[Span]:
    """Why each of those that did not pass did not, and who won."""
    for entry in standings:
        result, name = entry.result, escaped(entry.name)
        if result.error:
            yield f"{name} failed: {in_flags(result.error)}\n", "red"
        elif result.change == "unknown":
            yield f"What {name} changed is unknown.\n", "yellow"
        elif result.status == "completed" and not result.files:
            yield f"{name} left no change to apply.\n", "yellow"  # it may have changed ignored files
        elif result.check and not result.check.passed:
            yield from check_spans(result.check, name)
        if result.denials and not entry.passed:
            yield f"{name} was denied {len(result.denials)} of its calls.\n", "yellow"
    yield f"{escaped(standings.winner.name)} wins.\n" if standings.winner else "No entrant passed.\n", "bold"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[Span]:
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
    widths[2:4] = max(widths[2], len("completed")), max(widths[3], len("running"))  # so that none moves
    for row in (_HEADINGS, *rows):
        for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
            style = "bold" if row is _HEADINGS else _STYLES.get(cell, "")
            yield cell.ljust(width) if column < 4 else cell.rjust(width), style
            yield "\n" if column == len(widths) - 1 else "  ", ""
