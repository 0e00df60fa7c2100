"""Runs git against a private repository, so that no hook, filter or setting of the user's applies."""

import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from code_agent._system.programs import find_program
from code_agent.errors import TaskError

_CONFIG = """\
[core]
repositoryFormatVersion = 1
fileMode = true
quotePath = false
protectNTFS = false
protectHFS = false
splitIndex = false
untrackedCache = false
[extensions]
objectFormat = {algorithm}
"""
# These outrank every .gitattributes. `filter` needs no entry, as no driver is ever defined here.
_ATTRIBUTES = b"\n* -text -ident !eol !working-tree-encoding !diff\n"
_BACKGROUND_NICENESS = 10

Wait = Callable[[], tuple[bytes, bytes]]
"""Waits for a process, and returns its output and its warnings."""


class Stopped(Exception):
    """The work was called off from another thread."""


class Processes:
    """The git processes of one worker thread, which any other thread can stop."""

    def __init__(self) -> None:
        self.background = False
        self.deadline: float | None = None
        """When `wait` gives up with TimeoutExpired, by the monotonic clock."""
        self._stopped = False
        self._running: set[subprocess.Popen[bytes]] = set()
        self._lock = threading.Lock()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for process in self._running:
                process.kill()

    def check(self) -> None:
        if self._stopped:
            raise Stopped

    @contextmanager
    def spawn(
        self,
        args: Iterable[str | bytes],
        env: Mapping[str, str],
        stdin: bytes = b"",
        ok: tuple[int, ...] = (0,),
    ) -> Iterator[Wait]:
        """Start git with `env` in place of the host's `GIT_*` variables."""
        self.check()
        host = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        # Files, not pipes: each of a pipe's thousands of small reads would compete for the GIL.
        with TemporaryFile() as source, TemporaryFile() as output, TemporaryFile() as warnings:
            source.write(stdin)
            source.seek(0)
            try:
                process = subprocess.Popen(
                    [find_program("git") or "git", *args],
                    env={**host, "LC_ALL": "C", **env},
                    stdin=source,
                    stdout=output,
                    stderr=warnings,
                    process_group=0,  # Out of reach of Ctrl-C, as a cancelled task still needs its diff.
                )
            except FileNotFoundError as error:
                raise TaskError("internal", "Diffs need git, which is not on PATH. Install git.") from error

            def wait() -> tuple[bytes, bytes]:
                status = self._wait(process)
                self.check()
                output.seek(0)
                warnings.seek(0)
                if status not in ok:
                    words = warnings.read().decode(errors="replace").strip()[-2000:]
                    raise TaskError("internal", f"git failed with status {status}: {words}")
                return output.read(), warnings.read()

            with process, self._own(process):
                yield wait

    def _wait(self, process: subprocess.Popen[bytes]) -> int:
        if self.deadline is None:
            return process.wait()
        # A timer, since `wait` with a timeout polls, which would slow every start.
        timer = threading.Timer(self.deadline - time.monotonic(), process.kill)
        timer.daemon = True
        timer.start()
        try:
            status = process.wait()
        finally:
            timer.cancel()
        if time.monotonic() >= self.deadline:
            raise subprocess.TimeoutExpired(process.args, 0)
        return status

    @contextmanager
    def _own(self, process: subprocess.Popen[bytes]) -> Iterator[None]:
        try:
            with self._lock:
                self.check()
                self._running.add(process)
            if self.background:
                with suppress(OSError):
                    niceness = os.getpriority(os.PRIO_PROCESS, 0) + _BACKGROUND_NICENESS
                    os.setpriority(os.PRIO_PROCESS, process.pid, niceness)
            yield
        finally:
            with self._lock:
                self._running.discard(process)
            process.kill()


class Git:
    """A new private repository at `path`, whose work tree is `top` and whose commands run in `cwd`."""

    def __init__(
        self,
        processes: Processes,
        path: Path,
        *,
        top: Path,
        cwd: Path,
        algorithm: str,
        attributes: bytes = b"",
    ) -> None:
        self.processes, self.path, self.top, self.cwd, self.algorithm = processes, path, top, cwd, algorithm
        self.prefix = b"" if top == cwd else os.fsencode(cwd.relative_to(top)) + b"/"
        for name in ("objects", "refs", "info"):
            (path / name).mkdir(parents=True)
        (path / "HEAD").write_text("ref: refs/heads/main\n")
        (path / "config").write_text(_CONFIG.format(algorithm=algorithm))
        (path / "info/attributes").write_bytes(attributes + _ATTRIBUTES)
        self._env = {
            "GIT_DIR": str(path),
            "GIT_WORK_TREE": str(top),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_LITERAL_PATHSPECS": "1",
            "HOME": str(path),
            "XDG_CONFIG_HOME": str(path),
        }

    def spawn(
        self,
        *args: str | bytes,
        stdin: bytes = b"",
        index: str = "index",
        borrow: Path | None = None,
        ok: tuple[int, ...] = (0,),
    ) -> AbstractContextManager[Wait]:
        """Start a command. `borrow` lends it a folder of objects.

        Only commands that write no object may borrow: the others touch the timestamps of the lender's files.
        """
        env = {**self._env, "GIT_INDEX_FILE": str(self.path / index)}
        if borrow:
            escaped = str(borrow).replace("\\", "\\\\").replace('"', '\\"')
            env["GIT_ALTERNATE_OBJECT_DIRECTORIES"] = f'"{escaped}"'
        return self.processes.spawn(["-C", str(self.cwd), *args], env, stdin, ok)

    def run(
        self, *args: str | bytes, stdin: bytes = b"", index: str = "index", borrow: Path | None = None
    ) -> bytes:
        with self.spawn(*args, stdin=stdin, index=index, borrow=borrow) as wait:
            return wait()[0]


def join(records: Iterable[bytes]) -> bytes:
    """Input for a command's `-z`."""
    return b"\0".join([*records, b""])


def split(output: bytes) -> list[bytes]:
    """The records in the output of a command's `-z`."""
    return output.split(b"\0")[:-1]
