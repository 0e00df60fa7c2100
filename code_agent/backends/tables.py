"""StateBackend and PersistentBackend: files as the rows of one SQLite table, in memory or in a file."""

import errno
import io
import os
import sqlite3
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from code_agent.backends.protocol import FileInfo, Kind
from code_agent.errors import ConfigError

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"cdaf")
_BUSY_S = 30.0
_MAX_NAME = 255
"""In bytes, as on a disk, where a patch must be able to put the file."""
_TABLE = """CREATE TABLE files (
    path TEXT PRIMARY KEY, kind TEXT NOT NULL, modified REAL NOT NULL, version TEXT NOT NULL,
    data BLOB NOT NULL)"""
_INFO = "SELECT path, kind, length(data), modified, version, CASE kind WHEN 'link' THEN data END FROM files"
# "0" is the character after "/".
_BELOW = "WHERE path > :folder || '/' AND path < :folder || '0'"


class _Table(ABC):
    """A folder exists for as long as it holds a file. The caller may leave out a path's first slash."""

    @abstractmethod
    def _transaction(self, *, writes: bool = False) -> AbstractContextManager[sqlite3.Connection]: ...

    @property
    def files(self) -> dict[str, bytes]:
        """A copy of every file, by its path without the first slash."""
        with self._transaction() as db:
            return {path[1:]: data for path, data in db.execute("SELECT path, data FROM files ORDER BY path")}

    def read(self, path: str) -> bytes:
        """A file's content."""
        with self._transaction() as db:
            if (info := _existing(db, path)).kind == "link":
                raise OSError(errno.ELOOP, "A symbolic link is not followed here", path)
            return bytes(db.execute("SELECT data FROM files WHERE path = ?", [info.path]).fetchone()[0])

    def stat(self, path: str) -> FileInfo | None:
        with self._transaction() as db:
            return _find(db, _key(path))

    def entries(self, folder: str) -> Mapping[str, Kind]:
        with self._transaction() as db:
            if (info := _find(db, key := _key(folder))) is None or info.kind != "folder":
                raise _error(errno.ENOTDIR if info else errno.ENOENT, folder)
            rows = db.execute(f"SELECT path, kind FROM files {_BELOW}", {"folder": key}).fetchall()
        split = ((path[len(key) + 1 :].partition("/"), kind) for path, kind in rows)
        return {name: "folder" if slash else kind for (name, slash, _), kind in split}

    def walk(self, folder: str) -> Iterable[FileInfo]:
        with self._transaction() as db:
            return [_info(row) for row in db.execute(f"{_INFO} {_BELOW}", {"folder": _key(folder)})]

    def open(self, path: str) -> BinaryIO:
        return io.BytesIO(self.read(path))

    def write(self, path: str, data: bytes | str, kind: Kind | None = None) -> None:
        key, content = _key(path), data.encode() if isinstance(data, str) else memoryview(data)
        with self._transaction(writes=True) as db:
            if (old := _find(db, key)) and old.kind == "folder":
                raise _error(errno.EISDIR, path)
            if old and old.kind == "link" and not kind:
                raise OSError(errno.ELOOP, "A symbolic link is not followed here", path)
            for parent in () if old else PurePosixPath(key).parents:
                if db.execute("SELECT 1 FROM files WHERE path = ?", [str(parent)]).fetchone():
                    raise _error(errno.ENOTDIR, path)
            row = key, kind or (old.kind if old else "file"), time.time(), os.urandom(8).hex(), content
            db.execute("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?, ?)", row)

    def delete(self, path: str) -> None:
        with self._transaction(writes=True) as db:
            db.execute("DELETE FROM files WHERE path = ?", [_existing(db, path).path])


class StateBackend(_Table):
    """Files in memory, for as long as this object lives. `files` seeds it, with text or bytes by path."""

    def __init__(self, files: Mapping[str, str | bytes] | None = None) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._db.close)
        self._db.execute(_TABLE)
        self._lock = threading.Lock()
        if not isinstance(files, Mapping | None):
            raise ConfigError('StateBackend takes a mapping of paths to contents, such as {"a.py": "x = 1"}.')
        for path, data in (files or {}).items():
            try:
                self.write(os.fspath(path), data)
            except (OSError, TypeError, ValueError) as error:
                raise ConfigError(f"Cannot put {path!r} in a StateBackend: {error}.") from error

    @contextmanager
    def _transaction(self, *, writes: bool = False) -> Iterator[sqlite3.Connection]:
        with self._lock, self._db:
            yield self._db


class PersistentBackend(_Table):
    """Files in an SQLite file that only its owner can read. It is made at the first use.

    No connection stays open, so there is nothing to close, and several processes can share the file.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ConfigError('PersistentBackend needs the path of its file, such as "files.db".')
        self.path = Path(os.path.realpath(os.path.expanduser(path)))

    @contextmanager
    def _transaction(self, *, writes: bool = False) -> Iterator[sqlite3.Connection]:
        if not self.path.exists():
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                self.path.touch(mode=0o600, exist_ok=False)
        try:
            address = f"{self.path.as_uri()}?mode=rw"
            with closing(sqlite3.connect(address, _BUSY_S, isolation_level=None, uri=True)) as db, db:
                db.execute("PRAGMA journal_mode = TRUNCATE")  # a deleted one loses its mask in the sandbox
                db.execute("BEGIN IMMEDIATE" if writes or not self.path.stat().st_size else "BEGIN")
                self._set_up(db)
                yield db
        except sqlite3.Error as error:
            raise OSError(
                f"Cannot use {self.path} as a backend: {error}. Check that it is a PersistentBackend's file, "
                "that you may write there and that its disk has room."
            ) from error

    def _set_up(self, db: sqlite3.Connection) -> None:
        [owner], [version] = (db.execute(f"PRAGMA {name}").fetchone() for name in _MARKS)
        if owner == _APPLICATION_ID:
            if version != VERSION:
                raise OSError(f"{self.path} has format {version}, not {VERSION}; upgrade code-agent-sdk.")
        elif owner or version or db.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise OSError(f"{self.path} is another program's database; give the backend a file of its own.")
        else:
            self.path.chmod(0o600)  # the caller may have made it, empty
            db.execute(_TABLE)
            for name, value in _MARKS.items():
                db.execute(f"PRAGMA {name} = {value}")


_MARKS = {"application_id": _APPLICATION_ID, "user_version": VERSION}


def _key(path: str) -> str:
    """With a first slash and no last one, so the root's is empty."""
    names = [name for name in path.split("/") if name not in ("", ".")]
    if ".." in names:
        raise OSError(errno.EINVAL, "The path leads outside the backend's root", path)
    if "\0" in path:
        raise _error(errno.EINVAL, path)
    if any(len(name.encode()) > _MAX_NAME for name in names):
        raise _error(errno.ENAMETOOLONG, path)
    return "".join(f"/{name}" for name in names)


def _find(db: sqlite3.Connection, key: str) -> FileInfo | None:
    if row := db.execute(f"{_INFO} WHERE path = ?", [key]).fetchone():
        return _info(row)
    if not key or db.execute(f"SELECT 1 FROM files {_BELOW} LIMIT 1", {"folder": key}).fetchone():
        return FileInfo(key or "/", "folder")
    return None


def _existing(db: sqlite3.Connection, path: str) -> FileInfo:
    if (info := _find(db, _key(path))) is None or info.kind == "folder":
        raise _error(errno.EISDIR if info else errno.ENOENT, path)
    return info


def _info(row: Any) -> FileInfo:
    path, kind, size, modified, version, target = row
    return FileInfo(path, kind, size, modified, version, os.fsdecode(target or b""))


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
