"""What a store of sessions must do, and the two stores that need no database."""

import asyncio
import inspect
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable
from weakref import WeakValueDictionary

from code_agent._system.serial_thread import SerialThread
from code_agent.errors import ConfigError
from code_agent.sessions.records import MALFORMED, VERSION, Message, Session

PATIENCE_S = 60.0
"""How long one save, or one call of a caller's function, may take."""

Saved = tuple[Session, list[Message]]


@runtime_checkable
class Store(Protocol):
    """Keeps sessions. The core sees to it that each has one writer at a time.

    A store may also have `folder`, a Path. The vendors' own files are then kept there, and processes that
    share it see each other's sessions as in use.
    """

    async def save(self, session: Session, messages: Sequence[Message]) -> None:
        """Store all or nothing. Messages are only ever appended, so those already held need no writing."""

    async def load(self, id: str) -> Saved | None:
        """The session and its messages, or None if there is no such session."""

    async def get(self, id: str) -> Session | None:
        """The session alone."""

    async def recent(self, repo_path: Path | None, limit: int | None) -> list[Session]:
        """The sessions, of one folder or of all, by `updated`, newest first."""

    async def patched(self, repo_path: Path) -> list[Session]:
        """At least the sessions that hold a patch with this `repo_path`, newest first."""

    async def delete(self, id: str) -> None:
        """Remove the session and its messages."""


class MemoryStore:
    """Keeps sessions for as long as this object lives."""

    def __init__(self) -> None:
        self._saved: dict[str, tuple[Session, tuple[Message, ...]]] = {}

    async def save(self, session: Session, messages: Sequence[Message]) -> None:
        self._saved[session.id] = session, tuple(messages)

    async def load(self, id: str) -> Saved | None:
        saved = self._saved.get(id)
        return (saved[0], list(saved[1])) if saved else None

    async def get(self, id: str) -> Session | None:
        saved = self._saved.get(id)
        return saved[0] if saved else None

    async def recent(self, repo_path: Path | None, limit: int | None) -> list[Session]:
        return _newest((session for session, _ in self._saved.copy().values()), repo_path, limit)

    async def patched(self, repo_path: Path) -> list[Session]:
        return await self.recent(None, None)

    async def delete(self, id: str) -> None:
        self._saved.pop(id, None)


class FunctionStore:
    """Keeps each session as one piece of JSON data, through the caller's functions, sync or async.

    `load(id)` returns what `save(id, data)` was last given, or None; `save(id, None)` deletes.
    `ids()` names every session; without it, listing covers those that this object has loaded or saved.
    """

    def __init__(
        self,
        load: Callable[[str], Any],
        save: Callable[[str, Any], Any],
        *,
        ids: Callable[[], Any] | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        if not (callable(load) and callable(save) and (ids is None or callable(ids))):
            raise ConfigError("FunctionStore takes functions: load(id), save(id, data) and, if given, ids().")
        self._load, self._save, self._ids = load, save, ids
        self.folder = None if folder is None else Path(folder).expanduser().absolute()
        self.identity = hash(save) if isinstance(save, Hashable) else id(save)
        """Stores that save through the same function hold the same sessions."""
        self._seen: dict[str, Session] = {}
        self._workers: WeakValueDictionary[str, SerialThread] = WeakValueDictionary()

    async def save(self, session: Session, messages: Sequence[Message]) -> None:
        data = await SerialThread().run(_pack, session, messages)
        await self._call("save", self._save, session.id, data)
        self._seen[session.id] = session

    async def load(self, id: str) -> Saved | None:
        data = await self._call("load", self._load, id)
        if data is None:
            self._seen.pop(id, None)
            return None
        saved = await SerialThread().run(_unpack, id, data)
        self._seen[id] = saved[0]
        return saved

    async def get(self, id: str) -> Session | None:
        saved = await self.load(id)
        return saved[0] if saved else None

    async def recent(self, repo_path: Path | None, limit: int | None) -> list[Session]:
        if self._ids is None:
            return _newest(self._seen.copy().values(), repo_path, limit)
        found = [await self.get(id) for id in list(await self._call("ids", self._ids))]
        return _newest(filter(None, found), repo_path, limit)

    async def patched(self, repo_path: Path) -> list[Session]:
        return await self.recent(None, None)

    async def delete(self, id: str) -> None:
        await self._call("save", self._save, id, None)
        self._seen.pop(id, None)

    async def _call(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            async with asyncio.timeout(PATIENCE_S):
                if inspect.iscoroutinefunction(function):
                    return await function(*arguments)
                # In line for each session, or a save whose waiter was cancelled could overwrite a later one.
                worker = (
                    self._workers.setdefault(arguments[0], SerialThread()) if arguments else SerialThread()
                )
                answer = await worker.run(function, *arguments)
                return await answer if inspect.isawaitable(answer) else answer
        except Exception as error:
            raise ConfigError(f"The session store's {name} function failed: {error!r}.") from error


def _newest(sessions: Iterable[Session], repo_path: Path | None, limit: int | None) -> list[Session]:
    wanted = (session for session in sessions if repo_path is None or session.repo_path == repo_path)
    return sorted(wanted, key=lambda session: session.updated, reverse=True)[:limit]


def _pack(session: Session, messages: Sequence[Message]) -> dict[str, Any]:
    return {"version": VERSION, "session": session.to_json(), "messages": [m.to_json() for m in messages]}


def _unpack(id: str, data: Any) -> Saved:
    try:
        if data["version"] <= VERSION:
            session = Session.from_json({**data["session"], "id": id})
            return session, [Message.from_json(each) for each in data["messages"]]
    except MALFORMED as error:
        raise ConfigError(
            f"The session {id!r} is damaged ({error!r}); load must return the data that save was given."
        ) from error
    raise ConfigError(f"The session {id!r} is from a newer version of code-agent-sdk; upgrade to open it.")
