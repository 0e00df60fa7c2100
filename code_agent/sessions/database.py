"""The sessions' SQLite file: its tables and its queries. Everything here blocks."""

import json
import os
import sqlite3
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from code_agent._system.database import Format, Malformed
from code_agent.images import Image
from code_agent.sessions.records import MALFORMED, VERSION, Message, Session
from code_agent.sessions.store import Saved

_APPLICATION_ID = int.from_bytes(b"cdag")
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
            raise Malformed(f"message {len(messages)} of the session {id!r}: {error}") from error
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
