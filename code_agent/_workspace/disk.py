"""Reads a folder as git sees it: regular files and symlinks, and nothing beyond a symlink."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

FILE, EXECUTABLE, SYMLINK, FOLDER = b"100644", b"100755", b"120000", b"40000"
TICK_NS = 2_000_000_000
"""A file can change without changing its timestamps for as long as the coarsest file system's tick."""


def parents(path: bytes) -> Iterator[bytes]:
    """The folders above a relative path, nearest first."""
    while path := path.rpartition(b"/")[0]:
        yield path


def display(path: bytes) -> str:
    return path.decode(errors="backslashreplace")


def listed(paths: Sequence[bytes]) -> str:
    """The first few, for a message."""
    return ", ".join(map(display, paths[:10])) + (f" and {len(paths) - 10} more" if len(paths) > 10 else "")


def mode_of(status: os.stat_result) -> bytes:
    return git_mode(status.st_mode)


def git_mode(mode: int) -> bytes:
    if stat.S_ISLNK(mode):
        return SYMLINK
    return EXECUTABLE if mode & stat.S_IXUSR else FILE


class Disk:
    """One look at a folder. It remembers which subfolders are real, so make a new one for each pass."""

    def __init__(self, root: Path) -> None:
        self.root = os.path.join(os.fsencode(root), b"")
        self._folders = {b"": True}

    def lstat(self, path: bytes) -> os.stat_result | None:
        """Whatever is at `path`."""
        if not self.is_folder(path.rpartition(b"/")[0]):
            return None
        try:
            return os.lstat(self.root + path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def is_folder(self, path: bytes) -> bool:
        if path not in self._folders:
            status = self.lstat(path)
            self._folders[path] = status is not None and stat.S_ISDIR(status.st_mode)
        return self._folders[path]

    def file(self, path: bytes) -> os.stat_result | None:
        """The file or symlink at `path`. A folder, a FIFO, a socket or a device counts as nothing."""
        status = self.lstat(path)
        return status if status and (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)) else None

    def read(self, path: bytes, status: os.stat_result) -> bytes:
        if stat.S_ISLNK(status.st_mode):
            return os.readlink(self.root + path)
        # The flags matter if a running command has swapped the file for a FIFO or a symlink since `status`.
        flags = os.O_NONBLOCK | os.O_NOFOLLOW
        with open(self.root + path, "rb", buffering=0, opener=lambda name, _: os.open(name, flags)) as file:
            return file.read() or b""
