"""The built-in tools, under their canonical names and in ready sets."""

import os

from code_agent.tools.builtin.editing import Edit, MultiEdit, Write
from code_agent.tools.builtin.files import Copy, Delete, Move
from code_agent.tools.builtin.notebooks import NotebookEdit, NotebookRead
from code_agent.tools.builtin.previews import preview
from code_agent.tools.builtin.reading import LS, Read, ReadMany
from code_agent.tools.builtin.searching import Glob, Grep, Tree
from code_agent.tools.builtin.shell import Bash, BashOutput, KillShell
from code_agent.tools.builtin.todos import TodoRead, TodoWrite
from code_agent.tools.builtin.web import TAVILY_KEY, WebFetch, WebSearch
from code_agent.tools.tool import Tool

__all__ = [
    "ALL",
    "BASIC",
    "LS",
    "READ_ONLY",
    "Bash",
    "BashOutput",
    "Copy",
    "Delete",
    "Edit",
    "Glob",
    "Grep",
    "KillShell",
    "Move",
    "MultiEdit",
    "NotebookEdit",
    "NotebookRead",
    "Read",
    "ReadMany",
    "TodoRead",
    "TodoWrite",
    "Tree",
    "WebFetch",
    "WebSearch",
    "Write",
    "available",
    "preview",
]

READ_ONLY = (Read, ReadMany, Grep, Glob, LS, Tree, NotebookRead)
BASIC = (Read, Write, Edit, Bash, Grep, Glob)
ALL = (
    *BASIC,
    MultiEdit,
    Delete,
    Move,
    Copy,
    ReadMany,
    LS,
    Tree,
    NotebookRead,
    NotebookEdit,
    TodoWrite,
    TodoRead,
    BashOutput,
    KillShell,
    WebFetch,
    WebSearch,
)


def available() -> list[Tool]:
    """The tools that can work here: all, less WebSearch if it has no key."""
    return [each for each in ALL if each is not WebSearch or os.environ.get(TAVILY_KEY, "").strip()]
