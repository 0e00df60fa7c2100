"""Asks the person at the terminal whether a call may run."""

import asyncio
import json
import os
import sys
import termios
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from code_agent.cli.ui.screen import Screen, Span, escaped
from code_agent.cli.ui.transcript import diff_style
from code_agent.permissions.calls import Allow, ApprovalRequest, Deny

_ANSWERS: dict[str, Allow | Deny] = {
    **dict.fromkeys(["y", "yes"], Allow()),
    **dict.fromkeys(["n", "no", ""], Deny()),
    **dict.fromkeys(["a", "always"], Allow(always=True)),
}
_IN_THE_DIFF = {"content", "old_string", "new_string", "edits", "new_source"}


def can_ask() -> bool:
    return os.isatty(0) and os.isatty(2)


class Approver:
    """`approve` is the task's callback. Its question waits until the transcript has caught up with it."""

    def __init__(self) -> None:
        self._screen = Screen(sys.stderr)
        self._waiting: deque[tuple[ApprovalRequest, asyncio.Future[Allow | Deny]]] = deque()
        self.asked = asyncio.Event()
        """Set while a question waits to be put."""

    async def approve(self, request: ApprovalRequest) -> Allow | Deny:
        answer: asyncio.Future[Allow | Deny] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, answer))
        self.asked.set()
        return await answer

    async def ask(self) -> None:
        """Put the next question. Returns once it is answered, has timed out or was cancelled."""
        request, answer = self._waiting.popleft()
        if not self._waiting:
            self.asked.clear()
        if answer.done():
            return
        await asyncio.to_thread(self._screen.show, _describe(request))
        with suppress(termios.error):
            termios.tcflush(0, termios.TCIFLUSH)  # what was typed earlier is no answer to this
        question = [(f"Allow this {escaped(request.name)} call? [y]es, [n]o, [a]lways: ", "bold yellow")]
        self._screen.show(question)

        def hear() -> None:
            try:
                typed = os.read(0, 4096).decode(errors="replace")
            except OSError:
                typed = ""
            if answer.done():
                return
            if (choice := _ANSWERS.get(typed.strip().lower())) is None:
                self._screen.show(question)
                return
            answer.set_result(choice)
            if not typed.endswith("\n"):
                self._screen.line()

        loop = asyncio.get_running_loop()
        loop.add_reader(0, hear)
        try:
            await asyncio.wait([answer])
        finally:
            loop.remove_reader(0)
        if answer.cancelled():
            self._screen.line()


def _describe(request: ApprovalRequest) -> Iterator[Span]:
    yield f"{escaped(request.name)} needs approval\n", "bold yellow"
    for name, value in request.input.items():
        if not (request.diff and name in _IN_THE_DIFF):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield from _field(name, text)
    if request.diff:
        yield from _field("diff", request.diff.removesuffix("\n"), diff_style)
    yield f"Asked because {escaped(request.reason)}.\n", "yellow"


def _field(name: str, text: str, style: Callable[[str], str] = lambda _: "") -> Iterator[Span]:
    """All of the text, behind a margin that it cannot forge, and so that no two texts look the same."""
    lines, remarks = text.split("\n"), []
    if len(lines) > 1:
        remarks.append(f"{len(lines)} lines")
    if not all(line.replace("\t", "").isprintable() for line in lines):
        lines = [escaped(line.replace("\\", "\\\\")) for line in lines]
        remarks.append("with backslash escapes")
    yield f"  {escaped(name)}" + (f" ({', '.join(remarks)})" if remarks else "") + ":\n", "dim"
    for line in lines:
        yield from [("  | ", "dim"), (line, style(line)), ("\n", "")]
