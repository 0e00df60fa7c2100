"""What every model of the loop shares: retries, billing, and how a reply may end."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, cast

import httpx2
from agents import FunctionTool, Model, ModelResponse, ModelSettings, Tool, TResponseInputItem, Usage

from code_agent.adapter import Event, Host, Step, TaskError
from code_agent_native.accounts import Account
from code_agent_native.failures import Failure
from code_agent_native.reply import Json, Reply
from code_agent_native.tuning import Tuning


@dataclass(frozen=True, slots=True)
class Question:
    instructions: str
    items: list[Json]
    """The history, in the Responses format."""
    tools: list[FunctionTool] = field(default_factory=list)


class StreamingModel(Model):
    """Sends deltas straight to the host.

    The stock models build a pydantic object for each delta and queue it through the Runner, which is most of
    their cost. To the Runner, this model answers in one piece.
    """

    def __init__(self, account: Account, tuning: Tuning, host: Host, http: httpx2.AsyncClient) -> None:
        self.account = account
        self.route = account.route
        self.name = account.route.model
        self.tuning = tuning
        self.http = http
        self.secret = account.api_key
        """What to keep out of error messages."""
        self.history: list[Json] = []
        """What the next reply follows. As the Runner's input, every item would be examined at every step."""
        self.tools: list[FunctionTool] = []
        """What it is offered. The Runner would examine each of them at every step too."""
        self.said: list[Json] = []
        """The items of the last reply."""
        self.paused = False
        """Whether the server wants its last reply back, to go on with it."""
        self._host = host
        self._used_ids: set[str] = set()

    @classmethod
    def prepare(cls, account: Account, tuning: Tuning) -> None:
        """Raise for what this model cannot honour, and do what is slow. It runs in a worker thread."""

    @abstractmethod
    async def fill(self, question: Question, reply: Reply) -> None:
        """Make one request; raise Failure unless the reply has an ending."""

    def adapt(self, failure: Failure, question: Question) -> bool:
        """Change the request so that it avoids this failure, if that is possible and not yet done."""
        return False

    async def get_response(
        self,
        system_instructions: str | None,
        input: str | list[TResponseInputItem],
        model_settings: ModelSettings,
        tools: list[Tool],
        *args: Any,
        **kwargs: Any,
    ) -> ModelResponse:
        question = Question(system_instructions or "", self.history, self.tools)
        reply = await self._answer(question, self._host.emit)
        self.paused = reply.ending == "paused"
        response = ModelResponse(output=reply.items(), usage=Usage(requests=1), response_id=None)
        self.said = cast(list[Json], response.to_input_items())
        for item in response.output:
            if item.type == "function_call":
                item.arguments = "{}"  # the Runner parses them too, and fails on deeply nested ones
        return response

    async def ask(self, instructions: str, items: Sequence[Json]) -> str:
        """One request with no tools, for its text. It is billed and retried, but emits no tokens."""
        history, text = list(items), ""
        while True:
            reply = await self._answer(Question(instructions, history), lambda event: None)
            text += "".join(part.text for part in reply.parts if part.kind == "message")
            if reply.ending != "paused" or reply.calls:
                return text
            history = history + [
                item.model_dump(exclude_unset=True, warnings=False) for item in reply.items()
            ]

    def stream_response(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("This model streams to its host; run it with Runner.run.")

    async def _answer(self, question: Question, emit: Callable[[Event], None]) -> Reply:
        retries = 0
        while True:
            reply = Reply(emit, [tool.name for tool in question.tools])
            try:
                await self._attempt(question, reply)
                return reply
            except Failure as failure:
                if not reply.spoke and self.adapt(failure, question):
                    continue
                error, pause = failure.error(self.secret), failure.pause(retries)
            if pause is None:
                raise error
            self._host.retrying(error, reply.message_id if reply.spoke else None)
            await asyncio.sleep(pause)
            retries += 1

    async def _attempt(self, question: Question, reply: Reply) -> None:
        try:
            await self.fill(question, reply)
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
