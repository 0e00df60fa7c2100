"""Lets a sandboxed command reach its own Unix sockets and no others, on Linux 7.1 and later."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

# Landlock forbids mounting, so this runs inside bubblewrap. It is text, not a file, since this package
# may be installed in the workspace, and it imports only what is built in or compiled, to start quickly.
# Any failure ends it before the command starts; a kernel refuses a right that it does not know.
# The numbers are those of linux/landlock.h, and the same on every architecture.
_LAUNCHER = """
import _signal, posix, sys
from _ctypes import call_function, dlopen, dlsym
CREATE_RULESET, ADD_RULE, RESTRICT_SELF, PATH_BENEATH = 444, 445, 446, 1
REFER, RESOLVE_UNIX, SCOPE_ABSTRACT_UNIX = 1 << 13, 1 << 16, 1
def call(*arguments):
    if (result := call_function(dlsym(dlopen(None), "syscall"), arguments)) < 0:
        sys.exit(f"The sandbox cannot start: Landlock's system call {arguments[0]} failed.")
    return result
def pack(*numbers):
    return b"".join(number.to_bytes(8, "little") for number in numbers)
rules = call(CREATE_RULESET, pack(REFER | RESOLVE_UNIX, 0, SCOPE_ABSTRACT_UNIX), 24, 0)
# Without this rule, no file can move to another folder.
call(ADD_RULE, rules, PATH_BENEATH, pack(REFER, posix.open("/", posix.O_PATH)), 0)
call(RESTRICT_SELF, rules, 0)
# Python ignores these signals and may set LC_CTYPE; the command must inherit neither.
for each in _signal.SIGPIPE, _signal.SIGXFSZ:
    _signal.signal(each, _signal.SIG_DFL)
with open("/proc/self/environ", "rb") as file:
    env = dict(each.split(b"=", 1) for each in file.read().split(b"\\0") if each.find(b"=") > 0)
posix.execve("/usr/bin/env", ["env", *sys.argv[1:]], env)
"""
_PYTHON = Path(os.path.realpath(getattr(sys, "_base_executable", "")))
_LIBRARY = Path(os.path.realpath(os.path.dirname(os.__file__)))

STEERING = ("PYTHONEXECUTABLE", "__PYVENV_LAUNCHER__")
"""Variables that move Python's library in spite of `-I`, and so must not reach the launcher."""


def worth_trying() -> bool:
    """Whether the kernel is new enough, and this program is a Python rather than one that embeds it."""
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return release >= (7, 1) and _PYTHON.name.startswith("python")


def launcher(avoiding: Iterable[Path]) -> list[str]:
    """Words that then act as `env` does; none if Python is among paths that are writable or hidden."""
    for path in avoiding:
        if _PYTHON.is_relative_to(path) or _LIBRARY.is_relative_to(path) or path.is_relative_to(_LIBRARY):
            return []
    return [str(_PYTHON), "-Xutf8", "-ISBc", _LAUNCHER]
