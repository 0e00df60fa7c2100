"""Starts and ends child processes, so that none outlives its task or this program."""

import asyncio
import atexit
import os
import secrets
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

MARKER = "CODE_AGENT_TASK"
"""A variable that every command inherits, by which its detached children are found."""
GRACE = 30
"""The seconds that a process gets to save a login that it is refreshing."""

# Its input closes when this program ends, however that happens; it then cleans up what is still listed.
_WATCH = r"""
trap '' INT HUP TERM
groups=' ' gentle=' '
while read -r verb id; do
  case $verb in
    +) groups="$groups$id " ;;
    gentle) gentle="$gentle$id " ;;
    -) case $groups in *" $id "*) groups="${groups%% $id *} ${groups#* $id }" ;; esac
       case $gentle in *" $id "*) gentle="${gentle%% $id *} ${gentle#* $id }" ;; esac ;;
    marked) marked=1 ;;
  esac
done
for id in $groups; do
  case $gentle in *" $id "*) kill -s TERM "$id" ;; *) kill -s KILL -- "-$id" ;; esac
done
for id in $gentle; do
  left=$(($3 * 10))
  while [ $left -gt 0 ] && kill -0 "$id"; do sleep 0.1; left=$((left - 1)); done
  kill -s KILL -- "-$id"
done
if [ -n "$marked" ]; then
  for file in $(grep -ls "CODE_AGENT_TASK=$2" /proc/[0-9]*/environ); do
    id=${file#/proc/}; kill -s KILL "${id%/environ}"
  done
fi
[ "$groups" = ' ' ] || sleep 0.2
for script in "$1"/if-killed-*.sh; do [ -f "$script" ] && sh "$script"; done
rm -rf "$1" || { chmod -R u+rwx "$1"; rm -rf "$1"; }
"""


class _Lifeline:
    """A small shell that outlives this program just long enough to clean up after it."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.token = secrets.token_hex(8)
        self.folder = Path(tempfile.mkdtemp(prefix="code-agent-")).resolve()
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", _WATCH, "code-agent-lifeline", self.folder, self.token, str(GRACE)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        atexit.register(self._end)
        os.register_at_fork(after_in_child=self._let_go)

    def tell(self, line: str) -> None:
        assert self._watcher.stdin
        with suppress(BrokenPipeError, ValueError):
            self._watcher.stdin.write(f"{line}\n".encode())

    def _let_go(self) -> None:
        assert self._watcher.stdin
        self._watcher.stdin.close()

    def _end(self) -> None:
        self._let_go()
        with suppress(subprocess.TimeoutExpired):
            self._watcher.wait(5)


_current: _Lifeline | None = None
_lock = threading.Lock()


def _lifeline() -> _Lifeline:
    global _current
    with _lock:
        if _current is None or _current.owner != os.getpid():
            _current = _Lifeline()
        return _current


def temp_root() -> Path:
    """This program's temporary folder: hidden from sandboxed commands, and deleted even after a SIGKILL."""
    folder = _lifeline().folder
    folder.mkdir(mode=0o700, exist_ok=True)  # a cleaner may have taken it from a long-lived service
    return folder


@contextmanager
def if_killed() -> Iterator[Callable[[str], None]]:
    """Gives a function that takes a shell script. The latest one runs if this program dies in the block."""
    script = temp_root() / f"if-killed-{secrets.token_hex(8)}.sh"

    def leave(text: str) -> None:
        script.with_suffix(".draft").write_bytes(os.fsencode(text))
        script.with_suffix(".draft").replace(script)

    try:
        yield leave
    finally:
        script.unlink(missing_ok=True)


def marker(name: str) -> str:
    """The value of `MARKER` for one task's commands, or one server's."""
    return f"{_lifeline().token}-{name}"


def expect_strays() -> None:
    """Say that a command is about to run with no process namespace to hold its children."""
    _lifeline().tell("marked")


def kill_strays(value: str) -> None:
    """Kill the processes that carry this marker. It reads the process table, so it blocks."""
    import psutil

    for _ in range(10):  # again, for children that were forked meanwhile
        found = False
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(MARKER) == value:
                    process.kill()
                    found = True
        if not found:
            return


def guard_group(pid: int) -> None:
    """Have the process group `pid` killed when this program ends."""
    _lifeline().tell(f"+ {pid}")


def end_gently(pid: int) -> None:
    """When this program ends, a guarded group's leader gets SIGTERM, and `GRACE` seconds to leave."""
    _lifeline().tell(f"gentle {pid}")


def kill_group(pid: int) -> None:
    """Kill a guarded process group now."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    _lifeline().tell(f"- {pid}")


async def spawn(
    argv: Sequence[str | Path], *, env: Mapping[str, str], cwd: str | Path, **pipes: Any
) -> asyncio.subprocess.Process:
    """Start a process in a guarded group of its own, away from the terminal. Always `kill` it afterwards."""
    starting = asyncio.create_task(
        asyncio.create_subprocess_exec(*argv, env=env, cwd=cwd, start_new_session=True, **pipes)
    )
    try:
        # Cancelled midway, asyncio kills only the leader, then waits for its children to close the pipes.
        process = await asyncio.shield(starting)
    except asyncio.CancelledError:
        with suppress(OSError):
            await kill(await starting)
        raise
    guard_group(process.pid)
    return process


async def kill(process: asyncio.subprocess.Process) -> None:
    """Kill a spawned process with its group, close its pipes and reap it."""
    kill_group(process.pid)
    # asyncio's wait() also waits for the pipes, which a detached child may hold open. Closing the whole
    # transport instead would reap the process behind the child watcher's back, which then logs a warning.
    transport = process._transport  # type: ignore[attr-defined]
    for number in (0, 1, 2):
        if (pipe := transport.get_pipe_transport(number)) and not pipe.is_closing():
            pipe.abort() if number == 0 else pipe.close()
    await process.wait()
    transport.close()
