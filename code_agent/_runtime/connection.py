"""A connection to a vendor. It can be opened before its task, and can outlive it."""

import asyncio
import contextvars
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from code_agent._runtime.calls import Scheduler
from code_agent._runtime.commands import TempDirs
from code_agent._runtime.slots import in_use
from code_agent.adapter import Adapter, CallHandler, Connection, Listener, Place, Setup, Step
from code_agent.errors import TaskError
from code_agent.events import Event
from code_agent.images import Image
from code_agent.permissions.calls import Call, Decision
from code_agent.tools.tool import ToolOutput

T = TypeVar("T")

_NO_TASK = "No task is running."


class ManagedConnection:
    """One asyncio task owns the connection from open to close. The adapter sees this object as its Host."""

    def __init__(self, adapter: Adapter, setup: Setup, dirs: TempDirs) -> None:
        self.adapter, self.setup, self.dirs = adapter, setup, dirs
        self.spoke = False
        """Whether the attached task has sent a prompt."""
        self._listener: Listener | None = None
        self._calls: CallHandler | None = None
        self._scheduler = Scheduler()
        self._context = contextvars.Context()
        self._loop = asyncio.get_running_loop()
        self._connection: asyncio.Future[Connection] = self._loop.create_future()
        self._prompts: asyncio.Queue[Sequence[str | Image] | None] = asyncio.Queue()
        self._turn: asyncio.Future[None] | None = None
        self._failure: Exception | None = None
        self._owner = asyncio.create_task(self._own(), context=contextvars.Context())
        self._owner.add_done_callback(lambda owner: owner.cancelled() or owner.exception())

    @property
    def alive(self) -> bool:
        return not self._owner.done() and not self._owner.cancelling()

    @property
    def ended(self) -> asyncio.Future[None]:
        """Done when the connection has closed, for whatever reason."""
        return self._owner

    def attach(self, listener: Listener | None = None, calls: CallHandler | None = None) -> None:
        """Send what the vendor reports to these. Their callbacks see the current context variables."""
        self._listener, self._calls, self.spoke = listener, calls, False
        self._context = contextvars.copy_context() if listener else contextvars.Context()

    async def opened(self) -> None:
        await self._unless_it_ends(self._connection)

    async def turn(self, prompt: Sequence[str | Image]) -> None:
        self._turn, self.spoke = self._loop.create_future(), True
        self._prompts.put_nowait(prompt)
        await self._unless_it_ends(self._turn)

    async def steer(self, text: str) -> bool:
        return self._busy and self.alive and await self._connection.result().steer(text)

    def abort(self) -> None:
        """Have the vendor stop, without waiting for it."""
        if self.alive and (self._busy or not self._connection.done()):
            self._owner.cancel()
        self._prompts.put_nowait(None)

    async def close(self) -> None:
        """Return when the vendor has stopped, even if this is cancelled."""
        self.abort()
        interrupted = None
        while not self._owner.done():
            try:
                await asyncio.wait([self._owner])
            except asyncio.CancelledError as error:
                interrupted = error
        if interrupted:
            raise interrupted

    @property
    def _busy(self) -> bool:
        return self._turn is not None and not self._turn.done()

    async def _own(self) -> None:
        with in_use(self.adapter):
            async with self.adapter.open(self.setup, self) as connection:
                self._connection.set_result(connection)
                while (prompt := await self._prompts.get()) is not None:
                    assert self._turn
                    try:
                        await connection.turn(prompt)
                    except Exception as error:
                        self._turn.set_result(None)  # nothing may cancel the adapter while it cleans up
                        self._failure = error
                        raise
                    self._turn.set_result(None)

    async def _unless_it_ends(self, step: asyncio.Future[Any]) -> None:
        await asyncio.wait([step, self._owner], return_when=asyncio.FIRST_COMPLETED)
        if self._failure:
            raise self._failure
        if not step.done():
            self._owner.result()
            raise TaskError("crashed", "The connection closed by itself; run the task again.")

    def emit(self, event: Event) -> None:
        if self._listener:
            self._listener.emit(event)

    def retrying(self, error: TaskError, message_id: str | None = None) -> None:
        if self._listener:
            self._listener.retrying(error, message_id)

    def spent(self, step: Step) -> None:
        if self._listener:
            self._listener.spent(step)

    def stderr(self, line: str) -> None:
        if self._listener:
            self._listener.stderr(line)

    def line_up(self, name: str) -> Place:
        tool = self.setup.tools.get(name)
        return self._scheduler.line_up(overlaps=bool(tool and tool.overlaps))

    def rejected(self, call: Call, message: str) -> None:
        if self._calls:
            self._calls.rejected(call, message)

    async def decide(self, call: Call) -> Decision:
        return await self._for_task(self._calls.decide(call)) if self._calls else Decision(False, _NO_TASK)

    async def finish(self, call_id: str, output: str, *, is_error: bool = False) -> str:
        return (
            await self._for_task(self._calls.finish(call_id, output, is_error=is_error))
            if self._calls
            else ""
        )

    async def call_tool(
        self, name: str, arguments: Mapping[str, Any], *, call_id: str, vendor_name: str | None = None
    ) -> ToolOutput:
        if self._calls is None:
            return ToolOutput(_NO_TASK, is_error=True)
        return await self._for_task(
            self._calls.call_tool(name, arguments, call_id=call_id, vendor_name=vendor_name)
        )

    async def _for_task(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.create_task(work, context=self._context.copy())
