"""One SQLite file of a known format. Everything here blocks."""

import os
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from code_agent.errors import ConfigError

_BUSY_S = 30.0
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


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
                elif code in _DAMAGE or isinstance(error, Malformed):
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


class Malformed(sqlite3.DatabaseError):
    """Damage that SQLite itself cannot see."""
