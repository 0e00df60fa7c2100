"""Write, Edit and MultiEdit. Each plans a change, which is then stored or previewed."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from annotated_types import MinLen

from code_agent.tools.builtin.declare import Declared, Refusal, disk_of
from code_agent.tools.builtin.disk import ToolFiles
from code_agent.tools.builtin.replacing import replace
from code_agent.tools.builtin.seen import Seen
from code_agent.tools.tool import Tool, ToolContext


@dataclass(frozen=True, slots=True)
class PlannedEdit:
    """A file's next content, and what to tell the model once it is stored."""

    path: Path
    data: bytes
    report: str
    exact: bool = False
    """Whether it replaces only text that the model quoted, and so loses nothing that it has not seen."""


_editors: dict[str, tuple[Declared, Callable[..., PlannedEdit]]] = {}


def editor(name: str, plan: Callable[..., PlannedEdit]) -> Tool:
    """The tool that stores what `plan(disk, **arguments)` returns."""

    @functools.wraps(plan)
    def run(context: ToolContext, **arguments: Any) -> str:
        disk = disk_of(context)
        with disk.changing:
            change = plan(disk, **arguments)
            seen = Seen(context, change.path)
            if not change.exact:
                seen.check()
            behind = change.exact and seen.is_stale()
            disk.backend.write(str(change.path), change.data)
            if not behind:
                seen.note(change.data)
        return change.report

    declared = Declared(name, run)
    _editors[name] = declared, plan
    return declared.tool


def planned(disk: ToolFiles, name: str, input: Mapping[str, Any]) -> PlannedEdit:
    """What an editor would store. Raises KeyError for another tool."""
    declared, plan = _editors[name]
    return plan(disk, **declared.check(input))


def write(
    disk: ToolFiles,
    file_path: Annotated[str, "The file's path."],
    content: Annotated[str, "All of its text."],
) -> PlannedEdit:
    """Create a file, with any missing folders, or replace all of one. To change part of a file, use Edit."""
    path = disk.workspace / file_path
    if "\ufffd" in content and disk.exists(path) and not _is_utf8(disk.load(path)):
        raise Refusal(
            f"{path} has bytes that are not UTF-8, which Read shows as U+FFFD; writing that back would "
            "destroy them. Use Edit, which keeps them."
        )
    return PlannedEdit(path, content.encode(), f"{'Replaced' if disk.exists(path) else 'Created'} {path}.")


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="replace").encode() == data


_Old = Annotated[str, "The exact text to replace, without line numbers."]
_New = Annotated[str, "The text to put in its place."]
_All = Annotated[bool, "Replace every occurrence."]


@dataclass
class Replacement:
    old_string: _Old
    new_string: _New
    replace_all: _All = False


def edit(
    disk: ToolFiles,
    file_path: Annotated[str, "The file's path."],
    old_string: _Old,
    new_string: _New,
    replace_all: _All = False,
) -> PlannedEdit:
    """Replace text in a file. old_string must occur exactly once, unless replace_all is set, so include
    enough of the lines around it. Write line ends as LF; the file keeps its own."""
    return multi_edit(disk, file_path, [Replacement(old_string, new_string, replace_all)])


def multi_edit(
    disk: ToolFiles,
    file_path: Annotated[str, "The file's path."],
    edits: Annotated[list[Replacement], "The replacements, in order.", MinLen(1)],
) -> PlannedEdit:
    """Make several replacements in one file, each as Edit does and on the result of the one before.
    If any fails, none is made."""
    path = disk.workspace / file_path
    data = disk.load(path) if edits[0].old_string or disk.exists(path) else b""
    total = 0
    for number, each in enumerate(edits, 1):
        try:
            data, count = replace(data, each.old_string, each.new_string, each.replace_all)
        except Refusal as error:
            if len(edits) == 1:
                raise
            raise Refusal(f"Edit {number} of {len(edits)} failed, so none was made: {error}") from error
        total += count
    return PlannedEdit(path, data, f"Edited {path}: {total} replacement{'s' * (total > 1)}.", exact=True)


Write = editor("Write", write)
Edit = editor("Edit", edit)
MultiEdit = editor("MultiEdit", multi_edit)
