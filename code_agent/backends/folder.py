"""Files on a disk: opened without hanging on a pipe, and replaced without losing the old content.

A sandbox runs this source too, so it imports only the standard library and suits Python 3.8.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

_ACL = "system.posix_acl_access"
_OF_THE_CONTENT = ("security.capability", "security.ima", "security.evm")
"""Attributes that vouch for the old bytes."""


def open_file(path: str) -> BinaryIO:
    """Open a regular file to read it."""
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        raise OSError(f"{path} is a folder; name a file in it.")
    if not stat.S_ISREG(mode):
        raise OSError(f"{path} is a pipe, socket or device; only regular files can be used.")
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def store(path: str, data: bytes, kind: str | None = None) -> None:
    """Replace or create a file in one step. Its mode, owner, attributes and links by name are kept."""
    if kind is None:
        path = os.path.realpath(path)
    old = os.lstat(path) if os.path.lexists(path) else None
    if old and kind and stat.S_ISLNK(old.st_mode):
        old = None
    if old and not stat.S_ISREG(old.st_mode):
        raise OSError(f"{path} is not a regular file; name a file.")
    if old and not os.access(path, os.W_OK):
        raise OSError(f"{path} is read-only; it was not changed.")
    first = 0o600 if old else 0o777 if kind == "executable" else 0o666
    with draft_for(path) as draft:
        if kind == "link":
            os.symlink(data, draft)
        else:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, first)) as file:
                file.write(data)
                file.flush()
                if old:
                    with suppress(OSError):  # only root may give a file away
                        os.fchown(file.fileno(), old.st_uid, old.st_gid)
                    _copy_attributes(path, file.fileno())
                    mode = stat.S_IMODE(old.st_mode)
                    if kind and kind != _kind(old.st_mode):
                        mode = mode | (mode & 0o444) >> 2 if kind == "executable" else mode & ~0o111
                    os.fchmod(file.fileno(), mode)
        os.replace(draft, path)


def _copy_attributes(path: str, draft: int) -> None:
    """Give the draft the file's ACL, and those other extended attributes that this user may set."""
    if sys.platform == "darwin":
        import posix

        with suppress(OSError), open(path, "rb") as old:
            posix._fcopyfile(old.fileno(), draft, posix._COPYFILE_ACL | posix._COPYFILE_XATTR)
    else:
        names = []
        with suppress(OSError):  # not every file system has them
            names = os.listxattr(path)
            os.removexattr(draft, _ACL)  # the folder's default
        for name in set(names).difference([_ACL], _OF_THE_CONTENT):
            with suppress(OSError):
                os.setxattr(draft, name, os.getxattr(path, name))
        if _ACL in names:  # this must not fail unseen: the mode alone would give the group the ACL's mask
            os.setxattr(draft, _ACL, os.getxattr(path, _ACL))


@contextmanager
def draft_for(path: str) -> Iterator[str]:
    """A free name beside `path`, to fill and then rename to it. Nothing is left there afterwards."""
    folder = os.path.dirname(path)
    draft = os.path.join(folder, f".code-agent-{os.urandom(6).hex()}")
    try:
        if not os.path.isdir(folder):
            os.makedirs(folder, exist_ok=True)
        yield draft
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}. It was not changed.") from error
    finally:
        with suppress(OSError):
            os.unlink(draft)


class Folder:
    """A backend's operations, on plain values. With no root, it is the whole disk, and follows links."""

    def __init__(self, root: str | None = None) -> None:
        self._root = None if root is None else os.path.realpath(root).rstrip("/")

    def place(self, path: str, follow: bool = True) -> str:
        """Where a path is on the disk. `follow` says that its last name will be opened too."""
        if self._root is None:
            return path
        if ".." in path.split("/"):
            raise OSError(f"{path} leads outside the backend's root; use a path inside it.")
        full = os.path.normpath(f"{self._root}/{path.lstrip('/')}")
        entered = full if follow else os.path.dirname(full)
        real = os.path.realpath(entered)
        if real == entered:
            return full
        if not f"{real}/".startswith(f"{self._root}/"):
            raise OSError(f"{full} leads outside the backend's root, through a symbolic link.")
        raise OSError(f"{full} goes through a symbolic link, which is not followed here; use {real}.")

    def stat(self, path: str) -> list[Any] | None:
        try:
            return _describe(path, self.place(path, follow=False))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def entries(self, folder: str) -> dict[str, Any]:
        with os.scandir(self.place(folder)) as scan:
            return {
                each.name: "link" if each.is_symlink() else "folder" if each.is_dir() else "file"
                for each in scan
            }

    def walk(self, folder: str, skipped: Sequence[str] = ()) -> list[list[Any]]:
        found, pending = [], [(folder.rstrip("/"), self.place(folder))]
        os.scandir(pending[0][1]).close()  # or a root that is gone would look empty
        while pending:
            name, place = pending.pop()
            with suppress(OSError), os.scandir(place) as scan:
                for each in scan:
                    with suppress(OSError):
                        if not each.is_dir(follow_symlinks=False):
                            found.append(_describe(f"{name}/{each.name}", each.path))
                        elif each.name != ".git" and f"{name}/{each.name}" not in skipped:
                            pending.append((f"{name}/{each.name}", each.path))
        return found

    def open(self, path: str) -> BinaryIO:
        return open_file(self.place(path))

    def write(self, path: str, data: bytes, kind: str | None = None) -> None:
        place = self.place(path, follow=kind is None)
        if kind:  # a folder that holds no file makes way, as for git
            for folder, _, _ in () if os.path.islink(place) else os.walk(place, topdown=False):
                os.rmdir(folder)
        store(place, data, kind)

    def rename(self, source: str, target: str) -> bool:
        """False if they are on different file systems."""
        source, target = self.place(source, follow=False), self.place(target, follow=False)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        try:
            os.replace(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            return False
        return True

    def delete(self, path: str) -> None:
        os.unlink(self.place(path, follow=False))


def _describe(path: str, place: str) -> list[Any]:
    """The fields of a FileInfo."""
    status = os.lstat(place)
    kind = _kind(status.st_mode)
    version = f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    return [
        path,
        kind,
        status.st_size,
        status.st_mtime,
        version,
        os.readlink(place) if kind == "link" else "",
    ]


def _kind(mode: int) -> str:
    if stat.S_ISREG(mode):
        return "executable" if mode & stat.S_IXUSR else "file"
    return "link" if stat.S_ISLNK(mode) else "folder" if stat.S_ISDIR(mode) else "special"
