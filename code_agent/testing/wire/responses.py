"""OpenAI's Responses API, with the namespaces and nested tools that Codex uses."""

import re
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from code_agent.testing.calls import NEXT_RESULT, ToolCall
from code_agent.testing.ledger import Request, Tool, Usage
from code_agent.testing.reply import Passage, Reply
from code_agent.testing.steps import CONTEXT_OVERFLOW, Fail, Fault
from code_agent.testing.wire import Frame, Json, chat, event, halves, texts

_NESTED_TOOL = re.compile(r"^declare const tools: \{ ([\w$]+)\((input: string)?", re.MULTILINE)

error = chat.error


def parse(request: Request) -> None:
    request.system_parts += texts(request.body.get("instructions"), request)
    request.offered += _tools(request.body.get("tools") or [])
    given = request.body["input"]
    items: list[Json] = [{"role": "user", "content": given}] if isinstance(given, str) else given
    replying = False
    for item in items:
        kind, role = item.get("type", "message"), item.get("role")
        # A reply is a run of the model's own items.
        from_model = role == "assistant" or kind == "reasoning" or kind.endswith("_call")
        request.replies += from_model and not replying
        replying = from_model
        if kind in ("additional_tools", "tool_search_output"):
            request.offered += _tools(item["tools"])
        elif kind.endswith("_call_output"):
            request.tool_results += "\n".join(texts(item.get("output"), request)).split(f"\n{NEXT_RESULT}\n")
        elif not from_model:
            parts = request.system_parts if role in ("system", "developer") else request.user_parts
            parts += texts(item.get("content"), request)


def whole(reply: Reply) -> Json:
    output = [_item(block) for block in reply.blocks]
    return _response(reply, "completed") | {"output": output, "usage": _usage(reply.usage)}


def stream(reply: Reply) -> Iterator[Frame]:
    return _Stream(reply).frames()


def fails_in_stream(failure: Fail) -> bool:
    # Codex recognises an overflow only as a failed response, which is how OpenAI streams it.
    return failure.code == CONTEXT_OVERFLOW


class _Stream:
    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._numbers = count()

    def frames(self) -> Iterator[Frame]:
        yield self._event("created", response=_response(self._reply, "in_progress"))
        index = 0
        for part in self._reply.parts:
            if isinstance(part, Fault):
                yield from self._fault(part)
                continue
            item = _item(part)
            blanks = {"content": [], "summary": [], "arguments": "", "input": "", "status": "in_progress"}
            opened = {key: blanks.get(key, value) for key, value in item.items()}
            yield self._event("output_item.added", output_index=index, item=opened)
            place = {"item_id": item["id"], "output_index": index}
            yield from self._passage(part, place) if isinstance(part, Passage) else self._call(part, place)
            yield self._event("output_item.done", output_index=index, item=item)
            index += 1
        yield self._reply.usage
        yield self._event("completed", response=whole(self._reply))

    def _passage(self, passage: Passage, place: Json) -> Iterator[Frame]:
        if passage.thinking:
            part, text, extra = "reasoning_summary_part", "reasoning_summary_text", {}
            place = place | {"summary_index": 0}
        else:
            part, text, extra = "content_part", "output_text", dict[str, Any](logprobs=[])
            place = place | {"content_index": 0}
        yield self._event(f"{part}.added", **place, part=_part(passage) | {"text": ""})
        for piece in passage.pieces:
            if isinstance(piece, str):
                yield self._event(f"{text}.delta", **place, **extra, delta=piece)
            else:
                yield from self._fault(piece)
        yield self._event(f"{text}.done", **place, **extra, text=passage.text)
        yield self._event(f"{part}.done", **place, part=_part(passage))

    def _call(self, call: ToolCall, place: Json) -> Iterator[Frame]:
        kind, key = _call_shape(call)
        for half in halves(call.payload):
            yield self._event(f"{kind}_{key}.delta", **place, delta=half)
        yield self._event(f"{kind}_{key}.done", **place, name=call.tool.name, **{key: call.payload})

    def _fault(self, fault: Fault) -> Iterator[Frame]:
        if isinstance(fault, Fail):
            detail = error(fault)[1]["error"]
            yield event("error", sequence_number=next(self._numbers), error=detail)
            cause = {"code": detail["code"] or detail["type"], "message": detail["message"]}
            yield self._event("failed", response=_response(self._reply, "failed") | {"error": cause})
        yield fault

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        return event(f"response.{kind}", sequence_number=next(self._numbers), **fields)


def _tools(tools: list[Json], namespace: str | None = None) -> Iterator[Tool]:
    for tool in tools:
        if tool["type"] == "namespace":
            yield from _tools(tool["tools"], tool["name"])
            continue
        yield Tool(tool.get("name") or tool["type"], namespace, freeform=tool["type"] == "custom")
        if (tool["type"], tool.get("name")) == ("custom", "exec"):
            for name, takes_text in _NESTED_TOOL.findall(tool.get("description", "")):
                yield Tool(name, freeform=bool(takes_text), nested=True)


def _call_shape(call: ToolCall) -> tuple[str, str]:
    return ("custom_tool_call", "input") if call.tool.freeform else ("function_call", "arguments")


def _part(passage: Passage) -> Json:
    if passage.thinking:
        return {"type": "summary_text", "text": passage.text}
    return {"type": "output_text", "text": passage.text, "annotations": []}


def _item(block: Passage | ToolCall) -> Json:
    if isinstance(block, ToolCall):
        kind, key = _call_shape(block)
        return {
            "type": kind,
            "id": f"{'ctc' if block.tool.freeform else 'fc'}_{block.id}",
            "call_id": f"call_{block.id}",
            "status": "completed",
            "name": block.tool.name,
            key: block.payload,
        } | ({"namespace": block.tool.namespace} if block.tool.namespace else {})
    if block.thinking:
        summary = [_part(block)]
        return {
            "type": "reasoning",
            "id": f"rs_{block.id}",
            "summary": summary,
            "encrypted_content": block.id,
        }
    return {
        "type": "message",
        "id": f"msg_{block.id}",
        "role": "assistant",
        "status": "completed",
        "content": [_part(block)],
    }


def _response(reply: Reply, status: str) -> Json:
    return {
        "id": f"resp_{reply.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": reply.request.model,
        "status": status,
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_input_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
