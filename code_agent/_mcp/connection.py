"""One connection to a server, which one asyncio task owns from open to close."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import anyio._backends._asyncio  # noqa: F401  anyio would import it on the event loop
from mcp import Client, MCPError, types

from code_agent._mcp.http import Http
from code_agent._mcp.pending import PendingCalls
from code_agent._mcp.schemas import acceptable
from code_agent._mcp.stdio import Stdio
from code_agent.options.mcp import Server

Page = TypeVar("Page", types.ListToolsResult, types.ListResourcesResult, types.ListResourceTemplatesResult)

MAX_PAGES = 1000

# Without a handler, what `mcp` logs about a server that went away is printed.
logging.getLogger("mcp").addHandler(logging.NullHandler())

_owners: set[asyncio.Task[None]] = set()  # an event loop holds its tasks only weakly


@dataclass(frozen=True, slots=True)
class Listed:
    """A tool as its server lists it."""

    name: str
    """`server.tool`"""
    own_name: str
    title: str | None
    description: str
    schema: dict[str, Any]
    read_only: bool


@dataclass(frozen=True, slots=True)
class Listing:
    tools: list[Listed]
    resources: bool


class ServerConnection:
    """Starts connecting when it is made. Once it has ended, a new one takes its place."""

    client: Client
    listing: Listing

    def __init__(self, server: Server) -> None:
        self.server = server
        self.calls = PendingCalls(server.id)
        self.settled = asyncio.Event()
        """Set once it is connected, or has failed to."""
        self.transport = (Stdio if server.transport == "stdio" else Http)(server, self.end)
        self.reason: str | None = None
        """Why it ended."""
        self._changed = False
        self._leaving = False
        # A context of its own: it outlives the task that happened to need it first.
        self.owner = asyncio.create_task(self._own(), name=f"mcp {server.id}", context=contextvars.Context())
        _owners.add(self.owner)
        self.owner.add_done_callback(self._over)

    @property
    def live(self) -> bool:
        return self.reason is None and not (self.settled.is_set() and self.transport.gone)

    @property
    def traceable(self) -> bool:
        """Whether what the server sends during a call arrives as part of that call."""
        return self.server.transport == "http" or self.client.mode != "legacy"

    @property
    def stale(self) -> bool:
        """Whether the listing may be out of date. Only a standing stream is sure to bring notice of that."""
        return self._changed or self.traceable

    def end(self, reason: str) -> None:
        if self.reason is None and not self._leaving:
            self.reason = reason
            if not self.owner.cancelling():  # a second time would interrupt its cleaning up
                self.owner.cancel()

    async def relist(self) -> None:
        self._changed = False
        offers = self.client.server_capabilities
        tools: dict[str, Listed] = {}
        try:
            for page in await pages(self.client, self.client.list_tools) if offers.tools else ():
                tools |= {tool.name: self._listed(tool) for tool in page.tools}
        except BaseException:
            self._changed = True
            raise
        self.listing = Listing(list(tools.values()), offers.resources is not None)

    async def _own(self) -> None:
        try:
            async with asyncio.timeout(self.server.startup_timeout) as clock:
                # The handshake comes first: without it, many servers cannot elicit or report a change.
                if not await self._serve("legacy", clock):
                    await self._serve("auto", clock)
        except TimeoutError:
            self.reason = (
                self.reason or f"it was not ready in {self.server.startup_timeout:g} s (startup_timeout)"
            )
        except Exception as error:
            self.reason = self.reason or describe(error)

    async def _serve(self, mode: Literal["legacy", "auto"], clock: asyncio.Timeout) -> bool:
        """Hold the connection until it is ended. False if the server knows no handshake."""
        self._leaving = shaken = False
        self.client = Client(
            self.transport.open(),
            mode=mode,
            client_info=types.Implementation(name="code-agent", version="1"),
            elicitation_callback=self.calls.elicit,
            message_handler=self._notified,
            validate_tool_results=False,  # the call has run by then; a flawed result beats an error
            middleware=[_mend_schemas],
            cache=None,
        )
        try:
            async with self.client:
                shaken = True
                try:
                    await self.relist()
                    clock.reschedule(None)
                    self.settled.set()
                    await asyncio.Future()
                except Exception as error:
                    self.reason = self.reason or f"it could not list its tools: {describe(error)}"
                finally:
                    self._leaving = True
        except Exception as error:
            cause = _root(error)
            refusals = (types.UNSUPPORTED_PROTOCOL_VERSION, types.METHOD_NOT_FOUND)
            if shaken or mode != "legacy" or not (isinstance(cause, MCPError) and cause.code in refusals):
                raise
            return self.reason is not None
        return True

    def _over(self, owner: asyncio.Task[None]) -> None:
        _owners.discard(owner)
        self.reason = self.reason or "the connection was closed"
        self.settled.set()

    async def _notified(self, message: object) -> None:
        self._changed |= isinstance(message, types.ToolListChangedNotification)

    def _listed(self, tool: types.Tool) -> Listed:
        hints = tool.annotations or types.ToolAnnotations()
        title = tool.title or hints.title
        return Listed(
            name=f"{self.server.id}.{tool.name}",
            own_name=tool.name,
            title=title,
            description=tool.description or title or tool.name,
            schema=tool.input_schema,
            read_only=hints.read_only_hint is True,
        )


async def _mend_schemas(
    message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]
) -> dict[str, Any]:
    """Before `mcp` sees a list of tools: it refuses them all if one's schema has no `type`."""
    result = await call_next(message)
    if message.method == "tools/list":
        for tool in result.get("tools", ()):
            tool["inputSchema"] = acceptable(tool.get("inputSchema") or {})
            tool.pop("outputSchema", None)
    return result


async def pages(client: Client, fetch: Callable[..., Awaitable[Page]]) -> list[Page]:
    found = [await fetch()]
    seen: set[str | None] = set()
    # An empty cursor is a cursor since the protocol lost its handshake. Older servers end a list with one.
    ends = (None, "") if client.mode == "legacy" else (None,)
    while (cursor := found[-1].next_cursor) not in ends:
        if cursor in seen or len(found) == MAX_PAGES:
            raise ValueError("its list has no last page")
        seen.add(cursor)
        found.append(await fetch(cursor=cursor))
    return found


def describe(error: BaseException) -> str:
    """What went wrong, on one line and out of the groups that `mcp` wraps it in."""
    error = _root(error)
    if isinstance(error, MCPError) and error.__cause__:
        error = error.__cause__
    if response := getattr(error, "response", None):  # its text quotes the whole URL
        return f"HTTP {response.status_code}"
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def _root(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
