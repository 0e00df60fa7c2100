"""What every wire (a provider's HTTP protocol) shares: posting encoded bytes, and reading the events."""

import asyncio
import json
import re
from abc import abstractmethod
from codecs import BOM_UTF8
from collections.abc import Iterable, Sequence
from contextlib import aclosing
from functools import lru_cache
from typing import Any, ClassVar

import httpx2
import openai

from code_agent_native.encoding import Body, EncodedHistory, Piece, encode
from code_agent_native.failures import Failure
from code_agent_native.model import ModelRequest, StreamingModel
from code_agent_native.reply import Json, Reply

_LINGER = 0.1
"""Seconds to wait for the end of a body after its last event, so that the connection can be used again."""

_BAD_SIGNATURE = re.compile(
    r"invalid.{0,200}signature|signature.{0,200}not valid|corrupted thought|encrypted.content", re.I
)
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


class WireModel(StreamingModel):
    path: ClassVar[str]
    history_field: ClassVar[str] = "messages"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.address = httpx2.URL(self.route.base_url).netloc.decode()
        self._history = EncodedHistory(self._translate)
        self._head: tuple[object, list[Piece], bool] | None = None
        self._unsigned: dict[int, Json] = {}
        """The items whose signatures the server has refused, by `id()`."""
        self._headers: dict[str, str] | None = None

    @abstractmethod
    def request(self, instructions: str, tools: Sequence[Json]) -> Json:
        """The body without the history. It may hold messages that come first. None values are left out."""

    @abstractmethod
    def messages(self, turn: Sequence[Json], before: Sequence[Json]) -> Iterable[Json]:
        """Translate a run of items from one side. They may have come from any provider."""

    @abstractmethod
    def receive(self, event: Json, reply: Reply) -> None:
        """Add one event of the stream to the reply; raise Failure if it is an error."""

    def receive_done(self, reply: Reply) -> None:
        """Take note of the stream's `[DONE]` line."""
        reply.closed = True

    async def send(self, body: Body) -> httpx2.Response:
        """Post it, and return once the headers have come."""
        if self._headers is None:
            self._headers = self._openai_headers()
        return await self.post(self.route.base_url + self.path, self._headers, body)

    async def post(self, url: str, headers: dict[str, str], body: Body) -> httpx2.Response:
        headers = headers | {"Content-Type": "application/json", "Content-Length": str(body.size)}
        request = self.http.build_request("POST", _parsed(url), content=body.content, headers=headers)
        response = await self.http.send(request, stream=True)
        if not response.is_success:
            async with aclosing(response):
                await response.aread()
            raise Failure(response.text, response.status_code, response.headers)
        return response

    def _openai_headers(self) -> dict[str, str]:
        key = self.account.api_key
        headers = {"user-agent": "code-agent"} | ({"authorization": f"Bearer {key}"} if key else {})
        if "OPENAI_API_KEY" in self.route.provider.key_variables and self.route.at_home:
            # The environment's organisation, project and custom headers.
            given = openai.AsyncOpenAI(api_key="none", http_client=self.http).default_headers
            headers |= {name.lower(): value for name, value in given.items() if isinstance(value, str)}
            headers.pop("content-type", None)
            if key:
                headers["authorization"] = f"Bearer {key}"
            elif headers.get("authorization") == "Bearer none":
                del headers["authorization"]
        return headers

    def adapt(self, failure: Failure, model_request: ModelRequest) -> bool:
        # Signed reasoning is void for another account, and for Claude after any change to what precedes it.
        if failure.status != 400 or not _BAD_SIGNATURE.search(failure.message):
            return False
        signed = {
            id(item): item
            for item in model_request.items
            if item.keys() & {"provider_data", "encrypted_content"}
        }
        if signed.keys() <= self._unsigned.keys():
            return False
        self._unsigned = signed
        self.start_afresh()
        return True

    def start_afresh(self) -> None:
        self._history.clear()
        self._head = None

    def _translate(self, turn: Sequence[Json], before: Sequence[Json]) -> Iterable[Json]:
        return self.messages(self._trusted(turn), self._trusted(before))

    def _trusted(self, turn: Sequence[Json]) -> Sequence[Json]:
        return [
            item | {"provider_data": None, "encrypted_content": None} if id(item) in self._unsigned else item
            for item in turn
        ]

    def _body(self, model_request: ModelRequest) -> Body:
        key = (model_request.instructions, model_request.tools)
        if self._head is None or self._head[0] != key:
            tools = [
                {"name": tool.name, "description": tool.description, "parameters": tool.params_json_schema}
                for tool in model_request.tools
            ]
            fields = present(self.request(model_request.instructions, tools))
            # Moved to the end, where the list is left open for the history.
            first = fields[self.history_field] = fields.pop(self.history_field, [])
            [data] = encode(fields)
            assert isinstance(data, bytes)
            self._head = (key, [data.removesuffix(b"]}")], bool(first))
        _, head, needs_comma = self._head
        return Body([*head, *self._history.encoded(model_request.items)[0 if needs_comma else 1 :], b"]}"])

    async def fill(self, model_request: ModelRequest, reply: Reply) -> None:
        try:
            response = await self.send(self._body(model_request))
        except httpx2.RequestError as error:
            raise self.unreachable(error) from error
        cause = "the server closed it"
        try:
            async with aclosing(response):
                await self._read(response, reply)
        except (httpx2.RequestError, TimeoutError) as error:
            cause = _reason(error)
        if reply.ending is None:
            raise Failure(f"the stream broke off before the reply was complete: {cause}")
        try:
            reply.check()
        except _UNREADABLE as error:
            raise Failure(f"the server sent a reply that cannot be read: {error}") from error

    def unreachable(self, error: BaseException) -> Failure:
        return Failure(f"no answer from {self.address}: {_reason(error)}")

    async def _read(self, response: httpx2.Response, reply: Reply) -> None:
        kind = response.headers.get("content-type", "")
        if "text/html" in kind:
            raise Failure(f"{self.address} sent a web page, so the base URL is not that of an API", 200)
        if "application/json" in kind:
            # Some servers do not stream when there are tools, and some mislabel a stream.
            body = (await response.aread()).removeprefix(BOM_UTF8).strip()
            if body.startswith(b"{"):
                self._take(body, reply)
                self.receive_done(reply)
                return
        start: list[bytes] = []
        async with aclosing(response.aiter_bytes()) as chunks, asyncio.timeout(None) as linger:
            async for chunk in chunks:
                *lines, rest = chunk.replace(b"\r", b"\n").split(b"\n")
                if lines:
                    lines[0] = b"".join([*start, lines[0]])
                    start.clear()
                start.append(rest)
                self._take_lines(lines, reply)
                if reply.closed and linger.when() is None:
                    linger.reschedule(asyncio.get_running_loop().time() + _LINGER)
        self._take_lines([b"".join(start)], reply)

    def _take_lines(self, lines: list[bytes], reply: Reply) -> None:
        for line in filter(None, lines):
            if line.startswith(b"data:"):
                self._take(line[5:].strip(), reply)
            elif line.startswith(b"event:"):  # half of all lines; the data has the type too
                continue
            elif line.startswith(b"error:"):  # llama.cpp's own field, until late 2025
                raise Failure(line[6:].decode(errors="replace"))
            elif line.startswith(b'{"'):  # one object a line, with no field name
                self._take(line, reply)
            elif line.startswith(BOM_UTF8):  # the standard lets a stream start with one
                self._take_lines([line.lstrip(BOM_UTF8)], reply)

    def _take(self, data: bytes, reply: Reply) -> None:
        if reply.closed or not data:
            return
        text = data.decode(errors="replace")
        try:
            if text == "[DONE]":
                self.receive_done(reply)
            else:
                self.receive(json.loads(text), reply)
        except _UNREADABLE as error:
            raise Failure(f"the server sent an event that cannot be read: {text}") from error


_parsed = lru_cache(maxsize=64)(httpx2.URL)


def present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def blocks(content: str | list[Json]) -> list[Json]:
    """A message's content or a result's output, as a list."""
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


def text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(block.get("text", "") for block in content)


def kept(item: Json) -> Json:
    """What the item's server wants back with it."""
    return item.get("provider_data") or {}


def _reason(error: BaseException) -> str:
    return str(error) or type(error).__name__
