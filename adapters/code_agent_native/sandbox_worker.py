"""What runs inside a sandbox, after the source of `backends/folder.py`: one operation for each start.

It suits Python 3.8. The request is JSON, compressed and in base64, in the first argument. The answer is JSON,
and the rest of a long list follows on further lines.
"""

import base64
import fcntl
import json
import os
import select
import signal
import sys
import time
import zlib
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from code_agent.backends.folder import Folder

BATCH_BYTES = 4 * 2**20
KEPT = 2**16
"""How many bytes are kept at each end of a command's output, between two polls."""
MARK = "CODE_AGENT_COMMAND"
ADOPT_ORPHANS = 36
"""PR_SET_CHILD_SUBREAPER: a daemon, which may drop the mark, stays the worker's child."""


def read(folder: "Folder", paths: Any, start: int, limit: Any) -> Any:
    """A batch of content: each file's from `start`, with whether it goes on, or else its error."""
    found: Any = []
    room = BATCH_BYTES
    for path in paths:
        try:
            with folder.open(path) as file:
                if limit and os.fstat(file.fileno()).st_size > limit:
                    raise OSError(
                        f"{file.name} is larger than {limit >> 20} MB; use a command on it instead."
                    )
                file.seek(start)
                data = file.read(room)
        except OSError as error:
            found.append({"error": failure(error)})
            continue
        room -= len(data)
        found.append({"data": base64.b64encode(data).decode(), "more": not room})
        if not room:
            break
    return found


def take(folder: "Folder", data: Any) -> bytes:
    """Bytes that came in the request or, if they were too many, in a file."""
    if "text" in data:
        return base64.b64decode(data["text"])
    try:
        with folder.open(data["file"]) as file:
            return file.read()
    finally:
        folder.delete(data["file"])


def write(folder: "Folder", path: str, data: Any, kind: Any) -> None:
    folder.write(path, take(folder, data), kind)


def run(folder: "Folder", job: str, script: Any, env: Any, withheld: Any) -> int:
    """Run a command until it ends or `stop` is called. Its output waits in the job's folder for `look`."""
    import subprocess  # here, since every file operation would pay for it

    with suppress(ImportError, OSError, AttributeError):  # only Linux has it
        import ctypes

        ctypes.CDLL(None).prctl(ADOPT_ORPHANS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    source = take(folder, script)
    os.makedirs(job, 0o700, exist_ok=True)
    with open(f"{job}/script", "wb") as file:
        file.write(source)
    if os.path.exists(f"{job}/stop"):
        return -signal.SIGKILL
    variables = {name: value for name, value in os.environ.items() if name not in withheld}
    with open(f"{job}/script", "rb") as stdin:
        process = subprocess.Popen(
            ["bash", "-c", """IFS= read -rd '' _command; exec </dev/null; eval "$_command" """],
            cwd=folder.place("/"),
            env={**variables, "PWD": folder.place("/"), **env, MARK: job},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    assert process.stdout
    return supervise(process, process.stdout.fileno(), job)


def supervise(process: Any, pipe: int, job: str) -> int:
    parent, open_pipes = os.getppid(), [pipe]
    try:
        while not reap(process) and not os.path.exists(f"{job}/stop") and os.getppid() == parent:
            if select.select(open_pipes, [], [], 0.02)[0] and not keep(job, os.read(pipe, 2**20)):
                open_pipes.clear()
    finally:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        kill(job)
    if select.select(open_pipes, [], [], 0)[0]:
        keep(job, os.read(pipe, 2**20))
    return int(process.wait())


def reap(process: Any) -> bool:
    """Collect the children that have ended, or a daemon would seem to live on. Whether the shell has."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == process.pid:
                status = ended[1]
                process.returncode = (
                    -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                )
    return process.returncode is not None


def keep(job: str, data: bytes) -> bool:
    """Add to the output that waits, of which only the two ends are kept."""
    with open(os.open(f"{job}/output", os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        held = file.read()
        left_out, held = int(held[:20] or 0), held[20:] + data
        if len(held) > 2 * KEPT:
            left_out, held = left_out + len(held) - 2 * KEPT, held[:KEPT] + held[-KEPT:]
        file.seek(0)
        file.write(b"%020d%s" % (left_out, held))
    return bool(data)


def kill(job: str) -> None:
    """End a command's processes that have left its group: our children, and those with its variable."""
    mark, deadline = os.fsencode(f"{MARK}={job}"), time.monotonic() + 5
    found = os.path.isdir("/proc")
    while found and time.monotonic() < deadline:
        found = False
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError, ValueError):
                state, parent = about(pid, "stat").rpartition(b")")[2].split()[:2]
                if state != b"Z" and (
                    int(parent) == os.getpid() or mark in about(pid, "environ").split(b"\0")
                ):
                    os.kill(int(pid), signal.SIGKILL)
                    found = True


def about(pid: str, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()


def stop(folder: "Folder", job: str) -> None:
    os.makedirs(job, 0o700, exist_ok=True)
    os.close(os.open(f"{job}/stop", os.O_WRONLY | os.O_CREAT, 0o600))
    kill(job)  # the command may have ended the worker that runs it


def look(folder: "Folder", job: str, last: bool) -> Any:
    """The output since the last look, and how many bytes are left out after the first `KEPT`."""
    held = b""
    with suppress(FileNotFoundError), open(f"{job}/output", "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        held = file.read()
        file.truncate(0)
    if last:
        with suppress(OSError):
            for name in os.listdir(job):
                os.unlink(f"{job}/{name}")
            os.rmdir(job)
    return base64.b64encode(held[20:]).decode(), int(held[:20] or 0)


def failure(error: OSError) -> Any:
    return [error.errno, error.strerror, error.filename] if error.errno else [str(error)]


def main(folder_class: Any) -> None:
    root, name, *arguments = json.loads(zlib.decompress(base64.b64decode(sys.argv[1])))
    folder = folder_class(root)
    own: Any = {"read": read, "write": write, "run": run, "stop": stop, "look": look}
    try:
        value = own[name](folder, *arguments) if name in own else getattr(folder, name)(*arguments)
    except OSError as error:
        print(json.dumps({"error": failure(error)}))
        return
    # Parsing one long line would hold up every thread of the host's.
    starts = range(0, len(value), 1000) if name == "walk" else ()
    first, *rest = [value[start : start + 1000] for start in starts] or [value]
    print(*map(json.dumps, [{"value": first, "lines": len(rest)}, *rest]), sep="\n")
