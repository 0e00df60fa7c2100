"""Stops a task that has spent too much, run too long or gone silent."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from code_agent.errors import TaskError
from code_agent.meter import Meter
from code_agent.options import Options
from code_agent.stream import EventStream


class Limits:
    """One task's, shared by its sub-agents and by every adapter of a chain."""

    def __init__(
        self, options: Options, meter: Meter, stream: EventStream, stop: Callable[[TaskError], None]
    ) -> None:
        self._options, self._meter, self._stream, self._stop = options, meter, stream, stop
        self.patient: set[object] = set()
        """Waits that have a timeout of their own, or are the caller's. None of them is a stall."""
        self.budget: Callable[[], TaskError | None] = lambda: None
        """A limit that the task shares with others."""
        self._woken = 0.0
        self._deadline: asyncio.TimerHandle | None = None
        self._watch: asyncio.TimerHandle | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """The clocks run inside this block."""
        self.set_deadline(0)
        self._check_silence()
        try:
            yield
        finally:
            for timer in filter(None, (self._deadline, self._watch)):
                timer.cancel()

    def set_deadline(self, elapsed: float) -> None:
        """Inside `running`: stop the task at its timeout, of which so many seconds are gone."""
        if self._deadline:
            self._deadline.cancel()
        if seconds := self._options.timeout:
            error = TaskError("timeout", f"The task ran for its whole timeout of {seconds:g} s. {_NEXT}")
            self._deadline = asyncio.get_running_loop().call_later(seconds - elapsed, self._stop, error)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self.patient.add(key := object())
        try:
            yield
        finally:
            self.resume(key)

    def resume(self, key: object) -> None:
        """End one patient wait."""
        self.patient.discard(key)
        self._woken = time.time()

    def reached(self) -> TaskError | None:
        """Ask before one more model request."""
        options, meter = self._options, self._meter
        if options.max_turns and len(meter.steps) >= options.max_turns:
            return _limit(f"max_turns of {options.max_turns} model requests")
        if options.max_total_tokens and meter.total_tokens >= options.max_total_tokens:
            return _limit(f"max_total_tokens of {options.max_total_tokens}")
        if options.max_cost_usd:
            cost = meter.usage().cost_usd
            if cost is None:
                return TaskError(
                    "limit", "The model's cost is unknown, so max_cost_usd cannot hold; use max_total_tokens."
                )
            if cost >= options.max_cost_usd:
                return _limit(f"max_cost_usd of ${options.max_cost_usd:g}")
        return self.budget()

    def _check_silence(self) -> None:
        allowed = self._options.stall_timeout
        quiet = 0.0 if self.patient else time.time() - max(self._stream.events[-1].time, self._woken)
        if quiet >= allowed:
            self._stop(
                TaskError("timeout", f"Nothing happened for the stall_timeout of {allowed:g} s. {_NEXT}")
            )
        else:
            self._watch = asyncio.get_running_loop().call_later(allowed - quiet, self._check_silence)


_NEXT = "Raise it, or resume the session to go on."


def _limit(which: str) -> TaskError:
    return TaskError("limit", f"The task reached its {which}. {_NEXT}")
