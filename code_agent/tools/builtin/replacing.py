"""Replaces text as the model saw it in bytes as they are.

The model sees LF for CRLF and U+FFFD for a byte that is not UTF-8; the file keeps its own.
"""

import re
from bisect import bisect_left
from difflib import SequenceMatcher

from code_agent.backends.protocol import MAX_WHOLE_FILE
from code_agent.tools.builtin.declare import Refusal, readable

_ODD = "[\ufffd\udc80-\udcff]"
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


def replace(data: bytes, old: str, new: str, everywhere: bool) -> tuple[bytes, int]:
    """`data` with `old` replaced, and in how many places."""
    if old == new:
        raise Refusal("old_string and new_string are the same, so there is nothing to change.")
    if not old:
        if data:
            raise Refusal("old_string is empty but the file is not; give the text to replace.")
        return new.encode(), 1
    text = data.decode(errors="surrogateescape")
    # A model that writes CR itself means the endings as written.
    literal = "\r" in old
    pattern = re.escape(old).replace("\ufffd", _ODD)
    found = re.compile(pattern if literal else pattern.replace("\\\n", r"\r?\n"))
    first = found.search(text)
    if not first:
        raise Refusal(
            "old_string is not in the file. Read the file again and copy the text exactly, "
            "with its indentation and without line numbers."
        )
    count = sum(1 for _ in found.finditer(text))
    another = found.search(text, first.start() + (2 if first[0].startswith("\r\n") else 1))
    if not everywhere and another:
        raise Refusal(
            f"old_string is in the file {max(count, 2)} times. Add surrounding lines to make it unique, "
            "or set replace_all."
        )
    if len(data) + count * (len(new) - len(old)) > MAX_WHOLE_FILE:
        raise Refusal(
            f"That would make the file larger than {MAX_WHOLE_FILE >> 20} MB; use a command instead."
        )
    ends = [each.start() for each in re.finditer("\n", text)] if "\r\n" in text else []

    def respell(match: re.Match[str]) -> str:
        if literal:
            return _with_odd_bytes(new, match[0])
        # New lines end as the one where the match starts does, or the one before an unfinished last line.
        end = ends[min(bisect_left(ends, match.start()), len(ends) - 1)] if ends else 0
        return _respelt(match[0], old, new, "\r\n" if end and text[end - 1] == "\r" else "\n")

    return found.sub(respell, text).encode(errors="surrogateescape"), count


def _respelt(actual: str, old: str, new: str, ending: str) -> str:
    """`new`, with the actual bytes of each line that it shares with `old`."""
    if actual == old and ending == "\n":
        return new
    actuals, olds, news = _LINE.findall(actual), _LINE.findall(old), _LINE.findall(new)
    parts = []
    for change, start, stop, new_start, new_stop in SequenceMatcher(None, olds, news).get_opcodes():
        was = "".join(actuals[start:stop])
        fresh = re.sub(r"\r?\n", ending, "".join(news[new_start:new_stop]))
        parts.append(was if change == "equal" else _with_odd_bytes(fresh, was))
    return "".join(parts)


def _with_odd_bytes(new: str, actual: str) -> str:
    """`new`, with each U+FFFD turned back into the byte that it stood for."""
    if "\ufffd" not in new or readable(actual) == actual:
        return new
    odd = re.findall(_ODD, actual)
    if len(set(odd)) == 1:
        return new.replace("\ufffd", odd[0])
    if len(odd) != new.count("\ufffd"):
        raise Refusal(
            "Each \ufffd stands for a byte that is not UTF-8, and it is unclear which ones new_string keeps. "
            "Make smaller edits that leave them out."
        )
    remaining = iter(odd)
    return re.sub("\ufffd", lambda _: next(remaining), new)
