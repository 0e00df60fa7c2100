"""The SQLite file: its tables and its queries. Everything here blocks."""

import json
import os
import sqlite3
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from code_agent.errors import ConfigError
from code_agent.images import Image
from code_agent.sessions.records import MALFORMED, VERSION, Message, Session
from code_agent.sessions.store import Saved

_APPLICATION_ID = int.from_bytes(b"cdag")
_BUSY_S = 30.0
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_COLUMNS = "id, label, parent_id, title, adapter, repo_path, created, updated"
_SCHEMA = (
    """CREATE TABLE sessions (
        id TEXT PRIMARY KEY, label TEXT, parent_id TEXT, title TEXT NOT NULL, adapter TEXT NOT NULL,
        repo_path BLOB NOT NULL, created REAL NOT NULL, updated REAL NOT NULL)""",
    "CREATE INDEX sessions_by_time ON sessions (updated)",
    "CREATE INDEX sessions_by_folder ON sessions (repo_path, updated)",
    """CREATE TABLE messages (
        session_id TEXT NOT NULL, position INTEGER NOT NULL, patched BLOB, json TEXT NOT NULL,
        text BLOB NOT NULL, patch BLOB, PRIMARY KEY (session_id, position))""",
    """CREATE TABLE images (
        session_id TEXT NOT NULL, position INTEGER NOT NULL, number INTEGER NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (session_id, position, number))""",
    "CREATE INDEX patches_by_folder ON messages (patched, session_id) WHERE patched IS NOT NULL",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)


class Format(NamedTuple):
    """One kind of file. Of its queries, "save" may make the file, and those in `writes` may change it."""

    noun: str
    application_id: int
    version: int
    schema: Sequence[str]
    queries: Mapping[str, Callable[..., Any]]
    writes: Sequence[str]


class Database:
    """Connects on demand. Only a save, or `keep`, makes the file."""

    def __init__(self, path: Path, format: Format) -> None:
        self._path, self._format = path, format
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._keeper: sqlite3.Connection | None = None

    def ask(self, query: str, arguments: tuple[Any, ...]) -> Any:
        """Run one of the format's queries as a transaction. None if there is no store yet."""
        deadline = time.monotonic() + _BUSY_S
        while True:
            try:
                return self._transact(query, arguments)
            except (sqlite3.Error, OSError) as error:
                self.close()
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                # SQLite does not wait by itself when several processes switch a file to WAL at once.
                if code == sqlite3.SQLITE_BUSY and time.monotonic() < deadline:
                    time.sleep(0.005)
                elif code in _DAMAGE or isinstance(error, _Malformed):
                    raise self._refusal(f"is damaged ({error}). Restore it, or move it away") from error
                else:
                    raise ConfigError(
                        f"Cannot use the {self._format.noun} {self._path}: {error}. Check that its disk has "
                        "room, that you may write there, and that no other program has it locked."
                    ) from error
            except ConfigError:
                self.close()
                raise

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def keep(self) -> None:
        """Make the file, and keep its side files, which SQLite deletes if a writer is the last to close."""
        self.ask("make", ())
        if self._keeper is None:
            self._keeper = self._connect("ro")
            with suppress(sqlite3.Error):
                self._keeper.execute("PRAGMA user_version").fetchall()

    def stop_keeping(self) -> None:
        keeper, self._keeper = self._keeper, None
        if keeper:
            keeper.close()

    def _transact(self, query: str, arguments: tuple[Any, ...]) -> Any:
        status = self._status()
        if status is None or status.st_ino != self._inode:
            self.close()  # or writes would go on into a file that was deleted
        db = self._connection or self._open(create=query in ("save", "make"))
        if db is None:
            return None
        with db:
            db.execute("BEGIN IMMEDIATE" if query in self._format.writes else "BEGIN")
            self._is_set_up(db)  # a newer version may have taken the file over meanwhile
            return self._format.queries[query](db, *arguments)

    def _open(self, *, create: bool) -> sqlite3.Connection | None:
        if self._status() is None:
            if not create:
                return None
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                self._path.touch(mode=0o600, exist_ok=False)
        # Closing a writable connection would move a log into a file that may not be ours to change.
        with closing(self._connect("ro" if os.path.exists(f"{self._path}-wal") else "rw")) as probe:
            set_up = self._is_set_up(probe)
        if not (set_up or create):
            return None
        db = self._connection = self._connect("rw")
        self._inode = self._path.stat().st_ino
        if not set_up:
            self._path.chmod(0o600)
            db.execute("PRAGMA auto_vacuum = FULL")
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA secure_delete = ON")
        db.execute("PRAGMA journal_mode = WAL")
        if not set_up:
            with db:
                db.execute("BEGIN IMMEDIATE")
                for statement in () if self._is_set_up(db) else self._format.schema:
                    db.execute(statement)
        return db

    def _connect(self, mode: str) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode={mode}"
        return sqlite3.connect(uri, uri=True, timeout=1.0, isolation_level=None, check_same_thread=False)

    def _status(self) -> os.stat_result | None:
        try:
            return self._path.stat()
        except FileNotFoundError:
            return None

    def _is_set_up(self, db: sqlite3.Connection) -> bool:
        """False for a blank file. Raises for one that is not ours."""
        found = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        application, version, _ = found
        if not any(found) and self._path.stat().st_size != 1:  # SQLite takes any single byte for blank
            return False
        if application != self._format.application_id:
            raise self._refusal("is not one of ours. Choose another path, or move it away")
        if version > (known := self._format.version):
            raise self._refusal(
                f"is from a newer version of code-agent-sdk (format {version}; this one reads {known}). "
                "Upgrade, or choose another store"
            )
        return True

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(f"The {self._format.noun} {self._path} {reason}; it was left as it is.")


