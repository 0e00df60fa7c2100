"""Tells what a task changed in its backends."""

import asyncio
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, TypeVar

from code_agent.backends.composite import store_of, within
from code_agent.backends.ignoring import Ignored
from code_agent.backends.protocol import FileInfo, Kind
from code_agent.backends.restoring import MODES, Restore
from code_agent.errors import TaskError
from code_agent.permissions.policy import Policy
from code_agent.workspace import sizes
from code_agent.workspace.changes import Changes, FileChange
from code_agent.workspace.git import Git, Processes, Stopped
from code_agent.workspace.objects import Entry, Objects, object_id
from code_agent.workspace.patch import sections
from code_agent.workspace.snapshot import compare
from code_agent.workspace.tracker import Tracker

T = TypeVar("T")
_Versions = dict[str, Entry | None]


class BackendTracker:
    """As `Tracker`, to which it leaves the host's disk.

    It follows the files that file tools name and, where anything else may write, all that are not ignored.
    """

    def __init__(self, policy: Policy, host: Tracker, storage: Path) -> None:
        assert policy.mounts
        self._mounts, self._unreadable, self._storage = policy.mounts, policy.unreadable, storage
        self._host = host if self._mounts.local else None
        shells = self._mounts.shells if policy.offers("Bash") else {}
        homes = (self._mounts.environments[name] for name in shells)
        self._scanned = [
            each or "/" for each in (self._mounts.virtual if self._mounts.other_writers else homes)
        ]
        # A PersistentBackend's file may lie in the workspace, and its changes are told as the backend's.
        stores = (os.path.relpath(each, self._mounts.workspace) for each in self._mounts.stores)
        self._stores = {os.fsencode(store + end) for store in stores for end in ("", "-journal")}
        # Likewise in another backend's folder.
        self._nested = tuple(
            f"{prefix}/{store.relative_to(root)}{end}"
            for prefix, backend in self._mounts.virtual.items()
            for store in self._mounts.stores
            if (root := store_of(backend)) and root in store.parents
            for end in ("/", "-journal/")
        )
        self._processes, self._lock = Processes(), threading.Lock()
        self._start: _Versions = {}
        self._reported: _Versions = {}
        self._seen: dict[str, tuple[str, Entry]] = {}
        self._ignored: dict[str, Ignored] = {}
        self._existed: set[str] = set()
        self._places: dict[str, tuple[int, int]] = {}
        """Where each content lies in `_log`, by its object id."""

    async def start(self) -> None:
        if self._host:
            await self._host.start()
        if self._scanned:
            await self._call(self._take_baseline)

    async def watch(self, paths: Sequence[Path]) -> None:
        local, others = self._split(paths)
        if self._host and local:
            await self._host.watch(local)
        if others:
            await self._call(lambda: self._watch(others))

    async def step(self, paths: Sequence[Path] | None = None) -> list[FileChange]:
        local, others = (None, None) if paths is None else self._split(paths)
        files = self._but_stores(await self._host.step(local)) if self._host and local != [] else []
        return files + (await self._call(lambda: self._step(others)) if others != [] else [])

    async def finish(self) -> Changes:
        host = await self._host.finish() if self._host else Changes()
        if (files := self._but_stores(host.files)) != host.files:
            kept = (
                part for part in sections(host.patch) if (part.new_path or part.old_path) not in self._stores
            )
            host = Changes(b"".join(part.whole for part in kept), files)
        parts = await self._call(
            lambda: self._compare(self._start, self._reported | self._scan(), "--binary")
        )
        if not parts:
            return host
        return Changes(
            parts.get(self._mounts.top, host).patch,
            host.files + [file for part in parts.values() for file in part.files],
            Restore(self._mounts, {base: part.patch for base, part in parts.items()}),
        )

    async def aclose(self) -> None:
        self._processes.stop()
        discarding = self._mounts.to_thread(self._discard)
        if self._host:
            await self._host.aclose()
        await asyncio.shield(discarding)

    @cached_property
    def _git(self) -> Git:
        folder = Path(tempfile.mkdtemp(prefix="backends-", dir=self._storage))
        return Git(self._processes, folder / "git", top=folder, cwd=folder, algorithm="sha1")

    @cached_property
    def _objects(self) -> Objects:
        return Objects(self._git.path / "objects", self._git.algorithm)

    @cached_property
    def _log(self) -> BinaryIO:
        """Every content seen, in one file: a git object for each would take long to make and to delete."""
        return open(self._git.top / "log", "a+b")

    def _keep(self, kind: Kind, data: bytes) -> Entry:
        if (oid := object_id(self._git.algorithm, data)) not in self._places:
            self._places[oid] = self._log.seek(0, os.SEEK_END), len(data)
            self._log.write(data)
        return Entry(MODES[kind], oid)

    def _discard(self) -> None:
        with self._lock:
            if "_log" in vars(self):
                self._log.close()
            if "_git" in vars(self):
                shutil.rmtree(self._git.top, ignore_errors=True)

    async def _call(self, work: Callable[[], T]) -> T:
        def alone() -> T:
            with self._lock:
                self._processes.check()
                return work()

        try:
            return await self._mounts.to_thread(alone)
        except Stopped:
            raise TaskError("internal", "Cannot diff the backend: its snapshot was closed.") from None
        except OSError as error:
            raise TaskError("crashed", f"Cannot diff the backend: {error}") from error

    def _but_stores(self, files: list[FileChange]) -> list[FileChange]:
        return [file for file in files if os.fsencode(file.path) not in self._stores]

    def _split(self, paths: Sequence[Path]) -> tuple[list[Path], list[str]]:
        others = [str(path) for path in paths if not self._mounts.on_host(path)]
        patchable = [path for path in others if "/.git/" not in f"{path.lower()}/"]
        return [path for path in paths if self._mounts.on_host(path)], patchable

    def _walk(self, folder: str, skipped: Sequence[str] = ()) -> list[FileInfo]:
        prefix = folder.rstrip("/")
        own = (
            info for info in self._mounts.walk(folder, skipped) if self._mounts.prefix(info.path) == prefix
        )
        return [info for info in own if not f"{info.path}/".startswith(self._nested)]

    def _is_scanned(self, path: str) -> bool:
        return (self._mounts.prefix(path) or "/") in self._scanned

    def _take_baseline(self) -> None:
        for folder in self._scanned:
            found = self._walk(folder)
            self._ignored[folder] = ignored = Ignored(self._mounts, folder, found)
            self._existed.update(info.path for info in found)
            self._follow(self._read(info for info in found if not ignored(info.path)))

    def _watch(self, paths: Sequence[str]) -> None:
        for path in (path for path in paths if path not in self._start):
            # What did not exist at the start is an addition, even if a command has made it since.
            if self._is_scanned(path) and path not in self._existed:
                self._follow({path: None})
            else:
                self._follow(self._look([path]))

    def _follow(self, versions: _Versions) -> None:
        self._start |= versions
        self._reported |= versions

    def _step(self, paths: Sequence[str] | None) -> list[FileChange]:
        now = self._scan() if paths is None else self._look([path for path in paths if path in self._start])
        parts = self._compare(self._reported, now)
        self._reported |= now
        return [file for part in parts.values() for file in part.files]

    def _look(self, paths: Sequence[str]) -> _Versions:
        versions: _Versions = {}
        for path in paths:
            try:
                info = self._mounts.stat(path)
            except ConnectionError:
                raise
            except OSError:
                continue  # no tool can write there either, and the tool says why
            versions |= self._read([info]) if info else {path: None}
        return versions

    def _scan(self) -> _Versions:
        found, passed_over = [], list[str]()
        for folder, ignored in self._ignored.items():
            passed_over += (f"{each}/" for each in ignored.folders())
            for info in self._walk(folder, ignored.folders()):
                if not (info.path in self._start or info.path in self._existed or ignored(info.path)):
                    self._follow({info.path: None})
                if info.path in self._start:
                    found.append(info)
        unlisted = self._start.keys() - {info.path for info in found}
        gone = {path for path in unlisted if self._is_scanned(path) and not path.startswith((*passed_over,))}
        return dict.fromkeys(gone) | self._read(found) | self._look(list(unlisted - gone))

    def _read(self, files: Iterable[FileInfo]) -> _Versions:
        """Store the current version of each file. One that cannot be read is left out."""
        versions: _Versions = {}
        stale = []
        for info in files:
            if info.kind not in MODES:
                versions[info.path] = None
            elif info.kind == "link":
                versions[info.path] = self._keep("link", os.fsencode(info.target))
            elif info.version and (seen := self._seen.get(info.path)) and seen[0] == info.version:
                versions[info.path] = seen[1]
            elif info.size > sizes.MAX_FILE_BYTES:
                versions[info.path] = Entry(MODES[info.kind], f"?{info.size} {info.version}")  # never read
            else:
                stale.append(info)
        for info, data in self._mounts.contents(stale):
            self._processes.check()
            versions[info.path] = entry = self._keep(info.kind, data)
            self._seen[info.path] = info.version, entry
        return versions

    def _compare(self, old: _Versions, new: _Versions, *options: str) -> dict[str, Changes]:
        """The changes by the folder that their patch starts from. Outside the workspace, that is `/`."""
        top, groups = self._mounts.top, dict[str, dict[bytes, str]]()
        for path in (path for path, entry in new.items() if entry != old[path]):
            read = (entry for entry in (old[path], new[path]) if entry and entry.is_read)
            for start, size in (self._places[entry.oid] for entry in read):
                self._log.seek(start)
                self._objects.add(self._log.read(size))
            base = top if within(path, top) else "/"
            groups.setdefault(base, {})[os.fsencode(path[len(base) :].lstrip("/"))] = path
        parts = {}
        for base, paths in groups.items():
            before, after = ({name: side[path] for name, path in paths.items()} for side in (old, new))
            secret = {name for name, path in paths.items() if self._unreadable(Path(path))}
            part = compare(self._git, self._objects, before, after, secret.__contains__, *options)
            parts[base] = part if base == top else replace(part, files=[*map(_absolute, part.files)])
        return parts


def _absolute(file: FileChange) -> FileChange:
    return replace(file, path=f"/{file.path}", old_path=file.old_path and f"/{file.old_path}")
