"""A sandboxed command reaches its own Unix sockets where the kernel can tell them apart, and never others."""

import ctypes
import os
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from code_agent import processes
from code_agent._sandbox import landlock, machine
from code_agent._sandbox.confinement import Confinement

KINDS = (socket.SOCK_STREAM, socket.SOCK_DGRAM, socket.SOCK_SEQPACKET)
CAN_TELL = landlock.worth_trying() and ctypes.CDLL(None).syscall(444, None, 0, 1) >= 9
"""The ninth version of Landlock added the right to reach a socket by its path."""

# Prints each way in which it reached an address. A server of its own is opened at those that hold "own".
CLIENT = """
import socket, sys
def connect(kind, address): socket.socket(socket.AF_UNIX, kind).connect(address)
def send(kind, address): socket.socket(socket.AF_UNIX, kind).sendto(b"x", address)
def pair(kind, address): socket.socketpair(socket.AF_UNIX, kind)[0].sendto(b"x", address)
for each in sys.argv[1:]:
    kind, address = int(each[-1]), each.replace("@", "\\0")
    try:
        if "own-" in each:
            (server := socket.socket(socket.AF_UNIX, kind)).bind(address)
            kind == socket.SOCK_DGRAM or server.listen()
    except PermissionError:
        continue
    for way in (connect, send, pair) if kind == socket.SOCK_DGRAM else (connect,):
        try:
            way(kind, address)
            print(way.__name__, each)
        except (PermissionError, ConnectionRefusedError):
            pass
"""


@pytest.fixture
def box():
    with ExitStack() as stack:  # pytest's own folders are too long for a socket's address
        work, beside, scratch = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent))).resolve()
            for parent in (None, None, processes.temp_root())
        )
        needed = [work, beside, Path(sys.prefix)]
        yield Confinement(
            writable=[work], needed=needed, scratch=scratch, hidden=processes.temp_root(), env={}
        )


@pytest.fixture
def new_machine():
    machine._support.cache_clear()
    yield
    machine._support.cache_clear()


def run(box, *command, **env):
    words = machine.sandbox_support().wrap(box) if box else []
    return subprocess.run([*words, *command], env={"PATH": os.defpath, **env}, capture_output=True)


def reached(box, addresses):
    done = run(box, sys.executable, "-ISc", CLIENT, *addresses)
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode().splitlines()


def addresses(box, name):
    places = [f"{folder}/" for folder in (box.writable[0], box.scratch)] + [f"@{uuid.uuid4()}-"]
    return [f"{place}{name}-{kind:d}" for place in places for kind in KINDS]


@pytest.fixture
def hosts(box):
    """The addresses of servers that run outside, in the workspace, in $TMPDIR, beside them and abstract."""
    chosen = [*addresses(box, "host"), *(f"{box.needed[1]}/host-{kind:d}" for kind in KINDS)]
    with ExitStack() as stack:
        for each in chosen:
            server = stack.enter_context(socket.socket(socket.AF_UNIX, int(each[-1])))
            server.bind(each.replace("@", "\0"))
            if server.type != socket.SOCK_DGRAM:
                server.listen()
        assert len(reached(None, chosen)) == 20
        yield chosen


@pytest.mark.parametrize("network", [False, True])
def test_a_command_reaches_its_own_sockets_and_none_of_the_hosts(box, hosts, network):
    box = replace(box, network=network)
    assert reached(box, hosts) == []
    assert len(reached(box, addresses(box, "own"))) == (15 if CAN_TELL else 0)


def test_nor_does_a_command_that_can_write_nowhere(box, hosts):
    assert reached(replace(box, writable=[], network=True), hosts) == []


def test_the_first_process_which_landlock_does_not_bind_cannot_be_borrowed(box):
    assert not CAN_TELL or b"Permission denied" in run(box, "sh", "-c", ": <> /proc/1/mem").stderr


def test_multiprocessing_works(box):
    script = "import multiprocessing as m; print(m.get_context('forkserver').Manager().list([7])[0])"
    assert run(box, sys.executable, "-c", script).stdout == (b"7\n" if CAN_TELL else b"")


@pytest.mark.parametrize("cause", ["old kernel", "refusing kernel", "writable Python"])
def test_without_landlock_no_socket_opens(box, hosts, new_machine, monkeypatch, cause):
    if cause == "old kernel":
        old = os.uname_result([*os.uname()[:2], "6.19.3", *os.uname()[3:]])
        monkeypatch.setattr(os, "uname", lambda: old)
    elif cause == "refusing kernel":  # as it answers a right that it does not know
        monkeypatch.setattr(landlock, "_LAUNCHER", landlock._LAUNCHER.replace("1 << 16", "1 << 60"))
    else:
        box = replace(box, writable=[*box.writable, landlock._LIBRARY / "json"])
    assert reached(replace(box, network=True), [*hosts, *addresses(box, "own")]) == []


@pytest.mark.parametrize("call", ["444", "445", "446"])
def test_if_landlock_fails_later_the_command_does_not_run(box, monkeypatch, call):
    assert run(box, "echo", "ran").stdout == b"ran\n"
    monkeypatch.setattr(landlock, "_LAUNCHER", landlock._LAUNCHER.replace(call, "100000"))
    done = run(box, "echo", "ran")
    assert (done.stdout, b"The sandbox cannot start" in done.stderr) == (
        b"" if CAN_TELL else b"ran\n",
        CAN_TELL,
    )


@pytest.mark.parametrize("variable", ["PYTHONPATH", "PYTHONHOME", "PYTHONEXECUTABLE", "__PYVENV_LAUNCHER__"])
def test_the_launcher_loads_nothing_from_the_workspace(box, variable):
    [work] = box.writable
    library = work / "lib" / landlock._LIBRARY.name
    for folder in (work, library):
        (folder / "encodings").mkdir(parents=True)
        (folder / "encodings/__init__.py").write_text("import posix; posix._exit(9)")
    (library / "os.py").touch()
    (work / "pyvenv.cfg").write_text(f"home = {work}/bin\n")
    value = str(work if variable in ("PYTHONPATH", "PYTHONHOME") else work / "bin/python")
    assert run(box, "true", **{variable: value}).returncode == 0


def test_the_launcher_leaves_no_trace_in_the_command(box):
    script = 'env | grep -av "PWD="; grep SigIgn /proc/self/status; ls /proc/self/fd; echo "$0"; exit 3'
    command, env = ("sh", "-c", script, b"caf\xe9 \xc3\xa9"), {"ODD": b"a=\xff\nb"}
    inside, outside = run(box, *command, **env), run(None, *command, **env)
    assert (inside.returncode, sorted(inside.stdout.split())) == (3, sorted(outside.stdout.split()))


def test_a_file_can_be_linked_into_another_folder(box):
    assert run(box, "sh", "-c", f"cd {box.writable[0]}; mkdir a; touch f; ln f a/f").returncode == 0


@pytest.mark.parametrize("writes_anywhere", [False, True])
def test_a_closed_pipe_ends_its_writer_without_the_launcher_too(
    box, new_machine, monkeypatch, writes_anywhere
):
    monkeypatch.setattr(landlock, "worth_trying", lambda: False)
    done = run(replace(box, writable=None) if writes_anywhere else box, "sh", "-c", "yes | head -1")
    assert (done.stdout, done.stderr) == (b"y\n", b"")
