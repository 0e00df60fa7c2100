"""All that the command line prints passes through here, so that no text can act as a control code."""

import os
import re
import select
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

Span = tuple[str, str]
"""Text, and its style in rich's words."""

# Control codes but tab and line feed, and the characters that break or reorder a line.
_ACTIVE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


class OutputLost(Exception):
    """The output cannot be written; the cause is the OSError."""


def escaped(text: str) -> str:
    """The text on one line, with all that cannot be seen spelt out as in Python."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


class Screen:
    """An output stream: coloured by rich on a terminal, and plain elsewhere."""

    def __init__(self, stream: TextIO | None, *, colour: bool = True) -> None:
        self._stream = stream
        self._console = None
        if colour and stream and stream.isatty():
            from rich.console import Console

            self._console = Console(file=stream, soft_wrap=True)

    def show(self, spans: Iterable[Span]) -> None:
        """Raises OutputLost."""
        safe = [(_ACTIVE.sub(lambda found: escaped(found[0]), text), style) for text, style in spans]
        if self._stream is None:
            return
        text = self._paint(safe) if self._console else "".join(text for text, _ in safe)
        data = memoryview(text.encode(self._stream.encoding, "backslashreplace"))
        # Past Python's buffer, whose last flush would complain of a closed pipe at exit.
        try:
            while data:
                select.select([], [self._stream], [])  # another program may have left it non-blocking
                with suppress(BlockingIOError):
                    data = data[os.write(self._stream.fileno(), data) :]
        except OSError as error:
            raise OutputLost(error.strerror) from error

    def line(self, text: str = "", style: str = "") -> None:
        self.show([(text, style), ("\n", "")])

    def _paint(self, spans: list[Span]) -> str:
        from rich.segment import Segment, Segments

        assert self._console
        segments = (Segment(text, self._console.get_style(style) if style else None) for text, style in spans)
        with self._console.capture() as capture:
            self._console.print(Segments(segments), end="")
        return capture.get()


def note(text: str) -> None:
    """A line on standard error."""
    with suppress(OutputLost):
        Screen(sys.stderr, colour=False).line(text)
