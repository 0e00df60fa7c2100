"""Every name in a workspace, ignored ones included, kept up to date without listing a folder twice."""

import os
import stat
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from code_agent._workspace import sizes
from code_agent._workspace.disk import TICK_NS, parents
from code_agent._workspace.objects import Status, pack

Earlier = dict[bytes, bytes | None]
"""The status that each changed path had before; None if it was not there."""


class _Listing(NamedTuple):
    stamp: tuple[int, int] | None
    paths: tuple[bytes, ...]
    folders: tuple[bytes, ...]


_EMPTY = _Listing(None, (), ())


class Tree:
    """Paths are relative, and a folder's ends in a slash. Only files, links and folders count."""

    def __init__(
        self,
        root: bytes,
        skipped: Collection[bytes],
        is_ignored: Callable[[bytes], bool],
        check: Callable[[], None],
    ) -> None:
        """`check` raises to call the work off."""
        self._root, self._skipped, self._check = root, skipped, check
        self._listings: dict[bytes, _Listing] = {}
        self.statuses: dict[bytes, bytes] = {}
        self.closed: set[bytes] = set()
        """Folders that are never entered: repositories from before, and ignored ones past the limit."""
        pending, room = deque([b""]), sizes.MAX_IGNORED_SEEN
        while pending:
            ignored = is_ignored(folder := pending.popleft())
            if is_repository(folder) or (ignored and room <= 0) or not (listing := self._look(folder, {})):
                self.closed.add(folder)
            else:
                room -= ignored and len(listing.paths)
                pending += listing.folders

    def sees(self, path: bytes) -> bool:
        return self.closed.isdisjoint(folder + b"/" for folder in parents(path))

    def refresh(self, files: Iterable[bytes]) -> Earlier:
        """A write into a file leaves its folder as it was, so it shows only for these `files`."""
        earlier: Earlier = {}
        pending = [b""]
        while pending:
            if listing := self._look(pending.pop(), earlier):
                pending += listing.folders
        for path in files:
            if path in self.statuses and not path.endswith(b"/"):
                try:
                    self._note(path, pack(os.lstat(self._root + path)), earlier)
                except OSError:  # the next listing of its folder tells
                    continue
        return earlier

    def _look(self, folder: bytes, earlier: Earlier) -> _Listing | None:
        known = self._listings.get(folder, _EMPTY)
        try:
            status = os.lstat(self._root + folder)
            if known.stamp == (stamp := (status.st_ino, status.st_ctime_ns)):
                return known
            if folder:
                self._note(folder, pack(status), earlier)
            if folder in self.closed:
                return None
            settled = status.st_ctime_ns < time.time_ns() - TICK_NS
            found = self._list(folder)
        except OSError:  # unreadable, or it has just gone
            return None
        for path in known.paths:
            if path not in found:
                self._drop(path, earlier)
        for path, packed in found.items():
            self._note(path, packed, earlier)
        folders = tuple(path for path in found if path.endswith(b"/"))
        self._listings[folder] = listing = _Listing(stamp if settled else None, tuple(found), folders)
        return listing

    def _list(self, folder: bytes) -> dict[bytes, bytes]:
        self._check()
        found = {}
        for name in os.listdir(self._root + folder):
            if (path := folder + name) not in self._skipped:
                try:
                    status = os.lstat(self._root + path)
                except FileNotFoundError:
                    continue
                if stat.S_ISDIR(status.st_mode):
                    found[path + b"/"] = pack(status)
                elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    found[path] = pack(status)
        return found

    def _note(self, path: bytes, packed: bytes, earlier: Earlier) -> None:
        if (before := self.statuses.get(path)) != packed:
            earlier.setdefault(path, before)
            self.statuses[path] = packed

    def _drop(self, top: bytes, earlier: Earlier) -> None:
        pending = [top]
        while pending:
            earlier.setdefault(path := pending.pop(), self.statuses.pop(path))
            pending += self._listings.pop(path, _EMPTY).paths

    def size(self, path: bytes) -> int:
        return Status.unpack(self.statuses[path]).size

    def reopen(self) -> None:
        """Once a closed folder has gone, a new one of its name is like any other."""
        self.closed = {folder for folder in self.closed if folder in self.statuses}


def is_repository(folder: bytes) -> bool:
    return (b"/" + folder).lower().endswith(b"/.git/")
