"""One conversation on openai-agents' Runner."""

from collections.abc import Sequence

import httpx2
from agents import Agent, ModelSettings, RunConfig, Runner, TResponseInputItem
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


class Conversation:
    def __init__(self, setup: Setup, host: Host, http: httpx2.AsyncClient) -> None:
        target = route(setup.model, setup.credentials.base_url)
        self._calls = Calls(setup.tools, host)
        self._history: list[TResponseInputItem] = []
        self._agent = Agent[None](
            name="code_agent",
            instructions=system_prompt(setup),
            model=_WIRES[target.provider.wire](target, setup, host, http),
            model_settings=ModelSettings(),
            tools=[*self._calls.offered()],
        )
        self._config = RunConfig(
            # Tracing would upload prompts and tool output to OpenAI. The global switch is the host program's.
            tracing_disabled=True,
            tool_not_found_behavior="return_error_to_model",
            tool_error_formatter=self._calls.collect_unknown,
            call_model_input_filter=self._calls.mend,
        )

    async def turn(self, prompt: Sequence[str | Image]) -> None:
        self._history.append({"role": "user", "content": [_block(part) for part in prompt]})
        result = await Runner.run(
            self._agent, self._history, max_turns=None, hooks=self._calls, run_config=self._config
        )
        self._history = result.to_input_list()


def _block(part: str | Image) -> ResponseInputContentParam:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    return {"type": "input_image", "image_url": part.data_url, "detail": "auto"}
