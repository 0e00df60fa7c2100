"""Searches a backend with the host's engine, on private copies, so that patterns mean the same."""

import asyncio
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from code_agent import processes
from code_agent.backends.folder import store
from code_agent.backends.ignoring import Ignored
from code_agent.backends.mounts import Mounts
from code_agent.backends.protocol import REGULAR, FileInfo
from code_agent.tools.builtin.engines import Engine, FoundLine, Query
from code_agent.tools.tool import ToolContext


class _Copies:
    """One task's. A file is fetched again only when it has changed."""

    def __init__(self, mounts: Mounts, cancelled: threading.Event) -> None:
        self._mounts, self._cancelled = mounts, cancelled
        self._folder = Path(tempfile.mkdtemp(prefix="search-", dir=processes.temp_root()), "copies")
        self._folder.mkdir()
        self._versions: dict[str, str] = {}
        self._names: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def fetch(self, files: Sequence[FileInfo]) -> tuple[Engine, list[bytes]]:
        """An engine over all copies, and the name there of each of `files`.

        No name of the backend's reaches the disk, so none can be a link, a config file or a clash.
        """
        with self._lock:
            names = [self._names.setdefault(each.path, b"%09d" % len(self._names)) for each in files]
            stale = [
                each for each in files if not each.version or self._versions.get(each.path) != each.version
            ]
            missing = {each.path for each in stale}
            for info, data in self._mounts.contents(stale):
                if self._cancelled.is_set():
                    raise OSError("The task ended.")
                self._store(info.path, data)
                self._versions[info.path] = info.version
                missing.remove(info.path)
            for path in missing:
                self._store(path, b"")
                self._versions.pop(path, None)
        return Engine(self._folder), names

    def remove(self) -> None:
        with self._lock:
            shutil.rmtree(self._folder.parent, ignore_errors=True)

    def _store(self, path: str, data: bytes) -> None:
        copy = os.path.join(os.fsencode(self._folder), self._names[path])
        if path in self._versions:
            store(os.fsdecode(copy), data, "file")  # a search may be reading it
        else:
            with open(copy, "wb") as file:
                file.write(data)


def _in_order(folder: Path, copies: Sequence[bytes], view: Path) -> tuple[Engine, list[bytes]]:
    """An engine sorts by name, so each copy gets a link that is named by its place."""
    numbers = [b"%09d" % number for number in range(len(copies))]
    for copy, number in zip(copies, numbers, strict=True):
        os.link(folder / copy.decode(), view / number.decode())
    return Engine(view), numbers


class BackendEngine:
    """As `Engine`. Making it blocks. Only the files that are `wanted` are ever fetched."""

    def __init__(
        self, context: ToolContext, folder: Path, only: FileInfo | None, wanted: Callable[[str], bool]
    ) -> None:
        assert context.mounts
        self._context, self._mounts = context, context.mounts
        start = len(os.path.join(folder, ""))
        found = [only] if only else self._walk(str(folder))
        self._files = {os.fsencode(info.path[start:]): info for info in found if wanted(info.path[start:])}

    def _walk(self, folder: str) -> list[FileInfo]:
        """What the last search found ignored is not listed again, if it still is ignored."""
        known: dict[str, list[str]] = self._context.state.setdefault(Ignored.__module__, {})
        for skipped in (known.get(folder, []), []):
            found = list(self._mounts.walk(folder, skipped))
            ignored = Ignored(self._mounts, folder, found)
            if all(map(ignored.folder, skipped)):
                break
        found = [info for info in found if info.kind in REGULAR and not ignored(info.path)]
        known[folder] = ignored.folders()
        return found

    def modified(self, name: bytes) -> float:
        return self._files[name].modified

    async def files(self, query: Query | None, names: str = "") -> list[bytes]:
        if query is None:
            return list(self._files)
        engine, copies = await self._over(list(self._files))
        return [copies[copy] for copy in await engine.files(query) if copy in copies]

    async def counts(self, query: Query, files: Sequence[bytes]) -> list[tuple[bytes, int]]:
        engine, copies = await self._over(files)
        return sorted((copies[copy], count) for copy, count in await engine.counts(query, list(copies)))

    async def lines(
        self, query: Query, files: Sequence[bytes], before: int, after: int, limit: int
    ) -> list[FoundLine]:
        engine, copies = await self._over(files)
        with tempfile.TemporaryDirectory(dir=engine.folder.parent) as view:
            engine, numbers = await asyncio.to_thread(_in_order, engine.folder, list(copies), Path(view))
            lines = await engine.lines(query, numbers, before, after, limit)
        return [replace(line, file=files[int(line.file)]) for line in lines]

    async def _over(self, files: Sequence[bytes]) -> tuple[Engine, dict[bytes, bytes]]:
        """An engine, and each file by the name of its copy."""
        context = self._context
        if (copies := context.state.get(__name__)) is None:
            copies = context.state[__name__] = _Copies(self._mounts, context.cancelled)
            context.exits.push_async_callback(self._mounts.to_thread, copies.remove)
        engine, names = await self._mounts.to_thread(copies.fetch, [self._files[name] for name in files])
        return engine, dict(zip(names, files, strict=True))
