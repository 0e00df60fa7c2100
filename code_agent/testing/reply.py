"""One reply, laid out for a request and ready for any wire format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from secrets import token_hex

from code_agent.testing.calls import ToolCall, render, script
from code_agent.testing.ledger import Request, Usage
from code_agent.testing.steps import Fault, Say, Stall, Step


@dataclass(slots=True)
class Passage:
    """A block of text or reasoning: its deltas, and the faults that strike while it is open."""

    thinking: bool
    pieces: list[str | Fault] = field(default_factory=list)
    id: str = field(default_factory=lambda: token_hex(12))

    @property
    def text(self) -> str:
        return "".join(piece for piece in self.pieces if isinstance(piece, str))


@dataclass(slots=True)
class Reply:
    request: Request
    usage: Usage
    opening: list[Fault] = field(default_factory=list)
    """The faults that come before the first byte."""
    parts: list[Passage | ToolCall | Fault] = field(default_factory=list)
    id: str = field(default_factory=lambda: token_hex(12))

    @property
    def blocks(self) -> list[Passage | ToolCall]:
        return [part for part in self.parts if isinstance(part, Passage | ToolCall)]

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def faults(self) -> Iterator[Fault]:
        yield from self.opening
        for part in self.parts:
            pieces = part.pieces if isinstance(part, Passage) else [part]
            yield from (piece for piece in pieces if isinstance(piece, Fault))


def lay_out(steps: Sequence[Step], request: Request, number: int) -> Reply:
    """Lay out the reply to the model's `number`th request."""
    reply = Reply(request, _usage(request, number))
    interrupted = False
    for step in steps:
        last = reply.parts[-1] if reply.parts else None
        if isinstance(step, Say):
            if not (interrupted and isinstance(last, Passage) and last.thinking == step.thinking):
                reply.parts.append(last := Passage(step.thinking))
            last.pieces.extend(_deltas(step))
        elif not isinstance(step, Fault):
            call = render(step, request)
            if isinstance(last, ToolCall) and last.nested and call.nested:
                reply.parts[-1] = script(last.tool, [*last.nested, *call.nested])
            else:
                reply.parts.append(call)
        elif isinstance(last, Passage):
            last.pieces.append(step)
        elif last is None:
            reply.opening.append(step)
        else:
            reply.parts.append(step)
        interrupted = isinstance(step, Fault)
    return reply


def _deltas(step: Say) -> Iterator[str | Fault]:
    size = len(step.text)
    for index in range(step.chunks):
        if index and step.delay:
            yield Stall(step.delay)
        yield step.text[size * index // step.chunks : size * (index + 1) // step.chunks]


def _usage(request: Request, number: int) -> Usage:
    # Each figure differs between requests, so that a wrong sum shows. They wrap round so that a long
    # run never looks like a full context window.
    n = number % 997
    cached = 400 + 11 * n
    written = 50 + 3 * n if request.api == "messages" else 0
    return Usage(100 + 7 * n + cached + written, cached, 20 + 5 * n, written)
