"""The streamable HTTP and SSE transports. `mcp` follows a redirect only within the server's origin."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from code_agent._mcp import pending
from code_agent._mcp.stdio import MAX_MESSAGE_BYTES, TOO_LARGE
from code_agent.options.mcp import Server

_FAREWELL = httpx2.Timeout(0.15).as_dict()


class Http:
    """A session with a server at a URL. `lost` is told why when it ends by itself."""

    gone = False

    def __init__(self, server: Server, lost: Callable[[str], None]) -> None:
        self._server, self._lost = server, lost
        self._status = 200

    def evidence(self) -> str:
        url = urlsplit(self._server.url or "")  # a path or a query may hold a token
        origin = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
        if self._status < 300:
            return f"Check that it is running at {origin}."
        advice = "Check its url and its transport."
        if self._status < 400:
            advice = "A redirect to another origin is not followed; give the final url."
        elif self._status in (401, 403):
            advice = "Check its headers."
        elif self._status == 429 or self._status >= 500:
            advice = "Try again later."
        return f"{origin} answered HTTP {self._status}. {advice}"

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        server = self._server
        assert server.url
        http = await asyncio.to_thread(  # it loads the certificates
            httpx2.AsyncClient,
            headers={name: value.get_secret_value().strip() for name, value in server.headers.items()},
            timeout=httpx2.Timeout(None, connect=server.startup_timeout),
            # A call that waits for a person holds a connection, and the answer needs another.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            event_hooks={"request": [self._sending], "response": [self._answered]},
        )
        if server.transport == "sse":
            async with self._sse(server.url, http) as streams:
                yield streams
            return
        transport = streamable_http_client(
            server.url,
            http_client=http,
            max_sse_event_size=MAX_MESSAGE_BYTES,
            keep_open_on_network_error=True,
        )
        async with http, transport as streams:
            yield streams

    @asynccontextmanager
    async def _sse(self, url: str, http: httpx2.AsyncClient) -> AsyncIterator[Any]:
        def client(headers: Any = None, timeout: Any = None, auth: Any = None) -> httpx2.AsyncClient:
            return http

        async with sse_client(url, httpx_client_factory=client, max_sse_event_size=MAX_MESSAGE_BYTES) as ends:
            arrivals, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()

            # `mcp` does not say when the stream ends, and the next call would be the one to find out.
            async def relay() -> None:
                async for message in ends[0]:
                    await arrivals.send(message)
                self._lost("its event stream ended")

            relaying = asyncio.create_task(relay())
            try:
                with arrivals, incoming:
                    yield incoming, ends[1]
            finally:
                relaying.cancel()
                await asyncio.gather(relaying, return_exceptions=True)

    async def _sending(self, request: httpx2.Request) -> None:
        if request.method == "DELETE":  # a server that hangs would keep the task from ending
            request.extensions["timeout"] = _FAREWELL

    async def _answered(self, response: httpx2.Response) -> None:
        sse, post = self._server.transport == "sse", response.request.method == "POST"
        if sse or post:
            self._status = response.status_code
        if post and (call := pending.current.get()) and call.status in (None, 307, 308):
            call.status = response.status_code
        if sse and post and response.is_error:  # `mcp` stops writing, and leaves its calls waiting
            self._lost("it refused a message")
        # `mcp` limits each event of a stream, but reads any other body whole.
        if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            response.stream = _Bounded(response, self._lost)
            response.headers.pop("content-encoding", None)


class _Bounded(httpx2.AsyncByteStream):
    """A response's body, decompressed, since that is what takes memory."""

    def __init__(self, response: httpx2.Response, lost: Callable[[str], None]) -> None:
        self._body = httpx2.Response(200, headers=response.headers, stream=response.stream)
        self._lost = lost

    async def __aiter__(self) -> AsyncIterator[bytes]:
        room = MAX_MESSAGE_BYTES
        async with aclosing(self._body.aiter_bytes()) as chunks:
            async for chunk in chunks:
                if (room := room - len(chunk)) < 0:
                    self._lost(TOO_LARGE)
                    raise httpx2.ReadError(TOO_LARGE)
                yield chunk

    async def aclose(self) -> None:
        await self._body.aclose()
