"""Finds the files that a sandbox must mask, again and again, without reading unchanged folders twice."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SETTLED_NS = 2 * 10**9
"""A folder changed more recently than this may change again within one tick of its clock."""


class _Listing(NamedTuple):
    stamp: tuple[int, int] | None
    found: list[str]
    folders: list[str]


class Finder:
    """Walks folders for the paths that `wanted` accepts. It enters no match, symlink or `.git`."""

    def __init__(self, wanted: Callable[[str], object], enters: Callable[[str], object] = bool) -> None:
        self._wanted = wanted
        """Gets an absolute path, with a final slash for a folder."""
        self._enters = enters
        """Gets a folder in that form, and says whether a match could lie in it."""
        self._seen: dict[str, _Listing] = {}

    def find(self, roots: Iterable[Path]) -> list[Path]:
        found: list[str] = []
        stack = list(tops := {str(root) for root in roots})
        settled = time.time_ns() - _SETTLED_NS
        while stack:
            folder = stack.pop()
            try:
                status = os.stat(folder)
                stamp = (status.st_ino, status.st_ctime_ns)
                listing = self._seen.get(folder)
                if listing is None or listing.stamp != stamp:
                    listing = self._list(folder, stamp if status.st_ctime_ns < settled else None)
            except PermissionError:
                found.append(folder)  # a command could chmod it open, and it may hold a match
                continue
            except OSError:
                continue
            found += listing.found
            stack += listing.folders if len(tops) == 1 else set(listing.folders) - tops
        return [Path(path) for path in found]

    def _list(self, folder: str, stamp: tuple[int, int] | None) -> _Listing:
        listing = _Listing(stamp, [], [])
        with os.scandir(folder) as entries:
            for entry in entries:
                with suppress(OSError):
                    is_folder = entry.is_dir(follow_symlinks=False)
                    if self._wanted(entry.path + "/" if is_folder else entry.path):
                        listing.found.append(entry.path)
                    elif is_folder and entry.name != ".git" and self._enters(entry.path + "/"):
                        listing.folders.append(entry.path)
        self._seen[folder] = listing
        return listing
