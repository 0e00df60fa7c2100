"""Reads the patches that `git diff-tree --full-index` writes."""

import codecs
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

from code_agent._workspace.disk import EXECUTABLE, FILE, SYMLINK, display
from code_agent._workspace.objects import algorithm_of, object_id
from code_agent.events import ChangeKind, FileChange, Hunk

_START = b"diff --git "
_HEADER = re.compile(
    rb"diff --git (?P<names>.+)\n"
    rb"(?:old mode (?P<old_mode>\d+)\nnew mode (?P<changed_mode>\d+)\n)?"
    rb"(?:new file mode (?P<added>\d+)\n|deleted file mode (?P<deleted>\d+)\n)?"
    rb"(?:similarity index .+\nrename from (?P<source>.+)\nrename to (?P<target>.+)\n)?"
    rb"(?P<index>index (?P<old_oid>\w+)\.\.(?P<oid>\w+)(?: (?P<mode>\d+))?\n)?"
)
_HUNK = re.compile(r"@@ -(\d{1,20})(?:,(\d{1,20}))? \+(\d{1,20})(?:,(\d{1,20}))? @@")
_FIRST_HUNK = re.compile(rb"--- .+\n\+\+\+ .+\n@@ ")
# The line that starts either half of a binary patch, or one from a header, which no body holds.
_MARK = re.compile(rb"\n(?:literal|delta|(diff|index|old|new|deleted|similarity|rename)) ")
_EMPTY = {object_id(algorithm, b"") for algorithm in ("sha1", "sha256")}
_WINDOW = 1 << 20
_NO_CONTENT = b"Binary files "
_QUOTED = re.compile(rb'"(?:[^"\\]|\\(?:[abtnvfr"\\]|[0-3][0-7]{2}))*"')


@dataclass(slots=True, frozen=True)
class FilePatch:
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
    _patch: bytes = field(repr=False)
    # Places, not views: thousands of those bring on a full garbage collection, which stalls the event loop.
    _start: int
    _middle: int
    _end: int

    @property
    def body(self) -> memoryview:
        return memoryview(self._patch)[self._middle : self._end]

    @property
    def whole(self) -> memoryview:
        return memoryview(self._patch)[self._start : self._end]


