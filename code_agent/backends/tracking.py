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

from code_agent._workspace import sizes
from code_agent._workspace.changes import Changes
from code_agent._workspace.comparing import SecretFilter, compare
from code_agent._workspace.git import Git, Processes, Stopped
from code_agent._workspace.merging import without
from code_agent._workspace.objects import FileVersion, Objects, object_id
from code_agent._workspace.scopes import Scopes
from code_agent._workspace.tracker import Tracker
from code_agent.backends.composite import store_of, within
from code_agent.backends.ignoring import Ignored
from code_agent.backends.mounts import Mounts
from code_agent.backends.protocol import FileInfo, Kind
from code_agent.backends.restoring import MODES, BackendRestore
from code_agent.errors import TaskError
from code_agent.events import FileChange
from code_agent.permissions.calls import SHELL
from code_agent.permissions.policy import Policy

T = TypeVar("T")
_Versions = dict[str, FileVersion | None]


class BackendTracker:
    """As `Tracker`, to which it leaves the host's disk.

    It follows the files that file tools name and, where anything else may write, all that are not ignored.
    """

    def __init__(self, policy: Policy, mounts: Mounts, host: Tracker, storage: Path) -> None:
        self._mounts, self._unreadable, self._storage = mounts, policy.is_secret, storage
        self._keys = [os.fsencode(key) for key in host.keys]
        self._host = host if self._mounts.local else None
        shells = self._mounts.shells if policy.offers(SHELL) else {}
        homes = (self._mounts.environments[name] for name in shells)
        self._scanned = [
            each or "/" for each in (self._mounts.virtual if self._mounts.other_writers else homes)
        ]
        # A PersistentBackend's file may lie in another backend's folder, and its changes are told as its own.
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
        self._seen: dict[str, tuple[str, FileVersion]] = {}
        self._ignored: dict[str, Ignored] = {}
        self._existed: dict[str, str] = {}
        """The version of each file at the start, ignored or not."""
        self._shared: set[str] = set()
        """The files in which somebody else changed what the task had changed."""
        self._commands = False
        self._places: dict[str, tuple[int, int]] = {}
        """Where each content lies in `_log`, by its object id."""

    async def start(self) -> None:
        if self._host:
            await self._host.start()
        if self._scanned:
            await self._call(self._take_baseline)

    async def step(
        self, paths: Sequence[Path] | None = None, scopes: Scopes | None = None, *, thorough: bool = False
    ) -> list[FileChange]:
        self._commands |= thorough
        local, others = (None, None) if paths is None else self._split(paths)
        files = await self._host.step(local, scopes, thorough=thorough) if self._host and local != [] else []
        return files + (await self._call(lambda: self._step(others, scopes)) if others != [] else [])

    async def save(self, *, busy: bool) -> None:
        if self._host:
            await self._host.save(busy=busy)

    async def finish(self) -> Changes:
        host = await self._host.finish() if self._host else Changes()
        parts = await self._call(lambda: self._compare(self._start, self._reported, "--binary"))
        gone, overwritten = await self._call(self._ignored_losses)
        top = os.path.join(self._mounts.top, "")
        beyond = sorted(path.removeprefix(top) for path in (*gone, *overwritten, *self._shared))
        host = replace(host, unrestorable=[*host.unrestorable, *beyond])
        if not parts:
            return host
        files, shown = (
            [file for part in parts.values() for file in part.files],
            parts.get(self._mounts.top, host),
        )
        restore = BackendRestore(
            self._mounts,
            {base: part.patch for base, part in parts.items()},
            b"".join(part.public for part in parts.values()),
            gone if any(file.change == "added" for file in files) else (),
        )
        return replace(
            host, patch=shown.patch, secret=shown.secret, files=host.files + files, restore=restore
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

    def _keep(self, kind: Kind, data: bytes) -> FileVersion:
        if (oid := object_id(self._git.algorithm, data)) not in self._places:
            self._places[oid] = self._log.seek(0, os.SEEK_END), len(data)
            self._log.write(data)
        return FileVersion(MODES[kind], oid)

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
            self._existed |= {info.path: info.version for info in found}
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

    def _step(self, paths: Sequence[str] | None, scopes: Scopes | None) -> list[FileChange]:
        self._watch(paths or ())
        now = self._scan() if paths is None else self._look([path for path in paths if path in self._start])
        covers = scopes.covering() if scopes else bool
        for path, entry in now.items():
            if entry != self._reported[path] and not covers(path):
                self._take_out(path, entry)
        parts = self._compare(self._reported, now)
        self._reported |= now
        return [file for part in parts.values() for file in part.files]

    def _take_out(self, path: str, theirs: FileVersion | None) -> None:
        """Leave somebody else's edit out of the change."""
        versions = self._start[path], self._reported[path], theirs
        self._start[path], whole = without(
            *versions, self._content, lambda data: self._keep("file", data).oid
        )
        self._reported[path] = theirs
        if not whole and versions[0] != versions[1]:
            self._shared.add(path)

    def _ignored_losses(self) -> tuple[list[str], list[str]]:
        """The ignored files that are gone, and those that were overwritten. None of them has a copy."""
        ignored = [path for path in self._existed if path not in self._start and "/.git/" not in path]
        if not (ignored and self._commands):
            return [], []
        now = {info.path: info.version for folder in self._scanned for info in self._walk(folder)}
        gone = [path for path in ignored if path not in now]
        return gone, [path for path in ignored if path in now and now[path] != self._existed[path]]

    def _content(self, oid: str) -> bytes:
        start, size = self._places[oid]
        self._log.seek(start)
        return self._log.read(size)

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
                versions[info.path] = FileVersion(
                    MODES[info.kind], f"?{info.size} {info.version}"
                )  # never read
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
            for entry in (old[path], new[path]):
                if entry and entry.is_read:
                    self._objects.add(self._content(entry.oid))
            base = top if within(path, top) else "/"
            groups.setdefault(base, {})[os.fsencode(path[len(base) :].lstrip("/"))] = path
        parts = {}
        for base, paths in groups.items():
            before, after = ({name: side[path] for name, path in paths.items()} for side in (old, new))
            secret = {name for name, path in paths.items() if self._unreadable(Path(path))}
            part = compare(
                self._git,
                self._objects,
                before,
                after,
                SecretFilter(secret.__contains__, self._keys),
                *options,
            )
            parts[base] = part if base == top else replace(part, files=[*map(_absolute, part.files)])
        return parts


def _absolute(file: FileChange) -> FileChange:
    return replace(file, path=f"/{file.path}", old_path=file.old_path and f"/{file.old_path}")
