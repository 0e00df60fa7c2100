"""One conversation on openai-agents' Runner."""

import asyncio
from collections.abc import Sequence
from secrets import token_hex
from typing import cast

import httpx2
from agents import (
    Agent,
    FunctionTool,
    ModelResponse,
    ModelSettings,
    RunConfig,
    RunHooks,
    Runner,
    ToolsToFinalOutputResult,
    TResponseInputItem,
)
from agents.run_config import CallModelData, ModelInputData

from code_agent.adapter import Host, Setup
from code_agent.images import Image
from code_agent_native import journal
from code_agent_native.calls import Calls, Request
from code_agent_native.items import result, user_message
from code_agent_native.prompt import system_prompt
from code_agent_native.reply import Json
from code_agent_native.wires import make_model

_LEG = 4
"""Tool steps in one run of the Runner. At each step it goes over the whole of its run several times, so a
long turn is a chain of short runs, and the history is kept here.
"""


class Conversation(RunHooks[None]):
    """Implements `adapter.Connection`. The Runner calls `_next_input`, the model, then `on_llm_end`."""

    def __init__(self, setup: Setup, host: Host, http: httpx2.AsyncClient) -> None:
        self._setup = setup
        self._calls = Calls(setup.tools, host)
        self._history: list[Json] = []
        self._call_ids: set[str] = set()
        self._requests: list[Request] = []
        """The last reply's calls, until their results are in the history."""
        self._steering: list[str] | None = None
        """What the user has added since the last request; None outside a turn."""
        self._steps = 0
        self._agent = Agent[None](
            name="code_agent",
            instructions=system_prompt(setup),
            model=make_model(setup, host, http),
            model_settings=ModelSettings(),
            tools=[
                FunctionTool(name, tool.description, tool.schema, _already_run, strict_json_schema=False)
                for name, tool in setup.tools.items()
            ],
            tool_use_behavior=self._after_calls,
        )
        self._config = RunConfig(
            # Tracing would upload prompts and tool output to OpenAI. The global switch is the host program's.
            tracing_disabled=True,
            tool_not_found_behavior="return_error_to_model",
            call_model_input_filter=self._next_input,
        )

    async def restore(self) -> None:
        """Take up the journal's conversation, if the setup says to."""
        if self._setup.resume and self._setup.journal:
            self._history = await asyncio.to_thread(journal.load, self._setup.journal)
            self._call_ids = {item["call_id"] for item in self._history if "call_id" in item}

    async def turn(self, prompt: Sequence[str | Image]) -> None:
        self._history.append(user_message(*prompt))
        self._steering = []
        try:
            while True:
                self._steps = 0
                await Runner.run(self._agent, [], max_turns=None, hooks=self, run_config=self._config)
                if not (self._requests or self._steering):
                    return
        finally:
            self._catch_up()
            self._steering = None
            await self._save()

    async def steer(self, text: str) -> bool:
        if self._steering is None:
            return False
        self._steering.append(text)
        return True

    def _next_input(self, data: CallModelData[None]) -> ModelInputData:
        self._catch_up()
        return ModelInputData(
            cast(list[TResponseInputItem], self._history.copy()), data.model_data.instructions
        )

    async def on_llm_end(self, context: object, agent: object, response: ModelResponse) -> None:
        self._steps += 1
        for item in cast(list[Json], response.to_input_items()):
            if item.get("type") == "function_call":
                self._requests.append(request := self._calls.parse(item))
                item = request.item
                # A server that counts its ids from zero repeats those of a resumed conversation.
                if item["call_id"] in self._call_ids:
                    item["call_id"] = f"call_{token_hex(12)}"
                self._call_ids.add(item["call_id"])
            self._history.append(item)
        await self._calls.run(self._requests)

    def _after_calls(self, context: object, results: object) -> ToolsToFinalOutputResult:
        return ToolsToFinalOutputResult(is_final_output=self._steps >= _LEG, final_output="")

    def _catch_up(self) -> None:
        self._history += [result(each.item["call_id"], each.output) for each in self._requests]
        self._history += map(user_message, self._steering or ())
        self._requests, self._steering = [], []

    async def _save(self) -> None:
        if folder := self._setup.journal:
            key = self._setup.credentials.api_key
            saving = asyncio.get_running_loop().run_in_executor(
                None, journal.save, folder, self._history, key
            )
            try:
                await asyncio.shield(saving)
            except asyncio.CancelledError:
                await saving  # the core copies the folder next
                raise


async def _already_run(context: object, arguments: str) -> str:
    return ""