def sections(patch: bytes) -> Iterator[FilePatch]:
    """Raises ValueError for anything but a git patch."""
    for start, end in pairwise([0, *_lines_with(_START, patch), len(patch)]):
        if (match := _HEADER.match(patch, start, end)) is None:
            raise ValueError("it does not start with a `diff --git` line")
        if match["source"]:
            old, new = _unquote(match["source"]), _unquote(match["target"])
        else:  # The two names are the same but for `a/` and `b/`.
            old = new = _unquote(match["names"][: len(match["names"]) // 2])[2:]
        if not (old and new) or b"\0" in old + new:
            raise ValueError("a `diff --git` line names no file")
        yield FilePatch(
            old_path=None if match["added"] else old,
            new_path=None if match["deleted"] else new,
            new_mode=match["added"] or match["changed_mode"] or match["mode"],
            old_mode=match["deleted"] or match["old_mode"] or match["mode"],
            old_oid=match["old_oid"].decode() if match["old_oid"] else None,
            new_oid=match["oid"].decode() if match["oid"] else None,
            header=match[0].removesuffix(match["index"] or b""),
            _patch=patch,
            _start=start,
            _middle=match.end(),
            _end=end,
        )


def check(part: FilePatch) -> None:
    """Raises ValueError for the damage that `git apply` would pass over, and so apply a part of the patch."""
    start, modes = bytes(part.body[:16]), {part.old_mode, part.new_mode} - {None}
    ends = len(part.whole) - len(part.body) - 1
    marks = [
        match[1]
        for window in range(ends, len(part.whole), _WINDOW)
        for match in _MARK.finditer(part.whole, window, window + _WINDOW + 32)
        if match.start() < window + _WINDOW
    ]
    if start == b"GIT binary patch":
        sound = len(marks) == 2 and not any(marks) and bytes(part.body[-2:]) == b"\n\n"
    elif start:
        sound = not marks and bool(_FIRST_HUNK.match(part.body)) and bytes(part.body[-1:]) == b"\n"
        sound = sound and (bool(part.old_path and part.new_path) or _holds_the_file(part))
    elif part.old_path and part.new_path:
        moved = part.old_path != part.new_path
        sound = not part.new_oid and (
            b"\nsimilarity index 100%\n" in part.header if moved else len(modes) == 2
        )
    else:
        sound = (part.old_oid if part.old_path else part.new_oid) in _EMPTY
    # Without its `index` line, nothing would tell a later edit from the task's.
    if not sound or (start and not (part.new_oid and modes)) or modes - {FILE, EXECUTABLE, SYMLINK}:
        raise ValueError(f"its part for {display(part.new_path or part.old_path or b'')} is damaged")


def _holds_the_file(part: FilePatch) -> bool:
    """Whether the one hunk of an added or deleted text is all of it. Git is not asked to remove a file."""
    sign, oid = (b"\n-", part.old_oid) if part.old_path else (b"\n+", part.new_oid)
    lines = b"\n" + bytes(part.body).split(b"\n", 3)[-1].removesuffix(b"\n\\ No newline at end of file\n")
    return oid == object_id(algorithm_of(oid), lines.replace(sign, b"\n")[1:])


def placeholder(path: bytes, old_mode: bytes | None, new_mode: bytes | None) -> bytes:
    """A section without its content, in the form that `git diff` has for that. `git apply` refuses it."""
    escaped = re.sub(rb'[\0-\x1f"\\]', lambda match: b"\\%03o" % ord(match[0]), path)
    form = b"%s/%s" if escaped == path and b" " not in path else b'"%s/%s"'
    old, new = form % (b"a", escaped), form % (b"b", escaped)
    header = b"diff --git %s %s\n" % (old, new)
    if not old_mode:
        header, old = header + b"new file mode %s\n" % new_mode, b"/dev/null"
    elif not new_mode:
        header, new = header + b"deleted file mode %s\n" % old_mode, b"/dev/null"
    return header + b"%s%s and %s differ\n" % (_NO_CONTENT, old, new)


def left_out(patch: bytes) -> list[bytes]:
    """The files whose change the patch names, but does not hold."""
    if next(_lines_with(_NO_CONTENT, patch), None) is None:
        return []
    lacking = (part for part in sections(patch) if part.body[: len(_NO_CONTENT)] == _NO_CONTENT)
    return [part.new_path or part.old_path or b"" for part in lacking]


def quote_names(patch: bytes) -> bytes:
    """`git apply` cannot read git's own header for a file in a folder whose name ends in a space."""
    pieces, position = [], 0
    for start in (0, *_lines_with(_START, patch)):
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


def _describe(section: FilePatch) -> FileChange:
    old, new = (display(path) if path else None for path in (section.old_path, section.new_path))
    change: ChangeKind = (
        "modified" if old == new else "renamed" if old and new else "added" if new else "deleted"
    )
    binary = bytes(section.body[:16]).startswith((b"GIT binary patch", _NO_CONTENT))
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


def _lines_with(start: bytes, patch: bytes) -> Iterator[int]:
    # In windows, as one search of a huge patch would keep the GIL from the event loop.
    for window in range(0, len(patch), _WINDOW):
        position, limit = window, window + _WINDOW + len(start)
        while position := patch.find(b"\n" + start, position, limit) + 1:
            yield position


def _unquote(name: bytes) -> bytes:
    if not name.startswith(b'"'):
        return name
    if not _QUOTED.fullmatch(name):
        raise ValueError("a file's name is wrongly quoted")
    return codecs.decode(name[1:-1], "unicode_escape").encode("latin-1")
