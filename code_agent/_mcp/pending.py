"""The calls in flight on one connection: their clocks, and which of them a server's question is for."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from mcp import types

from code_agent._mcp.elicitation import ElicitationRequest
from code_agent._system.callbacks import invoke

log = logging.getLogger("code_agent")


@dataclass(slots=True, eq=False)
class PendingCall:
    """One request on behalf of a task."""

    on_elicitation: Callable[..., Any] | None
    clock: asyncio.Timeout
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    status: int | None = None
    """The HTTP status of the server's answer."""
    _pauses: int = 0
    _left: float = 0

    def pause(self) -> None:
        self._pauses += 1
        if (deadline := self.clock.when()) is not None and not self.clock.expired():
            self._left = deadline - asyncio.get_running_loop().time()
            self.clock.reschedule(None)

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses and not self.clock.expired():
            self.clock.reschedule(asyncio.get_running_loop().time() + self._left)


current: contextvars.ContextVar[PendingCall | None] = contextvars.ContextVar("mcp_call", default=None)
"""`mcp` carries this to whatever arrives on a request's own HTTP response."""


class PendingCalls:
    """Takes each of a server's questions to the callback of the call that caused it."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._open: set[PendingCall] = set()
        self._questions: dict[asyncio.Task[Any], set[PendingCall]] = {}
        self._line = asyncio.Lock()
        self._quiet = asyncio.Event()
        self._after: Callable[[], None] | None = None

    def after(self, action: Callable[[], None]) -> None:
        """Do this as soon as no call is in flight."""
        self._after = action
        if not self._open:
            action()

    @asynccontextmanager
    async def during(self, call: PendingCall, *, traceable: bool) -> AsyncIterator[None]:
        """Where a question does not say which call it is from, calls with different callbacks take turns."""
        async with self._line:
            while not traceable and any(each.on_elicitation != call.on_elicitation for each in self._open):
                self._quiet.clear()
                await self._quiet.wait()
            self._open.add(call)
        try:
            yield
        finally:
            self._open.remove(call)
            if not self._open:
                self._quiet.set()
                if self._after:
                    asyncio.get_running_loop().call_soon(self.after, self._after)
            for question, askers in self._questions.items():
                askers.discard(call)
                if not askers:
                    question.cancel()

    async def elicit(self, context: object, params: types.ElicitRequestParams) -> types.ElicitResult:
        known = current.get()
        askers = self._open & {known} if known else set(self._open)
        first = next(iter(askers), None)
        callback = first.on_elicitation if first else None
        if not first or not callback or any(each.on_elicitation != callback for each in askers):
            return types.ElicitResult(action="decline")
        question = asyncio.create_task(self._ask(callback, params), context=first.context.copy())
        self._questions[question] = askers
        for call in askers:
            call.pause()
        try:
            await asyncio.wait([question])
            return types.ElicitResult(action="cancel") if question.cancelled() else question.result()
        finally:
            question.cancel()
            for call in self._questions.pop(question):
                call.resume()

    async def _ask(
        self, callback: Callable[..., Any], params: types.ElicitRequestParams
    ) -> types.ElicitResult:
        if isinstance(params, types.ElicitRequestURLParams):
            request = ElicitationRequest(server=self._server, message=params.message, url=params.url)
        else:
            schema = dict(params.requested_schema)
            request = ElicitationRequest(server=self._server, message=params.message, schema=schema)
        try:
            answer = await invoke(callback, request)
            if answer is None or answer is False:
                return types.ElicitResult(action="decline")
            if answer is not True and not isinstance(answer, Mapping):
                raise TypeError(f"It returned a {type(answer).__name__}, not a dict, None or a bool.")
            if request.url:
                return types.ElicitResult(action="accept")
            return types.ElicitResult(action="accept", content={} if answer is True else dict(answer))
        except Exception:
            log.warning("on_elicitation failed, so the question was declined.", exc_info=True)
            return types.ElicitResult(action="decline")
