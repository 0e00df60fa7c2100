"""The types, for type checkers, of option values that are plain dicts or another library's objects."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Required, TypedDict


class HookEntry(TypedDict, total=False):
    """Functions for one event, and the tools that they are for."""

    hooks: Required[Sequence[Callable[..., object]]]
    """Each may be async, and takes as many of `(payload, call_id, context)` as it likes."""
    matcher: str | None
    """Tool names such as `Write|Edit`, or a regular expression. By default, every tool."""
    timeout: float | None
    """The seconds that each function has; 60 by default."""


class HookObject(Protocol):
    """A `HookEntry` with attributes in place of keys, as a vendor's SDK makes them."""

    @property
    def hooks(self) -> Sequence[Callable[..., object]]: ...


class Hooks(TypedDict, total=False):
    """The option `hooks`."""

    PreToolUse: Sequence[HookEntry | HookObject]
    """Before a tool call."""
    PostToolUse: Sequence[HookEntry | HookObject]
    """After a tool call."""
    UserPromptSubmit: Sequence[HookEntry | HookObject]
    """Before a prompt goes to the model."""
    Stop: Sequence[HookEntry | HookObject]
    """When the model has finished its turn."""
    PreCompact: Sequence[HookEntry | HookObject]
    """When the conversation is about to be summarised."""


class ModelObject(Protocol):
    """A model of the library that the native loop runs on."""

    def get_response(self, *arguments: Any, **keywords: Any) -> Any: ...


class FleetOptions(TypedDict, total=False):
    """The run options that only a task on a fleet has."""

    repo_url: str | None
    """The git URL that the worker clones. See docs/scaling.md."""
    ref: str | None
    """The branch, tag or commit to start from; by default, the repo's default branch."""
