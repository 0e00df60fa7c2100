"""Notes which paths a sandboxed command tries to change, to tell its edits from a person's meanwhile.

It judges nothing and stops nothing: each system call that can change a path waits until it is noted.
"""

import os
import platform
import re
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from code_agent._sandbox import landlock
from code_agent._system.programs import find_program
from code_agent.permissions.autorun import DISABLED

# Read now, before any command runs: this package may be installed in the workspace.
_PROGRAM = Path(__file__).with_name("witness_program.py").read_bytes().decode()
_SET_ASIDE = re.compile(rf"(\.\d+)?{re.escape(DISABLED)}(?=/|$)")
"""What `planting` adds to the name of a command's file. That rename is ours, so it is in no log."""
_START = b"=\0"


class WriteLog:
    """One command's. Its methods block."""

    def __init__(self, python: Sequence[str], folder: Path) -> None:
        descriptor, self._log = tempfile.mkstemp(prefix="written-", dir=folder)
        with open(descriptor, "wb") as file:
            file.write(_START)
        self.words = (*python, _PROGRAM, self._log)
        """They go before the sandbox's."""
        self._position, self._anywhere = 0, False
        self._paths: set[str] = set()
        self._trees: set[str] = set()
        self._reading = threading.Lock()

    def written(self) -> Iterator[Path]:
        self._catch_up()
        return map(Path, [*self._paths])

    def covering(self) -> Callable[[str], bool]:
        """Whether the command may have changed an absolute path."""
        self._catch_up()
        linked = cache(lambda: set(map(_linked, [*self._paths])))

        def covers(path: str) -> bool:
            # A file may have been written under another of its names.
            return self._names(path) or ((file := _linked(path)) is not None and file in linked())

        return bool if self._anywhere else covers

    def _names(self, path: str) -> bool:
        if DISABLED in path and (planted := _SET_ASIDE.sub("", path)) != path and self._names(planted):
            return True
        if path in self._paths:
            return True
        above = path
        while self._trees and (above := above.rpartition("/")[0]):
            if above in self._trees:
                return True
        return False

    def _catch_up(self) -> None:
        with self._reading, open(self._log, "rb") as file:
            self._anywhere |= file.read(len(_START)) != _START
            file.seek(self._position)
            *notes, rest = file.read().split(b"\0")
            self._position = file.tell() - len(rest)
            for note in map(os.fsdecode, notes):
                self._paths.add(note[1:])
                if note.startswith("/"):
                    self._trees.add(note[1:])


def _linked(path: str) -> tuple[int, int] | None:
    """Which file this is, if it has several names."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) and status.st_nlink > 1 else None


def witness(writable: Sequence[Path], env: Mapping[str, str], folder: Path) -> WriteLog | None:
    """For a command in bubblewrap's sandbox. None where there can be none. `folder` is out of its reach."""
    python = landlock.launcher(writable)[:-1]
    return (
        WriteLog(python, folder) if python and _works() and env.keys().isdisjoint(landlock.STEERING) else None
    )


@cache
def _works() -> bool:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return False
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    bwrap = os.environ.get("CODE_AGENT_BWRAP") or find_program("bwrap") or os.devnull
    # The filter takes away the privileges that a setuid bubblewrap needs.
    return release >= (5, 5) and hasattr(os, "pidfd_open") and not os.stat(bwrap).st_mode & stat.S_ISUID
