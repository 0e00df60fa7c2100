"""One conversation on openai-agents' Runner."""

from collections.abc import Sequence

import httpx2
from agents import Agent, ModelSettings, RunConfig, Runner, ToolsToFinalOutputResult, TResponseInputItem
from agents.run_config import CallModelData, ModelInputData
from openai.types.responses import ResponseInputContentParam

from code_agent.adapter import Host, Setup
from code_agent.images import Image
from code_agent_native.calls import Calls
from code_agent_native.chat import ChatModel
from code_agent_native.model import StreamingModel
from code_agent_native.prompt import system_prompt
from code_agent_native.providers import route
from code_agent_native.responses import ResponsesModel

_WIRES: dict[str, type[StreamingModel]] = {"responses": ResponsesModel, "chat": ChatModel}

_LEG = 4
"""Tool steps in one run of the Runner. At each step it goes over the whole of its run several times, so a
long turn is a chain of short runs, and the history is kept here.
"""


class Conversation:
    def __init__(self, setup: Setup, host: Host, http: httpx2.AsyncClient) -> None:
        target = route(setup.model, setup.credentials.base_url)
        self._calls = Calls(setup.tools, host)
        self._history: list[TResponseInputItem] = []
        self._steps = 0
        self._agent = Agent[None](
            name="code_agent",
            instructions=system_prompt(setup),
            model=_WIRES[target.provider.wire](target, setup, host, http),
            model_settings=ModelSettings(),
            tools=[*self._calls.offered()],
            tool_use_behavior=self._after_calls,
        )
        self._config = RunConfig(
            # Tracing would upload prompts and tool output to OpenAI. The global switch is the host program's.
            tracing_disabled=True,
            tool_not_found_behavior="return_error_to_model",
            tool_error_formatter=self._calls.collect_unknown,
            call_model_input_filter=self._with_history,
        )

    async def turn(self, prompt: Sequence[str | Image]) -> None:
        self._history.append({"role": "user", "content": [_block(part) for part in prompt]})
        while True:
            self._steps = 0
            result = await Runner.run(
                self._agent, [], max_turns=None, hooks=self._calls, run_config=self._config
            )
            self._history += self._calls.mend(result.to_input_list())
            if self._steps < _LEG:
                return

    def _with_history(self, request: CallModelData[None]) -> ModelInputData:
        leg = request.model_data
        return ModelInputData(self._history + self._calls.mend(leg.input), leg.instructions)

    def _after_calls(self, context: object, results: object) -> ToolsToFinalOutputResult:
        self._steps += 1
        return ToolsToFinalOutputResult(is_final_output=self._steps == _LEG, final_output="")


def _block(part: str | Image) -> ResponseInputContentParam:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    return {"type": "input_image", "image_url": part.data_url, "detail": "auto"}
