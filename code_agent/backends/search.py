"""Searches a backend with the host's engine, on private copies, so that patterns mean the same."""

import asyncio
import os
import shutil
import tempfile
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from code_agent import processes
from code_agent.backends.ignoring import Ignored
from code_agent.backends.mounts import Mounts
from code_agent.backends.protocol import REGULAR, FileInfo
from code_agent.tools.builtin.engines import Engine, Line, Query
from code_agent.tools.tool import ToolContext


class _Copies:
    """One task's. A file is fetched again only when it has changed."""

    def __init__(self, mounts: Mounts, cancelled: threading.Event) -> None:
        self._mounts, self._cancelled = mounts, cancelled
        self._folder = Path(tempfile.mkdtemp(prefix="search-", dir=processes.temp_root()))
        self._kept: dict[str, tuple[str, str]] = {}
        self._lock = threading.Lock()

    def lay_out(self, files: Sequence[FileInfo]) -> Engine:
        """An engine over a new folder, where each file is named by its place in `files`.

        No name of the backend's reaches the disk, so none can be a link, a config file or a clash.
        """
        with self._lock:
            stale = [each for each in files if not each.version or self._version(each.path) != each.version]
            for info in stale:
                if old := self._kept.pop(info.path, None):
                    os.unlink(old[1])
            for info, data in self._mounts.contents(stale):
                if self._cancelled.is_set():
                    raise OSError("The task ended.")
                descriptor, copy = tempfile.mkstemp(dir=self._folder)
                with open(descriptor, "wb") as file:
                    file.write(data)
                self._kept[info.path] = info.version, copy
            view = tempfile.mkdtemp(dir=self._folder)
            for number, info in enumerate(files):
                if kept := self._kept.get(info.path):
                    os.link(kept[1], f"{view}/{number:09}")
        return Engine(Path(view))

    def remove(self) -> None:
        with self._lock:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _version(self, path: str) -> str | None:
        return self._kept[path][0] if path in self._kept else None


class BackendEngine:
    """As `Engine`. Making it blocks. Only the files that are `wanted` are ever fetched."""

    def __init__(
        self, context: ToolContext, folder: Path, only: FileInfo | None, wanted: Callable[[str], bool]
    ) -> None:
        assert context.mounts
        self._context, self._mounts = context, context.mounts
        if only:
            found = [only]
        else:
            found = list(self._mounts.walk(str(folder)))
            ignored = Ignored(self._mounts, str(folder), found)
            found = [info for info in found if info.kind in REGULAR and not ignored(info.path)]
        start = len(os.path.join(folder, ""))
        self._files = {os.fsencode(info.path[start:]): info for info in found if wanted(info.path[start:])}

    def modified(self, name: bytes) -> float:
        return self._files[name].modified

    async def files(self, query: Query | None, names: str = "") -> list[bytes]:
        files = list(self._files)
        if query is None:
            return files
        async with self._over(files) as (engine, _):
            return [files[int(number)] for number in await engine.files(query)]

    async def counts(self, query: Query, files: Sequence[bytes]) -> list[tuple[bytes, int]]:
        async with self._over(files) as (engine, numbers):
            return [(files[int(number)], count) for number, count in await engine.counts(query, numbers)]

    async def lines(
        self, query: Query, files: Sequence[bytes], before: int, after: int, limit: int
    ) -> list[Line]:
        async with self._over(files) as (engine, numbers):
            lines = await engine.lines(query, numbers, before, after, limit)
        return [replace(line, file=files[int(line.file)]) for line in lines]

    @asynccontextmanager
    async def _over(self, files: Sequence[bytes]) -> AsyncIterator[tuple[Engine, list[bytes]]]:
        context = self._context
        if (copies := context.state.get(__name__)) is None:
            copies = context.state[__name__] = _Copies(self._mounts, context.cancelled)
            context.exits.push_async_callback(self._mounts.to_thread, copies.remove)
        engine = await self._mounts.to_thread(copies.lay_out, [self._files[name] for name in files])
        try:
            yield engine, [b"%09d" % number for number in range(len(files))]
        finally:
            await asyncio.to_thread(shutil.rmtree, engine.folder, ignore_errors=True)
