"""Replaces text as the model saw it in bytes as they are.

The model sees LF for CRLF and U+FFFD for a byte that is not UTF-8; the file keeps its own.
"""

import re
from difflib import SequenceMatcher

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
    count = sum(1 for _ in found.finditer(text))
    if not count:
        raise Refusal(
            "old_string is not in the file. Read the file again and copy the text exactly, "
            "with its indentation and without line numbers."
        )
    first = found.search(text)
    assert first
    overlaps = found.search(text, first.start() + (2 if first[0].startswith("\r\n") else 1))
    if not everywhere and (count > 1 or overlaps):
        raise Refusal(
            f"old_string is in the file {max(count, 2)} times. Add surrounding lines to make it unique, "
            "or set replace_all."
        )
    last_end = text.rfind("\n")
    next_end = -1

    def respell(match: re.Match[str]) -> str:
        nonlocal next_end
        if literal:
            return _with_odd_bytes(new, match[0])
        if next_end < match.start() <= last_end or next_end < 0:
            next_end = text.find("\n", min(match.start(), max(last_end, 0)))
        end = next_end if match.start() <= last_end else last_end
        return _respelt(match[0], old, new, "\r\n" if end > 0 and text[end - 1] == "\r" else "\n")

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
