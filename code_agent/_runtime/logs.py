"""What a task tells whoever debugs it: the DEBUG log, and the vendor's standard error."""

import asyncio
import logging
import sys
import traceback
from collections import deque
from collections.abc import Callable

from code_agent._system.callbacks import invoke
from code_agent.events import Event
from code_agent.options import Options

log = logging.getLogger("code_agent")

MAX_LINE = 2000
MAX_WAITING_LINES = 10_000
_FORMAT = logging.Formatter("%(asctime)s %(name)s %(message)s")


class DebugLog:
    """Everything passes through `conceal`, so no model key is shown."""

    def __init__(self, task_id: str, options: Options, conceal: Callable[[str], str]) -> None:
        self._task_id, self._conceal, self._listener = task_id, conceal, options.on_stderr
        # The logger's level is the whole program's, so one task's `debug` cannot go through it.
        self._screen = logging.StreamHandler(sys.stderr) if options.debug else None
        if self._screen:
            self._screen.setFormatter(_FORMAT)
        self._lines: deque[str] = deque(maxlen=MAX_WAITING_LINES)
        self._delivery: asyncio.Task[None] | None = None

    @property
    def enabled(self) -> bool:
        return self._screen is not None or log.isEnabledFor(logging.DEBUG)

    def debug(self, message: str, *values: object, error: BaseException | None = None) -> None:
        if not self.enabled:
            return
        lines = [self._conceal(message % values)[:MAX_LINE]]
        if error:
            lines += self._conceal("".join(traceback.format_exception(error))).splitlines()
        text = "\n".join(line if line.isprintable() else repr(line)[1:-1] for line in lines)
        values, extra = (self._task_id[:8], text), {"task_id": self._task_id}
        log.debug("[%s] %s", *values, extra=extra, stacklevel=2)
        if self._screen:
            self._screen.handle(log.makeRecord(log.name, logging.DEBUG, "", 0, "[%s] %s", values, None))

    def event(self, event: Event) -> None:
        if event.type == "status":
            self.debug("Status %s%s", event.phase, event.detail and f": {event.detail}")
        elif event.type == "error":
            self.debug("Error %s: %s", event.code, event.message)
        elif event.type == "tool_call":
            self.debug("Call %s: %s %s", event.call_id, event.name, event.input)
        elif event.type == "tool_result" and event.denied:
            self.debug("Call %s is denied: %s", event.call_id, event.output)
        elif event.type == "tool_result":
            outcome = "failed" if event.is_error else "ended"
            self.debug("Call %s %s, with %d characters.", event.call_id, outcome, len(event.output))

    def stderr(self, line: str) -> None:
        """Hand a line to `on_stderr`, in order, without making the vendor wait."""
        if self._listener:
            self._lines.append(self._conceal(line))
            if self._delivery is None or self._delivery.done():
                self._delivery = asyncio.create_task(self._deliver(self._listener))

    async def aclose(self) -> None:
        self._listener = None
        if self._delivery:
            await asyncio.wait([self._delivery], timeout=1)
            self._delivery.cancel()  # a callback that hangs must not hold the Result

    async def _deliver(self, listener: Callable[[str], object]) -> None:
        while self._lines:
            try:
                await invoke(listener, self._lines.popleft())
            except Exception as error:
                log.warning("on_stderr raised %s; the task goes on.", self._conceal(repr(error)))
