"""Any `agents.Model` as the loop's model."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from typing import Any, cast

import httpx2
import openai
from agents import Model, ModelSettings, ModelTracing
from openai.types.shared import Reasoning

from code_agent.adapter import ConfigError, TaskError
from code_agent_native.accounts import Account
from code_agent_native.encoding import is_reply
from code_agent_native.failures import Failure
from code_agent_native.model import ModelRequest, StreamingModel
from code_agent_native.reply import Json, Part, Reply
from code_agent_native.responses import receive_end
from code_agent_native.tuning import Tuning
from code_agent_native.wire import text_of


class ObjectModel(StreamingModel):
    @classmethod
    def prepare(cls, account: Account, tuning: Tuning) -> None:
        if not isinstance(account.model, Model):
            raise ConfigError(
                f"A model is a name or an instance of agents.Model, not {type(account.model).__name__}."
            )

    async def fill(self, model_request: ModelRequest, reply: Reply) -> None:
        model, effort = cast(Model, self.account.model), cast(Any, self.tuning.effort)
        settings = ModelSettings(
            temperature=self.tuning.temperature,
            max_tokens=self.tuning.max_output_tokens,
            reasoning=Reasoning(effort=effort) if effort else None,
            include_usage=True,
        )
        arguments: Json = {
            "system_instructions": model_request.instructions,
            "input": [each for item in model_request.items if (each := _for_object(item))],
            "model_settings": settings,
            "tools": model_request.tools,
            "output_schema": None,
            "handoffs": [],
            "tracing": ModelTracing.DISABLED,
            **dict.fromkeys(("previous_response_id", "conversation_id", "prompt")),
        }
        try:
            try:
                await _stream(model, arguments, reply)
            except NotImplementedError:
                whole = await model.get_response(**arguments)
                details = {"cached_tokens": whole.usage.input_tokens_details.cached_tokens}
                usage = vars(whole.usage) | {"input_tokens_details": details}
                _finish({"output": whole.to_input_items(), "usage": usage}, reply)
        except (Failure, TaskError):
            raise
        except Exception as error:
            status = getattr(error, "status_code", None)
            if isinstance(status, int) or isinstance(error, openai.APIError | httpx2.RequestError | OSError):
                headers = getattr(getattr(error, "response", None), "headers", None)
                raise Failure(str(error), status if isinstance(status, int) else None, headers) from error
            raise TaskError("crashed", f"The model object raised {type(error).__name__}: {error}") from error
        if reply.ending is None:
            raise Failure("the model object's stream ended before the reply was complete")


def _for_object(item: Json) -> Json | None:
    """A model object's own items have ids. The signatures in the others mean nothing to it."""
    if "id" in item or not is_reply(item):
        return item
    if item.get("type") == "function_call":
        return {name: item[name] for name in ("type", "call_id", "name", "arguments")}
    return (
        None
        if item.get("type") == "reasoning"
        else {"role": "assistant", "content": text_of(item["content"])}
    )


async def _stream(model: Model, arguments: Json, reply: Reply) -> None:
    events: Any = model.stream_response(**arguments)
    if not hasattr(events, "__aiter__"):
        events = await events  # an `async def` that only raises NotImplementedError
    async with aclosing(events) if isinstance(events, AsyncGenerator) else nullcontext():
        async for event in events:
            if event.type in ("response.output_text.delta", "response.refusal.delta") and event.delta:
                reply.say(event.delta)
            elif event.type in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
                reply.think(event.delta)
            elif event.type in ("response.completed", "response.incomplete", "response.failed"):
                _finish(event.response.model_dump(exclude_none=True, warnings=False), reply)


def _finish(response: Json, reply: Reply) -> None:
    """Keep its items whole, since it may need any of their fields back."""
    receive_end(response, reply)
    output = response.get("output") or ()
    if not any(part.kind == "message" for part in reply.parts):
        for item in output:
            if item["type"] == "message" and (text := text_of(item["content"])):
                reply.say(text)
    reply.parts = []
    for item in output:
        extra = {name: value for name, value in item.items() if name not in ("type", "call_id")}
        if item["type"] == "function_call":
            reply.parts.append(Part("call", extra=extra, call_id=item.get("call_id") or ""))
        elif item["type"] in ("message", "reasoning"):
            reply.parts.append(Part(item["type"], [text_of(item.get("content") or "")], extra))
