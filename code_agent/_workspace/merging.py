"""Tells a task's edit of a file from a later edit by somebody else."""

from collections.abc import Callable
from difflib import SequenceMatcher
from itertools import takewhile

from code_agent._workspace.disk import SYMLINK
from code_agent._workspace.objects import FileVersion, Status, same_content

_MAX_LINES = 20_000
"""Between the first and the last changed line. Matching them can take quadratic time."""

_Edit = tuple[int, int, list[bytes]]


def without(
    before: FileVersion | None,
    after: FileVersion | None,
    later: FileVersion | None,
    read: Callable[[str], bytes],
    add: Callable[[bytes], str],
) -> tuple[FileVersion | None, bool]:
    """`later` less the task's step from `before` to `after`, and whether all of that step could come out.

    What both changed stays as `later` has it. `read` and `add` turn an id into content and back.
    """
    if same_content(before, after) and not (before and after and before.permissions != after.permissions):
        return later, True
    if not (before and after and later):
        return (before, True) if same_content(after, later) else (later, same_content(before, later))
    if later.oid in (after.oid, before.oid):
        oid, whole = before.oid, True
    elif before.oid == after.oid:
        oid, whole = later.oid, True
    elif all(entry.is_read and entry.mode != SYMLINK for entry in (before, after, later)):
        content, whole = _merge(read(before.oid), read(after.oid), read(later.oid))
        oid = add(content)
    else:
        return later, False
    if SYMLINK in (before.mode, after.mode, later.mode):
        return before if oid == before.oid else later, whole
    status = (before if oid == before.oid else later).status
    if status and before.status and after.status and later.status:
        old, then, now = (Status.unpack(entry.status) for entry in (before, after, later))
        status = Status.unpack(status)._replace(mode=old.mode if now.mode == then.mode else now.mode).pack()
    return FileVersion(before.mode if later.mode == after.mode else later.mode, oid, status), whole


def _merge(before: bytes, after: bytes, later: bytes) -> tuple[bytes, bool]:
    """Git's merge would refuse edits that only touch, such as two lines added at the end."""
    if b"\0" in before + after + later:
        return later, False
    lines = after.splitlines(keepends=True)
    back, theirs = (_edits(lines, text.splitlines(keepends=True)) for text in (before, later))
    taken = {line for start, end, _ in theirs for line in range(start, end)}
    seams = {seam for start, end, _ in theirs for seam in range(start + 1, end)}
    added = {start for start, end, _ in theirs if start == end}
    free = [
        (start, end, new)
        for start, end, new in back
        if taken.isdisjoint(range(start, end))
        and (start not in seams if start == end else not new or added.isdisjoint(range(start + 1, end)))
    ]
    merged, position = [], 0
    for start, end, new in sorted([*free, *theirs], key=lambda edit: edit[:2]):
        merged += [*lines[position:start], *new]
        position = max(position, end)
    return b"".join([*merged, *lines[position:]]), len(free) == len(back)


def _edits(old: list[bytes], new: list[bytes]) -> list[_Edit]:
    """Each as the range of old lines, and what takes their place."""
    head = _shared(old, new)
    tail = _shared(old[head:][::-1], new[head:][::-1])
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    if len(old) + len(new) > _MAX_LINES:
        return [(head, head + len(old), new)]
    steps = SequenceMatcher(None, old, new).get_opcodes()
    return [(head + a, head + b, new[c:d]) for kind, a, b, c, d in steps if kind != "equal"]


def _shared(ours: list[bytes], theirs: list[bytes]) -> int:
    return sum(takewhile(bool, map(bytes.__eq__, ours, theirs)))
