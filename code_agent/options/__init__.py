"""The run options, each declared once."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    NonNegativeFloat,
    SecretStr,
    ValidationError,
)
from pydantic.alias_generators import to_camel

from code_agent.options.declaration import Flag, Option, by_key
from code_agent.options.mcp import Mcp
from code_agent.options.mistakes import explain
from code_agent.options.section import NO_FLAG, Amount, Count, Section

Mode = Literal["strict", "auto", "permissive"]
Reasoning = Literal["off", "low", "medium", "high"]
Profile = Literal["fast", "balanced", "high"]

PROFILES: dict[Profile, Reasoning] = {"fast": "low", "balanced": "medium", "high": "high"}


def _key(secret: SecretStr) -> SecretStr:
    key = secret.get_secret_value().strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ValueError("a key must be one line of ASCII text, and not empty")
    return SecretStr(key)


def _url(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise ValueError("it must start with http:// or https://")
    return url


def _variables(env: dict[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} cannot be a variable: it is empty, or holds = or a NUL")
    return env


def _model(model: object) -> object:
    if isinstance(model, int | float | Mapping | list | bytes) or (
        isinstance(model, str) and not model.strip()
    ):
        raise ValueError("it must be a model's name")
    return model.strip() if isinstance(model, str) else model


def _schema(schema: object) -> object:
    if not (isinstance(schema, Mapping) or (isinstance(schema, type) and issubclass(schema, BaseModel))):
        raise ValueError("it must be a pydantic model class, or a JSON Schema as a mapping")
    return schema


def _named(path: object) -> object:
    if path == "":  # as from an unset variable; it would mean the current folder
        raise ValueError("the path is empty")
    return path


def _path_text(path: object) -> object:
    return str(path) if isinstance(path, Path) else _named(path)


def _command(command: str) -> str:
    if not command.strip() or "\0" in command:  # an empty check would pass anything
        raise ValueError("it must be a command, with no NUL")
    return command


Folder = Annotated[Path, BeforeValidator(_named)]
Key = Annotated[SecretStr, AfterValidator(_key)]
Url = Annotated[str, AfterValidator(_url)]


class ToolRules(Section):
    """Which tools may run. See docs/permissions.md."""

    allow: list[str] | None = None
    deny: list[str] = []
    ask: list[str] = []
    auto_approve: list[str] = []


class Auth(Section):
    """Keys by provider, so that one call suits any adapter."""

    anthropic_api_key: Key | None = None
    openai_api_key: Key | None = None
    send_login_to: list[Url] = []
    """The base URLs, besides its vendor's, that a vendor's login may be sent to."""


class Replace(Section):
    """A system prompt that takes the place of the adapter's own."""

    replace: str


class SubAgent(Section):
    """A helper that the model can hand work to."""

    description: str
    prompt: str
    tools: list[str] | None = None
    """Names or wildcards, among the task's own tools; all of them by default."""
    model: str = "inherit"


class Team(Section):
    """The teammates that a task may start. See docs/teams.md."""

    adapters: list[Any] | dict[str, Any] = []
    """What they may run on, each as `create_agent` takes one; by default, the leader's own."""
    max_teammates: Count = 4
    """At one time."""


_ONLY_ITS_CLONE = "a worker has only its clone of the repo"
_OWN_SESSION = "a task on a worker starts a session of its own"


