"""The sandbox on Linux."""

import errno
import os
import platform
import struct
import subprocess
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from code_agent._sandbox import landlock
from code_agent._sandbox.confinement import TOO_MANY, Confinement

_TMP = Path("/tmp").resolve()
_MAX_WORDS = 8900
"""bubblewrap takes 9,000, the command's own included."""
# The audit number of the architecture, and its numbers for socket and socketpair.
_SYSCALLS = {"x86_64": (0xC000003E, 41, 53), "aarch64": (0xC00000B7, 198, 199)}


def wrapper(bwrap: str, confinement: Confinement, *, user_namespace: bool, own_sockets: bool) -> list[str]:
    """`own_sockets` says that Landlock works; without it, a command can open no Unix socket."""
    words = [bwrap, "--die-with-parent", "--unshare-pid", "--cap-drop", "ALL"]
    if user_namespace:
        words.append("--unshare-user")
    else:
        words += [word for name in _powers(confinement) for word in ("--cap-add", f"CAP_{name}")]
    words += [str(word) for mount in _around_the_copy(confinement) for word in mount]
    launcher: list[str] = []
    if own_sockets and confinement.writable is not None:
        launcher = landlock.launcher([*confinement.writable, *confinement.unreadable, _TMP])
    if launcher:  # it runs before Landlock holds, so nothing may lead it to load code from the workspace
        words += [word for name in landlock.STEERING for word in ("--unsetenv", name)]
        launcher += [f"{name}={value}" for name, value in confinement.env.items()]
    else:
        words += [word for name, value in confinement.env.items() for word in ("--setenv", name, value)]
    last = launcher or _with_sigpipe()
    if len(words) + len(last) > _MAX_WORDS:
        raise OSError(TOO_MANY)
    if confinement.writable is None:
        return [*words, "--", *last]
    words += ["--unshare-ipc", *([] if confinement.network else ["--unshare-net"]), "--seccomp", "9", "--"]
    seccomp = _filter_file(confinement.hidden, unix=bool(launcher))
    return ["/bin/sh", "-c", 'exec "$@" 9<"$0"', str(seccomp), *words, *last]


@cache
def _with_sigpipe() -> list[str]:
    """Codex's bubblewrap leaves SIGPIPE ignored, so that a loop piped into `head` would never end."""
    words = ["/usr/bin/env", "--default-signal=PIPE"]  # BusyBox's has no such option
    return [] if subprocess.run([*words, "/bin/sh", "-c", ":"], capture_output=True).returncode else words


def _powers(confinement: Confinement) -> list[str]:
    """Root keeps its reach into files of another owner; read-only mounts bind it all the same."""
    workspace = confinement.workspace
    hides_folder = any(workspace in path.parents and path.is_dir() for path in confinement.unreadable)
    # With the override a masked folder looks empty, not closed, and git would commit its files as deleted.
    overrides = not (workspace and hides_folder and workspace.stat().st_uid == 0)
    return ["FOWNER", "CHOWN", *(["DAC_OVERRIDE"] if overrides else [])]


def _around_the_copy(confinement: Confinement) -> list[tuple[str | Path, ...]]:
    """The mount that hides every task's files comes last, but for those within this task's own copy."""
    mounts, copy = list(_mounts(confinement)), confinement.copy
    if copy is None:
        return mounts
    within = [mount for mount in mounts if Path(mount[-1]).is_relative_to(copy)]
    opening = ("--bind" if confinement.writable is None else "--ro-bind", copy, copy)
    return [*(mount for mount in mounts if not Path(mount[-1]).is_relative_to(copy)), opening, *within]


