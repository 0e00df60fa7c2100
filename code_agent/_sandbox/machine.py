"""Which sandbox works on this machine."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from code_agent._sandbox import bubblewrap, landlock, seatbelt
from code_agent._sandbox.confinement import Confinement
from code_agent._system.programs import find_program
from code_agent.processes import temp_root

Wrap = Callable[[Confinement], list[str]]


@dataclass(frozen=True, slots=True)
class Support:
    """The result of trying the sandbox."""

    wrap: Wrap | None
    """Gives the words that confine a command; None if nothing here can."""
    detail: str
    """The program that works; or what is wrong, and its fix."""


def sandbox_support() -> Support:
    """Run one confined command, once for each process. `CODE_AGENT_BWRAP` names another bubblewrap."""
    if sys.platform == "darwin":
        return _support("sandbox-exec")
    return _support(os.environ.get("CODE_AGENT_BWRAP") or find_program("bwrap"))


@cache
def _support(program: str | None) -> Support:
    if program is None:
        return Support(None, "bubblewrap is not installed; install it (apt-get install bubblewrap).")
    if program == "sandbox-exec":
        problem = _try(seatbelt.wrapper)
        return (
            Support(None, f"sandbox-exec fails ({problem}).")
            if problem
            else Support(seatbelt.wrapper, program)
        )
    for user_namespace in (False, True) if os.geteuid() == 0 else (True,):
        plain = partial(bubblewrap.wrapper, program, user_namespace=user_namespace, own_sockets=False)
        if not (problem := _try(plain)):
            return Support(_with_own_sockets(plain), program)
    return Support(None, f"{program} cannot start ({problem}); let it create user namespaces.")


def _with_own_sockets(plain: "partial[list[str]]") -> Wrap:
    """Landlock is tried at the first command, so that no task's start waits for it."""

    @cache
    def best() -> Wrap:
        better = partial(plain, own_sockets=True)
        return better if landlock.worth_trying() and not _try(better) else plain

    return lambda confinement: best()(confinement)


def _try(wrap: Wrap) -> str | None:
    with tempfile.TemporaryDirectory(dir=temp_root()) as scratch:
        try:
            words = wrap(Confinement(writable=[], scratch=Path(scratch), hidden=temp_root(), env={}))
            done = subprocess.run(
                [*words, "/bin/sh", "-c", ":"], capture_output=True, cwd="/", env={}, timeout=10, text=True
            )
        except (OSError, KeyError, subprocess.TimeoutExpired) as error:
            return repr(error)
    return (done.stderr.strip() or f"exit code {done.returncode}") if done.returncode else None
