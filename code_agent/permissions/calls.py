"""A tool call in canonical form, and the answers that it can get."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

READERS = frozenset({"Read", "Grep", "Glob", "LS", "NotebookRead"})
WRITERS = frozenset({"Write", "Edit", "MultiEdit", "NotebookEdit"})
WEB = frozenset({"WebFetch", "WebSearch"})
HARMLESS = frozenset({"TodoWrite", "BashOutput", "KillShell"})
BUILT_IN = READERS | WRITERS | WEB | HARMLESS | {"Bash"}

ESCALATE = "dangerouslyDisableSandbox"
"""The argument by which `Bash` asks to leave the sandbox."""


def path_argument(tool: str) -> str | None:
    """The argument that names a file tool's file or folder."""
    if tool in ("Grep", "Glob", "LS"):
        return "path"
    if tool in ("NotebookRead", "NotebookEdit"):
        return "notebook_path"
    return "file_path" if tool in READERS or tool in WRITERS else None


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call, with the same name and arguments on every adapter."""

    id: str
    name: str
    input: Mapping[str, Any]
    vendor_name: str


@dataclass(frozen=True, slots=True)
class Decision:
    """The gate's answer to an adapter."""

    allowed: bool
    reason: str = ""
    """For a denial, what the model must be told."""
    input: Mapping[str, Any] = field(default_factory=dict)
    """The canonical arguments to run with: the path is absolute, and a callback may have changed them."""
    changed: bool = False
    """Whether a callback did."""
    wrapper: tuple[str, ...] = ()
    """For `Bash`: run it as `[*wrapper, "bash", "-c", command]`, with `Setup.env` as its environment."""


@dataclass(frozen=True, slots=True)
class Allow:
    """Let a call run."""

    input: Mapping[str, Any] | None = None
    """Other arguments to run it with. They are judged again."""
    always: bool = False
    """Do not ask the same question again in this task."""


@dataclass(frozen=True, slots=True)
class Deny:
    """Refuse a call. The model sees the reason."""

    reason: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class ApprovalRequest:
    """What `on_approval` is asked."""

    task_id: str
    call_id: str
    name: str
    input: Mapping[str, Any]
    reason: str
    """Why the policy asks."""
    rule: str | None
    """The `auto_approve` rule that would have let it run, if any would."""
    diff: str | None = None
    """For an edit, the change that it would make."""
