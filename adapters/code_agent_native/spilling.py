"""Keeps a long tool result out of the history."""

import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from code_agent.adapter.support import MAX_LINE
from code_agent_native.history import excerpt, tokens
from code_agent_native.items import text_of
from code_agent_native.reply import Json

_SHOWN = 2000
_FILE = re.compile(r"/result-\w{8}\.txt")
_LOST = (
    "(The result-*.txt files that held earlier long results no longer exist. "
    "If you need such a result, make its call again.)"
)


def shorten(tool: str, text: str, limit: int, folder: Path | None) -> str:
    """What the model gets for a text over `limit` tokens. It blocks.

    `folder` is None if the model cannot read files.
    """
    # A page that went to a file could only be read as another page that goes to a file.
    if tool == "Read" and (page := _first_lines(text, limit)):
        return page
    if folder:
        # Read cuts a long line short.
        lines = [
            line[at : at + MAX_LINE] for line in text.split("\n") for at in range(0, len(line) or 1, MAX_LINE)
        ]
        # Directly in the folder and under a new name: commands can write there, and could plant a link.
        with suppress(OSError):
            descriptor, path = tempfile.mkstemp(".txt", "result-", folder)
            with open(descriptor, "wb") as file:
                file.writelines(f"{line}\n".encode(errors="replace") for line in lines)
            return (
                f"{excerpt(text, min(limit // 2, _SHOWN))}\n\n(The result is too long to show. Until this "
                f"task ends, its {len(lines)} lines are in {path} with long ones folded. Use Read with "
                "offset and limit.)"
            )
    return f"{excerpt(text, limit)}\n\n(The result is too long to show; ask for less at once.)"


def lost_files(items: Sequence[Json]) -> str | None:
    """What to tell a resumed model, if it has heard of such a file since it was last told."""
    texts = takewhile(lambda text: text != _LOST, map(text_of, reversed(items)))
    return _LOST if any(map(_FILE.search, texts)) else None


def _first_lines(page: str, limit: int) -> str | None:
    lines = page.split("\n")
    for place, line in enumerate(lines):
        limit -= tokens(f"{line}\n")
        if limit < 0 and place:
            if number := re.match(r" *(\d+)\t", line):
                return "\n".join([*lines[:place], f"(There is more; continue with offset={number[1]}.)"])
            # Only the last line of a numbered page has no number. It says how to read on.
            return page if place == len(lines) - 1 and re.match(r" *\d+\t", page) else None
    return page if re.match(r" *\d+\t", page) else None
