"""`agent.sessions`: everything that can be done with stored sessions."""

import builtins
import os
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, aclosing
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from code_agent._system.loops import on_loop
from code_agent._system.serial_thread import SerialThread
from code_agent.errors import ConfigError, Setting
from code_agent.sessions.claims import Claim
from code_agent.sessions.history import (
    inherited,
    interrupted,
)
from code_agent.sessions.journal import Journal
from code_agent.sessions.recorder import Recorder
from code_agent.sessions.records import Message, Session, encodable
from code_agent.sessions.sqlite import SQLiteStore
from code_agent.sessions.store import Saved, Store

if TYPE_CHECKING:
    from code_agent.sessions.changes import StoredChanges

MAX_ID_LENGTH = 200

Folder = str | os.PathLike[str]


class Sessions:
    """The sessions of one store. With None for a store there are none."""

    def __init__(self, store: Store | None) -> None:
        self.store = store
        self._open: WeakValueDictionary[str, Recorder] = WeakValueDictionary()

    async def list(self, repo_path: Folder | None = None, limit: int | None = None) -> list[Session]:
        """The sessions, of one folder or of all, the most recently used first."""
        if limit is not None and not (type(limit) is int and limit >= 0):
            raise ConfigError(f"limit is {limit!r}; give a whole number, 0 or more.")
        if self.store is None:
            return []
        return await self.store.recent(None if repo_path is None else _real(repo_path), limit)

    async def get(self, id: str) -> Session:
        if session := await self._store_of(id).get(id):
            return session
        raise _unknown(id)

    async def messages(self, id: str) -> builtins.list[Message]:
        """The transcript. Unless the session is in use, every call in it has a result."""
        _, history = await self._load(id)
        missing = interrupted(history)
        if missing and Claim.on(self._store_of(id), id).is_free():
            _, history = await self._load(id)  # its task may have ended just now
            return history + interrupted(history)
        return history

    async def branch(self, id: str, label: str | None = None, new_id: str | None = None) -> Session:
        """Copy a session as it is now, even one in use. The two then go their own ways."""
        if not isinstance(label, str | None):
            raise ConfigError(f"The label is {label!r}; give text.")
        store = self._store_of(id)
        with ExitStack() as held:
            new_id, claim = await self._claim_new(store, new_id, held)
            session, history = await self._fork(id, new_id, claim)
            session = replace(session, label=label and encodable(label))
            await store.save(session, history)
            return session

    async def delete(self, id: str) -> None:
        """Remove a session with the vendor's files for it. Its branches stay."""
        store = self._store_of(id)
        with ExitStack() as held:
            claim = _claim(store, id, held)
            await self.get(id)
            await _remove(store, id, claim)

    async def prune(self, older_than: timedelta | float) -> builtins.list[str]:
        """Delete the sessions that were last used longer ago than this (or seconds), and give their ids."""
        seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and seconds >= 0):
            raise ConfigError(f"older_than is {older_than!r}; give a timedelta or seconds, 0 or more.")
        cutoff, deleted = time.time() - seconds, []
        for id in [session.id for session in await self.list() if session.updated < cutoff]:
            store = self._store_of(id)
            if (claim := Claim.on(store, id)).take():
                try:
                    if (session := await store.get(id)) and session.updated < cutoff:
                        await _remove(store, id, claim)
                        deleted.append(id)
                finally:
                    claim.release()
        return deleted

    async def undo(self, id: str | None = None, repo_path: Folder | None = None) -> builtins.list[str]:
        """Take back the latest change not yet undone, of a session or else of a folder (the current one).

        Gives its paths, or none if no change is left. Raises ConflictError rather than overwrite later edits.
        """
        return await self._changes().undo(id, None if repo_path is None else _real(repo_path))

    async def redo(self, id: str | None = None, repo_path: Folder | None = None) -> builtins.list[str]:
        """Take back the latest undo, of a session or else of a folder. It answers as `undo` does."""
        return await self._changes().redo(id, None if repo_path is None else _real(repo_path))

    async def apply(self, id: str) -> builtins.list[str]:
        """Bring the session's latest isolated change to the folder that it was made for.

        Gives its paths, or none if there is none or it is applied. Raises ConflictError.
        """
        return await self._changes().apply(id)

    def _changes(self) -> "StoredChanges":
        from code_agent.sessions.changes import StoredChanges

        return StoredChanges(self.store, self._load, self._write)

    async def _write(self, id: str, write: Callable[[Recorder], None]) -> None:
        """Add to a session, even one that is open in this process. One that is gone needs nothing."""

        async def note(recorder: Recorder) -> None:
            write(recorder)
            await recorder.flush()

        if (recorder := self._open.get(id)) and not recorder.closed:
            await on_loop(recorder.loop, note(recorder))
        elif self.store is not None and await self.store.get(id):
            async with aclosing(await self._resume(id, None)) as recorder:
                await note(recorder)

    async def open(
        self, *, resume: str | None, fork: bool, session_id: str | None, repo_path: Path
    ) -> Recorder:
        """Claim a session for a task or a conversation. A new one is stored with its first message."""
        if fork and resume is None:
            raise ConfigError("fork needs resume, the id of the session to branch from.")
        if resume is None or fork:
            recorder = await self._start(resume, session_id, _real(repo_path))
        elif session_id in (None, resume):
            recorder = await self._resume(resume, _real(repo_path))
        else:
            raise ConfigError("session_id names a new session; with resume, pass fork=True or leave it out.")
        self._open[recorder.session_id] = recorder
        return recorder

    def places(self) -> builtins.list[Path]:
        """Where the store is on disk, as far as it says."""
        folder = getattr(self.store, "folder", None)
        files = (
            [f"{self.store.path}{end}" for end in ("", "-wal", "-shm")]
            if isinstance(self.store, SQLiteStore)
            else []
        )
        return [Path(place) for place in (*files, folder) if place]

    async def aclose(self) -> None:
        """Close the store's file now, if it has one. Any later use opens it again."""
        if isinstance(self.store, SQLiteStore):
            await self.store.aclose()

    async def _start(self, parent_id: str | None, id: str | None, folder: Path) -> Recorder:
        now = time.time()
        store = self.store if parent_id is None else self._store_of(parent_id)
        if store is None:
            return Recorder(Session(_new_id(id), None, None, "", "", folder, now, now), [])
        with ExitStack() as held:
            id, claim = await self._claim_new(store, id, held)
            saved: Saved = Session(id, None, None, "", "", folder, now, now), []
            session, history = saved if parent_id is None else await self._fork(parent_id, id, claim)
            held.pop_all()
            return Recorder(replace(session, repo_path=folder), history, store, claim)

    async def _resume(self, id: str, folder: Path | None) -> Recorder:
        store = self._store_of(id)
        with ExitStack() as held:
            claim = _claim(store, id, held)
            session, history = await self._load(id)
            session = replace(session, repo_path=folder or session.repo_path)
            held.pop_all()
            return Recorder(session, history + interrupted(history), store, claim, stored=True)

    async def _claim_new(self, store: Store, chosen: str | None, held: ExitStack) -> tuple[str, Claim]:
        claim = Claim.on(store, id := _new_id(chosen))
        held.callback(claim.release)
        # Asking SQLite costs little, and refuses a damaged or newer file before any work.
        ask = chosen is not None or isinstance(store, SQLiteStore)
        if not claim.take() or (ask and await store.get(id)):
            raise ConfigError(f"The session {id!r} exists already; resume it, or choose another id.")
        return id, claim

    async def _fork(self, parent_id: str, id: str, claim: Claim) -> Saved:
        parent, history = await self._load(parent_id)
        history, now = inherited(history), time.time()
        source = Journal(Claim.on(self._store_of(parent_id), parent_id))
        await SerialThread().run(Journal(claim).copy, source, history)
        return replace(parent, id=id, label=None, parent_id=parent_id, created=now, updated=now), history

    async def _load(self, id: str) -> Saved:
        if saved := await self._store_of(id).load(id):
            return saved
        raise _unknown(id)

    def _store_of(self, id: str) -> Store:
        if self.store is None:
            raise ConfigError(f"There is no session {id!r}: with store=None nothing is kept. Give a store.")
        if not _is_usable(id):
            raise _unknown(id)
        return self.store