class Options(Section):
    """Every option of `Agent.run`, parsed. An adapter or an agent takes the same ones as defaults.

    This is the one declaration of each option. After changing one, run `scripts/generate-options`, which
    writes `RunOptions` and docs/options.md from it.
    """

    # The model

    model: Annotated[Any, AfterValidator(_model)] = Option(
        shown="the adapter's",
        accepts="str | ModelObject",
        flag=Flag("--model", "NAME", "the model (default: the adapter's)"),
        chain="own",
        teammates="own",
        fleet="examined",
    ).field()
    """The model's name. The native loop also takes a model object. See docs/providers.md."""

    reasoning: Reasoning | None = Option(
        shown="the model's",
        flag=Flag("--reasoning", "LEVEL", "off, low, medium or high"),
        chain="may differ",
        teammates="own",
        fleet="free",
    ).field()
    """How much the model thinks: `off`, `low`, `medium` or `high`."""

    profile: Profile | None = Option(chain="may differ", teammates="own", fleet="free").field()
    """`fast`, `balanced` or `high`, which set `reasoning` to `low`, `medium` or `high`."""

    temperature: Annotated[NonNegativeFloat, NO_FLAG] | None = Option(
        shown="the model's", accepts="float", chain="may differ", teammates="own", fleet="free"
    ).field()
    """The sampling temperature."""

    max_output_tokens: Count | None = Option(
        shown="the model's", chain="may differ", teammates="own", fleet="limit"
    ).field()
    """The most tokens in one reply of the model."""

    system_prompt: str | Replace | None = Option(
        accepts="str | Replace | Mapping[str, str]", chain="may differ", teammates="own", fleet="free"
    ).field()
    """Text to append to the adapter's coding prompt, or `{"replace": text}` to use in its place."""

    # The workspace

    repo_path: Folder = Option(
        Path(),
        shown="the current folder",
        flag=Flag("--repo", "DIR", "the workspace (default: the current folder)"),
    ).field()
    """The folder that the task works in."""

    additional_directories: list[Folder] = Option(
        [],
        flag=Flag("--add-dir", "DIR", "one more folder for the workspace", "list"),
        fleet_reason=_ONLY_ITS_CLONE,
    ).field()
    """More folders that count as inside the workspace. Their changes are not in the diff."""

    isolation: Literal["none", "worktree"] = Option(
        "none",
        flag=Flag("--isolation", "KIND", "worktree to work in a private copy; `code-agent apply` follows"),
        teammates="leader only",
        fleet="free",
    ).field()
    """`worktree` runs the task in a private copy of the folder. See docs/parallel.md."""

    include_ignored: list[Annotated[str, BeforeValidator(_path_text)]] = Option(
        [],
        accepts="Sequence[str | Path]",
        flag=Flag("--include-ignored", "PATH", "an ignored path for the copy, such as .venv", "list"),
        teammates="leader only",
        fleet_reason=_ONLY_ITS_CLONE,
        needs=(("isolation", "team"), 'include_ignored fills a private copy; pass isolation="worktree" too.'),
    ).field()
    """Paths that git ignores but a private copy should have, such as `.venv`."""

    check: Annotated[str, AfterValidator(_command)] | None = Option(
        accepts="str",
        flag=Flag("--check", "COMMAND", "what a good result passes, such as 'pytest -q'", group="check"),
        teammates="leader only",
        fleet="examined",
    ).field()
    """A command that judges an isolated task's result, such as `pytest -q`. See docs/parallel.md."""

    check_timeout: Amount = Option(
        600,
        flag=Flag(
            "--check-timeout", "SECONDS", "how long the check may take (default: 600)", "amount", "check"
        ),
        fleet="limit",
        needs=(("check",), "check_timeout is the time that the check may take; pass check too."),
    ).field()
    """The seconds that `check` may take."""

    backend: Any = Option(
        shown="the host's disk",
        accepts="Backend | Mapping[str, Backend]",
        chain="may differ",
        fleet="unsupported",
        fleet_reason="a worker checkpoints and returns only its own clone of the repo",
        python_only=True,
    ).field()
    """Where the files are kept and the commands run. See docs/backends.md."""

    env: Annotated[dict[str, str], AfterValidator(_variables)] = Option(
        {}, accepts="Mapping[str, str | float]", merge="by key", fleet="examined"
    ).field()
    """Variables for commands. A provider's key here pays for the model. See docs/configuration.md."""

    # Permissions

    permission_mode: Mode = Option(
        "auto",
        flag=Flag("--mode", "MODE", "strict, auto (default) or permissive", group="permissions"),
        teammates="narrow",
        fleet="examined",
    ).field()
    """What may run without asking: `strict`, `auto` or `permissive`. See docs/permissions.md."""

    tools: ToolRules | None = Option(
        accepts="ToolRules | Mapping[str, Sequence[str] | None]",
        merge="combine",
        chain="may differ",
        teammates="narrow",
        fleet="examined",
    ).field()
    """Rules for tools, commands and paths, under `allow`, `deny`, `ask` and `auto_approve`.

    Each of the four has a flag, such as `--deny`. See docs/permissions.md.
    """

    hooks: Any = Option(
        accepts="Hooks",
        merge="combine",
        chain="may differ",
        fleet_reason="a hook is a function of this process; give it to the worker",
        python_only=True,
    ).field()
    """Your functions for the events `PreToolUse`, `PostToolUse`, `UserPromptSubmit`, `Stop` and `PreCompact`.

    For example, `{"PreToolUse": [{"matcher": "Write|Edit", "hooks": [function]}]}`. See docs/hooks.md.
    """

    on_approval: Callable[..., Any] | None = Option(
        accepts="Callable[[ApprovalRequest], object]", fleet="callback", python_only=True
    ).field()
    """Called when a call needs approval. Returns `Allow()` or `Deny(reason)`. See docs/permissions.md."""

    approval_timeout: Amount = Option(600, fleet="limit").field()
    """The seconds that `on_approval` has to answer, after which the call is denied."""

    network: bool = Option(
        False,
        flag=Flag(
            "--network",
            None,
            "open the network to commands, and let the web tools run",
            "switch",
            "permissions",
        ),
        teammates="narrow",
        fleet="switch",
    ).field()
    """Opens the network to commands, and lets the web tools run."""

    private_addresses: bool = Option(False, fleet="switch").field()
    """Lets `WebFetch` reach private and loopback addresses."""

    sandbox: Literal["auto", "external"] = Option(
        "auto",
        flag=Flag(
            "--sandbox",
            "KIND",
            "auto (default), or external if this container is the boundary",
            group="permissions",
        ),
        fleet="switch",
    ).field()
    """`external` says that your container is the boundary, so commands need no sandbox of ours."""

    trust_repo: bool = Option(
        False,
        flag=Flag(
            "--trust-repo", None, "load the repo's hooks, MCP servers and settings", "switch", "permissions"
        ),
        fleet="switch",
    ).field()
    """Loads the repo's own hooks, MCP servers and settings, which can run code."""

    # Tools and helpers

    custom_tools: list[Any] = Option(
        [],
        accepts="Sequence[Callable[..., Any] | Tool | str]",
        merge="add",
        fleet="examined",
        python_only=True,
    ).field()
    """Python functions that the model may call; on a fleet, the names of the worker's. See docs/tools.md."""

    mcp: Mcp | None = Option(
        accepts="Mcp | str | Path | Mapping[str, Any] | Sequence[Server | Mapping[str, Any] | str]",
        flag=Flag("--mcp", "FILE", 'a file of MCP servers, with "mcpServers"', "file"),
        merge="combine",
        fleet="examined",
    ).field()
    """MCP servers, or the path of a file that lists them. See docs/mcp.md."""

    on_elicitation: Callable[..., Any] | None = Option(fleet="worker callback", python_only=True).field()
    """Called with an `ElicitationRequest` when an MCP server asks the user for input. See docs/mcp.md."""

    agents: dict[str, SubAgent] = Option(
        {}, accepts="Mapping[str, SubAgent | Mapping[str, Any]]", merge="by key", fleet="examined"
    ).field()
    """Sub-agents by name, each with a `description` and a `prompt`. See docs/tools.md."""

    team: Team | bool = Option(
        False,
        accepts="bool | Team | Mapping[str, Any]",
        merge="by key",
        fleet="unsupported",
        fleet_reason="a worker checkpoints and returns only one task's work, so start a task for each part",
    ).field()
    """Lets the model start teammates, each in a private copy of the folder. See docs/teams.md."""

    output_schema: Annotated[Any, AfterValidator(_schema)] = Option(
        accepts="type[BaseModel] | Mapping[str, Any]",
        flag=Flag(
            "--output-schema",
            "FILE",
            "a JSON Schema; the answer goes to standard output, and the transcript to standard error",
        ),
        teammates="leader only",
        fleet="free",
    ).field()
    """A pydantic model or a JSON Schema for the answer, which is then in `result.output`."""

    # Limits

    max_turns: Count | None = Option(
        flag=Flag("--max-turns", "N", "model requests", "count", "limits"), fleet="limit"
    ).field()
    """Stops the task before a model request beyond this many."""

    max_cost_usd: Amount | None = Option(
        flag=Flag("--max-cost", "USD", "dollars, at list prices", "amount", "limits"), fleet="limit"
    ).field()
    """Stops the task once it has spent this many dollars, at list prices. The model's price must be known."""

    max_total_tokens: Count | None = Option(
        flag=Flag("--max-tokens", "N", "tokens, in and out", "count", "limits"), fleet="limit"
    ).field()
    """Stops the task once it has used this many tokens, in and out."""

    timeout: Amount | None = Option(
        flag=Flag("--timeout", "SECONDS", "seconds", "amount", "limits"), fleet="limit"
    ).field()
    """Stops the task after this many seconds, not counting its time in the queue."""

    stall_timeout: Amount = Option(900, fleet="limit").field()
    """Stops the task after this many seconds without an event."""

    # Sessions and memory

    resume: str | None = Option(
        flag=Flag(
            "--resume",
            "SESSION",
            "an id, a unique prefix, or last for this folder's latest",
            group="sessions",
        ),
        teammates="leader only",
        fleet_reason=_OWN_SESSION,
        session="continues",
    ).field()
    """The id of a session to continue. See docs/sessions.md."""

    fork: bool = Option(
        False,
        flag=Flag("--fork", None, "with --resume, go on in a copy of it", "on", "sessions"),
        teammates="leader only",
        fleet_reason=_OWN_SESSION,
        session="continues",
    ).field()
    """With `resume`, continues in a copy and leaves that session as it is."""

    session_id: str | None = Option(
        shown="a random id", teammates="leader only", fleet_reason=_OWN_SESSION, session="names"
    ).field()
    """The id to give a new session."""

    memory: bool = Option(
        False,
        flag=Flag(
            "--memory", None, "let the model save and recall notes about this repo", "switch", "sessions"
        ),
        fleet="switch",
    ).field()
    """Lets the model save and recall notes about the repo. See docs/memory.md."""

    # Accounts and vendors

    api_key: Key | None = Option(chain="own", teammates="own", fleet="key").field()
    """The key that pays for the model. See docs/configuration.md."""

    base_url: Url | None = Option(
        chain="own", teammates="own", fleet_reason="a worker uses its own; put it in the worker's config"
    ).field()
    """The address of the model's server, such as a gateway."""

    auth: Auth = Option(
        Auth.model_construct(),
        accepts="Auth | Mapping[str, Any]",
        merge="by key",
        chain="may differ",
        teammates="own",
        fleet="key",
    ).field()
    """Keys by provider, so that one call suits any adapter. See docs/configuration.md."""

    vendor: dict[str, dict[str, Any]] = Option(
        {}, merge="by key", chain="may differ", teammates="own", fleet="examined"
    ).field()
    """Settings that only one adapter understands, under its name or its vendor's. The others skip them."""

    # Watching a task

    on_event: Callable[..., Any] | None = Option(
        accepts="Callable[[Event], object]", teammates="leader only", fleet="callback", python_only=True
    ).field()
    """Called with every event, in order."""

    on_stderr: Callable[..., Any] | None = Option(
        accepts="Callable[[str], object]", fleet="worker callback", python_only=True
    ).field()
    """Called with each line that the vendor's program writes to standard error."""

    debug: bool = Option(
        False,
        flag=Flag("--debug", None, "log each step and decision on standard error", "on"),
        fleet="switch",
    ).field()
    """Logs each step and decision. See docs/observability.md."""

    trace_content: bool = Option(False, fleet="switch").field()
    """Puts prompts, replies and tool calls' content in traces. See docs/observability.md."""


