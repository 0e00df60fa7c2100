"""OpenAI's Chat Completions API, with reasoning as compatible servers send it."""

import json
import time
from collections.abc import Iterator

from code_agent.testing.calls import ToolCall
from code_agent.testing.ledger import Request, Tool, Usage
from code_agent.testing.reply import Passage, Reply
from code_agent.testing.steps import CONTEXT_OVERFLOW, QUOTA, Fail
from code_agent.testing.wire import Frame, Json, describe, halves, texts

_KNOWN = {
    QUOTA: (429, "You exceeded your current quota, please check your plan and billing details."),
    CONTEXT_OVERFLOW: (
        400,
        "Your input exceeds the context window of this model. Please adjust your input and try again.",
    ),
}
_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


def parse(request: Request) -> None:
    request.offered += [Tool(tool[tool["type"]]["name"]) for tool in request.body.get("tools") or ()]
    for message in request.body["messages"]:
        if message["role"] == "assistant":
            request.replies += 1
        elif message["role"] == "tool":
            request.tool_results.append("\n".join(texts(message["content"], request)))
        else:
            parts = request.user_parts if message["role"] == "user" else request.system_parts
            parts += texts(message["content"], request)


def whole(reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": None}
    for block in reply.blocks:
        if isinstance(block, Passage):
            message[_field(block)] = (message.get(_field(block)) or "") + block.text
        else:
            message.setdefault("tool_calls", []).append(_call(block, block.payload))
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply)}
    return _envelope(reply, "chat.completion") | {"choices": [choice], "usage": _usage(reply.usage)}


def stream(reply: Reply) -> Iterator[Frame]:
    envelope = _envelope(reply, "chat.completion.chunk")

    def chunk(delta: Json, finish_reason: str | None = None) -> bytes:
        return _data(envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    yield chunk({"role": "assistant", "content": ""})
    index = 0
    for part in reply.parts:
        if isinstance(part, ToolCall):
            yield chunk({"tool_calls": [{"index": index, **_call(part, "")}]})
            for half in halves(part.payload):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": half}}]})
            index += 1
            continue
        field, pieces = (_field(part), part.pieces) if isinstance(part, Passage) else ("", [part])
        for piece in pieces:
            if isinstance(piece, Fail):
                yield _data(error(piece)[1])
            yield chunk({field: piece}) if isinstance(piece, str) else piece
    yield chunk({}, _finish_reason(reply))
    if (reply.request.body.get("stream_options") or {}).get("include_usage"):
        yield reply.usage
        yield _data(envelope | {"choices": [], "usage": _usage(reply.usage)})
    yield b"data: [DONE]\n\n"


def error(failure: Fail) -> tuple[int, Json]:
    status, message = _KNOWN.get(failure.code or "", (failure.status, describe(failure)))
    usual = "server_error" if status >= 500 else "requests" if status == 429 else "invalid_request_error"
    detail = {
        "message": failure.message or message,
        "type": QUOTA if failure.code == QUOTA else usual,
        "param": None,
        "code": failure.code or _CODES.get(status),
    }
    return status, {"error": detail}


def fails_in_stream(failure: Fail) -> bool:
    return False


def _data(body: Json) -> bytes:
    return f"data: {json.dumps(body)}\n\n".encode()


def _field(passage: Passage) -> str:
    return "reasoning_content" if passage.thinking else "content"


def _call(call: ToolCall, arguments: str) -> Json:
    function = {"name": call.tool.name, "arguments": arguments}
    return {"id": f"call_{call.id}", "type": "function", "function": function}


def _envelope(reply: Reply, kind: str) -> Json:
    model = reply.request.model
    return {"id": f"chatcmpl-{reply.id}", "object": kind, "created": int(time.time()), "model": model}


def _finish_reason(reply: Reply) -> str:
    return "tool_calls" if reply.calls else "stop"


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_input_tokens},
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
