"""HTTP for the scripted model: routing, streaming, and the faults that act on a connection."""

import gzip
import json
import socket
import socketserver
import threading
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import urlsplit

from code_agent.testing.ledger import Api, Request, Usage
from code_agent.testing.reply import Reply, lay_out
from code_agent.testing.steps import Drop, Fail, Fault, Stall, Step
from code_agent.testing.wire import Frame, Wire, chat, messages, responses

_ROUTES: dict[str, tuple[Api, Wire]] = {
    "/messages": ("messages", messages),
    "/messages/count_tokens": ("messages", messages),
    "/responses": ("responses", responses),
    "/chat/completions": ("chat", chat),
}
_DECODERS: dict[str, Callable[[bytes], bytes]] = {
    "identity": bytes,
    "gzip": gzip.decompress,
    "deflate": zlib.decompress,
}
_FLUSH_AT = 16 * 1024


class Server(socketserver.TCPServer):
    """Serves from construction to `close`, with a thread for each connection."""

    request_queue_size = socket.SOMAXCONN

    def __init__(self, answer: Callable[[Request], tuple[Sequence[Step], int]]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self._closing = False
        self._connections: dict[socket.socket, threading.Thread] = {}
        self._acceptor = threading.Thread(target=self._accept, name="scripted-model", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        self._closing = True
        # A connection wakes the acceptor at once, where `serve_forever` would poll.
        with socket.socket() as waker:
            waker.connect(self.server_address)
            self._acceptor.join()
        self.server_close()
        for connection, thread in self._connections.copy().items():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()

    def process_request(self, request: Any, client_address: Any) -> None:
        thread = threading.Thread(
            target=self._serve, args=(request, client_address), name="scripted-model", daemon=True
        )
        self._connections[request] = thread
        thread.start()

    def _accept(self) -> None:
        while not self._closing:
            self.handle_request()

    def _serve(self, connection: socket.socket, address: Any) -> None:
        try:
            with suppress(OSError):  # The client left, or the script cut it off.
                self.finish_request(connection, address)
        finally:
            self.shutdown_request(connection)
            del self._connections[connection]


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        if self.headers.get("upgrade", "").lower() == "websocket":
            self._refuse(chat, Fail(426, "The scripted model has no websocket; use HTTP."))
        else:
            self._not_found()

    do_HEAD = do_GET

    def do_POST(self) -> None:
        route = urlsplit(self.path).path.removeprefix("/v1")
        api, wire = _ROUTES.get(route, ("chat", chat))
        try:
            data = self._read_body()
            if route not in _ROUTES:
                self._not_found()
                return
            headers = {name.lower(): value for name, value in self.headers.items()}
            request = Request(api, self.path, headers, json.loads(data))
            wire.parse(request)
        except (ValueError, LookupError, TypeError, AttributeError, EOFError, zlib.error) as error:
            self.close_connection = True
            self._refuse(wire, Fail(400, f"The scripted model cannot read this request: {error!r}"))
            return
        if route.endswith("count_tokens"):
            self._send_json(200, {"input_tokens": len(request.text) // 4})
            return
        steps, number = self.server.answer(request)
        reply = lay_out(steps, request, number)
        if request.body.get("stream"):
            self._send_stream(wire, reply)
        elif failure := self._suffer(reply.faults):
            self._refuse(wire, failure)
        else:
            request.usage = reply.usage
            self._send_json(200, wire.whole(reply))

    def _read_body(self) -> bytes:
        if self.headers.get("transfer-encoding", "").lower() == "chunked":
            chunks = []
            while size := int(self.rfile.readline().partition(b";")[0], 16):
                chunks.append(self.rfile.read(size))
                self.rfile.readline()
            self.rfile.readline()
            data = b"".join(chunks)
        else:
            data = self.rfile.read(int(self.headers.get("content-length", 0)))
        encoding = self.headers.get("content-encoding", "identity").lower()
        if encoding not in _DECODERS:
            raise ValueError(f"Content-Encoding {encoding} is not supported; use {', '.join(_DECODERS)}")
        try:
            return _DECODERS[encoding](data)
        except gzip.BadGzipFile as error:  # An OSError, which would pass for a lost connection.
            raise ValueError(str(error)) from error

    def _send_stream(self, wire: Wire, reply: Reply) -> None:
        if failure := self._suffer(reply.opening):
            if not wire.fails_in_stream(failure):
                self._refuse(wire, failure)
                return
            reply.parts = [failure]
        self.send_response(200)
        self.send_header("content-type", "text/event-stream; charset=utf-8")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        self._send_frames(wire.stream(reply), reply.request)

    def _send_frames(self, frames: Iterable[Frame], request: Request) -> None:
        pending = bytearray()

        def flush(end: bytes = b"") -> None:
            self.wfile.write((b"%x\r\n%b\r\n" % (len(pending), bytes(pending)) if pending else b"") + end)
            pending.clear()

        for frame in frames:
            if isinstance(frame, bytes):
                pending += frame
                if len(pending) >= _FLUSH_AT:
                    flush()
            elif isinstance(frame, Usage):
                request.usage = frame
            elif isinstance(frame, Fail):
                break
            else:
                flush()
                self._suffer([frame])
        flush(b"0\r\n\r\n")

    def _suffer(self, faults: Iterable[Fault]) -> Fail | None:
        """Act out the faults in order, up to the first failure."""
        for fault in faults:
            match fault:
                case Fail():
                    return fault
                case Drop():
                    raise ConnectionAbortedError
                case Stall() if fault.seconds != 0:
                    self._wait(fault.seconds)
        return None

    def _wait(self, seconds: float | None) -> None:
        # A client sends nothing while it awaits a reply, so the read ends only when either side hangs up.
        self.connection.settimeout(seconds)
        try:
            self.connection.recv(1)
        except TimeoutError:
            self.connection.settimeout(None)
        else:
            raise ConnectionAbortedError

    def _not_found(self) -> None:
        served = ", ".join(f"/v1{route}" for route in _ROUTES)
        self._refuse(chat, Fail(404, f"The scripted model serves only POST to {served}."))

    def _refuse(self, wire: Wire, failure: Fail) -> None:
        self._send_json(*wire.error(failure), retry_after=failure.retry_after)

    def _send_json(self, status: int, body: object, retry_after: float | None = None) -> None:
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        if retry_after is not None:
            self.send_header("retry-after", f"{retry_after:g}")
            self.send_header("retry-after-ms", str(round(retry_after * 1000)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)
