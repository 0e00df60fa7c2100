"""Marks sessions as in use, across threads and, for a store with a folder, across processes.

A claim is a POSIX lock on one byte of the file `claims`, at an offset taken from the session's key. No child
inherits such a lock, and the kernel drops it when its holder dies. It belongs to the whole process, which
therefore opens the file once and keeps its own list.
"""

import errno
import hashlib
import os
import threading
from dataclasses import dataclass, field
from pathlib import Path

from code_agent.errors import ConfigError
from code_agent.sessions.store import Store


@dataclass(slots=True)
class _Held:
    descriptor: int | None
    claims: dict[str, "Claim"] = field(default_factory=dict)


_held: dict[Path | None, _Held] = {}
_lock = threading.Lock()


class Claim:
    """The right to write one session. Taking it never waits."""

    def __init__(self, folder: Path | None, key: str) -> None:
        self.folder, self.key = folder, key

    @classmethod
    def on(cls, store: Store, session_id: str) -> "Claim":
        """A claim that is not taken yet."""
        folder = getattr(store, "folder", None)
        name = session_id if folder else f"{getattr(store, 'identity', id(store))}/{session_id}"
        key = hashlib.sha256(name.encode()).hexdigest()[:32]
        return cls(Path(os.path.realpath(folder)) if folder else None, key)

    def take(self) -> bool:
        """False if the session is in use."""
        return self._try(os.F_TLOCK)

    def is_free(self) -> bool:
        return self._try(os.F_TEST)

    def release(self) -> None:
        with _lock:
            if (held := _held.get(self.folder)) and held.claims.get(self.key) is self:
                del held.claims[self.key]
                self._lockf(held, os.F_ULOCK)
                self._close_if_unused()

    def _try(self, command: int) -> bool:
        with _lock:
            try:
                held = _held.get(self.folder) or _held.setdefault(self.folder, _Held(self._open()))
                free = self.key not in held.claims and self._lockf(held, command)
                if free and command == os.F_TLOCK:
                    held.claims[self.key] = self
                return free
            except OSError as error:
                raise ConfigError(
                    f"Cannot keep sessions in {self.folder}: {error.strerror}. Set CODE_AGENT_HOME to a "
                    "folder that you can write to, choose another store, or pass store=None."
                ) from error
            finally:
                self._close_if_unused()

    def _open(self) -> int | None:
        if self.folder is None:
            return None
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        return os.open(self.folder / "claims", os.O_RDWR | os.O_CREAT, 0o600)

    def _lockf(self, held: _Held, command: int) -> bool:
        if held.descriptor is not None:
            os.lseek(held.descriptor, int(self.key[:10], 16), os.SEEK_SET)
            try:
                os.lockf(held.descriptor, command, 1)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise
                return False
        return True

    def _close_if_unused(self) -> None:
        if (held := _held.get(self.folder)) and not held.claims:
            del _held[self.folder]
            if held.descriptor is not None:
                os.close(held.descriptor)


def _forget() -> None:
    for held in _held.values():
        if held.descriptor is not None:
            os.close(held.descriptor)
    _held.clear()
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_forget)