def _real(folder: Folder) -> Path:
    return Path(os.path.realpath(os.path.expanduser(folder)))


def _is_usable(id: object) -> bool:
    return isinstance(id, str) and len(id) <= MAX_ID_LENGTH and id.isprintable() and bool(id.strip())


def _new_id(chosen: str | None) -> str:
    if chosen is None:
        return str(uuid.uuid4())
    if not _is_usable(chosen):
        raise ConfigError(f"{chosen!r:.80} is no session id; use 1 to {MAX_ID_LENGTH} printable characters.")
    return chosen


def _unknown(id: str) -> ConfigError:
    return ConfigError(f"Unknown session {id!r:.220}; `sessions.list()` or `code-agent sessions` names them.")


def _claim(store: Store, id: str, held: ExitStack) -> Claim:
    if not (claim := Claim.on(store, id)).take():
        raise ConfigError(
            f"The session {id!r} is in use; wait for its task to end, or resume it with ",
            Setting("fork", True),
            ".",
        )
    held.callback(claim.release)
    return claim


def _forget(store: Store, id: str) -> None:
    from code_agent.sessions.changes import change_log

    change_log(store).forget(id)


async def _remove(store: Store, id: str, claim: Claim) -> None:
    # The files first: what outlived its session could never be found again.
    try:
        await SerialThread().run(Journal(claim).remove)
        await SerialThread().run(_forget, store, id)
    except OSError as error:
        raise ConfigError(f"Cannot delete the session {id!r}: {error}. Check the folder.") from error
    await store.delete(id)
