"""Tells what a task changed, from the file system alone."""

import asyncio
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from code_agent._workspace.changes import Changes
from code_agent._workspace.git import Processes, Stopped
from code_agent._workspace.own_changes import OwnChanges
from code_agent._workspace.record import Record
from code_agent._workspace.scopes import Scopes
from code_agent._workspace.snapshot import Snapshot
from code_agent.errors import TaskError
from code_agent.events import FileChange

T = TypeVar("T")


class Tracker:
    """Calls run one at a time, in the order that they were made, on a thread of the tracker's own.

    The snapshot is made in `storage`, by default the system's temporary folder. `unreadable` and `keys` say
    what is secret, `private` paths never count, and `record` gets what undo needs.
    """

    def __init__(
        self,
        root: Path,
        *,
        unreadable: Callable[[Path], bool] = lambda _: False,
        keys: Sequence[str] = (),
        storage: Path | None = None,
        private: Sequence[Path] = (),
        record: Record | None = None,
    ) -> None:
        self._root, self._storage, self._private, self._record = root, storage, private, record
        self._unreadable, self.keys = unreadable, keys
        self._processes = Processes()
        self._thread = ThreadPoolExecutor(1, "code-agent-diff")
        self._ledger: OwnChanges | None = None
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

    async def step(
        self, paths: Sequence[Path] | None = None, scopes: Scopes | None = None, *, thorough: bool = False
    ) -> list[FileChange]:
        """What the task changed since the last step: among these absolute, resolved paths, or else anywhere.

        A path that is named once is in the patch from then on, even if it is ignored.
        """

        def work() -> list[FileChange]:
            options = [] if self.patches is None else ["--binary"]
            changes = self._started().step(paths, scopes, *options, thorough=thorough)
            if self.patches is not None and changes.public:
                self.patches.append(changes.public)
            return changes.files

        return await self._call(work)

    async def save(self, *, busy: bool) -> None:
        """Add the steps so far to the record. `busy` says that a call is under way."""

        def work() -> None:
            try:
                self._started().save(busy=busy)
            except OSError as error:
                raise TaskError(
                    "internal",
                    f"What undo needs cannot be saved, so the task was stopped: {error}. Check that the "
                    "disk of the sessions has room.",
                ) from error

        if self._record:
            await self._call(work)

    async def finish(self) -> Changes:
        """The net change as of the latest step."""
        changes = await self._call(lambda: self._started().finish())
        # With no record, the folder is a copy, and its ignored files go with it.
        return (
            changes if self._record else replace(changes, ignored=(), replaces_ignored=False, unrestorable=())
        )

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
        root = self._root.resolve()
        snapshot = Snapshot(self._processes, root, folder, self._private, copies=bool(self._record))
        self._ledger = OwnChanges(root, snapshot, self._unreadable, self.keys, self._record)
        self._processes.background = False

    def _started(self) -> OwnChanges:
        self._processes.check()
        if self._ledger is None:
            raise TaskError("internal", f"Cannot diff {self._root}: no baseline was taken.")
        return self._ledger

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
        self._ledger = None
        self._delete()
