"""Shows a batch as it runs: a line for each result, and on a terminal a bar below them."""

import asyncio
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress

from code_agent.batch import Batch, BatchSummary, ResultRecord
from code_agent.cli.signals import stopped_by_signals
from code_agent.cli.ui.screen import OutputLost, Screen, Span, escaped

_STYLES = {"completed": "green", "cancelled": "yellow"}


async def follow(batch: Batch, *, as_json: bool) -> BatchSummary:
    screen, bar = Screen(sys.stdout, colour=not as_json), _Bar()
    drawing = asyncio.Lock()
    ended = batch.summary().skipped
    lost: list[OutputLost] = []

    async def draw(spans: list[Span]) -> None:
        async with drawing:
            # In a thread, so that a slow reader holds up neither the tasks nor Ctrl-C.
            await asyncio.to_thread(bar.show, batch.summary(), len(batch.running), screen, spans)

    async def tell(record: ResultRecord) -> None:
        nonlocal ended
        ended += 1
        place = f"[{ended}/{batch.summary().total}] "
        try:
            await draw([(json.dumps(record) + "\n", "")] if as_json else [(place, "dim"), *_line(record)])
        except OutputLost as error:
            lost.append(error)
            batch.stop()

    async def stop() -> None:
        batch.stop()

    work = asyncio.create_task(batch.run(tell))
    try:
        with stopped_by_signals(stop):
            while not work.done():
                await draw([])
                await asyncio.wait([work], timeout=0.25)
    finally:
        bar.close()
    summary = work.result()
    if lost:
        raise lost[0]
    return summary


def closing_line(summary: BatchSummary) -> str:
    counts = {"finished earlier": summary.skipped, "failed": summary.failed, "left": summary.left}
    facts = [f"{summary.finished:,} finished", *(f"{n:,} {what}" for what, n in counts.items() if n)]
    text = f"{', '.join(facts)}; {_spending(summary)} in all. Results: {escaped(str(summary.results))}"
    if summary.ok:
        return text
    advice = "The budget is used up; raise it" if summary.over_budget else "Run the same command again"
    return f"{text}\n{advice} for the tasks that are not finished."


def _spending(summary: BatchSummary) -> str:
    cost = "cost unknown" if summary.cost_usd is None else f"${summary.cost_usd:.4f}"
    return f"{summary.tokens:,} tokens, {cost}"


def _line(record: ResultRecord) -> Iterator[Span]:
    status = "check failed" if record["check"] and not record["check"]["passed"] else record["status"]
    yield status, _STYLES.get(status, "red")
    facts = []
    if count := len(record["files"] or ()):
        facts.append(f"{count} file{'s' * (count > 1)} in {record['patch']}")
    if count := len(record["denials"] or ()):
        facts.append(f"{count} call{'s' * (count > 1)} denied")
    if record["error"]:
        facts.append(record["error"]["message"])
    yield escaped(f" {record['id']} (line {record['line']}): {'; '.join(facts) or 'no change'}") + "\n", ""


class _Bar:
    def __init__(self) -> None:
        self._progress = None
        if os.isatty(2):
            from rich.console import Console
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

            self._progress = Progress(
                *(BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"),
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
                disable=not Console(stderr=True).is_interactive,
            )
            self._row = self._progress.add_task("")

    def show(self, summary: BatchSummary, running: int, screen: Screen, spans: list[Span]) -> None:
        if spans:
            self.close()
            screen.show(spans)
        if self._progress:
            text = f"{running} running, {summary.failed} failed, {_spending(summary)}"
            ended = summary.total - summary.left
            self._progress.update(self._row, total=summary.total, completed=ended, description=text)
            with suppress(OSError):
                self._progress.start()
                self._progress.refresh()
                self._progress.console.show_cursor()  # a kill would leave it hidden

    def close(self) -> None:
        if self._progress and self._progress.live.is_started:
            with suppress(OSError):
                self._progress.stop()
