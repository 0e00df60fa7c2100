"""Turns what the tracker sees into a task's `file_write` and `diff` events."""

import asyncio
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from code_agent.events import MAX_EVENT_TEXT, DiffEvent, Event, FileWriteEvent
from code_agent.workspace.changes import Changes
from code_agent.workspace.tracker import Tracker

if TYPE_CHECKING:
    from code_agent.backends.tracking import BackendTracker

HEAD_START = 0.2
"""Seconds for which the vendor has the processors to itself, to send its request and relay a quick answer."""
_BURST = 0.005


class Reporter:
    """Takes the baseline while the model thinks, or as soon as a call needs it."""

    def __init__(self, tracker: "Tracker | BackendTracker", conceal: Callable[[str], str]) -> None:
        self._tracker, self._conceal = tracker, conceal
        self._wanted = asyncio.Event()
        self._baseline = asyncio.create_task(self._take_baseline())
        self._steps: set[asyncio.Task[None]] = set()
        self._written = False
        self.behind = False
        """Whether something may have written since the last step, such as a background command."""

    def prompted(self) -> None:
        """Note that a prompt is on its way to the model."""
        if not self._wanted.is_set():
            asyncio.get_running_loop().call_later(HEAD_START, self._wanted.set)

    async def ready(self) -> None:
        """Wait for the baseline, and for the steps that are being taken."""
        self._wanted.set()
        if pending := [each for each in (self._baseline, *self._steps) if not each.done()]:
            await asyncio.wait(pending)

    async def before_write(self, paths: Sequence[Path]) -> None:
        """Wait until a write can be told from what came before it. `paths` are a file tool's targets."""
        await self.ready()
        self._baseline.result()
        self._written = True
        if paths:
            await self._tracker.watch(paths)

    async def after_write(self, paths: Sequence[Path], emit: Callable[[Event], None]) -> None:
        # A task of its own: once the tracker has taken a step, a cancellation must not lose its events.
        self._steps.add(step := asyncio.create_task(self._step(paths, emit)))
        step.add_done_callback(self._steps.discard)
        step.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.shield(step)

    async def so_far(self) -> Changes:
        """The net change of a task that goes on."""
        return await self._tracker.finish() if self._written else Changes()

    async def hand_over(self) -> None:
        """Leave what `so_far` last gave out of the net change."""
        assert isinstance(self._tracker, Tracker)  # a team cannot have a backend
        await self._tracker.rebase()

    async def close(self, emit: Callable[[Event], None]) -> Changes:
        """The net change. A task that never wrote does not wait for a baseline that is still being taken."""
        try:
            if not self._written and (
                not self._baseline.done() or self._baseline.cancelled() or self._baseline.exception()
            ):
                return Changes()
            await asyncio.gather(*self._steps, return_exceptions=True)
            if self.behind:
                await self._step((), emit)
            return await self._tracker.finish()
        finally:
            self._baseline.cancel()
            await asyncio.gather(self._baseline, return_exceptions=True)
            await self._tracker.aclose()

    async def _take_baseline(self) -> None:
        await self._wanted.wait()
        await self._tracker.start()

    async def _step(self, paths: Sequence[Path], emit: Callable[[Event], None]) -> None:
        files, began = await self._tracker.step(paths or None), time.monotonic()
        for file in files:
            diff = self._conceal(file.diff)
            cut = len(diff) > MAX_EVENT_TEXT
            hunks = file.hunks if diff == file.diff and not cut else []
            emit(FileWriteEvent(path=file.path, change=file.change, old_path=file.old_path))
            emit(
                DiffEvent(
                    path=file.path,
                    diff=diff[:MAX_EVENT_TEXT],
                    added=file.added,
                    removed=file.removed,
                    hunks=hunks,
                    truncated=cut,
                )
            )
            if time.monotonic() - began > _BURST:
                await asyncio.sleep(0)
                began = time.monotonic()
