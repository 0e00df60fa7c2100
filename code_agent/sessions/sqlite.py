"""The default store. All stores of one file in a process share one thread and one connection."""

import atexit
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from code_agent.errors import ConfigError
from code_agent.programs import state_folder
from code_agent.sessions.records import Message, Session
from code_agent.sessions.store import Saved
from code_agent.sessions.worker import Worker

if TYPE_CHECKING:
    from code_agent.sessions.database import Database

_LINGER_S = 2.0


class SQLiteStore:
    """Keeps sessions in one file, by default in the user's state folder. Several processes may share it."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._given = None if path is None else Path(path).expanduser().absolute()

    @cached_property
    def path(self) -> Path:
        return Path(os.path.realpath(self._given or state_folder() / "sessions.db"))

    @property
    def folder(self) -> Path:
        return Path(f"{self.path}-files")

    async def save(self, session: Session, messages: Sequence[Message]) -> None:
        await self._ask("save", session, messages)

    async def load(self, id: str) -> Saved | None:
        saved: Saved | None = await self._ask("load", id)
        return saved

    async def get(self, id: str) -> Session | None:
        session: Session | None = await self._ask("get", id)
        return session

    async def recent(self, repo_path: Path | None, limit: int | None) -> list[Session]:
        return await self._ask("recent", repo_path, limit) or []

    async def patched(self, repo_path: Path) -> list[Session]:
        return await self._ask("patched", repo_path) or []

    async def delete(self, id: str) -> None:
        await self._ask("delete", id)

    async def aclose(self) -> None:
        """Close the file now, rather than after two idle seconds. The next use opens it again."""
        if "path" in vars(self) and (file := _files.get(self.path)):
            await file.worker.run(file.close)

    async def _ask(self, query: str, *arguments: Any) -> Any:
        return await ask(self.path, "code_agent.sessions.database", query, *arguments)


async def ask(path: Path, module: str, query: str, *arguments: Any) -> Any:
    """Run a query in the file's thread, which imports `module` for its `FORMAT`."""
    file = _file(path, module)
    return await file.worker.run(file.ask, query, arguments)


@contextmanager
def held(path: Path) -> Iterator[None]:
    """In the block, a session store and its side files exist, and stay the same files. It blocks."""
    file = _file(path, "code_agent.sessions.database")
    with file.busy:
        file.database.keep()
        file.holders += 1
    try:
        yield
    finally:
        with file.busy:
            file.holders -= 1
            if not file.holders:
                with suppress(ConfigError):
                    file.ask("get", ("",))  # only a writable connection tidies up as it closes
                file.database.stop_keeping()
                file.close()


def _file(path: Path, module: str) -> "_File":
    with _lock:
        if (file := _files.get(path)) is None:
            file = _files[path] = _File(path, module)
        return file


class _File:
    def __init__(self, path: Path, module: str) -> None:
        self.worker = Worker(_LINGER_S, self.close)
        self.busy = threading.RLock()
        self._path, self._module = path, module
        self._database: Database | None = None
        self.holders = 0

    @property
    def database(self) -> "Database":
        from code_agent.sessions.database import Database

        self._database = self._database or Database(self._path, import_module(self._module).FORMAT)
        return self._database

    def ask(self, query: str, arguments: tuple[Any, ...]) -> Any:
        with self.busy:
            return self.database.ask(query, arguments)

    def close(self) -> None:
        with self.busy:
            if self._database:
                self._database.close()


_files: WeakValueDictionary[Path, _File] = WeakValueDictionary()
_lock = threading.Lock()
_paused: list[_File] = []


def _before_fork() -> None:
    # A child that inherits an open connection believes that it holds the parent's locks, and loses writes.
    _lock.acquire()
    _paused[:] = _files.values()
    for file in _paused:
        file.busy.acquire()
        file.close()
        if file.holders:
            file.database.stop_keeping()


def _after_fork_in_parent() -> None:
    for file in _paused:
        if file.holders:
            with suppress(ConfigError, OSError):
                file.database.keep()
                file.close()
    _after_fork()


def _after_fork() -> None:
    while _paused:
        _paused.pop().busy.release()
    _lock.release()


@atexit.register
def _close_all() -> None:
    """Closing moves the write-ahead log into the file, so that a copy of the file alone is whole."""
    for file in list(_files.values()):
        if file.busy.acquire(timeout=1):
            file.close()
            file.busy.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork)
