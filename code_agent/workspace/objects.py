"""Writes git's loose objects. Through git, the same would take five more processes for each diff."""

import hashlib
import os
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from code_agent.workspace.disk import mode_of, parents

_CHUNK = 1 << 20


class Entry(NamedTuple):
    """One version of a file."""

    mode: bytes
    oid: str
    """For a file that is too large to read, `?` and whatever tells this version from another."""

    @classmethod
    def unread(cls, status: os.stat_result) -> "Entry":
        return cls(mode_of(status), f"?{status.st_ino} {status.st_size} {status.st_mtime_ns}")

    @property
    def is_read(self) -> bool:
        return not self.oid.startswith("?")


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

    def size_of(self, *versions: Entry | None) -> int | None:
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
            # The snapshot is short-lived, so compressing it would not pay.
            deflate, view, draft = zlib.compressobj(0), memoryview(content), f"{self._folder}/draft"
            with open(draft, "wb") as file:
                file.write(deflate.compress(b"%s %d\0" % (kind, len(view))))
                for start in range(0, len(view), _CHUNK):
                    file.write(deflate.compress(view[start : start + _CHUNK]))
                file.write(deflate.flush())
            os.makedirs(f"{self._folder}/{oid[:2]}", exist_ok=True)
            os.rename(draft, self._path(oid))
        return oid

    def add_tree(self, files: Mapping[bytes, Entry | None]) -> str:
        # Keyed as git sorts a tree: a folder's name ends in a slash.
        rows: defaultdict[bytes, dict[bytes, Entry]] = defaultdict(dict)
        for path, entry in files.items():
            if entry:
                folder, _, name = path.rpartition(b"/")
                rows[folder][name] = entry
        for folder in sorted({parent for path in rows for parent in parents(path + b"/")}, reverse=True):
            parent, _, name = folder.rpartition(b"/")
            rows[parent][name + b"/"] = Entry(b"40000", self._add_rows(rows[folder]))
        return self._add_rows(rows[b""])

    def _add_rows(self, rows: Mapping[bytes, Entry]) -> str:
        content = b"".join(
            b"%s %s\0%s" % (rows[name].mode, name.rstrip(b"/"), bytes.fromhex(rows[name].oid))
            for name in sorted(rows)
        )
        return self.add(content, b"tree")
