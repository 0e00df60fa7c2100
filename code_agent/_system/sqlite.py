"""All users of one SQLite file in a process share one thread and one connection."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from code_agent._system.serial_thread import SerialThread
from code_agent.errors import ConfigError

if TYPE_CHECKING:
    from code_agent._system.database import Database

_LINGER_S = 2.0


async def ask(path: Path, module: str, query: str, *arguments: Any) -> Any:
    """Run a query in the file's thread, which imports `module` for its `FORMAT`."""
    file = _file(path, module)
    return await file.worker.run(file.ask, query, arguments)


def ask_now(path: Path, module: str, query: str, *arguments: Any) -> Any:
    """As `ask`, but it blocks."""
    return _file(path, module).ask(query, arguments)


async def close(path: Path) -> None:
    if file := _files.get(path):
        await file.worker.run(file.close)


@contextmanager
def held(path: Path, module: str) -> Iterator[None]:
    """In the block, a session store and its side files exist, and stay the same files. It blocks."""
    file = _file(path, module)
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
        self.worker = SerialThread(_LINGER_S, self.close)
        self.busy = threading.RLock()
        self._path, self._module = path, module
        self._database: Database | None = None
        self.holders = 0

    @property
    def database(self) -> "Database":
        from code_agent._system.database import Database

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
