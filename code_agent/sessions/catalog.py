"""`agent.sessions`: everything that can be done with stored sessions."""

import asyncio
import builtins
import os
import time
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import ExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from weakref import WeakValueDictionary

from code_agent.errors import ConfigError
from code_agent.loops import on_loop
from code_agent.sessions.claims import Claim
from code_agent.sessions.history import (
    IN_BACKEND,
    ISOLATED,
    inherited,
    interrupted,
    paths,
    unapplied,
    undoable,
)
from code_agent.sessions.journal import Journal
from code_agent.sessions.recorder import Recorder
from code_agent.sessions.records import Message, Session, encodable
from code_agent.sessions.sqlite import SQLiteStore
from code_agent.sessions.store import Saved, Store
from code_agent.sessions.worker import Worker
from code_agent.workspace.turns import Turn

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
        if id is not None and repo_path is None:
            session, history = await self._load(id)
            repo_path = next((patch.repo_path for patch in reversed(undoable(history))), session.repo_path)
        folder = _real(repo_path or ".")
        # In turn, or a task that is running there would report the undoing as its own change.
        turn = Turn([folder])
        try:
            await turn.wait()
            id = await self._last_to_change(folder) if id is None else id
        except BaseException:
            turn.release()
            raise
        # Once files move, the undo must be recorded, whatever becomes of the caller.
        work = asyncio.create_task(self._undo(id, folder))
        work.add_done_callback(lambda _: turn.release())
        return await asyncio.shield(work)

    async def apply(self, id: str) -> builtins.list[str]:
        """Bring the session's latest isolated change to the folder that it was made for.

        Gives its paths, or none if there is none or it is applied. Raises ConflictError.
        """
        from code_agent.workspace.undo import apply

        async def work() -> builtins.list[str]:
            async with self._resumed(id) as recorder:
                for patch in [each for each in unapplied(recorder.history) if each.task_id == task_id]:
                    await apply(folder, patch.patch or b"")
                    recorder.applied(patch, folder)
                    return await Worker().run(paths, patch.patch)
            return []

        session, history = await self._load(id)
        # Never an earlier one, or applying twice would bring an attempt that was passed over.
        if not (made := [each for each in history if each.role == "patch" and each.name == ISOLATED]):
            return []
        task_id = made[-1].task_id
        turn = Turn([folder := Path(made[-1].text or session.repo_path)])
        try:
            await turn.wait()
        except BaseException:
            turn.release()
            raise
        moving = asyncio.create_task(work())
        moving.add_done_callback(lambda _: turn.release())
        return await asyncio.shield(moving)

    async def note_apply(self, id: str, task_id: str, repo_path: Path) -> None:
        """Record that an isolated task's patch was applied by other means."""

        async def note(recorder: Recorder) -> None:
            for patch in [patch for patch in unapplied(recorder.history) if patch.task_id == task_id]:
                recorder.applied(patch, repo_path)
            await recorder.flush()

        await self._note(id, note)

    async def note_undo(self, id: str, task_id: str) -> None:
        """Record that a task's patch was taken back by other means. A session that is gone needs no note."""

        async def note(recorder: Recorder) -> None:
            for patch in [patch for patch in undoable(recorder.history) if patch.task_id == task_id]:
                recorder.undone(patch, await Worker().run(paths, patch.patch))
            await recorder.flush()

        await self._note(id, note)

    async def _note(self, id: str, note: Callable[[Recorder], Coroutine[None, None, None]]) -> None:
        if (recorder := self._open.get(id)) and not recorder.closed:
            await on_loop(recorder.loop, note(recorder))
        elif self.store is not None and await self.store.get(id):
            async with self._resumed(id) as recorder:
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

    @asynccontextmanager
    async def _resumed(self, id: str) -> AsyncIterator[Recorder]:
        async with aclosing(await self._resume(id, None)) as recorder:
            yield recorder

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
        await Worker().run(Journal(claim).copy, source, history)
        return replace(parent, id=id, label=None, parent_id=parent_id, created=now, updated=now), history

    async def _last_to_change(self, folder: Path) -> str | None:
        latest, when = None, 0.0
        for session in [] if self.store is None else await self.store.patched(folder):
            if session.updated < when:
                break
            saved = await self._store_of(session.id).load(session.id)
            if saved and (patch := _latest_patch(saved[1], folder)) and patch.time > when:
                latest, when = session.id, patch.time
        return latest

    async def _undo(self, id: str | None, folder: Path) -> builtins.list[str]:
        from code_agent.workspace.undo import undo

        if id is None:
            return []
        async with self._resumed(id) as recorder:
            if (patch := _latest_patch(recorder.history, folder)) is None:
                return []
            if patch.name == IN_BACKEND:
                raise ConfigError(
                    f"Nothing was undone: the latest task of the session {id} changed files in a backend, "
                    "which a session cannot reach. Call undo() on that task's result."
                )
            await undo(folder, patch.patch or b"")
            recorder.undone(patch, changed := await Worker().run(paths, patch.patch))
            return changed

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
        raise ConfigError(f"The session {id!r} is in use; wait for its task to end, or fork it.")
    held.callback(claim.release)
    return claim


def _latest_patch(history: list[Message], folder: Path) -> Message | None:
    return next((patch for patch in reversed(undoable(history)) if patch.repo_path == folder), None)


async def _remove(store: Store, id: str, claim: Claim) -> None:
    # The journal first: one that outlived its session could never be found again.
    try:
        await Worker().run(Journal(claim).remove)
    except OSError as error:
        raise ConfigError(f"Cannot delete the session {id!r}: {error}. Check the folder.") from error
    await store.delete(id)
