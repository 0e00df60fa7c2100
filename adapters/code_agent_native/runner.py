"""Runs the loop on openai-agents' Runner, with every workaround for it.

The Runner only alternates between asking the model and handling its reply. It is given no history, tools or
instructions, for these reasons:

- It examines every input item and every tool at every step, so each step would be slower than the last.
- It would start a reply's calls all at once, writes too, and answer unknown ones out of turn.
- Its streaming builds a pydantic object for each delta. Our models send deltas straight to the host.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, cast

from agents import (
    Agent,
    MaxTurnsExceeded,
    Model,
    ModelResponse,
    ModelSettings,
    RunConfig,
    RunHooks,
    Runner,
    Usage,
)
from agents.run_config import CallModelData, ModelInputData

from code_agent_native.reply import Json, Reply

_STEPS_PER_RUN = 4
"""At each step the Runner goes over all of its run so far, so a long turn is a chain of short runs."""


class StepRunner(RunHooks[None]):
    """Each step calls `prepare`, `ask` and `handle`, which gets the reply's items and runs its calls."""

    def __init__(
        self,
        prepare: Callable[[], Awaitable[None]],
        ask: Callable[[], Awaitable[Reply]],
        handle: Callable[[list[Json]], Awaitable[None]],
    ) -> None:
        self._prepare, self._handle = prepare, handle
        self._model = _RunnerModel(ask)
        self._started = False
        self._caller: asyncio.Task[Any] | None = None
        self._agent = Agent[None](name="code_agent", model=self._model, model_settings=ModelSettings())
        self._config = RunConfig(
            # Tracing would upload prompts and tool output to OpenAI. The global switch is the host program's.
            tracing_disabled=True,
            # Or it would stop at a call, since it knows no tools. The model never sees these errors.
            tool_not_found_behavior="return_error_to_model",
            call_model_input_filter=self._before_request,
        )

    async def run(self) -> bool:
        """Take a few steps. True if the model was not done, so that this must be called again."""
        self._started, self._caller = False, asyncio.current_task()
        running = asyncio.create_task(
            Runner.run(self._agent, [], max_turns=_STEPS_PER_RUN, hooks=self, run_config=self._config)
        )
        try:
            await asyncio.shield(running)
        except MaxTurnsExceeded:
            return True
        except asyncio.CancelledError:
            # Cancelled before its first step, the Runner drops a coroutine with a warning. So that step
            # raises the cancellation instead.
            if self._started:
                running.cancel()
            await asyncio.gather(running, return_exceptions=True)
            raise
        return self._model.paused

    async def _before_request(self, data: CallModelData[None]) -> ModelInputData:
        self._started = True
        if self._caller and self._caller.cancelling():
            raise asyncio.CancelledError
        await self._prepare()
        return ModelInputData([], None)

    async def on_llm_end(self, context: object, agent: object, response: ModelResponse) -> None:
        await self._handle(self._model.items)


class _RunnerModel(Model):
    """Gives the Runner each reply in one piece."""

    def __init__(self, ask: Callable[[], Awaitable[Reply]]) -> None:
        self._ask = ask
        self.items: list[Json] = []
        """The last reply, with its calls' real arguments."""
        self.paused = False
        """Whether the server wants its last reply back, to go on with it."""

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        reply = await self._ask()
        self.paused = reply.ending == "paused"
        response = ModelResponse(output=reply.items(), usage=Usage(requests=1), response_id=None)
        self.items = cast(list[Json], response.to_input_items())
        for item in response.output:
            if item.type == "function_call":
                item.arguments = "{}"  # the Runner parses them too, and fails on deeply nested ones
        return response

    def stream_response(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("This model streams to its host; run it with Runner.run.")
