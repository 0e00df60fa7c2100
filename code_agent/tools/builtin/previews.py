"""Shows whoever approves a call what it would change."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from code_agent.tools.builtin import files
from code_agent.tools.builtin.declare import Refusal, readable
from code_agent.tools.builtin.disk import ToolFiles
from code_agent.tools.builtin.editing import planned

if TYPE_CHECKING:
    from code_agent.backends.mounts import Mounts

_GAP = "\n@@\n"
"""Stands between the hunks of a patch, in `old_string` and `new_string`."""


def preview(name: str, input: Mapping[str, Any], mounts: "Mounts | None" = None) -> str | None:
    """The unified diff that a call would make; None if it is no edit, would fail or would change nothing."""
    try:
        return readable(_describe(ToolFiles(Path(), mounts), name, input)) or None
    except Exception:
        return None


def _describe(disk: ToolFiles, name: str, input: Mapping[str, Any]) -> str:
    if name == "Delete" or (name == "Edit" and input.get("delete")):
        path = Path(input["file_path"])
        return _diff(path, files.own_content(disk, path), None, b"")
    if name in files.DECLARED:
        return _transfer(disk, name, *files.ends(disk, **files.DECLARED[name].check(input)))
    if name == "Write" and input.get("moved_from"):
        # Its content is only the hunks' new side; the move's Edit call shows what they change.
        return _transfer(disk, "Move", Path(input["moved_from"]), Path(input["file_path"]))
    if name == "Edit" and input.get("move_to"):
        path, target = Path(input["file_path"]), Path(input["move_to"])
        return _renamed(path, target) + _diff(path, disk.load(path), target, _patched(disk, input))
    try:
        change = planned(disk, name, input)
        path, after = change.path, change.data
    except Refusal:
        if name != "Edit" or _GAP not in input["old_string"]:
            raise
        path, after = Path(input["file_path"]), _patched(disk, input)
    return _diff(path, disk.load(path), path, after) if disk.exists(path) else _diff(None, b"", path, after)


def _transfer(disk: ToolFiles, name: str, source: Path, target: Path) -> str:
    heading = _renamed(source, target) if name == "Move" else f"copy from {source}\ncopy to {target}\n"
    if disk.stat(target):
        return heading + _diff(
            target, files.own_content(disk, target), target, files.own_content(disk, source)
        )
    return heading if name == "Move" else heading + _diff(None, b"", target, files.own_content(disk, source))


def _renamed(source: Path, target: Path) -> str:
    return f"rename from {source}\nrename to {target}\n"


def _patched(disk: ToolFiles, input: Mapping[str, Any]) -> bytes:
    """Apply hunks of whole lines, in order. One that fits twice is refused rather than guessed at."""
    lines = _lines(disk.load(Path(input["file_path"])))
    bare = [line.rstrip() for line in lines]
    done: list[str] = []
    added: list[str] = []
    start = 0
    for old, new in zip(input["old_string"].split(_GAP), input["new_string"].split(_GAP), strict=True):
        replacement = [f"{line}\n" for line in new.split("\n")] if new else []
        if not old:
            added += replacement
            continue
        wanted = [line.rstrip() for line in old.split("\n")]
        [place] = (at for at in range(start, len(bare)) if bare[at : at + len(wanted)] == wanted)
        done += lines[start:place] + replacement
        start = place + len(wanted)
    done += lines[start:]
    if added and done and not done[-1].endswith("\n"):
        done.append("\n")
    return "".join(done + added).encode(errors="surrogateescape")


def _diff(old: Path | None, before: bytes, new: Path | None, after: bytes) -> str:
    names = str(old or "/dev/null"), str(new or "/dev/null")
    if before == after:
        return "" if old and new else "--- {}\n+++ {}\n".format(*names)
    if b"\0" in before[:8000] + after[:8000]:
        return "Binary files {} and {} differ\n".format(*names)
    diff = difflib.unified_diff(_lines(before), _lines(after), *names)
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in diff
    )


def _lines(data: bytes) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", data.decode(errors="surrogateescape"))
