"""What a store keeps, and its form as plain JSON data. Times are seconds since the epoch."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, get_args

from code_agent.errors import ConfigError
from code_agent.images import Image

VERSION = 1
"""Of the stored format. If a record or a table changes: raise it, add a fixture, keep reading the old."""

# These three are part of the stored format: each starts a `user` message that the user did not write.
RELAYED = "[team message] "
"""A model wrote it. It also starts the title of a session that a team made."""
REMINDER = "Call the StructuredOutput tool with your final answer. So far there is no valid one:"
URGING = "A Stop hook asks you to go on:\n"

Role = Literal["user", "assistant", "tool_call", "tool_result", "diff", "patch", "undo"]
_ROLES = get_args(Role)
_SLICE = 12 << 16
"""Base64 keeps the GIL, so one large call stalls the event loop even from a thread. A multiple of 3 and 4."""

MALFORMED = (ValueError, TypeError, KeyError, AttributeError, ConfigError)
"""What `from_json` raises for data that `to_json` did not write."""


@dataclass(frozen=True, slots=True)
class Session:
    """A conversation that can be resumed."""

    id: str
    label: str | None
    parent_id: str | None
    """The session that it was forked or branched from."""
    title: str
    """The start of the first prompt."""
    adapter: str
    """The latest."""
    repo_path: Path
    """The latest."""
    created: float
    updated: float

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__} | {"repo_path": str(self.repo_path)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(**{**data, "repo_path": Path(data["repo_path"])})


@dataclass(frozen=True, slots=True)
class Message:
    """One entry of a transcript."""

    role: Role
    text: str = ""
    """What was said, a tool's output, a unified diff, or the paths of an undo, one a line."""
    task_id: str = ""
    """For an undo, the task whose patch was taken back."""
    adapter: str = ""
    time: float = 0.0
    call_id: str | None = None
    name: str | None = None
    input: Mapping[str, Any] | None = None
    is_error: bool = False
    path: str | None = None
    """The file of a diff."""
    patch: bytes | None = field(default=None, repr=False)
    """A task's net change, exactly."""
    repo_path: Path | None = None
    """The folder of a patch or an undo. A branch's copy of a patch has none: it is the parent's to undo."""
    images: tuple[Image, ...] = ()
    parent_call_id: str | None = None
    """Inside a sub-agent, the `Agent` call that started it."""

    @property
    def from_user(self) -> bool:
        """False for a `user` message that a model, a hook or a request for structured output wrote."""
        return self.role == "user" and not self.text.startswith((RELAYED, REMINDER, URGING))

    def to_json(self) -> dict[str, Any]:
        """Fields that are not set are left out, and bytes are in base64."""
        data = {name: value for name in self.__slots__ if (value := getattr(self, name))}
        if self.input is not None:
            data["input"] = json.loads(json.dumps(dict(self.input), default=str, skipkeys=True))
        if self.patch is not None:
            data["patch"] = _to_base64(self.patch)
        if self.repo_path:
            data["repo_path"] = str(self.repo_path)
        if self.images:
            data["images"] = [_to_base64(image.data) for image in self.images]
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        fields = {**data}
        if data["role"] not in _ROLES or not isinstance(data.get("text", ""), str):
            raise ValueError("a message has an unknown role, or text that is not a string")
        if "patch" in data:
            fields["patch"] = _from_base64(data["patch"])
        if "repo_path" in data:
            fields["repo_path"] = Path(data["repo_path"])
        if "images" in data:
            fields["images"] = tuple(Image(_from_base64(each)) for each in data["images"])
        return cls(**fields)


def encodable(text: str) -> str:
    """The text without NULs and lone surrogates, which databases and model servers refuse."""
    return text.encode(errors="replace").decode().replace("\0", "?")


def _to_base64(data: bytes) -> str:
    return "".join(base64.b64encode(data[at : at + _SLICE]).decode() for at in range(0, len(data), _SLICE))


def _from_base64(text: str) -> bytes:
    slices = (text[at : at + _SLICE] for at in range(0, len(text), _SLICE))
    return b"".join(base64.b64decode(each, validate=True) for each in slices)
