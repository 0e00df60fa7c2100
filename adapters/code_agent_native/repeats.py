"""Notices a model that keeps repeating its text or its calls."""

import json
from collections import deque
from collections.abc import Sequence

from code_agent.adapter import TaskError
from code_agent_native.dispatch import PendingCall

_LONGEST_CYCLE = 5
_SPAN = 8000
"""How many characters of a reply must be one passage over and over."""
_PASSAGE = range(20, 1001)
"""Its length. Shorter ones are rules, padding and data."""

_ADVICE = (
    "Repeating will not help. Take another approach, or stop and say what is in the way. If you are "
    "waiting for something, wait longer in one command. If you go on repeating, the task will be ended."
)


class RepeatedText(Exception):
    """Breaks off a reply that keeps saying the same thing."""

    def __init__(self, message_id: str) -> None:
        self.message_id = message_id


class Repeats:
    """Watches one turn."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._steps: deque[int] = deque(maxlen=limit * _LONGEST_CYCLE)
        self._corrected = False
        self._message_id = ""
        self._pieces: list[str] = []
        self._length = 0

    def add_text(self, message_id: str, delta: str) -> None:
        """Take the next piece of a reply's text or reasoning; raise RepeatedText if it is stuck."""
        if message_id != self._message_id:
            self._message_id, self._pieces, self._length = message_id, [], 0
        self._pieces.append(delta)
        self._length += len(delta)
        if self._length >= _SPAN:
            text = "".join(self._pieces)[-_SPAN:]
            self._pieces, self._length = [text[_SPAN // 4 :]], _SPAN - _SPAN // 4
            period = text.find(text[: _PASSAGE.stop], 1)
            if self._limit and period in _PASSAGE and text[period:] == text[:-period]:
                raise RepeatedText(message_id)

    def repeats_calls(self, requests: Sequence[PendingCall]) -> bool:
        """Note a finished step, and say if steps are repeating. Polling that gets new results is not."""
        facts = [
            (
                each.call.name,
                json.dumps(each.call.input, sort_keys=True),
                each.output.text,
                *each.output.images,
            )
            for each in requests
        ]
        self._steps.append(hash(tuple(facts)))
        steps, times = list(self._steps), self._limit
        lengths = range(1, len(steps) // times + 1) if times else ()
        return any(steps[-length * times :] == steps[-length:] * times for length in lengths)

    def correction(self, what: str) -> str:
        """What to tell the model the first time. The second time, raise TaskError."""
        if self._corrected:
            raise TaskError(
                "limit",
                f"The model kept repeating {what}, even after a correction. Reword the prompt or use another "
                "model; if the repetition is wanted, set vendor.native.max_repeats to 0.",
            )
        self._corrected = True
        self._steps.clear()
        return f"You keep repeating {what}. {_ADVICE}"
