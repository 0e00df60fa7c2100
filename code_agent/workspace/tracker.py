"""Tells what a task changed, from the file system alone."""

import asyncio
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from code_agent.errors import TaskError
from code_agent.workspace.changes import Changes, FileChange
from code_agent.workspace.git import Processes, Stopped
from code_agent.workspace.snapshot import Snapshot

T = TypeVar("T")


class Tracker:
    """Calls run one at a time, in the order that they were made, on a thread of the tracker's own.

    Files that `unreadable` matches stay in the patch, but their `FileChange` has no text or hunks. The
    snapshot holds copies of them too: it is made in `storage`, by default the system's temporary folder.
    """

    def __init__(
        self, root: Path, *, unreadable: Callable[[Path], bool] | None = None, storage: Path | None = None
    ) -> None:
        self._root, self._unreadable, self._storage = root, unreadable, storage
        self._processes = Processes()
        self._thread = ThreadPoolExecutor(1, "code-agent-diff")
        self._snapshot: Snapshot | None = None
        self._delete: Callable[[], object] = lambda: None
        self._closing: Future[None] | None = None
        self.patches: list[bytes] | None = None
        """If it is a list, each step adds its exact patch."""

    async def start(self) -> None:
        """Take the baseline, at low priority. Cancelling this closes the tracker."""
        try:
            await self._call(self._start)
        except asyncio.CancelledError:
            self._close()
            raise

    async def watch(self, paths: Sequence[Path]) -> None:
        """Follow these absolute, resolved paths even if they are ignored. Call it before they are written."""
        await self._call(lambda: self._started().watch(paths))

    async def step(self, paths: Sequence[Path] | None = None) -> list[FileChange]:
        """What changed since the last step: among `paths` if all were watched, or else anywhere."""
        return await self._call(lambda: self._started().step(paths, self.patches))

    async def finish(self) -> Changes:
        """The net change since the baseline."""
        return await self._call(lambda: self._started().finish())

    async def rebase(self) -> None:
        """Make the files as `finish` last saw them the baseline."""
        await self._call(lambda: self._started().rebase())

    async def aclose(self) -> None:
        """Stop whatever is running, and delete the snapshot."""
        await asyncio.shield(asyncio.wrap_future(self._close()))

    def _start(self) -> None:
        if self._storage:
            self._storage.mkdir(0o700, parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="code-agent-snapshot-", dir=self._storage)).resolve()
        self._delete = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._processes.background = True
        self._snapshot = Snapshot(self._processes, self._root.resolve(), folder, self._unreadable)
        self._processes.background = False

    def _started(self) -> Snapshot:
        self._processes.check()
        if self._snapshot is None:
            raise TaskError("internal", f"Cannot diff {self._root}: no baseline was taken.")
        return self._snapshot

    async def _call(self, work: Callable[[], T]) -> T:
        try:
            self._processes.check()
            return await asyncio.wrap_future(self._thread.submit(work))
        except Stopped:
            raise TaskError("internal", f"Cannot diff {self._root}: its snapshot was closed.") from None
        except OSError as error:
            raise TaskError("internal", f"Cannot diff {self._root}: {error}") from error

    def _close(self) -> Future[None]:
        if self._closing is None:
            self._processes.stop()
            self._closing = self._thread.submit(self._discard)
            self._thread.shutdown(wait=False)
        return self._closing

    def _discard(self) -> None:
        self._snapshot = None
        self._delete()
