"""Finds the change that an undo, a redo or an apply means, moves it, and notes that in its session."""

import asyncio
import logging
import os
import secrets
import shutil
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from code_agent import processes
from code_agent._system.programs import state_folder
from code_agent._workspace import delivery
from code_agent._workspace.delivery import Stored
from code_agent._workspace.folder_lock import FolderLock
from code_agent._workspace.record import ChangeLog, Record, key
from code_agent._workspace.rewind import Verb
from code_agent.errors import CodeAgentError, ConfigError
from code_agent.sessions.history import IN_BACKEND, ISOLATED, unapplied, undoable
from code_agent.sessions.recorder import Recorder
from code_agent.sessions.records import Message
from code_agent.sessions.store import MemoryStore, Saved, Store

_in_memory: "weakref.WeakKeyDictionary[MemoryStore, ChangeLog]" = weakref.WeakKeyDictionary()


def change_log(store: Store | None) -> ChangeLog:
    """Where a store's undo records are. With no store on disk, they last as long as what holds them."""
    if isinstance(store, MemoryStore):
        return _in_memory.get(store) or _in_memory.setdefault(store, change_log(None))
    if store is not None:
        return ChangeLog(Path(getattr(store, "folder", None) or state_folder(), "changes"))
    log = ChangeLog(processes.temp_root() / f"changes-{secrets.token_hex(8)}")
    weakref.finalize(log, _discard, log.folder, os.getpid()).atexit = False
    return log


def _discard(folder: Path, owner: int) -> None:
    if owner == os.getpid():
        shutil.rmtree(folder, ignore_errors=True)


