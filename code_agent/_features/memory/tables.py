"""The SQLite file of one repo's notes: its table and its queries. Everything here blocks."""

import sqlite3
import time
from collections.abc import Sequence
from itertools import zip_longest

from code_agent._features.memory.notes import TYPES, Note, NoteType, Organised, best, duplicates
from code_agent._system.database import Format

VERSION = 1
"""Of the stored format. If the table changes: raise it, add a fixture, keep reading the old."""

_APPLICATION_ID = int.from_bytes(b"cdam")
_SCHEMA = (
    """CREATE TABLE notes (
        id INTEGER PRIMARY KEY AUTOINCREMENT, type TEXT NOT NULL, text TEXT NOT NULL, saved REAL NOT NULL,
        stale INTEGER NOT NULL DEFAULT 0)""",
    "CREATE INDEX notes_by_time ON notes (stale, type, saved)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_AGEING = ("project", "reference")
"""Who the user is, and how they want the work done, does not go stale with time."""


def _save(db: sqlite3.Connection, type: NoteType, text: str) -> Note:
    saved = time.time()
    id = db.execute("INSERT INTO notes (type, text, saved) VALUES (?, ?, ?)", (type, text, saved)).lastrowid
    assert id
    return Note(id, type, text, saved)


def _list(
    db: sqlite3.Connection, type: NoteType | None = None, stale: bool = False, limit: int = -1
) -> list[Note]:
    rows = db.execute(
        f"SELECT id, type, text, saved FROM notes WHERE stale = ? AND {'type = ?' if type else '? IS NULL'} "
        "ORDER BY saved DESC, id DESC LIMIT ?",
        (stale, type, limit),
    )
    return [Note(*row) for row in rows]


def _search(db: sqlite3.Connection, query: str, type: NoteType | None, limit: int) -> list[Note]:
    return best(_list(db, type), query, limit)


def _latest(db: sqlite3.Connection, each: int) -> tuple[list[Note], int]:
    """The newest notes of every type in turn, so that no type crowds out another, and the count of all."""
    rounds = zip_longest(*(_list(db, type, limit=each) for type in TYPES))
    (count,) = db.execute("SELECT count(*) FROM notes WHERE stale = 0").fetchone()
    return [note for notes in rounds for note in notes if note], count


def _forget(db: sqlite3.Connection, ids: Sequence[int]) -> list[Note]:
    """The notes that exist. They are deleted only if all do."""
    query = "SELECT id, type, text, saved FROM notes WHERE id = ?"
    found = [Note(*row) for id in ids if 0 < id < 2**63 for row in db.execute(query, (id,))]
    if len(found) == len(ids):
        db.executemany("DELETE FROM notes WHERE id = ?", [(id,) for id in ids])
    return found


def _organise(db: sqlite3.Connection, before: float) -> Organised:
    merged = list(duplicates(_list(db)))
    db.executemany("DELETE FROM notes WHERE id = ?", [(gone.id,) for gone, _ in merged])
    stale = [note for note in _list(db) if note.type in _AGEING and note.saved < before]
    db.executemany("UPDATE notes SET stale = 1 WHERE id = ?", [(note.id,) for note in stale])
    return Organised(merged, stale)


FORMAT = Format(
    "memory file",
    _APPLICATION_ID,
    VERSION,
    _SCHEMA,
    {
        "save": _save,
        "list": _list,
        "search": _search,
        "latest": _latest,
        "forget": _forget,
        "organise": _organise,
    },
    ("save", "forget", "organise"),
)
