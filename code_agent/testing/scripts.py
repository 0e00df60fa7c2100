"""The queues of replies, and the choice of one for a request."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from code_agent.testing.ledger import Request
from code_agent.testing.steps import Fail, Step


@dataclass(slots=True)
class _Script:
    replies: deque[Sequence[Step]]
    repeat: bool


class Scripts:
    def __init__(self) -> None:
        self._scripts: dict[str | None, _Script] = {}

    def add(self, replies: Sequence[Step | Sequence[Step]], when: str | None, repeat: bool) -> None:
        checked = deque(_steps(reply) for reply in replies)
        script = self._scripts.get(when)
        if script and not script.repeat and not repeat:
            script.replies.extend(checked)
        else:
            self._scripts[when] = _Script(checked, repeat)

    def take(self, request: Request) -> Sequence[Step]:
        when = self._last_mentioned(request.user_text)
        script = self._scripts.get(when)
        if script and script.replies:
            if script.repeat:
                return script.replies[request.replies % len(script.replies)]
            return script.replies.popleft()
        if script:
            cause = "The script is exhausted" if when is None else f"The script for {when!r} is exhausted"
        else:
            cause = "No script matches this conversation"
        return [Fail(400, f"{cause}: the scripted model has no reply left. Add one with model.script(...).")]

    def _last_mentioned(self, text: str) -> str | None:
        # By where the mention ends, then by length, so that "task 10" beats "task 1".
        mentions = [
            (start + len(when), len(when), when)
            for when in self._scripts
            if when is not None and (start := text.rfind(when)) >= 0
        ]
        return max(mentions)[2] if mentions else None


def _steps(reply: Step | Sequence[Step]) -> Sequence[Step]:
    steps = tuple(reply) if isinstance(reply, list | tuple) else (reply,)
    for step in steps:
        if not isinstance(step, Step):
            raise TypeError(f"A reply is a step, such as say(...), or a list of steps; got {step!r}")
    return [step for step in steps if isinstance(step, Step)]
