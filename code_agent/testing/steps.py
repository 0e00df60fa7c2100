"""What a scripted model can do, in terms that name no vendor."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any

QUOTA = "insufficient_quota"
CONTEXT_OVERFLOW = "context_length_exceeded"


@dataclass(frozen=True, slots=True)
class Say:
    text: str
    chunks: int
    delay: float
    thinking: bool


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Read:
    path: str


@dataclass(frozen=True, slots=True)
class Write:
    path: str
    content: str


@dataclass(frozen=True, slots=True)
class Edit:
    path: str
    old: str
    new: str


@dataclass(frozen=True, slots=True)
class Patch:
    text: str


@dataclass(frozen=True, slots=True)
class Shell:
    command: str
    escalate: bool
    timeout: float | None


@dataclass(frozen=True, slots=True)
class Fail:
    status: int
    message: str | None = None
    code: str | None = None
    retry_after: float | None = None


@dataclass(frozen=True, slots=True)
class Drop:
    pass


@dataclass(frozen=True, slots=True)
class Stall:
    seconds: float | None


Action = Call | Read | Write | Edit | Patch | Shell
Fault = Fail | Drop | Stall
Step = Say | Action | Fault


def say(text: str, chunks: int | None = None, delay: float = 0) -> Step:
    """Stream text in `chunks` deltas (four by default, one a character at most), `delay` seconds apart."""
    return _say(text, chunks, delay, thinking=False)


def think(text: str, chunks: int | None = None, delay: float = 0) -> Step:
    """Stream reasoning, as `say` streams text."""
    return _say(text, chunks, delay, thinking=True)


def _say(text: str, chunks: int | None, delay: float, *, thinking: bool) -> Say:
    if chunks is not None and chunks < 1:
        raise ValueError(f"chunks must be at least 1, not {chunks}")
    if delay < 0:
        raise ValueError(f"delay must be 0 or more seconds, not {delay}")
    return Say(text, min(chunks or 4, len(text)), delay, thinking)


def read(path: str | PathLike[str]) -> Step:
    """Read a file."""
    return Read(fspath(path))


def write(path: str | PathLike[str], content: str) -> Step:
    """Create or replace a file. A Codex patch always ends the content with a newline."""
    return Write(fspath(path), content)


def edit(path: str | PathLike[str], old: str, new: str) -> Step:
    """Replace `old` with `new` in a file. For Codex, both must be whole lines."""
    return Edit(fspath(path), old, new)


def patch(text: str) -> Step:
    """Send a patch in Codex's format. The `*** Begin Patch` and `*** End Patch` lines are optional."""
    return Patch(text)


def shell(command: str, escalate: bool = False, timeout: float | None = None) -> Step:
    """Run a command. `escalate` asks to leave the sandbox; `timeout` is in seconds."""
    return Shell(command, escalate, timeout)


def call(name: str, arguments: Mapping[str, Any] | None = None, /, **keywords: Any) -> Step:
    """Call any tool by name; `server.tool` names an MCP tool."""
    return Call(name, {**(arguments or {}), **keywords})


def fail(
    status: int, message: str | None = None, code: str | None = None, retry_after: float | None = None
) -> Step:
    """Answer with an API error; after other parts of a reply, with an error event in the stream.

    The codes `quota` and `context_overflow` (or OpenAI's names for them) are sent the way each provider
    sends them, which can override `status`.
    """
    if not 400 <= status <= 599:
        raise ValueError(f"status must be an HTTP error from 400 to 599, not {status}")
    known = {"quota": QUOTA, "context_overflow": CONTEXT_OVERFLOW}
    return Fail(status, message, known.get(code or "", code), retry_after)


def drop() -> Step:
    """Cut the connection at this point in the reply."""
    return Drop()


def stall(seconds: float | None = None) -> Step:
    """Go silent at this point in the reply; by default, until the client leaves or the model closes."""
    if seconds is not None and seconds < 0:
        raise ValueError(f"seconds must be 0 or more, not {seconds}")
    return Stall(seconds)
