"""What every wire shares: the request, the stream and the retry loop."""

import asyncio
import json
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any, ClassVar, NoReturn, cast

import httpx2
import openai
from agents import FunctionTool, Model, ModelResponse, ModelSettings, Tool, TResponseInputItem, Usage

from code_agent.adapter import Host, Setup, Step
from code_agent.errors import TaskError
from code_agent.faults import MAX_RETRIES
from code_agent_native.accounts import Account
from code_agent_native.failures import LONGEST_PAUSE, Failure
from code_agent_native.reply import Json, Reply

_LINGER = 0.1
"""Seconds to wait for the end of a body after its last event, so that the connection can be used again."""


class StreamingModel(Model):
    """Posts ready-made bytes, and sends deltas straight to the host.

    The stock models build a pydantic object for each delta and queue it through the Runner, which is most of
    their cost. To the Runner, this model answers in one piece.
    """

    path: ClassVar[str]

    def __init__(self, account: Account, setup: Setup | None, host: Host, http: httpx2.AsyncClient) -> None:
        self.route = route = account.route
        self.name = route.model
        self.effort = setup and ("none" if setup.reasoning == "off" else setup.reasoning)
        self._host = host
        self._key = account.api_key
        self._address = httpx2.URL(route.base_url).netloc.decode()
        self._used_ids: set[str] = set()
        # Given no key, the client would take the environment's.
        self._client = openai.AsyncOpenAI(
            api_key=self._key or "none", base_url=route.base_url, http_client=http, max_retries=0
        )
        # The client adds the environment's organisation, project and custom headers: OpenAI's alone.
        foreign = () if route.at_home else self._client.default_headers
        self._headers: dict[str, str | openai.Omit] = {
            **dict.fromkeys(foreign, openai.omit),
            "Content-Type": "application/json",
            "User-Agent": self._client.user_agent,
            "Authorization": f"Bearer {self._key}" if self._key else openai.omit,
        }

    @abstractmethod
    def request(self, instructions: str, items: Sequence[Json], tools: Sequence[Json]) -> Json:
        """The body that asks for the next reply. The Runner keeps items in the Responses format."""

    @abstractmethod
    def receive(self, event: Json, reply: Reply) -> None:
        """Add one event of the stream to the reply; raise Failure if it is an error."""

    def receive_done(self, reply: Reply) -> None:
        """Take note of the stream's `[DONE]` line."""
        reply.closed = True

    async def get_response(
        self,
        system_instructions: str | None,
        input: str | list[TResponseInputItem],
        model_settings: ModelSettings,
        tools: list[Tool],
        *args: Any,
        **kwargs: Any,
    ) -> ModelResponse:
        offered = [
            {"name": tool.name, "description": tool.description, "parameters": tool.params_json_schema}
            for tool in tools
            if isinstance(tool, FunctionTool)
        ]
        request = self.request(system_instructions or "", cast(list[Json], input), offered)
        # A file name that is not UTF-8 holds lone surrogates, which servers refuse.
        body = json.dumps(request, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
        retries = 0
        while True:
            reply = Reply(self._host.emit)
            try:
                return await self._attempt(body, reply)
            except Failure as failure:
                error, pause = failure.error(self._key), failure.pause(retries)
            if not error.retryable or retries == MAX_RETRIES or pause > LONGEST_PAUSE:
                raise error
            self._host.retrying(error, reply.message_id if reply.spoke else None)
            await asyncio.sleep(pause)
            retries += 1

    async def ask(self, instructions: str, items: Sequence[Json]) -> str:
        """One request with no tools, for its text. It is billed and retried, but emits no tokens."""
        request = self.request(instructions, items, ())
        reply = Reply(lambda event: None)
        await self._attempt(json.dumps(request).encode(), reply)
        return "".join(part.text for part in reply.parts if part.kind == "message")

    def stream_response(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("This model streams to its host; run it with Runner.run.")

    async def _attempt(self, body: bytes, reply: Reply) -> ModelResponse:
        try:
            await self._stream(body, reply)
        except BaseException:
            if reply.usage:
                self._bill(reply, ())
            raise
        items = reply.items(self._used_ids)
        self._bill(reply, [call.call_id for call in reply.calls])
        if reply.ending == "length" and not reply.calls:
            raise TaskError(
                "limit", "The reply was cut off at the model's length limit. Ask for less at once."
            )
        if reply.ending == "filtered" and not reply.calls:
            raise TaskError(
                "bad_request", "The server's content filter stopped the reply. Reword the prompt."
            )
        return ModelResponse(output=items, usage=Usage(requests=1), response_id=None)

    def _bill(self, reply: Reply, call_ids: Sequence[str]) -> None:
        read, cached, written = reply.usage or (0, 0, 0)
        self._host.spent(
            Step(
                model=self.name,
                input_tokens=read,
                cached_input_tokens=cached,
                output_tokens=written,
                call_ids=call_ids,
            )
        )

    async def _stream(self, body: bytes, reply: Reply) -> None:
        try:
            response = await self._client.post(
                self.path,
                cast_to=httpx2.Response,
                content=body,
                options={"headers": self._headers},
                stream=True,
            )
        except openai.APIStatusError as error:
            raise Failure(error.body, error.status_code, error.response.headers) from error
        except (openai.APIConnectionError, httpx2.RequestError) as error:
            raise Failure(f"no answer from {self._address}: {_reason(error.__cause__ or error)}") from error
        cause = "the server closed it"
        try:
            async with aclosing(response):
                await self._read(response, reply)
        except (httpx2.RequestError, TimeoutError) as error:
            cause = _reason(error)
        if reply.ending is None:
            raise Failure(f"the stream broke off before the reply was complete: {cause}")

    async def _read(self, response: httpx2.Response, reply: Reply) -> None:
        kind = response.headers.get("content-type", "")
        if "text/html" in kind:
            raise Failure(f"{self._address} sent a web page, so the base URL is not that of an API", 200)
        if "application/json" in kind:
            # Some servers do not stream when there are tools, and some mislabel a stream.
            body = (await response.aread()).strip()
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
                for line in lines:
                    if line.startswith(b"data:"):
                        self._take(line[5:].strip(), reply)
                if reply.closed and linger.when() is None:
                    linger.reschedule(asyncio.get_running_loop().time() + _LINGER)
        if (last := b"".join(start)).startswith(b"data:"):
            self._take(last[5:].strip(), reply)

    def _take(self, data: bytes, reply: Reply) -> None:
        if reply.closed or not data:
            return
        if data == b"[DONE]":
            self.receive_done(reply)
            return
        text = data.decode(errors="replace")
        try:
            self.receive(json.loads(text), reply)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Failure(f"the server sent an event that cannot be read: {text}") from error


def _reason(error: BaseException) -> str:
    return str(error) or type(error).__name__
