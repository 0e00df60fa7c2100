"""Anthropic's Messages API, on the official SDK."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import anthropic
import httpx2

from code_agent.adapter import UnsupportedError
from code_agent_native.accounts import Account
from code_agent_native.encoding import Body, is_reply, split_url
from code_agent_native.failures import Failure
from code_agent_native.reply import Ending, Json, Reply, arguments_text
from code_agent_native.tuning import Tuning
from code_agent_native.wire import WireModel, blocks, kept, text_of

_CACHE = {"type": "ephemeral"}
_BUDGETED = re.compile(r"claude-(3|\w+-4(-[015]\b|-\d{8}|$))")
"""The models from before adaptive thinking."""
_ALWAYS_THINKS = re.compile(r"claude-(fable|mythos|(opus|sonnet)-5-[5-9]\b)")
_BUDGETS = {"low": 2048, "medium": 8192, "high": 24_000}
_LEAST_BUDGET = 1024
_ENDINGS: dict[str, Ending] = {"max_tokens": "length", "refusal": "filtered", "pause_turn": "paused"}


class MessagesModel(WireModel):
    path = "/v1/messages"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        key = self.account.api_key
        # Given no key, the client would look for one in the environment and in the user's profiles.
        secret: Json = {
            "auth_token" if self.account.source == "ANTHROPIC_AUTH_TOKEN" else "api_key": key or "none"
        }
        self._client = anthropic.AsyncAnthropic(
            **secret, base_url=self.route.base_url, http_client=self.http, max_retries=0
        )
        self._own: dict[str, str | anthropic.Omit] = {}
        if not (self.route.provider.name == "anthropic" and self.route.at_home):
            # The client adds the environment's custom headers, which are for Anthropic alone.
            defaults = self._client.default_headers
            self._own = {name.title(): anthropic.omit for name in defaults if name != "anthropic-version"}
            self._own |= {"Content-Type": "application/json", "User-Agent": self._client.user_agent}
            self._own |= self._client.auth_headers
        if not key:
            self._own["Authorization"] = anthropic.omit

    @classmethod
    def prepare(cls, account: Account, tuning: Tuning) -> None:
        _thinking(account.route.model, tuning)

    async def send(self, body: Body) -> httpx2.Response:
        headers = self._own | {"Content-Length": str(body.size)}
        try:
            return await self._client.post(
                self.path,
                cast_to=httpx2.Response,
                content=body.content,
                options={"headers": headers},
                stream=True,
            )
        except anthropic.APIStatusError as error:
            raise Failure(error.body, error.status_code, error.response.headers) from error
        except anthropic.APIConnectionError as error:
            raise self.unreachable(error.__cause__ or error) from error

    def request(self, instructions: str, tools: Sequence[Json]) -> Json:
        offered = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in tools
        ]
        # Three prefixes are cached: the tools, the prompt for this folder, and the whole conversation.
        if offered:
            offered[-1]["cache_control"] = _CACHE
        return {
            "model": self.name,
            "stream": True,
            "max_tokens": _max_tokens(self.name, self.tuning),
            "temperature": self.tuning.temperature,
            **_thinking(self.name, self.tuning),
            "cache_control": _CACHE if tools else None,
            "tools": offered or None,
            "system": [{"type": "text", "text": instructions, "cache_control": _CACHE}]
            if instructions
            else None,
        }

    def messages(self, turn: Sequence[Json], before: Sequence[Json]) -> Iterable[Json]:
        role, translate = ("assistant", _reply_blocks) if is_reply(turn[0]) else ("user", _user_blocks)
        content = [block for item in turn for block in translate(item)]
        return [{"role": role, "content": content}] if content else []

    def receive(self, event: Json, reply: Reply) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            _receive_delta(event["delta"], event["index"], reply)
        elif kind == "content_block_start":
            _start_block(event["content_block"], event["index"], reply)
        elif kind == "message_start":
            _count(event["message"].get("usage"), reply)
        elif kind == "message_delta":
            _count(event.get("usage"), reply)
            _stop(event["delta"].get("stop_reason"), reply)
        elif kind == "message_stop":
            reply.closed = True
        elif kind == "message":
            for index, block in enumerate(event["content"]):
                _start_block(block, index, reply)
            _count(event.get("usage"), reply)
            _stop(event.get("stop_reason"), reply)
        elif kind == "error" or event.get("error"):
            raise Failure(event)


def _max_tokens(model: str, tuning: Tuning) -> int:
    usual = 4096 if re.match(r"claude-3-[a-z]", model) else 8192 if model.startswith("claude-3-5") else 32_000
    return tuning.max_output_tokens or usual


def _thinking(model: str, tuning: Tuning) -> Json:
    if tuning.reasoning is None:
        return {}
    if tuning.reasoning == "off":
        if _ALWAYS_THINKS.match(model):
            raise UnsupportedError(f'{model} cannot switch its thinking off; use reasoning="low".')
        return {"thinking": {"type": "disabled"}}
    if not _BUDGETED.match(model):
        return {
            "thinking": {"type": "adaptive", "display": "summarized"},
            "output_config": {"effort": tuning.reasoning},
        }
    most = _max_tokens(model, tuning)
    if most <= _LEAST_BUDGET:
        raise UnsupportedError(
            f"{model} cannot think in {_LEAST_BUDGET} tokens; raise max_output_tokens, or set no reasoning."
        )
    budget = max(_LEAST_BUDGET, min(_BUDGETS[tuning.reasoning], most * 3 // 4))
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def _reply_blocks(item: Json) -> Iterator[Json]:
    if item.get("type") == "function_call":
        arguments = json.loads(item["arguments"] or "{}")
        yield {"type": "tool_use", "id": _id(item["call_id"]), "name": item["name"], "input": arguments}
    elif item.get("type") != "reasoning":
        yield from _content(text_of(item.get("content") or ""))
    elif (block := kept(item).get("anthropic", {})).get("data"):
        yield block
    elif block.get("signature"):
        yield block | {"thinking": text_of(item["summary"])}


def _user_blocks(item: Json) -> Iterator[Json]:
    if item.get("type") == "function_call_output":
        yield {
            "type": "tool_result",
            "tool_use_id": _id(item["call_id"]),
            "content": [*_content(item["output"])],
        }
    else:
        yield from _content(item["content"])


def _content(content: str | list[Json]) -> Iterator[Json]:
    for block in blocks(content):
        if block["type"] == "input_image":
            media_type, data = split_url(block["image_url"])
            yield {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}
        elif block["text"].strip():  # a blank block is refused
            yield {"type": "text", "text": block["text"]}


def _id(call_id: str) -> str:
    """An id that the API accepts. It refuses another provider's, such as "functions.Read:0"."""
    valid = re.fullmatch(r"[\w-]+", call_id, re.ASCII)
    return call_id if valid else f"toolu_{hashlib.sha256(call_id.encode()).hexdigest()[:24]}"


