"""What a tool is, what it is told and what it returns."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from code_agent.events import Event
from code_agent.images import Image
from code_agent.permissions.calls import STATEFUL

if TYPE_CHECKING:
    from code_agent.backends.mounts import Mounts


@dataclass(frozen=True, slots=True)
class ToolOutput:
    """A tool's answer. The model sees `text` and `images`; the caller also sees `title` and `metadata`."""

    text: str = ""
    is_error: bool = False
    images: Sequence[Image] = ()
    title: str | None = None
    metadata: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolContext:
    """The call's surroundings."""

    task_id: str
    call_id: str
    workspace: Path
    cancelled: threading.Event
    """Set when the task ends. A function that runs in a thread cannot be cancelled, so it checks this."""
    env: Mapping[str, str] = field(repr=False)
    """The whole environment for commands."""
    wrapper: Sequence[str] = ()
    """For `Bash`, the words to put before the command, which confine it as the gate decided."""
    unreadable: Callable[[Path], bool] | None = None
    """Whether the policy hides an absolute path. A tool that walks a folder leaves such paths out."""
    private_addresses: bool = False
    """Whether web tools may reach loopback and private addresses."""
    mounts: "Mounts | None" = None
    """The task's backends, unless it has only the host's disk."""
    emit: Callable[[Event], None]
    state: dict[str, Any]
    """Shared by the calls of one task. Each sub-agent has its own."""
    exits: AsyncExitStack
    """Closed when the task ends."""
    goes_on: Callable[[asyncio.Future[Any]], None] = lambda _: None
    """Takes work that outlasts the call, so that what it changes counts as the task's until it is done."""


@dataclass(frozen=True, slots=True)
class Tool:
    """Something that the model can call."""

    name: str
    """The canonical name, as rules and events have it."""
    description: str
    schema: dict[str, Any]
    """The JSON Schema of its arguments."""
    run: Callable[[Mapping[str, Any], ToolContext], Awaitable[ToolOutput]] = field(compare=False)
    """Validates the arguments and does the work. An exception becomes an error result."""
    read_only: bool = False
    internal: bool = False
    """Whether it works on the task's own state, and changes files only through other calls."""
    delegable: bool = True
    """Whether a sub-agent may have it."""

    @property
    def overlaps(self) -> bool:
        """Whether neighbouring calls in one reply run together. Others run alone, in the model's order."""
        return self.read_only and self.name not in STATEFUL
