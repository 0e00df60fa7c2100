"""Writes git's loose objects. Through git, the same would take five more processes for each diff."""

import hashlib
import os
import shutil
import struct
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from code_agent._workspace.disk import FOLDER, git_mode, parents

_CHUNK = 1 << 20


_STATUS = struct.Struct("<IQqqqII")


class Status(NamedTuple):
    """What `lstat` says. It is kept packed, as so many tuples would bring on full garbage collections."""

    mode: int
    inode: int
    size: int
    modified: int
    changed: int
    user: int
    group: int

    @classmethod
    def unpack(cls, packed: bytes) -> "Status":
        return cls._make(_STATUS.unpack(packed))

    def pack(self) -> bytes:
        return _STATUS.pack(*self)


def pack(it: os.stat_result) -> bytes:
    modified = it.st_mtime_ns if abs(it.st_mtime_ns) < 2**63 else 0  # `touch` can set any year
    return _STATUS.pack(it.st_mode, it.st_ino, it.st_size, modified, it.st_ctime_ns, it.st_uid, it.st_gid)


class FileVersion(NamedTuple):
    """One version of a file or a folder."""

    mode: bytes
    oid: str
    """For one that was not read, `?` and whatever tells this version from another."""
    status: bytes = b""
    """A packed `Status`, where that is known."""

    @classmethod
    def unread(cls, packed: bytes) -> "FileVersion":
        status = Status.unpack(packed)
        return cls(git_mode(status.mode), f"?{status.inode} {status.size} {status.modified}", packed)

    @property
    def identity(self) -> str | None:
        """What a file keeps when it is renamed."""
        return FileVersion.unread(self.status).oid if self.status else None

    @property
    def permissions(self) -> int | None:
        return Status.unpack(self.status).mode & 0o7777 if self.status else None

    @property
    def is_read(self) -> bool:
        return not self.oid.startswith("?")


Versions = dict[bytes, FileVersion | None]


def same_content(one: FileVersion | None, other: FileVersion | None) -> bool:
    """As git sees it."""
    return one[:2] == other[:2] if one and other else one is other


def same_file(one: FileVersion, other: FileVersion) -> bool:
    """Whether one is the other, perhaps under another name or with other permissions."""
    same = one.identity is not None and one.identity == other.identity
    return same and (one.oid == other.oid or not (one.is_read and other.is_read))


def algorithm_of(oid: str | None) -> str:
    return "sha256" if len(oid or "") == 64 else "sha1"


def object_id(algorithm: str, content: bytes | memoryview, kind: bytes = b"blob") -> str:
    digest = hashlib.new(algorithm, b"%s %d\0" % (kind, len(content)), usedforsecurity=False)
    digest.update(content)
    return digest.hexdigest()


class Objects:
    def __init__(self, folder: Path, algorithm: str) -> None:
        self._folder, self._algorithm = folder, algorithm

    def __contains__(self, oid: str) -> bool:
        return os.path.exists(self._path(oid))

    def size_of(self, *versions: FileVersion | None) -> int | None:
        """That of the largest, roughly, as nothing is compressed. None if one was never read."""
        present = [entry for entry in versions if entry]
        if all(entry.is_read for entry in present):
            return max(os.path.getsize(self._path(entry.oid)) for entry in present)
        return None

    def _path(self, oid: str) -> str:
        return f"{self._folder}/{oid[:2]}/{oid[2:]}"

    def add(self, content: bytes | memoryview, kind: bytes = b"blob") -> str:
        oid = object_id(self._algorithm, content, kind)
        if oid not in self:
            # Not compressed, since a call waits for this.
            deflate, view, draft = zlib.compressobj(0), memoryview(content), f"{self._folder}/draft"
            with open(draft, "wb") as file:
                file.write(deflate.compress(b"%s %d\0" % (kind, len(view))))
                for start in range(0, len(view), _CHUNK):
                    file.write(deflate.compress(view[start : start + _CHUNK]))
                file.write(deflate.flush())
            os.makedirs(f"{self._folder}/{oid[:2]}", exist_ok=True)
            os.rename(draft, self._path(oid))
        return oid

    def read(self, oid: str) -> bytes:
        with open(self._path(oid), "rb") as file:
            return zlib.decompress(file.read()).partition(b"\0")[2]

    def take(self, oid: str, source: "Objects") -> None:
        if oid not in self:
            os.makedirs(f"{self._folder}/{oid[:2]}", exist_ok=True)
            shutil.copyfile(source._path(oid), draft := f"{self._folder}/draft")
            os.rename(draft, self._path(oid))

    def remove(self, oid: str) -> None:
        os.unlink(self._path(oid))

    def add_tree(self, files: Mapping[bytes, FileVersion | None]) -> str:
        # Keyed as git sorts a tree: a folder's name ends in a slash.
        rows: defaultdict[bytes, dict[bytes, FileVersion]] = defaultdict(dict)
        for path, entry in files.items():
            if entry:
                folder, _, name = path.rpartition(b"/")
                rows[folder][name] = entry
        for folder in sorted({parent for path in rows for parent in parents(path + b"/")}, reverse=True):
            parent, _, name = folder.rpartition(b"/")
            rows[parent][name + b"/"] = FileVersion(FOLDER, self._add_rows(rows[folder]))
        return self._add_rows(rows[b""])

    def _add_rows(self, rows: Mapping[bytes, FileVersion]) -> str:
        content = b"".join(
            b"%s %s\0%s" % (rows[name].mode, name.rstrip(b"/"), bytes.fromhex(rows[name].oid))
            for name in sorted(rows)
        )
        return self.add(content, b"tree")
