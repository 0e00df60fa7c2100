"""A server's question to the person behind a task."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class ElicitationRequest:
    """What `on_elicitation` is given. It returns a dict to accept, and None or False to decline."""

    server: str
    """The id of the server that asks."""
    message: str
    schema: dict[str, Any] | None = None
    """The JSON Schema of the answer, when the server wants a form filled in."""
    url: str | None = None
    """The page that the person should open, when the server wants that instead."""
