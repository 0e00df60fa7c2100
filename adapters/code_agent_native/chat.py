"""Chat Completions, as OpenAI-compatible servers really speak it."""

import json
from collections.abc import Sequence

from code_agent_native.failures import Failure
from code_agent_native.model import StreamingModel
from code_agent_native.reply import Json, Part, Reply, arguments_text


class ChatModel(StreamingModel):
    path = "/chat/completions"

    def request(self, instructions: str, items: Sequence[Json], tools: Sequence[Json]) -> Json:
        body: Json = {"model": self.name, "stream": True, "stream_options": {"include_usage": True}}
        if tools:
            body["tools"] = [{"type": "function", "function": tool} for tool in tools]
        if self.effort:
            body["reasoning_effort"] = self.effort
        body["messages"] = [{"role": "system", "content": instructions}, *_messages(items, self.name)]
        return body

    def receive(self, event: Json, reply: Reply) -> None:
        if usage := event.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            cached = cached or usage.get("prompt_cache_hit_tokens")
            reply.usage = (usage.get("prompt_tokens") or 0, cached or 0, usage.get("completion_tokens") or 0)
        if event.get("error") or event.get("object") == "error":
            raise Failure(event)
        for choice in event.get("choices") or ():
            _receive_delta(choice.get("delta") or choice.get("message") or {}, reply)
            reason = choice.get("finish_reason")
            if reason in ("error", "abort", "insufficient_system_resource"):
                raise Failure(choice.get("error") or f'the server ended the reply with "{reason}"')
            if reason and reply.ending in (None, "whole"):
                cut = reason in ("length", "model_length")
                reply.ending = "length" if cut else "filtered" if reason == "content_filter" else "whole"

    def receive_done(self, reply: Reply) -> None:
        reply.closed = True
        calls = reply.calls
        # With no finish reason, only the arguments can show that the last call was not cut short.
        if reply.ending is None and reply.parts and (not calls or _is_whole(calls[-1])):
            reply.ending = "whole"


def _receive_delta(delta: Json, reply: Reply) -> None:
    # A server that fills both fields puts the same text in each.
    field = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
    if (thought := delta.get(field)) and isinstance(thought, str):
        reply.passage("reasoning").extra["provider_data"] = {"field": field}
        reply.think(thought)
    if content := delta.get("content") or delta.get("refusal"):
        text = content if isinstance(content, str) else "".join(each.get("text", "") for each in content)
        if text:
            reply.say(text)
    for fragment in delta.get("tool_calls") or ():
        _receive_call(fragment, reply)


def _receive_call(fragment: Json, reply: Reply) -> None:
    function = fragment.get("function") or {}
    index, call_id, name = fragment.get("index"), str(fragment.get("id") or ""), function.get("name") or ""
    arguments = arguments_text(function.get("arguments"))
    call = reply.slots.get(index) if index is not None else None
    if call is None and (index is None or not (name or call_id)):
        calls = reply.calls
        named = (each for each in calls if call_id and each.call_id == call_id)
        call = next(named, calls[-1] if calls else None)
    if call is None or _starts_another(call, call_id, name, arguments):
        call = reply.call()
    elif arguments.startswith("{") and _is_whole(call):
        call.pieces.clear()  # The arguments again in full, or the real ones after a placeholder `{}`.
    if index is not None:
        reply.slots[index] = call
    call.call_id, call.name = call.call_id or call_id, call.name or name
    if arguments:
        call.pieces.append(arguments)
    # Gemini refuses the next request unless its signature comes back. Proxies move it to the second place.
    google = (fragment.get("extra_content") or {}).get("google") or fragment.get("provider_specific_fields")
    if google and (signature := google.get("thought_signature")):
        call.extra["provider_data"] = {"thought_signature": signature}


def _starts_another(call: Part, call_id: str, name: str, arguments: str) -> bool:
    """Whether a fragment is a new call: some servers give all calls one index, or repeat the name in each."""
    if not (name and call.name):
        return False
    if name != call.name:
        return True
    if call_id and call.call_id and call_id != call.call_id:
        return _is_whole(call) if call.pieces else not arguments
    if not (arguments.startswith("{") and _is_whole(call)):
        return False
    return call.text != "{}" and not (call_id and arguments == call.text)


def _is_whole(call: Part) -> bool:
    if not (call.pieces and call.pieces[-1].rstrip().endswith("}")):
        return False
    try:
        json.loads(call.text)
    except ValueError:
        return False
    return True


def _messages(items: Sequence[Json], model: str) -> list[Json]:
    messages: list[Json] = []
    images: list[Json] = []
    for place, item in enumerate(items, 1):
        if item.get("role") == "user":
            messages.append({"role": "user", "content": _content(item["content"])})
        elif item.get("type") == "function_call_output":
            output = item["output"]
            if not isinstance(output, str):
                images += [block for block in output if block["type"] == "input_image"]
                output = "".join(block.get("text", "") for block in output)
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": output})
            # A tool message holds only text, and nothing may come between the results of one reply.
            if images and (place == len(items) or items[place].get("type") != "function_call_output"):
                caption = {"type": "input_text", "text": "The images from the tool results above:"}
                messages.append({"role": "user", "content": _content([caption, *images])})
                images = []
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            _add_to_reply(messages[-1], item, model)
    return messages


def _add_to_reply(message: Json, item: Json, model: str) -> None:
    kept = item.get("provider_data") or {}
    if item["type"] == "function_call":
        function = {"name": item["name"], "arguments": item["arguments"]}
        call = {"id": item["call_id"], "type": "function", "function": function}
        if signature := kept.get("thought_signature"):
            call["extra_content"] = {"google": {"thought_signature": signature}}
        message.setdefault("tool_calls", []).append(call)
    elif item["type"] == "message":
        message["content"] += "".join(block["text"] for block in item["content"])
    # DeepSeek refuses a tool result without the reasoning that led to the call; others may refuse the field.
    elif (field := kept.get("field")) == "reasoning" or (field and "deepseek" in model.lower()):
        message[field] = message.get(field, "") + "".join(block["text"] for block in item["summary"])


def _content(blocks: Sequence[Json]) -> str | list[Json]:
    # Servers for text-only models often take nothing but a string.
    if all(block["type"] == "input_text" for block in blocks):
        return "\n\n".join(block["text"] for block in blocks)
    return [
        {"type": "text", "text": block["text"]}
        if block["type"] == "input_text"
        else {"type": "image_url", "image_url": {"url": block["image_url"]}}
        for block in blocks
    ]