def _start_block(block: Json, index: int, reply: Reply) -> None:
    kind, reply.open = block["type"], None
    if kind == "tool_use":
        call = reply.slots[index] = reply.call()
        call.call_id, call.name = block["id"], block["name"]
        if block.get("input"):
            call.pieces.append(arguments_text(block["input"]))
    elif kind in ("thinking", "redacted_thinking"):
        # Its text is in the item's summary.
        signed = {name: value for name, value in block.items() if name != "thinking"}
        reply.passage("reasoning").extra["provider_data"] = {"anthropic": signed}
        if block.get("thinking"):
            reply.think(block["thinking"])
    elif kind == "text":
        if reply.parts and reply.parts[-1].kind != "message":
            reply.next_message()
        if block.get("text"):
            reply.say(block["text"])


def _receive_delta(delta: Json, index: int, reply: Reply) -> None:
    if text := delta.get("text"):
        reply.say(text)
    elif thought := delta.get("thinking"):
        reply.think(thought)
    elif (arguments := delta.get("partial_json")) and index in reply.slots:
        reply.slots[index].pieces.append(arguments)
    elif signature := delta.get("signature"):
        block = reply.passage("reasoning").extra["provider_data"]["anthropic"]
        block["signature"] = (block.get("signature") or "") + signature


def _count(usage: Json | None, reply: Reply) -> None:
    """The last event may repeat any of the first one's counts."""
    counts = reply.notes.setdefault("usage", {})
    counts |= {name: value for name, value in (usage or {}).items() if value}
    cached = counts.get("cache_read_input_tokens", 0)
    cache_written = counts.get("cache_creation_input_tokens", 0)
    if counts:
        read = counts.get("input_tokens", 0) + cached + cache_written
        reply.count(read, cached, counts.get("output_tokens"), cache_written)


def _stop(reason: str | None, reply: Reply) -> None:
    if reason == "model_context_window_exceeded":
        raise Failure("the reply reached the end of the model's context window", 400)
    # The first two void the reply. After an empty pause, going on would be the same request again.
    if reason in ("schema_enforcement_failed", "server_timeout") or (
        reason == "pause_turn" and not (reply.spoke or reply.calls)
    ):
        raise Failure(f'the server ended the reply with "{reason}"')
    if reason:
        reply.ending = _ENDINGS.get(reason, "whole")
