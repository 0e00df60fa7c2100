"""Chat Completions, as OpenAI-compatible servers really speak it."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from code_agent_native.encoding import Picture, is_reply
from code_agent_native.failures import Failure
from code_agent_native.fragments import finish_calls, is_whole, receive_call
from code_agent_native.gemini import UNSIGNED
from code_agent_native.model import ModelRequest
from code_agent_native.plain import PlainText
from code_agent_native.reply import Json, Reply, checked_text
from code_agent_native.wire import WireModel, blocks, kept, text_of

# How Groq and Ollama say that the model wrote a call that they cannot read.
_BAD_CALL = re.compile(r"tool_use_failed|error parsing tool call")


class ChatModel(WireModel):
    path = "/chat/completions"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._provider = self.route.provider.name
        name = self.name.lower()
        # These rules come with the model's chat template, whoever serves it.
        self._mistral = self._provider == "mistral" or bool(re.search(r"stral|[mp]ixtral", name))
        self._deepseek = self._provider == "deepseek" or ("deepseek" in name and self._provider != "groq")
        # These two always report usage, and have no such field.
        self._asks_usage = self._provider not in ("mistral", "groq")

    def request(self, instructions: str, tools: Sequence[Json]) -> Json:
        tuning = self.tuning
        newer = self._provider == "groq" or re.match(r"gpt-(?!oss)|o\d", self.name)
        body: Json = {
            "model": self.name,
            "stream": True,
            "stream_options": {"include_usage": True} if self._asks_usage else None,
            "temperature": tuning.temperature,
            "max_completion_tokens" if newer else "max_tokens": tuning.max_output_tokens,
            "reasoning_effort": tuning.effort,
            "tools": [{"type": "function", "function": tool} for tool in tools] or None,
            "messages": [{"role": "system", "content": instructions}],
        }
        if self._provider == "deepseek" and tuning.reasoning:
            body["thinking"] = {"type": "disabled" if tuning.reasoning == "off" else "enabled"}
            body["reasoning_effort"] = None if tuning.reasoning == "off" else tuning.effort
        if self._provider == "groq" and tools:
            body["disable_tool_validation"] = True  # or an unknown tool fails the whole request
        return body

    def adapt(self, failure: Failure, model_request: ModelRequest) -> bool:
        if self._asks_usage and failure.status in (400, 422) and "stream_options" in failure.message:
            self._asks_usage = False
            self.start_afresh()
            return True
        return super().adapt(failure, model_request)

    def messages(self, turn: Sequence[Json], before: Sequence[Json]) -> Iterable[Json]:
        return [self._reply(turn)] if is_reply(turn[0]) else self._answers(turn)

    def _answers(self, turn: Sequence[Json]) -> Iterator[Json]:
        results = [item for item in turn if "call_id" in item]
        for item in results:
            yield {"role": "tool", "tool_call_id": self._id(item), "content": text_of(item["output"])}
        # A tool message holds only text, and many templates refuse two user messages in a row.
        content = [
            each for item in results for each in blocks(item["output"]) if each["type"] == "input_image"
        ]
        if content:
            content.insert(0, {"type": "input_text", "text": "The images from the tool results above:"})
        content += [each for item in turn if "call_id" not in item for each in blocks(item["content"])]
        if content and results and self._mistral:
            yield {"role": "assistant", "content": "I have the results."}  # it refuses a user after a tool
        if content:
            yield {"role": "user", "content": _content(content)}

    def _reply(self, turn: Sequence[Json]) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        if self._provider == "deepseek":
            message["reasoning_content"] = ""  # refused without the field, even for another model's reply
        thinking = ""
        for item in turn:
            own = kept(item)
            if item.get("type") == "function_call":
                message.setdefault("tool_calls", []).append(self._call(item, first=not message["tool_calls"]))
            elif item.get("type") != "reasoning":
                message["content"] += text_of(item.get("content") or "")
            elif own.get("from") != self._provider:
                continue
            elif (field := own["field"]) == "thinking":
                thinking += text_of(item["summary"])
            # DeepSeek refuses a call without the reasoning that led to it; others may refuse the field.
            elif field == "reasoning" or self._deepseek:
                message[field] = message.get(field, "") + text_of(item["summary"])
        if not (message["content"] or "tool_calls" in message):
            message["content"] = "(no reply)"  # an empty message is refused
        if thinking:
            said = [{"type": "text", "text": message["content"]}] if message["content"] else []
            message["content"] = [
                {"type": "thinking", "thinking": [{"type": "text", "text": thinking}]},
                *said,
            ]
        return message

    def _call(self, item: Json, *, first: bool) -> Json:
        function = {"name": item["name"], "arguments": item["arguments"]}
        call = {"id": self._id(item), "type": "function", "function": function}
        signature = kept(item).get("thought_signature")
        if "gemini" in self.name:
            signature = signature or (first and UNSIGNED)
        elif self._provider in ("deepseek", "groq", "mistral", "ollama"):
            signature = None
        return call | {"extra_content": {"google": {"thought_signature": signature}}} if signature else call

    def _id(self, item: Json) -> str:
        call_id: str = item["call_id"]
        if self._mistral and not re.fullmatch(r"[a-zA-Z0-9]{9}", call_id):
            return hashlib.sha256(call_id.encode()).hexdigest()[:9]
        return call_id

    async def fill(self, model_request: ModelRequest, reply: Reply) -> None:
        text = reply.notes["text"] = PlainText(reply)
        try:
            await super().fill(model_request, reply)
        except Failure as failure:
            if not _BAD_CALL.search(failure.message):
                raise
            reply.malformed(str(failure.fields.get("failed_generation") or failure.message))
        finish_calls(reply)
        text.finish()

    def receive(self, event: Json, reply: Reply) -> None:
        groq = event.get("x_groq") or {}
        if usage := event.get("usage") or groq.get("usage"):
            _count(usage, reply)
        elif (timings := event.get("timings")) and not reply.usage:  # llama.cpp's own counts
            cached = timings.get("cache_n") or 0
            reply.count((timings.get("prompt_n") or 0) + cached, cached, timings.get("predicted_n"))
        if event.get("error") or groq.get("error") or event.get("object") == "error":
            raise Failure(groq.get("error") or event)
        for choice in event.get("choices") or ():
            self._receive_delta(choice.get("delta") or choice.get("message") or {}, reply)
            if usage := choice.get("usage"):
                _count(usage, reply)
            if reason := choice.get("finish_reason"):
                _finish(str(reason).lower(), choice, reply)

    def receive_done(self, reply: Reply) -> None:
        reply.closed = True
        calls = reply.calls
        # With no finish reason, only the arguments can show that the last call was not cut short.
        if (
            reply.ending is None
            and (reply.parts or reply.notes["text"].holds)
            and (not calls or is_whole(calls[-1]))
        ):
            reply.ending = "whole"

    def _receive_delta(self, delta: Json, reply: Reply) -> None:
        # A server that fills both fields puts the same text in each.
        field = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        if (thought := delta.get(field)) and isinstance(thought, str):
            self._think(thought, field, reply)
        content = delta.get("content") or delta.get("refusal")
        if content and isinstance(content, str):
            reply.notes["text"].add(content)
        elif content:
            for block in content:
                if thought := text_of(block.get("thinking") or ""):
                    self._think(thought, "thinking", reply)
                elif text := block.get("text"):
                    reply.notes["text"].add(checked_text(text))
        if fragments := delta.get("tool_calls"):
            for fragment in fragments:
                receive_call(fragment, reply)
        elif function := delta.get("function_call"):  # the form from before tool_calls
            receive_call({"function": function}, reply)

    def _think(self, thought: str, field: str, reply: Reply) -> None:
        reply.passage("reasoning").extra["provider_data"] = {"field": field, "from": self._provider}
        reply.think(thought)


def _count(usage: Json, reply: Reply) -> None:
    """Counts are running totals, even from a server that sends them with every event."""
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    cached = cached or usage.get("prompt_cache_hit_tokens") or usage.get("cached_tokens")
    read = usage.get("prompt_tokens") or 0
    # Gemini counts its thinking only in the total.
    written = max(usage.get("completion_tokens") or 0, (usage.get("total_tokens") or 0) - read if read else 0)
    if read or written:
        reply.count(read, cached, written)


def _finish(reason: str, choice: Json, reply: Reply) -> None:
    if reason in ("error", "abort", "insufficient_system_resource"):
        raise Failure(choice.get("error") or f'the server ended the reply with "{reason}"')
    if "malformed_function_call" in reason:
        reply.malformed("")
    elif reply.ending in (None, "whole"):
        cut = reason in ("length", "model_length", "max_tokens")
        reply.ending = "length" if cut else "filtered" if reason.startswith("content_filter") else "whole"


def _content(content: Sequence[Json]) -> str | list[Json]:
    # Servers for text-only models often take nothing but a string.
    if all(block["type"] == "input_text" for block in content):
        return "\n\n".join(block["text"] for block in content)
    return [
        {"type": "text", "text": block["text"]}
        if block["type"] == "input_text"
        else {"type": "image_url", "image_url": {"url": Picture(block["image_url"])}}
        for block in content
    ]
