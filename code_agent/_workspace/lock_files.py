"""Keeps other processes out of the folders that a task has locked.

The locks are `flock`s on the folders themselves. So there is no lock file, and the kernel drops those of a
process that dies. A folder's own is exclusive, and those of the folders above it are shared.
"""

import fcntl
import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_Id = tuple[int, int]


@dataclass(slots=True)
class _Open:
    descriptor: int
    exclusive: bool
    users: int = 0


_open: dict[_Id, _Open] = {}
"""One descriptor for each folder, or hundreds of tasks would use them up on the folders above theirs."""
_lock = threading.Lock()


class LockFiles:
    def __init__(self, folders: Iterable[Path], *, shared: bool) -> None:
        own = list(folders)
        self._wanted = {above: False for folder in own for above in folder.parents} | dict.fromkeys(
            own, not shared
        )
        self._held: list[_Id] | None = None

    def take(self) -> bool:
        """All of them or none, without waiting."""
        with _lock:
            if self._held is None:
                self._held = []
                if not all(self._take(*each, self._held) for each in self._wanted.items()):
                    self._let_go()
            return self._held is not None

    def release(self) -> None:
        with _lock:
            self._wanted = {}
            self._let_go()

    def _take(self, folder: Path, exclusive: bool, held: list[_Id]) -> bool:
        try:
            status = os.stat(folder)
            if (id := (status.st_dev, status.st_ino)) in held:
                return True
            if id not in _open:
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                try:
                    fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                except OSError:
                    os.close(descriptor)
                    raise
                _open[id] = _Open(descriptor, exclusive)
            elif exclusive or _open[id].exclusive:
                return False
        except BlockingIOError:
            return False
        except OSError:  # it is a backend's, or gone, or on a file system that cannot lock a folder
            return True
        _open[id].users += 1
        held.append(id)
        return True

    def _let_go(self) -> None:
        held, self._held = self._held or [], None
        for id in filter(_open.__contains__, held):
            _open[id].users -= 1
            if not _open[id].users:
                descriptor = _open.pop(id).descriptor
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that is being started has a copy of it
                os.close(descriptor)


def _forget_the_parents() -> None:
    while _open:
        os.close(_open.popitem()[1].descriptor)
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_forget_the_parents)