def _mounts(confinement: Confinement) -> Iterator[tuple[str | Path, ...]]:
    writable, scratch = confinement.writable, confinement.scratch
    tops: set[Path] = set()
    if writable is None:
        yield "--dev-bind", "/", "/"
    else:
        yield "--ro-bind", "/", "/", "--dev", "/dev", "--bind", scratch, _TMP
        below = (path for path in (*confinement.needed, *writable) if _TMP in path.parents)
        tops = {_TMP / path.relative_to(_TMP).parts[0] for path in below}
        yield from (("--ro-bind", top, top) for top in sorted(tops))

    def is_open(path: Path) -> bool:
        return writable is None or any(folder in path.parents for folder in writable)

    def is_seen(path: Path) -> bool:
        return is_open(path) or _TMP not in path.parents or not tops.isdisjoint((path, *path.parents))

    readonly = [path for path in confinement.readonly if is_open(path) or path in (writable or ())]
    unreadable = list(filter(is_seen, confinement.unreadable))
    screens = [screen for screen in confinement.screens if is_seen(screen.folder)]
    for folder, shown, links in screens:
        yield "--tmpfs", folder
        yield from (("--ro-bind-try", path, path) for path in shown)
        yield from (("--symlink", text, path) for path, text in links.items())
    # A mount point cannot be renamed. Without these, `mv` takes a parent away, and its masks with it.
    parents = {parent for path in (*readonly, *unreadable) for parent in path.parents[:-1] if is_open(parent)}
    # Each is covered by the next one up, since no file can be renamed or linked across a visible mount.
    for path in (*sorted(parents, reverse=True), *(writable or ())):
        yield "--dev-bind" if writable is None else "--bind", path, path
    yield "--proc", "/proc"
    yield from (("--ro-bind", path, path) for path in readonly)
    yield from (("--ro-bind", copy, path) for path, copy in confinement.stand_ins.items())
    for path in unreadable:
        if path.is_dir():
            yield "--perms", "0000", "--tmpfs", path, "--remount-ro", path
        else:
            yield "--ro-bind", "/dev/null", path  # a device on such a mount cannot be opened, even by root
    yield from (("--ro-bind", copy, path) for path, copy in confinement.cleaned.items() if is_seen(path))
    yield "--tmpfs", confinement.hidden, "--bind", scratch, scratch
    # Last, since the mounts above may have to make their places in a screen.
    for folder, _, _ in screens:
        if not any(map(folder.is_relative_to, unreadable)):
            yield "--remount-ro", folder


def _filter_file(folder: Path, *, unix: bool) -> Path:
    path = folder / ("seccomp-unix" if unix else "seccomp")
    if not path.exists():
        draft = folder / f"seccomp-{os.urandom(8).hex()}"
        draft.write_bytes(_filter(unix=unix))
        draft.replace(path)
    return path


def _filter(*, unix: bool) -> bytes:
    """Refuse the sockets that a network namespace does not contain, such as Docker's and ssh-agent's.

    `unix` leaves the Unix ones to Landlock.
    """
    if_unix = "allow" if unix else "deny"
    architecture, socket, socketpair = _SYSCALLS[platform.machine()]
    load, equal, at_least, mask, finish = 0x20, 0x15, 0x35, 0x54, 0x06
    program: list[tuple[int, int | str, int | str, int]] = [
        (load, 0, 0, 4),
        (equal, 0, "deny", architecture),
        (load, 0, 0, 0),
        (at_least, "deny", 0, 0x40000000),  # the x32 numbers of the same calls
        (equal, "deny", 0, 425),  # io_uring_setup, which can open sockets too
        (equal, 0, 6, socketpair),
        (load, 0, 0, 16),
        (equal, 0, "deny", 1),  # AF_UNIX
        (load, 0, 0, 24),
        (mask, 0, 0, 0xF),
        (equal, "allow", 0, 1),  # SOCK_STREAM and SOCK_SEQPACKET; a datagram pair can send to any address
        (equal, "allow", if_unix, 5),
        (equal, 0, "allow", socket),
        (load, 0, 0, 16),
        (equal, if_unix, 0, 1),  # AF_UNIX
        (equal, "allow", 0, 2),  # AF_INET
        (equal, "allow", 0, 10),  # AF_INET6
        (equal, "allow", "deny", 16),  # AF_NETLINK
        (finish, 0, 0, 0x7FFF0000),
        (finish, 0, 0, 0x00050000 | errno.EPERM),
    ]
    labels = {"allow": len(program) - 2, "deny": len(program) - 1}
    return b"".join(
        struct.pack(
            "HBBI", code, *(labels[to] - at - 1 if isinstance(to, str) else to for to in jumps), value
        )
        for at, (code, *jumps, value) in enumerate(program)
    )