OPTIONS: Mapping[str, Option] = {
    name: next(each for each in field.metadata if isinstance(each, Option))
    for name, field in Options.model_fields.items()
}
"""Each option's declaration, by name."""

AGENT_ONLY = ("max_concurrency", "store")
"""What an `Agent` takes besides run options."""


def spellings(names: Iterable[str]) -> set[str]:
    """These names, in snake_case and in camelCase."""
    return {spelling for name in names for spelling in (name, to_camel(name))}


def overlay(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Put one level of options over another, each by its declared merge rule."""
    values = dict(earlier)
    for name, value in later.items():
        if (rule := OPTIONS[name].merge) == "add":
            value = [*(each for each in values.get(name, ()) if each not in value), *value]
        elif rule != "replace":
            value = by_key(values.get(name), value)
        values[name] = value
    return values


def parse_options(values: Mapping[str, Any]) -> Options:
    """Validate one level of options. None means not given."""
    values = {key: value for key, value in values.items() if value is not None or key not in _KNOWN}
    if not values:
        return _NONE_GIVEN
    try:
        return Options.model_validate(values)
    except ValidationError as error:
        # Not chained: pydantic's error holds the input, which may be a key.
        raise explain(error, Options) from None


_KNOWN = spellings(OPTIONS)
_NONE_GIVEN = Options.model_construct()
