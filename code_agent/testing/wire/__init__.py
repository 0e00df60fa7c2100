"""The wire formats, one a module, and what they share."""

import json
from collections.abc import Iterator
from http.client import responses as _phrases
from typing import Any, Protocol

from code_agent.testing.ledger import Request, Usage
from code_agent.testing.reply import Reply
from code_agent.testing.steps import Fail, Fault

Json = dict[str, Any]
Frame = bytes | Usage | Fault
"""Bytes to send, the usage that the next bytes report, or a fault to act out. A failure ends the stream."""


class Wire(Protocol):
    def parse(self, request: Request) -> None:
        """Fill in the request from its body."""

    def stream(self, reply: Reply) -> Iterator[Frame]:
        """The reply as server-sent events."""

    def whole(self, reply: Reply) -> Json:
        """The reply as one body."""

    def error(self, failure: Fail) -> tuple[int, Json]:
        """The status and body of an error."""

    def fails_in_stream(self, failure: Fail) -> bool:
        """Whether the provider opens the stream before it reports this failure."""


def event(kind: str, /, **fields: Any) -> bytes:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def halves(text: str) -> tuple[str, str]:
    """Tool arguments go in two deltas, so that a client has to join them."""
    return text[: len(text) // 2], text[len(text) // 2 :]


def describe(failure: Fail) -> str:
    return failure.message or f"Scripted failure: {_phrases.get(failure.status, 'Error')}"


def texts(content: str | list[Json] | None, request: Request) -> list[str]:
    """The texts in a message's content, in any of the formats. Its images are noted on the request."""
    if isinstance(content, str):
        return [content]
    found = []
    for part in content or ():
        match part:
            case {"text": str(text)}:
                found.append(text)
            case {"type": "image", "source": {"media_type": media_type, "data": data}}:
                request.images.append(f"data:{media_type};base64,{data}")
            case {"type": "image", "source": {"url": url}} | {"image_url": {"url": url} | str(url)}:
                request.images.append(url)
            case {"type": "tool_result"}:
                request.tool_results.append("\n".join(texts(part.get("content"), request)))
    return found