class _Malformed(sqlite3.DatabaseError):
    """Damage that SQLite itself cannot see."""


def _save(db: sqlite3.Connection, session: Session, messages: Sequence[Message]) -> None:
    row = session.to_json() | {"repo_path": os.fsencode(session.repo_path)}
    db.execute(f"REPLACE INTO sessions ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)", tuple(row.values()))
    (last,) = db.execute("SELECT max(position) FROM messages WHERE session_id = ?", (session.id,)).fetchone()
    for position in range(0 if last is None else last + 1, len(messages)):
        _append(db, session.id, position, messages[position])


def _append(db: sqlite3.Connection, id: str, position: int, message: Message) -> None:
    # What can be large stays out of the JSON, whose encoder keeps the GIL and so would stall the event loop.
    rest = replace(message, text="", patch=None, images=()).to_json()
    if message.images:
        rest["images"] = len(message.images)
    patched = os.fsencode(message.repo_path) if message.patch is not None and message.repo_path else None
    text = message.text.encode(errors="surrogatepass")
    db.execute(
        "INSERT INTO messages VALUES (?, ?, ?, ?, ?, ?)",
        (id, position, patched, json.dumps(rest, separators=(",", ":")), text, message.patch),
    )
    for number, image in enumerate(message.images):
        db.execute("INSERT INTO images VALUES (?, ?, ?, ?)", (id, position, number, image.data))


def _load(db: sqlite3.Connection, id: str) -> Saved | None:
    if (session := _get(db, id)) is None:
        return None
    messages: list[Message] = []
    rows = db.execute(
        "SELECT position, CAST(json AS BLOB), text, patch FROM messages WHERE session_id = ? "
        "ORDER BY position",
        (id,),
    )
    for position, rest, text, patch in rows:
        try:
            if position != len(messages):
                raise ValueError("it is missing")
            data = json.loads(rest)
            images = _images(db, id, position, data.pop("images")) if "images" in data else ()
            data["text"] = text.decode(errors="surrogatepass")
            message = Message.from_json(data)
        except MALFORMED as error:
            raise _Malformed(f"message {len(messages)} of the session {id!r}: {error}") from error
        messages.append(
            replace(message, patch=patch, images=images) if images or patch is not None else message
        )
    return session, messages


def _images(db: sqlite3.Connection, id: str, position: int, count: int) -> tuple[Image, ...]:
    query = "SELECT data FROM images WHERE session_id = ? AND position = ? ORDER BY number"
    images = tuple(Image(data) for (data,) in db.execute(query, (id, position)))
    if len(images) != count:
        raise ValueError("an image is missing")
    return images


def _get(db: sqlite3.Connection, id: str) -> Session | None:
    return next(iter(_sessions(db, "id = ?", id)), None)


def _recent(db: sqlite3.Connection, repo_path: Path | None, limit: int | None) -> list[Session]:
    if repo_path is None:
        return _sessions(db, "1", limit=limit)
    return _sessions(db, "repo_path = ?", os.fsencode(repo_path), limit=limit)


def _patched(db: sqlite3.Connection, repo_path: Path) -> list[Session]:
    return _sessions(db, "id IN (SELECT session_id FROM messages WHERE patched = ?)", os.fsencode(repo_path))


def _delete(db: sqlite3.Connection, id: str) -> None:
    db.execute("DELETE FROM images WHERE session_id = ?", (id,))
    db.execute("DELETE FROM messages WHERE session_id = ?", (id,))
    db.execute("DELETE FROM sessions WHERE id = ?", (id,))


def _sessions(db: sqlite3.Connection, where: str, *values: Any, limit: int | None = None) -> list[Session]:
    rows = db.execute(
        f"SELECT {_COLUMNS} FROM sessions WHERE {where} ORDER BY updated DESC LIMIT ?",
        (*values, -1 if limit is None else min(limit, sys.maxsize)),
    )
    folder = cache(lambda raw: Path(os.fsdecode(raw)))
    return [
        Session(id, label, parent_id, title, adapter, folder(raw), created, updated)
        for id, label, parent_id, title, adapter, raw, created, updated in rows
    ]


_QUERIES: dict[str, Any] = {
    "make": lambda db: None,
    "save": _save,
    "load": _load,
    "get": _get,
    "recent": _recent,
    "patched": _patched,
    "delete": _delete,
}
FORMAT = Format("session store", _APPLICATION_ID, VERSION, _SCHEMA, _QUERIES, ("save", "delete"))
