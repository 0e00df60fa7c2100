"""Sees what changes in a workspace, whoever changes it. Everything here blocks, on the tracker's thread."""

import os
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from code_agent._workspace import sizes
from code_agent._workspace.disk import FOLDER, TICK_NS, Disk, mode_of, parents
from code_agent._workspace.git import Processes
from code_agent._workspace.ignored import Allowance, IgnoreRules, is_patchable
from code_agent._workspace.index import Index
from code_agent._workspace.objects import FileVersion, Objects, Status, Versions, pack
from code_agent._workspace.survey import survey
from code_agent._workspace.tree import Earlier, Tree, is_repository

# Up to here, copying every file is quicker than starting the processes that an index needs.
SMALL_FILES, SMALL_BYTES = 300, 8 << 20

Pairs = dict[bytes, tuple[FileVersion | None, FileVersion | None]]
"""For each path, its version at the look before and now."""


class Snapshot:
    """Paths are relative, and a folder's ends in a slash.

    Some files are *followed*, and so read whenever they change: all of a small workspace, those of a large
    one that were touched, and the ignored ones that get a copy. Of the rest, only the status is known.
    """

    def __init__(
        self, processes: Processes, root: Path, storage: Path, private: Sequence[Path], *, copies: bool
    ) -> None:
        """`private` paths are ours, and never count. Without `copies`, no ignored file gets one."""
        self._root = root
        found = survey(processes, root, storage)
        self.git = found.git
        self.objects = Objects(self.git.path / "objects", self.git.algorithm)
        self.unreadable: set[bytes] = set()
        """The followed files that the latest look had no permission to read."""
        self._known: Versions = {}
        self._followed: set[bytes] = set()
        self._patchable: set[bytes] = set()
        self._polled: set[bytes] = set()
        """Ignored files that are not followed, but few enough for a look at each."""
        self._new_folders: set[bytes] = set()
        self._settled: dict[bytes, FileVersion] = {}
        self._allowance, self._blind = Allowance(empty=not copies), False
        ours = {os.fsencode(each.relative_to(root)) for each in (storage, *private) if root in each.parents}
        self._ours = tuple(path + b"/" for path in ours)
        found.others = [path for path in found.others if not self._is_ours(path)]
        paths = [path for path in found.clean if not self._is_ours(path)] + found.others
        self._index = None if self._is_small(paths) else Index(found)
        self._follow(self._index.unread if self._index else self._read(paths))
        found.ignored |= self.unreadable
        self._rules = IgnoreRules(found)
        self._tree = Tree(Disk(root).root, ours, lambda path: bool(self._rules.top(path)), processes.check)
        self._first = dict(self._tree.statuses) if self._index else {}
        listed = set(paths) - found.ignored
        rest = [path for path in self._tree.statuses if path not in listed and not path.endswith(b"/")]
        ignored = self._rules.among(rest)
        self._follow(self._read(path for path in rest if path not in ignored))  # made since the survey
        self._known |= self._keep_copies(ignored, Allowance(empty=not copies))

    def in_patch(self, path: bytes) -> bool:
        return path in self._patchable

    @property
    def has_blind_spots(self) -> bool:
        """Whether there are ignored files that `look` passes over."""
        return self._blind

    def relative(self, paths: Iterable[Path]) -> list[bytes]:
        """Those of `paths` that a patch can hold."""
        inside = (os.fsencode(path.relative_to(self._root)) for path in paths if self._root in path.parents)
        return [path for path in inside if is_patchable(path) and not self._is_ours(path)]

    def group(self, path: bytes) -> bytes:
        """The ignored or new folder that a file outside the patch goes by, or else the file."""
        if top := self._rules.top(path):
            return top
        new = [folder for parent in parents(path) if (folder := parent + b"/") in self._new_folders]
        return new[-1] if new else path

    def look_at(self, paths: Collection[bytes]) -> Pairs:
        """What changed among these files and their folders. From now on a patch holds them."""
        new = {path for path in paths if path not in self._known}
        if new and self._index:
            self._follow_indexed(self._index, self._index.entries(new))
        for path in new - self._known.keys():
            seen = self._tree.sees(path)
            self._known |= {path: self._listed(path)} if seen else {path: None} | self._read([path])
        self._patchable.update(paths)
        self._followed.update(paths)
        now, disk = self._read(paths), Disk(self._root)
        for folder in {parent for path in paths for parent in parents(path)}:
            if self._tree.sees(folder + b"/"):
                with suppress(PermissionError):
                    status = disk.lstat(folder) if disk.is_folder(folder) else None
                    self._known.setdefault(folder + b"/", self._listed(folder + b"/"))
                    now[folder + b"/"] = status and FileVersion(FOLDER, "", pack(status))
        return self._advance(now)

    def look(self, written: Iterable[bytes] | None = ()) -> Pairs:
        """What changed anywhere.

        In an ignored folder of very many files, a write into one shows only if it is among `written`.
        None stands for all, which is slow.
        """
        files = (
            [*self._tree.statuses] if written is None and self._blind else [*self._polled, *(written or ())]
        )
        if self._index:
            with self._index.touched() as touched:
                earlier = self._tree.refresh(files)
                self._follow_indexed(self._index, touched())
        else:
            earlier = self._tree.refresh(files)
        return self._advance(self._unfollowed(earlier) | self._read(self._followed))

    def _unfollowed(self, earlier: Earlier) -> Versions:
        """Follow the new files that need it, and give the present versions of the rest."""
        rest = [path for path in earlier if path not in self._followed]
        new = [path for path in rest if earlier[path] is None]
        self._new_folders.update(path for path in new if path.endswith(b"/"))
        files = [path for path in new if not path.endswith(b"/")]
        shown = set(files) - self._rules.among(files)
        self._follow(dict.fromkeys(shown))
        self._new_folders.difference_update({parent + b"/" for path in shown for parent in parents(path)})
        # An unfollowed file that is not ignored is one that git has just found unchanged.
        rest = [
            p
            for p in rest
            if p not in shown and (p in self._known or p not in self._first or self._hidden(p))
        ]
        for path in rest:
            self._known.setdefault(path, self._version(path, earlier[path]))
        now = {path: self._listed(path) for path in rest}
        self._tree.reopen()
        there = [path for path in rest if now[path] and not path.endswith(b"/")]
        return now | self._keep_copies(there, self._allowance)

    def _hidden(self, path: bytes) -> bool:
        return path.endswith(b"/") or bool(self._rules.top(path)) or not is_patchable(path)

    def _keep_copies(self, files: Collection[bytes], allowance: Allowance) -> Versions:
        small, large = allowance.choose(files, self.group, self._tree.size)
        self._blind |= len(small) + len(large) < len(files)
        self._polled.update(large)
        versions = self._read(small)
        self._followed.update(versions)
        return versions

    def _listed(self, path: bytes) -> FileVersion | None:
        return self._version(path, self._tree.statuses.get(path))

    def _version(self, path: bytes, status: bytes | None) -> FileVersion | None:
        if status is None or not path.endswith(b"/"):
            return FileVersion.unread(status) if status else None
        if is_repository(path):
            return FileVersion(FOLDER, "?", status)
        return FileVersion(
            FOLDER, f"?{Status.unpack(status).modified}" if path in self._tree.closed else "", status
        )

    def _advance(self, now: Versions) -> Pairs:
        pairs = {
            path: (self._known[path], entry) for path, entry in now.items() if entry != self._known[path]
        }
        self._known |= now
        return pairs

    def _is_ours(self, path: bytes) -> bool:
        return (path + b"/").startswith(self._ours)

    def _is_small(self, paths: Collection[bytes]) -> bool:
        if len(paths) > SMALL_FILES:
            return False
        disk, size = Disk(self._root), 0
        for path in paths:
            with suppress(PermissionError):
                size += status.st_size if (status := disk.file(path)) else 0
        return size <= SMALL_BYTES

    def _follow(self, versions: Versions | dict[bytes, FileVersion]) -> None:
        self._known.update(versions)
        self._followed.update(versions)
        self._patchable.update(versions)

    def _follow_indexed(self, index: Index, entries: dict[bytes, FileVersion]) -> None:
        new = {
            path: entry._replace(status=self._first.get(path, b""))
            for path, entry in entries.items()
            if path not in self._followed and not self._is_ours(path)
        }
        index.keep(new, self.objects)
        self._follow(new)

    def _read(self, paths: Iterable[bytes]) -> Versions:
        """Store the current version of each file. One that cannot be read is left out."""
        disk, settled = Disk(self._root), time.time_ns() - TICK_NS
        versions: Versions = {}
        room, self.unreadable = sizes.MAX_UNSAVED_BYTES, set()
        for path in paths:
            self.git.processes.check()
            try:
                if (status := disk.file(path)) is None:
                    versions[path] = None
                    continue
                packed = pack(status)
                if (seen := self._settled.get(path)) and seen.status == packed:
                    versions[path] = seen
                    continue
                ignored = path in self._followed and path not in self._patchable
                if status.st_size > min(
                    room, sizes.MAX_IGNORED_FILE_BYTES if ignored else sizes.MAX_FILE_BYTES
                ):
                    versions[path] = self._settled[path] = FileVersion.unread(packed)
                    continue
                room -= status.st_size
                content = disk.read(path, status)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                versions[path] = None
                continue
            except PermissionError:
                self.unreadable.add(path)
                continue
            versions[path] = entry = FileVersion(mode_of(status), self.objects.add(content), packed)
            if status.st_ctime_ns < settled:
                self._settled[path] = entry
        return versions
