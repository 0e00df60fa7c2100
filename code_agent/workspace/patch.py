"""Reads the patches that `git diff-tree --full-index` writes."""

import codecs
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from code_agent.workspace.changes import ChangeKind, FileChange, Hunk
from code_agent.workspace.disk import display

_START = b"diff --git "
_HEADER = re.compile(
    rb"diff --git (?P<names>.+)\n"
    rb"(?:old mode (?P<old_mode>\d+)\nnew mode (?P<changed_mode>\d+)\n)?"
    rb"(?:new file mode (?P<added>\d+)\n|deleted file mode (?P<deleted>\d+)\n)?"
    rb"(?:similarity index .+\nrename from (?P<source>.+)\nrename to (?P<target>.+)\n)?"
    rb"(?P<index>index (?P<old_oid>\w+)\.\.(?P<oid>\w+)(?: (?P<mode>\d+))?\n)?"
)
_HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")
_WINDOW = 1 << 20


@dataclass(slots=True, frozen=True)
class Section:
    """One file's part of a patch. A file that became a symlink has two: a deletion, then an addition."""

    old_path: bytes | None
    new_path: bytes | None
    old_mode: bytes | None
    new_mode: bytes | None
    old_oid: str | None
    new_oid: str | None
    """None if the content is the same as before."""
    header: bytes
    """Without the `index` line, which means nothing to a reader."""
    body: memoryview
    whole: memoryview


def sections(patch: bytes) -> Iterator[Section]:
    """Raises ValueError for anything but a git patch."""
    for start, end in pairwise([0, *_boundaries(patch), len(patch)]):
        if (match := _HEADER.match(patch, start, end)) is None:
            raise ValueError("it does not start with a `diff --git` line")
        # Unless the file was renamed, the two names are the same but for `a/` and `b/`.
        path = b"" if match["source"] else _unquote(match["names"][: len(match["names"]) // 2])[2:]
        yield Section(
            old_path=None if match["added"] else path or _unquote(match["source"]),
            new_path=None if match["deleted"] else path or _unquote(match["target"]),
            new_mode=match["added"] or match["changed_mode"] or match["mode"],
            old_mode=match["deleted"] or match["old_mode"] or match["mode"],
            old_oid=match["old_oid"].decode() if match["old_oid"] else None,
            new_oid=match["oid"].decode() if match["oid"] else None,
            header=match[0].removesuffix(match["index"] or b""),
            body=memoryview(patch)[match.end() : end],
            whole=memoryview(patch)[start:end],
        )


def quote_names(patch: bytes) -> bytes:
    """`git apply` cannot read git's own header for a file in a folder whose name ends in a space."""
    pieces, position = [], 0
    for start in (0, *_boundaries(patch)):
        match = _HEADER.match(patch, start)
        if match and not match["source"] and b" /" in match["names"] and not match["names"].startswith(b'"'):
            path = match["names"][2 : len(match["names"]) // 2]
            pieces += [patch[position : match.start("names")], b'"a/%s" "b/%s"' % (path, path)]
            position = match.end("names")
    return b"".join([*pieces, patch[position:]])


def describe(patch: bytes, is_secret: Callable[[bytes], bool]) -> list[FileChange]:
    files: list[FileChange] = []
    previous = None
    for section in sections(patch):
        file = _describe(section)
        if any(is_secret(path) for path in {section.old_path, section.new_path} if path):
            file = replace(file, diff="", hunks=[])
        if previous and (previous.old_path, previous.new_path) == (section.new_path, section.old_path):
            gone = files.pop()
            file = replace(
                file,
                change="modified",
                diff=gone.diff + file.diff,
                removed=gone.removed,
                hunks=gone.hunks + file.hunks,
                binary=gone.binary or file.binary,
            )
        files.append(file)
        previous = section
    return files


def _describe(section: Section) -> FileChange:
    old, new = (display(path) if path else None for path in (section.old_path, section.new_path))
    change: ChangeKind = (
        "modified" if old == new else "renamed" if old and new else "added" if new else "deleted"
    )
    binary = bytes(section.body[:16]).startswith((b"GIT binary patch", b"Binary files "))
    body = "Binary file differs\n" if binary else str(section.body, "utf-8", "replace")
    hunks: list[Hunk] = []
    added = removed = 0
    for line in body.split("\n")[:-1]:
        if line.startswith("@") and (match := _HUNK.match(line)):
            old_start, old_lines, new_start, new_lines = map(int, match.groups("1"))
            hunks.append(Hunk(old_start, old_lines, new_start, new_lines, []))
        elif hunks:
            hunks[-1].lines.append(line)
            added += line.startswith("+")
            removed += line.startswith("-")
    return FileChange(
        path=new or old or "",
        change=change,
        old_path=old if change == "renamed" else None,
        diff=section.header.decode(errors="replace") + body,
        added=added,
        removed=removed,
        hunks=hunks,
        binary=binary,
    )


def _boundaries(patch: bytes) -> Iterator[int]:
    # In windows, as one search of a huge patch would keep the GIL from the event loop.
    for window in range(0, len(patch), _WINDOW):
        position, limit = window, window + _WINDOW + len(_START)
        while position := patch.find(b"\n" + _START, position, limit) + 1:
            yield position


def _unquote(name: bytes) -> bytes:
    if not name.startswith(b'"'):
        return name
    return codecs.decode(name[1:-1], "unicode_escape").encode("latin-1")
