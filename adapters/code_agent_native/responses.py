"""OpenAI's Responses API, with nothing stored on the server."""

from collections.abc import Iterator, Sequence

from code_agent.adapter import TaskError
from code_agent_native.encoding import with_pictures
from code_agent_native.failures import Failure
from code_agent_native.reply import Json, Reply, arguments_text, checked_text
from code_agent_native.wire import WireModel, kept

_ENDS = ("response.completed", "response.incomplete", "response.failed")
_FIELDS = ("type", "role", "content", "phase", "call_id", "name", "arguments", "output")
"""The fields of an item that are sent back. The API refuses another provider's."""


class ResponsesModel(WireModel):
    path = "/responses"
    history_field = "input"

    def request(self, instructions: str, tools: Sequence[Json]) -> Json:
        body: Json = {
            "model": self.name,
            "stream": True,
            "store": False,
            "temperature": self.tuning.temperature,
            "max_output_tokens": self.tuning.max_output_tokens,
            "instructions": instructions,
            "tools": [{"type": "function", **tool, "strict": False} for tool in tools] or None,
        }
        # Models from before reasoning refuse any mention of it, even to switch it off.
        reasons, effort = not self.name.startswith(("gpt-3", "gpt-4")), self.tuning.effort
        if reasons:
            body["include"] = ["reasoning.encrypted_content"]
        if effort not in (None, "none"):
            body["reasoning"] = {"effort": effort, "summary": "auto"}
        elif effort and reasons:
            body["reasoning"] = {"effort": effort}
        return body

    def messages(self, turn: Sequence[Json], before: Sequence[Json]) -> Iterator[Json]:
        for item in turn:
            # A server that stores nothing can make no use of reasoning without its own encrypted form.
            if item.get("type") == "reasoning":
                if item.get("encrypted_content") and not kept(item):
                    yield {name: item[name] for name in ("type", "summary", "encrypted_content")}
                continue
            yield with_pictures({name: item[name] for name in _FIELDS if name in item})

    def receive(self, event: Json, reply: Reply) -> None:
        kind = event.get("type")
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            if delta := event["delta"]:
                reply.say(delta)
        elif kind in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
            if delta := event["delta"]:
                reply.think(delta)
        elif kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            reply.think("\n\n")
        elif kind == "response.output_item.added" and event["item"]["type"] == "message":
            reply.next_message()
        elif kind == "response.output_item.done":
            _finish_item(event["item"], reply)
        elif kind in _ENDS:
            _finish(event["response"], reply)
        elif event.get("object") == "response":
            _finish(event, reply)
        elif kind == "error" or event.get("error"):
            raise Failure(event)


def _finish_item(item: Json, reply: Reply) -> None:
    if item["type"] == "function_call":
        call = reply.call()
        call.call_id, call.name = item.get("call_id") or "", item.get("name") or ""
        call.pieces.append(arguments_text(item.get("arguments")))
        if item.get("status") == "incomplete":
            call.extra["status"] = "incomplete"
    elif item["type"] in ("message", "reasoning"):
        part = reply.passage(item["type"])
        blocks = item.get("summary") or item.get("content") or ()
        text = "".join(block.get("text") or block.get("refusal") or "" for block in blocks)
        if text and not part.pieces:
            (reply.say if part.kind == "message" else reply.think)(text)
        part.extra = {key: item[key] for key in ("encrypted_content", "phase") if item.get(key)}
        if "encrypted_content" in part.extra:
            texts = (checked_text(block["text"]) for block in item.get("summary") or ())
            part.extra["summary"] = [{"type": "summary_text", "text": each} for each in texts]
    reply.open = None


def _finish(response: Json, reply: Reply) -> None:
    receive_end(response, reply)
    # Items that never had a `done` event of their own, as when the reply was cut off.
    for item in (response.get("output") or [])[len(reply.parts) - (reply.open is not None) :]:
        _finish_item(item, reply)


def receive_end(response: Json, reply: Reply) -> None:
    """Take a finished response's usage and ending."""
    if usage := response.get("usage"):
        cached = (usage.get("input_tokens_details") or {}).get("cached_tokens")
        reply.count(usage.get("input_tokens"), cached, usage.get("output_tokens"))
    if response.get("error") or response.get("status") in ("failed", "cancelled"):
        raise Failure(response.get("error"))
    reason = (response.get("incomplete_details") or {}).get("reason")
    if reason in ("max_messages", "reasoning_deadline_exceeded"):  # more output tokens would not help
        raise TaskError(
            "limit", f'The server ended the reply with "{reason}". Lower reasoning, or ask for less.'
        )
    cut = response.get("status") == "incomplete"
    reply.ending = "filtered" if reason == "content_filter" else "length" if cut else "whole"
    reply.closed = True