class StoredChanges:
    """Records give the order. A patch has none if it is from another machine or an older release."""

    def __init__(
        self,
        store: Store | None,
        load: Callable[[str], Awaitable[Saved]],
        write: Callable[[str, Callable[[Recorder], None]], Awaitable[None]],
    ) -> None:
        self._store, self._load, self._write, self._log = store, load, write, change_log(store)

    async def undo(self, id: str | None, folder: Path | None) -> list[str]:
        root = await self._folder(id, folder, undone=False)

        async def work() -> list[str]:
            records = await asyncio.to_thread(self._log.records, root)
            record = await asyncio.to_thread(_latest, records, id, undone=False)
            content = await asyncio.to_thread(record.read) if record else None
            patch = await self._unrecorded(content.session_id if content else id, root, records, record)
            if patch:
                change = _stored(*patch)
                _require_reachable(change, patch[1].name == IN_BACKEND)
                paths = await delivery.take_back(self._log, root, change)
            elif record and content:
                change = Stored(content.session_id, content.task_id)
                _require_reachable(change, record.state == "backend")
                paths = await _replay(root, record, "undo")
            else:
                return []
            await self.note(change, root, paths, "undo")
            return paths

        # Under the lock, or a task that is running there would report the undoing as its own change.
        return await FolderLock([root]).do(work)

    async def redo(self, id: str | None, folder: Path | None) -> list[str]:
        root = await self._folder(id, folder, undone=True)

        async def work() -> list[str]:
            records = await asyncio.to_thread(self._log.records, root)
            if not (record := await asyncio.to_thread(_latest, records, id, undone=True)):
                return []
            content = await asyncio.to_thread(record.read)
            change = Stored(content.session_id, content.task_id)
            patches = (
                each for each in await self._history(change.session_id) if each.task_id == change.task_id
            )
            _require_reachable(
                change, any(each.role == "patch" and each.name == IN_BACKEND for each in patches), "redo"
            )
            paths = await _replay(root, record, "redo")
            await self.note(change, root, paths, "redo")
            return paths

        return await FolderLock([root]).do(work)

    async def apply(self, id: str) -> list[str]:
        session, history = await self._load(id)
        # Never an earlier one, or applying twice would bring an attempt that was passed over.
        if not (made := [each for each in history if each.role == "patch" and each.name == ISOLATED]):
            return []
        root, change = Path(made[-1].text or session.repo_path), _stored(id, made[-1])

        async def work() -> list[str]:
            if await self.is_applied(change, root, False):
                return []
            paths = await delivery.apply(self._log, root, change)
            await self.note(change, root, paths, "apply")
            return paths

        return await FolderLock([root]).do(work)

    async def is_applied(self, change: Stored, root: Path, otherwise: bool) -> bool:
        """Whether a change is in its folder, if its record or its session tells."""
        if record := await asyncio.to_thread(self._log.find, root, change.task_id):
            return record.state not in ("undone", "waiting")
        history = await self._history(change.session_id)
        if any(each.role == "patch" and each.task_id == change.task_id for each in history):
            return any(each.task_id == change.task_id for each in undoable(history))
        return otherwise

    async def note(
        self, change: Stored, root: Path, paths: Sequence[str], verb: Literal["undo", "redo", "apply"]
    ) -> None:
        def write(recorder: Recorder) -> None:
            if verb == "undo":
                recorder.undone(change.task_id, root, paths)
            elif verb == "redo":
                recorder.applied(change.task_id, root, paths)
            elif any(patch.task_id == change.task_id for patch in unapplied(recorder.history)):
                recorder.applied(change.task_id, root)

        try:
            await self._write(change.session_id, write)
        except CodeAgentError as error:  # the files have moved, so this is no failure
            logging.getLogger("code_agent").warning("The session does not show this: %s", error)

    async def _history(self, id: str) -> list[Message]:
        with suppress(CodeAgentError):  # no store, or the session is gone
            return (await self._load(id))[1]
        return []

    async def _folder(self, id: str | None, given: Path | None, *, undone: bool) -> Path:
        """For a session, its latest folder if anything can move there, or else an earlier one."""
        if id is None:
            return given or Path(os.path.realpath("."))
        session, history = await self._load(id)
        if given or _latest(await asyncio.to_thread(self._log.records, session.repo_path), id, undone=undone):
            return given or session.repo_path
        earlier = [each for each in history if each.role == "undo"] if undone else undoable(history)
        return next((each.repo_path for each in reversed(earlier) if each.repo_path), session.repo_path)

    async def _unrecorded(
        self, id: str | None, root: Path, records: list[Record], latest: Record | None
    ) -> tuple[str, Message] | None:
        """A patch with no record that follows `latest` in its session; with no `latest`, the newest one."""
        recorded = {record.task for record in records}

        def last(history: list[Message]) -> Message | None:
            if latest:
                own = [place for place, each in enumerate(history) if key(each.task_id) == latest.task]
                history = history[own[-1] :] if own else []
            patches = (each for each in reversed(undoable(history)) if each.repo_path == root)
            return next((each for each in patches if key(each.task_id) not in recorded), None)

        if id is not None:
            return (id, patch) if (patch := last(await self._history(id))) else None
        found = None
        for session in [] if self._store is None else await self._store.patched(root):
            if found and session.updated < found[1].time:
                break
            if (patch := last((await self._load(session.id))[1])) and not (
                found and patch.time <= found[1].time
            ):
                found = session.id, patch
        return found


async def _replay(root: Path, record: Record, verb: Verb) -> list[str]:
    """No paths would say that no change was left."""
    if paths := await delivery.replay(root, record, verb):
        return paths
    raise CodeAgentError(
        f"No file was {verb}ne: all that this task changed has to stay as it is. The next {verb} goes on to "
        "the next task."
    )


def _latest(records: list[Record], id: str | None, *, undone: bool) -> Record | None:
    states = ("undone",) if undone else ("done", "unknown", "backend")
    for record in records:
        if record.state in states and (id is None or record.session == key(id)):
            content = record.read()
            # A task that was killed between calls may have changed nothing.
            if content.changes or content.busy or record.state in ("unknown", "backend"):
                return record
    return None


def _stored(id: str, patch: Message) -> Stored:
    gaps = patch.input or {}
    return Stored(id, patch.task_id, patch.patch or b"", gaps.get("lacks", ()), gaps.get("known", True))


def _require_reachable(change: Stored, in_backend: bool, verb: str = "undo") -> None:
    if in_backend:
        raise ConfigError(
            f"Nothing was {verb}ne: the latest task of the session {change.session_id} changed files in a "
            "backend, which a session cannot reach. Call undo() on that task's result."
        )
