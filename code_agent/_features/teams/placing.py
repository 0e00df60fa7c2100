"""Finds where a patch's edits belong in a file that has changed since.

Git takes the nearest lines that look right, which in a file that repeats itself may be others.
"""

import io
import re
from dataclasses import dataclass

_HUNK = re.compile(rb"@@ -(\d+)(,\d+)? \+(\d+)(?:,(\d+))? @@")
_TOP, _END = b"\n\0\n", b"\0"


@dataclass(slots=True)
class _Hunk:
    header: re.Match[bytes]
    lines: list[bytes]

    @property
    def old(self) -> list[bytes]:
        pairs = zip(self.lines, [*self.lines[1:], b""], strict=True)
        return [
            line[1 : -1 if following.startswith(b"\\") else None]
            for line, following in pairs
            if line.startswith((b" ", b"-"))
        ]


def placed(part: bytes, result: bytes, now: bytes) -> bytes | None:
    """One file's patch, whose outcome was `result`, with its line numbers in `now`. None if in doubt."""
    pieces, hunks = list[bytes](), list[_Hunk]()
    for line in io.BytesIO(part):
        if header := _HUNK.match(line):
            hunks.append(_Hunk(header, []))
        else:
            (hunks[-1].lines if hunks else pieces).append(line)
    base = io.BytesIO(result).readlines()
    for hunk in reversed(hunks):
        start = max(int(hunk.header[3]) - 1, 0)
        base[start : start + int(hunk.header[4] or 1)] = hunk.old
    lines = [_TOP, *base, _END]
    then, now, free = b"".join(lines), _TOP + now + _END, 1
    for hunk in hunks:
        start, size = int(hunk.header[1]), len(hunk.old)
        found = _find(lines, start, start + size, then, now) if size else None
        if found is None or found < free:
            return None
        free, new = found + size, int(hunk.header[3]) + found - start
        pieces += [b"@@ -%d,%d +%d,%s @@\n" % (found, size, new, hunk.header[4] or b"1"), *hunk.lines]
    return b"".join(pieces)


def _find(lines: list[bytes], start: int, end: int, then: bytes, now: bytes) -> int | None:
    """Where these lines are now, if they are found once, with enough around them to tell them from others.

    Each side must tell by itself: deleting them could put the text of one side next to a twin.
    """

    def text(above: int, below: int) -> bytes:
        return b"\n" * (above < start) + b"".join(lines[max(start - above, 0) : end + below])

    def is_single(part: bytes, whole: bytes) -> bool:
        return 0 <= whole.find(part) == whole.rfind(part)

    margins = [0, *(2**power for power in range(len(lines).bit_length() + 1))]
    above = next((each for each in margins if is_single(text(each, 0), then)), len(lines))
    below = next((each for each in margins if is_single(text(0, each), then)), len(lines))
    if not is_single(part := text(above, below), now):
        return None
    return now.count(b"\n", 0, now.find(part)) + min(above, start)
