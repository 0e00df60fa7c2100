"""Looks at the files before and after each call that can write, and reports what the task changed."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, Protocol

from code_agent._workspace.changes import Changes
from code_agent._workspace.scopes import Scope, Scopes
from code_agent._workspace.tracker import Tracker
from code_agent.errors import TaskError
from code_agent.events import MAX_EVENT_TEXT, DiffEvent, Event, FileChange, FileWriteEvent

HEAD_START = 0.2
"""Seconds for which the vendor has the processors to itself, to send its request and relay a quick answer."""
_BURST = 0.005

Emit = Callable[[Event], None]


class Tracking(Protocol):
    """`Tracker`, which documents these, or its like for backends."""

    async def start(self) -> None: ...

    async def step(
        self, paths: Sequence[Path] | None, scopes: Scopes | None, *, thorough: bool
    ) -> list[FileChange]: ...

    async def save(self, *, busy: bool) -> None: ...

    async def finish(self) -> Changes: ...

    async def aclose(self) -> None: ...


class Reporter:
    """Takes the baseline while the model thinks, or as soon as a call needs it.

    With `alone`, nobody else works in the folder, so every change is the task's.
    """

    def __init__(self, tracker: Tracking, emit: Emit, *, alone: bool) -> None:
        self._tracker, self._emit, self.alone = tracker, emit, alone
        self._wanted = asyncio.Event()
        self._baseline = asyncio.create_task(self._take_baseline())
        self._steps: set[asyncio.Task[None]] = set()
        self._scopes = Scopes()
        self._calls = 0
        self._written = self._unwitnessed = self._closed = False
        self._failure: TaskError | None = None

    def prompted(self) -> None:
        """Note that a prompt is on its way to the model."""
        if not self._wanted.is_set():
            asyncio.get_running_loop().call_later(HEAD_START, self._wanted.set)

    async def ready(self) -> None:
        """Wait for the baseline, and for the steps that are being taken. Raises if there is no baseline."""
        self._wanted.set()
        if pending := [each for each in (self._baseline, *self._steps) if not each.done()]:
            await asyncio.wait(pending)
        self._baseline.result()

    async def before_write(self, scope: Scope, named: Sequence[Path] = ()) -> None:
        """Wait until a write can be told from what came before it. `named` are a file tool's targets."""
        await self.ready()
        self._written = True
        self._calls += 1
        try:
            await asyncio.shield(self._start(self._open(scope, scope.paths or named)))
        except BaseException:
            self._calls -= 1
            raise
        self._unwitnessed |= scope.paths is None and scope.witness is None
        self._scopes.add(scope)

    async def after_write(self, scope: Scope, emit: Emit) -> None:
        """Report what a call changed. That goes on whatever becomes of the caller."""
        await asyncio.shield(self._start(self._end(scope, emit)))

    async def so_far(self) -> Changes:
        """The net change of a task that goes on."""
        if not self._written:
            return Changes()
        await asyncio.shield(self._start(self._step(None, self._emit)))
        return await self._tracker.finish()

    def collect_patches(self, patches: list[bytes]) -> None:
        """Have each step add its exact patch to this list."""
        assert isinstance(self._tracker, Tracker)  # a clone has no backend
        self._tracker.patches = patches

    async def hand_over(self) -> None:
        """Leave what `so_far` last gave out of the net change."""
        assert isinstance(self._tracker, Tracker)  # a team cannot have a backend
        await self._tracker.rebase()

    async def close(self, fail: Callable[[TaskError], None]) -> Changes:
        """The net change. A task that never wrote does not wait for a baseline that is still being taken."""
        self._closed = True
        try:
            if not self._written:
                return Changes()
            await asyncio.gather(*self._steps, return_exceptions=True)
            try:
                await self._step(None, self._emit, thorough=self._unwitnessed)
                changes = await self._tracker.finish()
            except TaskError as error:
                fail(error)
                return Changes(known=False)
            try:
                await self._tracker.save(busy=False)
            except TaskError as error:
                fail(error)
            return changes
        finally:
            self._baseline.cancel()
            await asyncio.gather(self._baseline, return_exceptions=True)
            await self._tracker.aclose()

    async def discard(self) -> None:
        """Close it without a last look."""
        await asyncio.gather(*self._steps, return_exceptions=True)
        self._written = False
        await self.close(lambda _: None)

    async def _take_baseline(self) -> None:
        await self._wanted.wait()
        await self._tracker.start()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A task of its own: once the tracker has taken a step, a cancellation must not lose its events."""
        self._steps.add(step := asyncio.create_task(work))
        step.add_done_callback(self._steps.discard)
        step.add_done_callback(lambda done: done.cancelled() or done.exception())
        return step

    async def _open(self, scope: Scope, named: Sequence[Path]) -> None:
        if named:
            await self._step(named, self._emit)
        if scope.paths is None and not self.alone:
            await self._step(None, self._emit)
        await self._tracker.save(busy=True)

    async def _end(self, scope: Scope, emit: Emit) -> None:
        if scope in self._scopes.open and not self._closed:
            await self._step(scope.paths, emit)
            self._scopes.remove(scope)
            self._calls -= 1
            await self._tracker.save(busy=self._calls > 0)

    async def _step(self, paths: Sequence[Path] | None, emit: Emit, *, thorough: bool = False) -> None:
        if self._failure:  # a step that broke off has taken some of the change with it
            raise self._failure
        try:
            files = await self._tracker.step(paths, None if self.alone else self._scopes, thorough=thorough)
        except TaskError as error:
            self._failure = error
            raise
        began = time.monotonic()
        for file in files:
            cut = len(file.diff) > MAX_EVENT_TEXT
            emit(FileWriteEvent(path=file.path, change=file.change, old_path=file.old_path))
            emit(
                DiffEvent(
                    path=file.path,
                    diff=file.diff[:MAX_EVENT_TEXT],
                    added=file.added,
                    removed=file.removed,
                    hunks=[] if cut else file.hunks,
                    truncated=cut,
                )
            )
            if time.monotonic() - began > _BURST:
                await asyncio.sleep(0)
                began = time.monotonic()
