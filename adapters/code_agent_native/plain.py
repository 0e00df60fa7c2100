"""Reasoning and calls that a server leaves in the text, as it does without a parser for the model."""

import json
import re
from collections.abc import Iterator

from code_agent_native.reply import Json, Reply, arguments_text

_THINK, _END_THINK = "<think>", "</think>"
_CALLS = ("<tool_call>", "[TOOL_CALLS]", '{"name"')
_MARKS = re.compile(r"(?:\s|</?tool_call>|\[TOOL_CALLS\])*")


class PlainText:
    """Only a mark at the very start of a reply counts; later, the model may be quoting it."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._state = "start"
        self._blank: list[str] = []
        """Spaces before the text, which go if a mark follows."""
        self._held = ""
        self._calls: list[str] = []

    @property
    def holds(self) -> bool:
        return bool(self._blank or self._held or self._calls)

    def add(self, text: str) -> None:
        if self._state == "text":
            self._reply.say(text)
        elif self._state == "calls":
            self._calls.append(text)
        else:
            text, self._held = self._held + text, ""
            (self._think if self._state == "thinking" else self._begin)(text)

    def _begin(self, text: str) -> None:
        opening = text.lstrip()
        if self._state == "start":
            self._blank.append(text[: len(text) - len(opening)])
        if opening.startswith(_THINK):
            self._blank.clear()
            self._state = "thinking"
            self._think(opening.removeprefix(_THINK))
        elif opening.startswith(_CALLS) and self._reply.offered:
            self._state, self._calls = "calls", [opening]
        elif any(mark.startswith(opening) for mark in (_THINK, *_CALLS)):
            self._held = opening
        else:
            self._reply.say("".join(self._blank) + opening)
            self._state = "text"

    def _think(self, text: str) -> None:
        thought, end, rest = text.partition(_END_THINK)
        if not end and (place := text.rfind("<")) >= 0 and _END_THINK.startswith(text[place:]):
            thought, self._held = text[:place], text[place:]
        if thought:
            self._reply.think(thought)
        if end:
            self._state = "thought"
            self._begin(rest)

    def finish(self) -> None:
        reply, text = self._reply, "".join([*self._blank, self._held, *self._calls])
        calls = _parse(text, reply) if self._calls and not reply.calls else []
        for name, arguments in calls:
            call = reply.call()
            call.name, call.pieces = name, [arguments]
        if calls or not text.strip():
            return
        if text.lstrip().startswith(_CALLS[:2]) and not reply.calls and reply.ending == "whole":
            reply.malformed(text)
        else:
            (reply.think if self._state == "thinking" else reply.say)(text)


def _parse(text: str, reply: Reply) -> list[tuple[str, str]]:
    """The calls, if the text is nothing else."""
    marked = not text.lstrip().startswith("{")
    calls = []
    try:
        for value in values(text):
            for each in value if isinstance(value, list) else [value]:
                [key] = each.keys() - {"name", "id"}
                if key not in ("arguments", "parameters") or not (marked or each["name"] in reply.offered):
                    return []
                calls.append((str(each["name"]), arguments_text(each[key])))
    except (ValueError, LookupError, AttributeError, RecursionError):
        return []
    return calls


def values(text: str) -> Iterator[Json | list[Json]]:
    """JSON values that follow one another. Raises ValueError for anything else."""
    decoder, place = json.JSONDecoder(), 0
    while (gap := _MARKS.match(text, place)) and gap.end() < len(text):
        value, place = decoder.raw_decode(text, gap.end())
        yield value
