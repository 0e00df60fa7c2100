"""What every model of the loop shares: retries, billing, and how a reply may end."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import httpx2
from agents import FunctionTool

from code_agent.adapter import Event, Host, Step, TaskError
from code_agent_native.accounts import Account
from code_agent_native.failures import Failure
from code_agent_native.reply import Json, Reply
from code_agent_native.tuning import Tuning


@dataclass(frozen=True, slots=True)
class ModelRequest:
    instructions: str
    items: list[Json]
    """The history, in the Responses format."""
    tools: list[FunctionTool] = field(default_factory=list)


class StreamingModel(ABC):
    """A model that sends each piece of its reply to the host as it arrives."""

    def __init__(self, account: Account, tuning: Tuning, host: Host, http: httpx2.AsyncClient) -> None:
        self.account = account
        self.route = account.route
        self.name = account.route.model
        self.tuning = tuning
        self.http = http
        self.secret = account.api_key
        """What to keep out of error messages."""
        self._host = host
        self._used_ids: set[str] = set()

    @classmethod  # noqa: B027
    def prepare(cls, account: Account, tuning: Tuning) -> None:
        """Raise for what this model cannot honour, and do what is slow. It runs in a worker thread."""

    @abstractmethod
    async def fill(self, model_request: ModelRequest, reply: Reply) -> None:
        """Make one request; raise Failure unless the reply has an ending."""

    def adapt(self, failure: Failure, model_request: ModelRequest) -> bool:
        """Change the request so that it avoids this failure, if that is possible and not yet done."""
        return False

    async def reply(self, model_request: ModelRequest) -> Reply:
        """One step of the loop, streamed to the host."""
        return await self._answer(model_request, self._host.emit)

    async def ask(self, instructions: str, items: Sequence[Json]) -> str:
        """One request with no tools, for its text. It is billed and retried, but emits no tokens."""
        history, text = list(items), ""
        while True:
            reply = await self._answer(ModelRequest(instructions, history), lambda event: None)
            text += "".join(part.text for part in reply.parts if part.kind == "message")
            if reply.ending != "paused" or reply.calls:
                return text
            history = history + [
                item.model_dump(exclude_unset=True, warnings=False) for item in reply.items()
            ]

    async def _answer(self, model_request: ModelRequest, emit: Callable[[Event], None]) -> Reply:
        retries = 0
        while True:
            reply = Reply(emit, [tool.name for tool in model_request.tools])
            try:
                await self._attempt(model_request, reply)
                return reply
            except Failure as failure:
                if not reply.spoke and self.adapt(failure, model_request):
                    continue
                error, pause = failure.error(self.secret), failure.pause(retries)
            if pause is None:
                raise error
            self._host.retrying(error, reply.message_id if reply.spoke else None)
            await asyncio.sleep(pause)
            retries += 1

    async def _attempt(self, model_request: ModelRequest, reply: Reply) -> None:
        try:
            await self.fill(model_request, reply)
        except BaseException:
            if reply.usage:
                self._bill(reply, ())
            raise
        reply.settle(self._used_ids)
        calls = [] if reply.ending == "filtered" else reply.calls
        self._bill(reply, [call.call_id for call in calls])
        if reply.ending == "length" and not calls:
            raise TaskError(
                "limit",
                "The reply was cut off at the length limit. Raise max_output_tokens, or ask for less.",
            )
        if reply.ending == "filtered":
            raise TaskError(
                "bad_request", "The server's content filter stopped the reply. Reword the prompt."
            )

    def _bill(self, reply: Reply, call_ids: Sequence[str]) -> None:
        read, cached, written = reply.usage or (0, 0, 0)
        self._host.spent(
            Step(
                model=self.route.priced_as,
                input_tokens=read,
                cached_input_tokens=cached,
                cache_write_tokens=reply.cache_write_tokens,
                output_tokens=written,
                call_ids=call_ids,
                billed=bool(read or written),
            )
        )
