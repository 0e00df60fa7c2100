"""Stops a task that has spent too much, run too long or gone silent."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from code_agent._runtime.event_log import EventStream
from code_agent._runtime.usage import Meter, excess
from code_agent.errors import Setting, TaskError
from code_agent.options import Options

NO_PRICE = (", so ", Setting("max_cost_usd"), " cannot hold; use ", Setting("max_total_tokens"), ".")


class Limits:
    """One task's, shared by its sub-agents and by every adapter of a chain."""

    def __init__(
        self,
        options: Options,
        meter: Meter,
        stream: EventStream,
        stop: Callable[[TaskError], None],
        *,
        parent: "Limits | None",
        resumable: bool,
    ) -> None:
        """A task that has a `parent` stops when that one's limits are reached, too."""
        self._options, self._meter, self._stream = options, meter, stream
        self._stop, self._parent = stop, parent
        self._advice = "Raise it, or resume the session to go on." if resumable else "Raise it."
        self.patient: set[object] = set()
        """Waits that have a timeout of their own, or are the caller's. None of them is a stall."""
        self._woken = 0.0
        self._watch: asyncio.TimerHandle | None = None

    @contextmanager
    def running(self, elapsed: float) -> Iterator[None]:
        """The clocks run inside this block. `elapsed` seconds of the timeout are gone already."""
        deadline = None
        if seconds := self._options.timeout:
            error = TaskError(
                "timeout",
                "The task ran for its whole ",
                Setting("timeout"),
                f" of {seconds:g} s. {self._advice}",
            )
            deadline = asyncio.get_running_loop().call_later(seconds - elapsed, self._stop, error)
        self._check_silence()
        try:
            yield
        finally:
            for timer in filter(None, (deadline, self._watch)):
                timer.cancel()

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
        spent = meter.usage() if options.max_cost_usd else meter.unpriced()
        if options.max_turns and spent.requests >= options.max_turns:
            return self._reached("max_turns", f"{options.max_turns} model requests")
        match excess(spent, options.max_total_tokens, options.max_cost_usd):
            case "tokens":
                return self._reached("max_total_tokens", str(options.max_total_tokens))
            case "usd":
                return self._reached("max_cost_usd", f"${options.max_cost_usd:g}")
            case "unpriced":
                return TaskError("limit", "The model's cost is unknown", *NO_PRICE)
        return self._parent.reached() if self._parent else meter.budget.exhausted() if meter.budget else None

    def _reached(self, option: str, amount: str) -> TaskError:
        return TaskError("limit", "The task reached its ", Setting(option), f" of {amount}. {self._advice}")

    def _check_silence(self) -> None:
        allowed = self._options.stall_timeout
        quiet = 0.0 if self.patient else time.time() - max(self._stream.events[-1].time, self._woken)
        if quiet >= allowed:
            self._stop(
                TaskError(
                    "timeout",
                    "Nothing happened for the ",
                    Setting("stall_timeout"),
                    f" of {allowed:g} s. {self._advice}",
                )
            )
        else:
            self._watch = asyncio.get_running_loop().call_later(allowed - quiet, self._check_silence)
