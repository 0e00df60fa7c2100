"""Runs a program, and logs each path that it or its children try to change. Arguments: the log, the program.

`witness` passes this text to a Python of its own. It imports only what is built in, to start quickly, and
it filters its own system calls too, so it must make none of those in `CALLS` once the filter is on.
"""

import _signal  # type: ignore[import-not-found]
import posix
import select
import sys
from _ctypes import call_function, dlopen, dlsym

# What a call does with a path: it follows a link there, takes the name itself, or takes all below it too.
FOLLOWS, NAME, TREE = range(3)
# Each call's numbers on x86_64 and aarch64; then for each path, which arguments hold its folder and itself.
CALLS = {
    "open": (2, None, (FOLLOWS, None, 0)),
    "openat": (257, 56, (FOLLOWS, 0, 1)),
    "openat2": (437, 437, (FOLLOWS, 0, 1)),
    "creat": (85, None, (FOLLOWS, None, 0)),
    "truncate": (76, 45, (FOLLOWS, None, 0)),
    "chmod": (90, None, (FOLLOWS, None, 0)),
    "fchmod": (91, 52, (FOLLOWS, 0, None)),
    "fchmodat": (268, 53, (FOLLOWS, 0, 1)),
    "fchmodat2": (452, 452, (FOLLOWS, 0, 1)),
    "rename": (82, None, (TREE, None, 0), (TREE, None, 1)),
    "renameat": (264, 38, (TREE, 0, 1), (TREE, 2, 3)),
    "renameat2": (316, 276, (TREE, 0, 1), (TREE, 2, 3)),
    "mkdir": (83, None, (NAME, None, 0)),
    "mkdirat": (258, 34, (NAME, 0, 1)),
    "mknod": (133, None, (NAME, None, 0)),
    "mknodat": (259, 33, (NAME, 0, 1)),
    "rmdir": (84, None, (NAME, None, 0)),
    "unlink": (87, None, (NAME, None, 0)),
    "unlinkat": (263, 35, (NAME, 0, 1)),
    "symlink": (88, None, (NAME, None, 1)),
    "symlinkat": (266, 36, (NAME, 1, 2)),
    "link": (86, None, (NAME, None, 0), (NAME, None, 1)),
    "linkat": (265, 37, (NAME, 0, 1), (NAME, 2, 3)),
}
FLAGS_ARGUMENT = {"open": 1, "openat": 2}
WRITES = posix.O_WRONLY | posix.O_RDWR | posix.O_CREAT | posix.O_TRUNC
ARM = posix.uname().machine == "aarch64"
ARCHITECTURE, SECCOMP = (0xC00000B7, 277) if ARM else (0xC000003E, 317)
BY_NUMBER = {row[ARM]: name for name, row in CALLS.items() if isinstance(row[ARM], int)}
# These numbers are those of linux/seccomp.h, linux/filter.h and linux/prctl.h.
LOAD, EQUAL, ANY_OF, FINISH, ALLOW, NOTIFY = 0x20, 0x15, 0x45, 0x06, 0x7FFF0000, 0x7FC00000
SET_FILTER, NEW_LISTENER, WAIT_KILLABLE, CONTINUE, WAKE_ON_SAME_CPU = 1, 8, 32, 1, 1
RECEIVE, SEND, SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
DEATH_SIGNAL, NO_NEW_PRIVILEGES = 1, 38


def libc(name: str, *arguments: int | bytes) -> int:
    return int(call_function(dlsym(dlopen(None), name), arguments))  # type: ignore[arg-type]


def number(data: bytes, at: int, size: int) -> int:
    return int.from_bytes(data[at : at + size], "little")


def pack(*fields: tuple[int, int]) -> bytes:
    return b"".join(value.to_bytes(size, "little") for value, size in fields)


