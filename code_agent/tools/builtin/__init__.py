"""The built-in tools, under their canonical names and in ready sets."""

from code_agent.tools.builtin.editing import Edit, MultiEdit, Write, preview
from code_agent.tools.builtin.reading import LS, Read
from code_agent.tools.builtin.searching import Glob, Grep
from code_agent.tools.builtin.shell import Bash, BashOutput, KillShell
from code_agent.tools.tool import Tool

__all__ = [
    "ALL",
    "BASIC",
    "LS",
    "READ_ONLY",
    "Bash",
    "BashOutput",
    "Edit",
    "Glob",
    "Grep",
    "KillShell",
    "MultiEdit",
    "Read",
    "Write",
    "available",
    "preview",
]

READ_ONLY = (Read, Glob, Grep, LS)
BASIC = (Read, Write, Edit, Bash, Grep, Glob)
ALL = (*BASIC, MultiEdit, LS, BashOutput, KillShell)


def available() -> list[Tool]:
    """The tools that can work here."""
    return list(ALL)
