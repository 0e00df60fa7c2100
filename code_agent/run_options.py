"""The run options as a type, for editors and type checkers."""

# Written by scripts/generate-options from code_agent/options. Do not edit.

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, SecretStr

from code_agent.backends.protocol import Backend
from code_agent.events import Event
from code_agent.options import Auth, Mode, Profile, Reasoning, Replace, SubAgent, Team, ToolRules
from code_agent.options.mcp import Mcp, Server
from code_agent.options.shapes import FleetOptions, Hooks, ModelObject
from code_agent.permissions.calls import ApprovalRequest
from code_agent.tools.tool import Tool


class RunOptions(FleetOptions, total=False):
    """The keywords of `Agent.run`, and the defaults of an agent or an adapter. None means not given."""

    model: str | ModelObject | None
    """The model's name. The native loop also takes a model object. See docs/providers.md.

    Default: the adapter's. Adapters: all.
    """

    reasoning: Reasoning | None
    """How much the model thinks: `off`, `low`, `medium` or `high`.

    Default: the model's. Adapters: all.
    """

    profile: Profile | None
    """`fast`, `balanced` or `high`, which set `reasoning` to `low`, `medium` or `high`.

    Adapters: all.
    """

    temperature: float | None
    """The sampling temperature.

    Default: the model's. Adapters: claude, native.
    """

    max_output_tokens: int | None
    """The most tokens in one reply of the model.

    Default: the model's. Adapters: claude, native.
    """

    system_prompt: str | Replace | Mapping[str, str] | None
    """Text to append to the adapter's coding prompt, or `{"replace": text}` to use in its place.

    Adapters: all.
    """

    repo_path: str | PathLike[str] | None
    """The folder that the task works in.

    Default: the current folder. Adapters: all.
    """

    additional_directories: Sequence[str | PathLike[str]] | None
    """More folders that count as inside the workspace. Their changes are not in the diff.

    Adapters: all.
    """

    isolation: Literal["none", "worktree"] | None
    """`worktree` runs the task in a private copy of the folder. See docs/parallel.md.

    Default: `"none"`. Adapters: all.
    """

    include_ignored: Sequence[str | Path] | None
    """Paths that git ignores but a private copy should have, such as `.venv`.

    Adapters: all.
    """

    check: str | None
    """A command that judges an isolated task's result, such as `pytest -q`. See docs/parallel.md.

    Adapters: all.
    """

    check_timeout: float | None
    """The seconds that `check` may take.

    Default: `600`. Adapters: all.
    """

    backend: Backend | Mapping[str, Backend] | None
    """Where the files are kept and the commands run. See docs/backends.md.

    Default: the host's disk. Adapters: native.
    """

    env: Mapping[str, str | float] | None
    """Variables for commands. A provider's key here pays for the model. See docs/configuration.md.

    Adapters: all.
    """

    permission_mode: Mode | None
    """What may run without asking: `strict`, `auto` or `permissive`. See docs/permissions.md.

    Default: `"auto"`. Adapters: all.
    """

    tools: ToolRules | Mapping[str, Sequence[str] | None] | None
    """Rules for tools, commands and paths, under `allow`, `deny`, `ask` and `auto_approve`. Each of the
    four has a flag, such as `--deny`. See docs/permissions.md.

    Adapters: all.
    """

    hooks: Hooks | None
    """Your functions for the events `PreToolUse`, `PostToolUse`, `UserPromptSubmit`, `Stop` and
    `PreCompact`. For example, `{"PreToolUse": [{"matcher": "Write|Edit", "hooks": [function]}]}`. See
    docs/hooks.md.

    Adapters: all.
    """

    on_approval: Callable[[ApprovalRequest], object] | None
    """Called when a call needs approval. Returns `Allow()` or `Deny(reason)`. See docs/permissions.md.

    Adapters: all.
    """

    approval_timeout: float | None
    """The seconds that `on_approval` has to answer, after which the call is denied.

    Default: `600`. Adapters: all.
    """

    network: bool | None
    """Opens the network to commands, and lets the web tools run.

    Default: `False`. Adapters: all.
    """

    private_addresses: bool | None
    """Lets `WebFetch` reach private and loopback addresses.

    Default: `False`. Adapters: all.
    """

    sandbox: Literal["auto", "external"] | None
    """`external` says that your container is the boundary, so commands need no sandbox of ours.

    Default: `"auto"`. Adapters: all.
    """

    trust_repo: bool | None
    """Loads the repo's own hooks, MCP servers and settings, which can run code.

    Default: `False`. Adapters: all.
    """

    custom_tools: Sequence[Callable[..., Any] | Tool | str] | None
    """Python functions that the model may call; on a fleet, the names of the worker's. See docs/tools.md.

    Adapters: all.
    """

    mcp: Mcp | str | Path | Mapping[str, Any] | Sequence[Server | Mapping[str, Any] | str] | None
    """MCP servers, or the path of a file that lists them. See docs/mcp.md.

    Adapters: all.
    """

    on_elicitation: Callable[..., Any] | None
    """Called with an `ElicitationRequest` when an MCP server asks the user for input. See docs/mcp.md.

    Adapters: all.
    """

    agents: Mapping[str, SubAgent | Mapping[str, Any]] | None
    """Sub-agents by name, each with a `description` and a `prompt`. See docs/tools.md.

    Adapters: all.
    """

    team: bool | Team | Mapping[str, Any] | None
    """Lets the model start teammates, each in a private copy of the folder. See docs/teams.md.

    Default: `False`. Adapters: all.
    """

    output_schema: type[BaseModel] | Mapping[str, Any] | None
    """A pydantic model or a JSON Schema for the answer, which is then in `result.output`.

    Adapters: all.
    """

    max_turns: int | None
    """Stops the task before a model request beyond this many.

    Adapters: all.
    """

    max_cost_usd: float | None
    """Stops the task once it has spent this many dollars, at list prices. The model's price must be known.

    Adapters: all.
    """

    max_total_tokens: int | None
    """Stops the task once it has used this many tokens, in and out.

    Adapters: all.
    """

    timeout: float | None
    """Stops the task after this many seconds, not counting its time in the queue.

    Adapters: all.
    """

    stall_timeout: float | None
    """Stops the task after this many seconds without an event.

    Default: `900`. Adapters: all.
    """

    resume: str | None
    """The id of a session to continue. See docs/sessions.md.

    Adapters: all.
    """

    fork: bool | None
    """With `resume`, continues in a copy and leaves that session as it is.

    Default: `False`. Adapters: all.
    """

    session_id: str | None
    """The id to give a new session.

    Default: a random id. Adapters: all.
    """

    memory: bool | None
    """Lets the model save and recall notes about the repo. See docs/memory.md.

    Default: `False`. Adapters: all.
    """

    api_key: str | SecretStr | None
    """The key that pays for the model. See docs/configuration.md.

    Adapters: all.
    """

    base_url: str | None
    """The address of the model's server, such as a gateway.

    Adapters: all.
    """

    auth: Auth | Mapping[str, Any] | None
    """Keys by provider, so that one call suits any adapter. See docs/configuration.md.

    Adapters: all.
    """

    vendor: Mapping[str, Mapping[str, Any]] | None
    """Settings that only one adapter understands, under its name or its vendor's. The others skip them.

    Adapters: all.
    """

    on_event: Callable[[Event], object] | None
    """Called with every event, in order.

    Adapters: all.
    """

    on_stderr: Callable[[str], object] | None
    """Called with each line that the vendor's program writes to standard error.

    Adapters: all.
    """

    debug: bool | None
    """Logs each step and decision. See docs/observability.md.

    Default: `False`. Adapters: all.
    """

    trace_content: bool | None
    """Puts prompts, replies and tool calls' content in traces. See docs/observability.md.

    Default: `False`. Adapters: all.
    """
