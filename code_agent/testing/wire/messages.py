"""Anthropic's Messages API."""

from collections.abc import Iterator
from dataclasses import replace

from code_agent.testing.calls import ToolCall
from code_agent.testing.ledger import Request, Tool, Usage
from code_agent.testing.reply import Passage, Reply
from code_agent.testing.steps import CONTEXT_OVERFLOW, QUOTA, Fail, Fault
from code_agent.testing.wire import Frame, Json, describe, event, halves, texts

_SIGNATURE = "c2NyaXB0ZWQ="
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
# Anthropic has no codes for these: both are a 400, and clients tell them apart by the wording.
_WORDING = {
    QUOTA: "Your credit balance is too low to access the Anthropic API. "
    "Please go to Plans & Billing to upgrade or purchase credits.",
    CONTEXT_OVERFLOW: "prompt is too long: 1000001 tokens > 1000000 maximum",
}


def parse(request: Request) -> None:
    request.system_parts += texts(request.body.get("system"), request)
    request.offered += [Tool(tool["name"]) for tool in request.body.get("tools") or () if "name" in tool]
    for message in request.body["messages"]:
        if message["role"] == "assistant":
            request.replies += 1
        else:
            parts = request.user_parts if message["role"] == "user" else request.system_parts
            parts += texts(message["content"], request)


def whole(reply: Reply) -> Json:
    return _message(reply, [_block(block) for block in reply.blocks], _stop_reason(reply), reply.usage)


def stream(reply: Reply) -> Iterator[Frame]:
    so_far = replace(reply.usage, output_tokens=1)
    yield so_far
    yield event("message_start", message=_message(reply, [], None, so_far))
    index = 0
    for part in reply.parts:
        if isinstance(part, Fault):
            yield from _fault(part)
            continue
        yield from _stream_block(part, index)
        yield event("content_block_stop", index=index)
        index += 1
    yield reply.usage
    stop = {"stop_reason": _stop_reason(reply), "stop_sequence": None}
    yield event("message_delta", delta=stop, usage=_usage(reply.usage))
    yield event("message_stop")


def error(failure: Fail) -> tuple[int, Json]:
    if wording := _WORDING.get(failure.code or ""):
        failure = Fail(400, f"{wording} {failure.message or ''}".strip())
    usual = _ERROR_TYPES.get(
        failure.status, "api_error" if failure.status >= 500 else "invalid_request_error"
    )
    kind = failure.code if failure.code and failure.code.endswith("_error") else usual
    return failure.status, {"type": "error", "error": {"type": kind, "message": describe(failure)}}


def fails_in_stream(failure: Fail) -> bool:
    return False


def _stream_block(block: Passage | ToolCall, index: int) -> Iterator[Frame]:
    def delta(kind: str, **fields: str) -> bytes:
        return event("content_block_delta", index=index, delta={"type": f"{kind}_delta", **fields})

    if isinstance(block, ToolCall):
        yield event("content_block_start", index=index, content_block=_block(block) | {"input": {}})
        yield from (delta("input_json", partial_json=half) for half in halves(block.payload))
        return
    kind = "thinking" if block.thinking else "text"
    empty = {"type": kind, kind: ""} | ({"signature": ""} if block.thinking else {})
    yield event("content_block_start", index=index, content_block=empty)
    for piece in block.pieces:
        if isinstance(piece, str):
            yield delta(kind, **{kind: piece})
        else:
            yield from _fault(piece)
    if block.thinking:
        yield delta("signature", signature=_SIGNATURE)


def _fault(fault: Fault) -> Iterator[Frame]:
    if isinstance(fault, Fail):
        yield event("error", error=error(fault)[1]["error"])
    yield fault


def _block(block: Passage | ToolCall) -> Json:
    if isinstance(block, ToolCall):
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.tool.name,
            "input": block.arguments,
        }
    if block.thinking:
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "text", "text": block.text}


def _message(reply: Reply, content: list[Json], stop_reason: str | None, usage: Usage) -> Json:
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": reply.request.model,
        "content": content,
        "stop_reason": stop_reason,
        "stop_sequence": None,
        "usage": _usage(usage),
    }


def _stop_reason(reply: Reply) -> str:
    return "tool_use" if reply.calls else "end_turn"


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input_tokens - usage.cached_input_tokens - usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cached_input_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "output_tokens": usage.output_tokens,
    }
