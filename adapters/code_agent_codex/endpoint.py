"""Just enough of an MCP server, on loopback, for Codex's hooks to call. It also takes plain posts."""

import asyncio
import json
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from code_agent_codex.settings import Json

Handler = Callable[[str, Json], Awaitable[Json]]
"""Takes a hook's tool name and arguments, and gives the hook's answer."""


class Endpoint:
    """One port for all threads; each thread has a path that cannot be guessed."""

    def __init__(self) -> None:
        self._handlers: dict[str, Handler] = {}
        self._plain: dict[str, Callable[[], Awaitable[tuple[str, bytes]]]] = {}
        self._answering: dict[str, set[asyncio.Task[Any]]] = {}
        self._clients: dict[asyncio.Task[None], asyncio.StreamWriter] = {}
        self._listener: asyncio.Server | None = None
        self._origin = ""

    async def open(self) -> None:
        self._listener = await asyncio.start_server(
            self._accept, "127.0.0.1", 0, backlog=1024, start_serving=False
        )
        await self._listener.start_serving()
        self._origin = f"http://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"

    def add(self, handler: Handler) -> str:
        url = f"{self._origin}/{secrets.token_urlsafe(24)}"
        self._handlers[url] = handler
        self._answering[url] = set()
        return url

    def add_plain(self, answer: Callable[[], Awaitable[tuple[str, bytes]]]) -> str:
        """An address where any post gets the status and the JSON that `answer` gives."""
        url = f"{self._origin}/{secrets.token_urlsafe(24)}"
        self._plain[url] = answer
        return url

    def remove(self, url: str) -> None:
        self._handlers.pop(url, None)
        for task in self._answering.pop(url, ()):
            task.cancel()

    async def close(self) -> None:
        if self._listener:
            self._listener.close()
        for task, writer in self._clients.items():
            writer.transport.abort()
            task.cancel()
        await asyncio.gather(*self._clients, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._serve(reader, writer))
        self._clients[task] = writer
        task.add_done_callback(lambda done: self._clients.pop(done).close())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task
        with suppress(OSError, EOFError, ValueError, LookupError, asyncio.LimitOverrunError):
            while True:
                start, *fields = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")
                method, path, _ = start.split(" ")
                handler, plain = self._handlers.get(url := self._origin + path), self._plain.get(url)
                if not (handler or plain) or method != "POST":
                    writer.write(_http("405 Method Not Allowed" if handler else "404 Not Found", close=True))
                    return
                if handler:
                    self._answering[url].add(task)
                headers = dict(field.lower().split(":", 1) for field in fields if field)
                body = await reader.readexactly(int(headers["content-length"]))
                if handler is None:
                    writer.write(_http(*await self._plain[url]()))
                    continue
                message = json.loads(body)
                if "id" in message:
                    answer = {"jsonrpc": "2.0", "id": message["id"], **await _answer(message, handler)}
                    writer.write(_http("200 OK", json.dumps(answer).encode()))
                else:
                    writer.write(_http("202 Accepted"))


async def _answer(message: Json, handler: Handler) -> Json:
    match message:
        case {"method": "initialize", "params": {"protocolVersion": version}}:
            about = {"name": "code_agent", "version": "1"}
            return {
                "result": {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": about}
            }
        case {"method": "tools/list"}:
            return {"result": {"tools": []}}  # hooks can call an unlisted tool, and the model cannot
        case {"method": "tools/call", "params": {"name": name, "arguments": arguments}}:
            text = json.dumps(await handler(name, arguments))
            return {"result": {"content": [{"type": "text", "text": text}]}}
    return {"error": {"code": -32601, "message": "Method not found"}}


def _http(status: str, body: bytes = b"", *, close: bool = False) -> bytes:
    head = f"HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n"
    return head.encode() + (b"connection: close\r\n\r\n" if close else b"\r\n") + body
