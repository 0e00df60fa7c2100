"""What the model was sent, and the usage that it reported."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

Api = Literal["messages", "responses", "chat"]


@dataclass(frozen=True, slots=True)
class Usage:
    input_tokens: int = 0
    """All input, cache reads and writes included."""
    cached_input_tokens: int = 0
    output_tokens: int = 0
    cache_write_tokens: int = 0
    """Reported by the Messages API only."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.cached_input_tokens + other.cached_input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )


@dataclass(frozen=True, slots=True)
class Tool:
    """A tool as a request offers it."""

    name: str
    namespace: str | None = None
    freeform: bool = False
    """It takes raw text, not JSON."""
    nested: bool = False
    """It is reached through Codex's JavaScript `exec` tool."""

    @property
    def full_name(self) -> str:
        if self.namespace in (None, "functions"):
            return self.name
        return f"{self.namespace}".removesuffix("__") + f"__{self.name}"


@dataclass(slots=True, eq=False)
class Request:
    """One request for a reply."""

    api: Api
    path: str
    headers: dict[str, str] = field(repr=False)
    """Names are in lower case."""
    body: dict[str, Any] = field(repr=False)
    usage: Usage = Usage()
    """What has been reported for it; zero when nothing was."""
    tool_results: list[str] = field(default_factory=list)
    """The text of every tool result in the conversation, oldest first."""
    images: list[str] = field(default_factory=list, repr=False)
    """The URL of every image in the conversation; a `data:` URL for an inline one."""
    system_parts: list[str] = field(default_factory=list, repr=False)
    user_parts: list[str] = field(default_factory=list, repr=False)
    offered: list[Tool] = field(default_factory=list, repr=False)
    replies: int = 0
    """How many replies the conversation already holds."""

    @property
    def api_key(self) -> str | None:
        bearer = self.headers.get("authorization", "").removeprefix("Bearer ")
        return self.headers.get("x-api-key") or bearer or None

    @property
    def model(self) -> str:
        return str(self.body.get("model", ""))

    @property
    def tools(self) -> list[str]:
        """The names of the offered tools, nested ones included; `namespace__name` within a namespace."""
        return [tool.full_name for tool in self.offered]

    @property
    def system(self) -> str:
        """The system prompt, with every system and developer message."""
        return "\n".join(self.system_parts)

    @property
    def user_text(self) -> str:
        """The text of every user message, without tool results."""
        return "\n".join(self.user_parts)

    @property
    def text(self) -> str:
        """Everything that the model was shown, tool descriptions included."""
        shown = [self.body.get(key) for key in ("tools", "system", "instructions", "messages", "input")]
        return "\n".join(_strings(shown))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
