"""A server as tasks see it: always there, though its connection comes and goes."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError

from code_agent._mcp import pending
from code_agent._mcp.connection import Listing, ServerConnection, describe
from code_agent.errors import TaskError
from code_agent.options.mcp import Server

T = TypeVar("T")
Request = Callable[[Client], Coroutine[Any, Any, T]]

_MAX_REASON = 4000


class Link:
    """Connects on demand. Every failure is a `TaskError` that holds none of the server's secrets."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.users = 0
        self.expiry: asyncio.TimerHandle | None = None
        self._connection: ServerConnection | None = None
        self._owners: set[asyncio.Task[None]] = set()

    def close(self) -> set[asyncio.Task[None]]:
        """Begin to disconnect. The tasks that it returns end when nothing is left."""
        if self.expiry:
            self.expiry.cancel()
        if self._connection:
            self._connection.end("the connection was closed")
            self._connection = None
        return set(self._owners)

    async def listing(self) -> Listing:
        """What the server offers now."""
        before = self._connection
        connection = await self._connected()
        if connection is before and connection.stale:
            try:
                async with asyncio.timeout(self.server.startup_timeout):
                    await connection.relist()
            except Exception as error:  # it may have restarted since, and forgotten the session
                if self._connection is connection:
                    self._connection = None
                # Other tasks' calls go on: the server may only be busy with them, or limiting its rate.
                connection.calls.after(partial(connection.end, describe(error)))
                connection = await self._connected()
        return connection.listing

    async def request(self, request: Request[T], on_elicitation: Callable[..., Any] | None) -> T:
        """Send a request. It is sent again only if the server refused it for want of a session."""
        try:
            return await self._attempt(request, on_elicitation)
        except _Forgotten:
            return await self._attempt(request, on_elicitation)

    async def _connected(self) -> ServerConnection:
        if not self.users:
            raise TaskError("mcp", f'The task that used the MCP server "{self.server.id}" has ended.')
        connection = self._connection
        if connection is None or not connection.live:
            connection = self._connection = ServerConnection(self.server)
            self._owners.add(connection.owner)
            connection.owner.add_done_callback(self._owners.discard)
        await connection.settled.wait()
        if connection.reason:
            failed = "did not start" if self.server.transport == "stdio" else "did not connect"
            raise TaskError("mcp", self._says(failed, connection.reason, connection.transport.evidence()))
        return connection

    async def _attempt(self, request: Request[T], on_elicitation: Callable[..., Any] | None) -> T:
        connection = await self._connected()
        clock, sent = asyncio.timeout(self.server.timeout), False
        call = pending.PendingCall(on_elicitation, clock)
        try:
            async with clock, connection.calls.during(call, traceable=connection.traceable):
                if not connection.live:  # it ended while this call waited for its turn
                    raise _Forgotten("mcp", self._says("was not called", "it has just stopped", "Try again."))
                sent = True
                return await _send(request(connection.client), call)
        except TaskError:
            raise
        except Exception as error:
            if clock.expired():
                outcome = "It was cancelled, but may have run." if sent else "It was busy; nothing was sent."
                limit = f"no result in {self.server.timeout:g} s (its timeout)"
                raise TaskError("mcp", self._says("timed out", limit, outcome)) from None
            raise await self._explain(error, connection, call) from None

    async def _explain(
        self, error: Exception, connection: ServerConnection, call: pending.PendingCall
    ) -> TaskError:
        evidence = connection.transport.evidence
        # The protocol says 404 for an unknown session; many servers say 400, which may mean other things.
        if call.status in (400, 404) and not await _answers(connection):
            connection.end("it forgot the session")
            return _Forgotten("mcp", self._says("refused the call", describe(error), evidence()))
        if connection.reason or isinstance(error, ConnectionClosedError):
            if not connection.traceable:
                connection.end(describe(error))
            advice = "The call may have run, so it was not repeated. The next call reconnects."
            reason = connection.reason or describe(error)
            return TaskError("mcp", self._says("stopped during the call", reason, f"{advice} {evidence()}"))
        details = evidence() if (call.status or 0) >= 300 else ""
        if isinstance(error, MCPError) and error.code == types.URL_ELICITATION_REQUIRED:
            details = (
                f"The user must first visit a page: {self.server.conceal(str(error.data))[:_MAX_REASON]}"
            )
        return TaskError("mcp", self._says("answered with an error", describe(error), details))

    def _says(self, what: str, reason: str, details: str) -> str:
        reason = self.server.conceal(reason)[:_MAX_REASON]
        return f'The MCP server "{self.server.id}" {what}: {reason}. {details}'.strip()


class _Forgotten(TaskError):
    """The request did not run, and a new connection may take it."""


async def _send(request: Coroutine[Any, Any, T], call: pending.PendingCall) -> T:
    context = contextvars.copy_context()
    context.run(pending.current.set, call)
    # In a task of its own: on a cancellation, `mcp` spends up to 5 s trying to tell a server that hangs.
    work = asyncio.create_task(request, context=context)
    work.add_done_callback(lambda _: work.cancelled() or work.exception())
    try:
        await asyncio.wait([work])
    finally:
        if work.cancel():
            await asyncio.wait([work], timeout=0.03)
    return work.result()


async def _answers(connection: ServerConnection) -> bool:
    try:
        async with asyncio.timeout(connection.server.startup_timeout):
            await connection.relist()
    except Exception:
        return False
    return True
