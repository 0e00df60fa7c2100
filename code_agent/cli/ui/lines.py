"""A task's events as JSON, one a line."""

import json
from collections.abc import Iterator
from typing import Any, get_args

from code_agent.cli.ui.screen import Span
from code_agent.events import Event, Outcome, event_json
from code_agent.result import Result


class JsonLines:
    """Status lines also carry the session's id, and the last one the answer, so it waits for the Result."""

    def __init__(self) -> None:
        self.session_id: str | None = None
        self._ending: Event | None = None

    def spans(self, event: Event) -> Iterator[Span]:
        if event.type != "status":
            yield _line(event)
        elif event.phase in get_args(Outcome):
            self._ending = event
        else:
            yield _line(event, session_id=self.session_id)

    def closing(self, result: Result) -> Iterator[Span]:
        assert self._ending
        yield _line(self._ending, session_id=self.session_id, text=result.text, output=result.output)


def _line(event: Event, **more: Any) -> Span:
    text = event_json().dump_json(event, ensure_ascii=True, fallback=str).decode()
    if more:
        text = json.dumps(json.loads(text) | more, separators=(",", ":"))
    # pydantic leaves DEL as it is, and the screen's way to spell it is not JSON.
    return text.replace("\x7f", "\\u007f") + "\n", ""
