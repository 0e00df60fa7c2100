"""A tool call in canonical form, and the answers that it can get."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

SHELL = "Bash"
READERS = frozenset({"Read", "ReadMany", "Grep", "Glob", "LS", "Tree", "NotebookRead"})
WRITERS = frozenset({"Write", "Edit", "MultiEdit", "NotebookEdit", "Delete", "Move", "Copy"})
WEB = frozenset({"WebFetch", "WebSearch"})
STATEFUL = frozenset({"TodoWrite", "TodoRead", "BashOutput", "KillShell"})
"""They leave files alone, but share the task's state."""
HARMLESS = STATEFUL | {"Agent"}
BUILT_IN = READERS | WRITERS | WEB | HARMLESS | {SHELL}
MCP_RESOURCES = ("ListMcpResources", "ReadMcpResource")
TEAM = (
    *("TeamCreate", "TeamDelete", "TeamWait", "TeamApply", "SendMessage"),
    *("TaskCreate", "TaskUpdate", "TaskList", "EnterWorktree", "ExitWorktree"),
)
"""Not built in: without the option `team`, these names are free for the caller's tools."""
MEMORY = ("MemorySave", "MemorySearch", "MemoryForget")
OUTPUT = "StructuredOutput"
"""The tool by which the model answers an `output_schema`. It touches nothing, and no rule applies to it."""

ESCALATE = "dangerouslyDisableSandbox"
"""The argument by which `Bash` asks to leave the sandbox."""

Access = Literal["read", "write", "unlink"]
"""Reading and writing go through a symbolic link; unlinking takes the link itself."""

_PATHS: dict[str, dict[str, Access]] = {
    **{tool: {"path": "read"} for tool in ("Grep", "Glob", "LS", "Tree")},
    **{tool: {"file_path": "write"} for tool in ("Write", "Edit", "MultiEdit")},
    "Read": {"file_path": "read"},
    "ReadMany": {"file_paths": "read"},
    "NotebookRead": {"notebook_path": "read"},
    "NotebookEdit": {"notebook_path": "write"},
    "Delete": {"file_path": "unlink"},
    "Move": {"file_path": "unlink", "destination": "write"},
    "Copy": {"file_path": "read", "destination": "write"},
}


Kind = Literal["read", "edit", "execute", "fetch", "think", "other"]
"""What a call does. `think` touches nothing by itself, and `other` is a tool that is not built in."""

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(READERS, "read"),
    **dict.fromkeys(WRITERS, "edit"),
    **dict.fromkeys(WEB, "fetch"),
    **dict.fromkeys((*HARMLESS, OUTPUT), "think"),
    SHELL: "execute",
}


class BadInput(Exception):
    """A call's arguments make no sense, so it cannot be judged."""


def kind_of(tool: str) -> Kind:
    return _KINDS.get(tool, "other")


def path_arguments(tool: str) -> Mapping[str, Access]:
    """The arguments that name a file tool's files or folders."""
    return _PATHS.get(tool, {})


def accesses(tool: str, arguments: Mapping[str, Any]) -> list[tuple[str, Access]]:
    """Each path that a canonical call touches, and how."""
    found = [
        (path, access)
        for key, access in path_arguments(tool).items()
        for path in (arguments[key] if key == "file_paths" else [arguments[key]])
    ]
    # These replace or remove the name that they are given, which may be a link.
    if tool in ("Move", "Copy") or (tool == "Edit" and (arguments.get("delete") or arguments.get("move_to"))):
        found.append((found[-1][0], "unlink"))
    return found


def real_path(path: str, access: Access) -> str:
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name) if access == "unlink" else os.path.realpath(path)


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call, with the same name and arguments on every adapter."""

    id: str
    name: str
    input: Mapping[str, Any]
    vendor_name: str
    read_only: bool = False
    """For a tool of the adapter's own that is not a built-in one: whether it changes nothing."""

    @property
    def kind(self) -> Kind:
        return kind_of(self.name)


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


CauseKind = Literal[
    "rule",
    "possible_rule",
    "not_allowed",
    "closed",
    "git",
    "runs_later",
    "outside",
    "network",
    "no_sandbox",
    "mode",
    "hook",
    "nobody_to_ask",
    "refused",
    "other",
]


@dataclass(frozen=True, slots=True)
class Cause:
    """One reason why a call was denied or needs approval, for programs to read.

    | `kind` | Meaning |
    | --- | --- |
    | `rule` | A deny or ask rule matches. |
    | `possible_rule` | The command's text does not show whether such a rule matches. |
    | `not_allowed` | `tools.allow` does not list it. |
    | `closed` | The file may hold credentials, or is the agent's own. |
    | `git` | It writes in `.git`. |
    | `runs_later` | It writes a file that can run code later, outside the sandbox. |
    | `outside` | It leaves the workspace or the sandbox. |
    | `network` | It uses the network. |
    | `no_sandbox` | There is no sandbox for the command. |
    | `mode` | The permission mode asks about such calls. |
    | `hook` | A hook denied it, or asks. |
    | `nobody_to_ask` | It needs approval, for the other causes, and there is no approver. |
    | `refused` | The approver said no. |
    """

    kind: CauseKind
    rule: str | None = None
    """The rule that matched; for `not_allowed` and `closed`, the one that would let the call through."""
    source: str = ""
    """Where a rule that matched is written: `tools.deny`, `tools.ask`, or the path of a repo's file."""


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
    prompts: tuple[str, ...] = ()
    """All that the user has said in this session, steering included, oldest first."""
    widens: bool = False
    """Whether a yes takes the call out of the sandbox or the workspace, or onto the network."""
    workspace: str | None = None
    """The folder that the call is made in. A teammate's is its own copy."""
    causes: tuple[Cause, ...] = ()
    """`reason` as data."""