def listen() -> int:
    """Put the filter on. Gives the descriptor on which calls are announced, or -1."""
    rows: list[tuple[int, ...]] = [(LOAD, 0, 0, 4), (EQUAL, 1, 0, ARCHITECTURE), (FINISH, 0, 0, ALLOW)]
    rows.append((LOAD, 0, 0, 0))
    for call, name in BY_NUMBER.items():
        test = []
        if name in FLAGS_ARGUMENT:
            test = [
                (LOAD, 0, 0, 16 + 8 * FLAGS_ARGUMENT[name]),
                (ANY_OF, 1, 0, WRITES),
                (FINISH, 0, 0, ALLOW),
            ]
        rows += [(EQUAL, 0, len(test) + 1, call), *test, (FINISH, 0, 0, NOTIFY)]  # type: ignore[list-item]
    rows.append((FINISH, 0, 0, ALLOW))
    code = b"".join(pack(*zip(row, (2, 1, 1, 4), strict=True)) for row in rows)
    content = id(code) + b"".__sizeof__() - 1  # it follows the object's header
    libc("prctl", NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    for flags in (NEW_LISTENER | WAIT_KILLABLE, NEW_LISTENER):  # the first needs Linux 5.19
        if (listener := libc("syscall", SECCOMP, SET_FILTER, flags, pack((len(rows), 8), (content, 8)))) >= 0:
            libc("ioctl", listener, SET_FLAGS, WAKE_ON_SAME_CPU)
            return listener
    return -1


def start(argv: list[str]) -> None:
    # Python ignores these signals and may set LC_CTYPE; the program must inherit neither.
    for each in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(each, _signal.SIG_DFL)
    with open("/proc/self/environ", "rb") as file:
        pairs = [each.partition(b"=") for each in file.read().split(b"\0")]
    posix.execve(argv[0], argv, {name: value for name, _, value in pairs if name})


def resolve(path: bytes) -> bytes:
    opened = posix.open(path, posix.O_PATH)
    try:
        return posix.readlink(b"/proc/self/fd/%d" % opened)
    finally:
        posix.close(opened)


def locate(path: bytes, follows: bool) -> bytes:
    """The real path of what may not exist yet. Empty if its folder does not."""
    try:
        if follows:
            return resolve(path)
    except OSError:
        pass
    try:
        for _ in range(40):
            folder, _, name = path.rpartition(b"/")
            path = (folder := resolve(folder)) + b"/" + name
            try:
                target = posix.readlink(path) if follows else b""
            except OSError:
                target = b""
            if not target:
                return path
            path = target if target.startswith(b"/") else folder + b"/" + target
    except OSError:
        pass
    return b""


def in_proc(path: bytes, descriptor: int) -> bytes:
    """Where a process's path is, from its folder in /proc."""
    # These lead elsewhere for each process. glibc's `lchmod` goes through one.
    for own, place in ((b"/proc/self/", b""), (b"/proc/thread-self/", b""), (b"/dev/fd/", b"fd/")):
        if path.startswith(own):
            return place + path[len(own) :]
    if path.startswith(b"/"):
        return b"root" + path
    return b"cwd/" + path if descriptor >> 31 else b"fd/%d/%s" % (descriptor, path)


def notes(request: bytes) -> bytes:
    """Each is a sign, a path and a NUL. `=` stands for the path alone, and `/` for all below it too."""
    pid, name = number(request, 8, 4), BY_NUMBER[number(request, 16, 4)]
    arguments = [number(request, 32 + 8 * place, 8) for place in range(4)]
    memory, found = posix.open(b"/proc/%d/mem" % pid, posix.O_RDONLY), b""
    try:
        if name == "openat2" and not number(posix.pread(memory, 8, arguments[2]), 0, 8) & WRITES:
            return b""
        for kind, folder, given in CALLS[name][2:]:  # type: ignore[misc]
            path = b"" if given is None else posix.pread(memory, 4096, arguments[given]).partition(b"\0")[0]
            descriptor = -1 if folder is None else arguments[folder] & 0xFFFFFFFF
            path = locate((b"/proc/%d/%s" % (pid, in_proc(path, descriptor))).rstrip(b"/"), kind == FOLLOWS)
            found += path and b"%s%s\0" % (b"/" if kind == TREE else b"=", path)
    finally:
        posix.close(memory)
    return found


def main(log_path: str, argv: list[str]) -> None:
    """An emptied log says that the program may have written anywhere."""
    log = posix.open(log_path, posix.O_WRONLY | posix.O_APPEND)
    libc("prctl", DEATH_SIGNAL, _signal.SIGKILL, 0, 0, 0)
    if (listener := listen()) < 0:
        posix.ftruncate(log, 0)
        start(argv)
    if not (child := posix.fork()):
        start(argv)
    waiting, noted, logging = select.poll(), {b""}, True
    waiting.register(listener, select.POLLIN)
    waiting.register(ended := posix.pidfd_open(child), select.POLLIN)
    while all(each != ended for each, _ in waiting.poll()):
        if libc("ioctl", listener, RECEIVE, request := bytes(80)):
            continue
        try:
            text = notes(request) if logging else b""
        except PermissionError:
            text, logging = b"", False
        except (OSError, OverflowError):  # a bad address, so the call fails too
            text = b""
        try:
            logging = logging and (text in noted or posix.write(log, text) == len(text))
        except OSError:
            logging = False
        if not logging:
            posix.ftruncate(log, 0)
        noted.add(text)
        libc("ioctl", listener, SEND, request[:8] + pack((0, 12), (CONTINUE, 4)))
    code = posix.waitstatus_to_exitcode(posix.waitpid(child, 0)[1])
    posix._exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
