"""The run options, and how mistakes in them are explained."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    NonNegativeFloat,
    SecretStr,
    ValidationError,
)
from pydantic.alias_generators import to_camel

from code_agent.errors import ConfigError, Setting, unknown
from code_agent.options.mcp import Mcp, Server
from code_agent.options.section import NO_FLAG, Amount, Count, Section

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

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


class Options(Section):
    """Every option of `Agent.run`. An adapter or an agent takes the same ones as defaults."""

    repo_path: Folder = Path()
    additional_directories: list[Folder] = []
    isolation: Literal["none", "worktree"] = "none"
    backend: Any = None
    include_ignored: list[Annotated[str, BeforeValidator(_path_text)]] = []
    check: Annotated[str, AfterValidator(_command)] | None = None
    check_timeout: Amount = 600
    env: Annotated[dict[str, str], AfterValidator(_variables)] = {}

    model: Annotated[Any, AfterValidator(_model)] = None
    reasoning: Reasoning | None = None
    profile: Profile | None = None
    temperature: Annotated[NonNegativeFloat, NO_FLAG] | None = None
    max_output_tokens: Count | None = None
    system_prompt: str | Replace | None = None

    permission_mode: Mode = "auto"
    tools: ToolRules | None = None
    hooks: Any = None
    on_approval: Callable[..., Any] | None = None
    approval_timeout: Amount = 600
    network: bool = False
    private_addresses: bool = False
    sandbox: Literal["auto", "external"] = "auto"
    trust_repo: bool = False

    mcp: Mcp | None = None
    on_elicitation: Callable[..., Any] | None = None
    custom_tools: list[Any] = []
    memory: bool = False
    agents: dict[str, SubAgent] = {}
    team: Team | bool = False
    output_schema: Annotated[Any, AfterValidator(_schema)] = None

    max_turns: Count | None = None
    max_cost_usd: Amount | None = None
    max_total_tokens: Count | None = None
    timeout: Amount | None = None
    stall_timeout: Amount = 900

    resume: str | None = None
    fork: bool = False
    session_id: str | None = None

    api_key: Key | None = None
    base_url: Url | None = None
    auth: Auth = Auth.model_construct()
    vendor: dict[str, dict[str, Any]] = {}

    on_event: Callable[..., Any] | None = None
    on_stderr: Callable[..., Any] | None = None
    debug: bool = False
    trace_content: bool = False


_NESTED: dict[str, type[Section]] = {
    "tools": ToolRules,
    "auth": Auth,
    "system_prompt": Replace,
    "agents": SubAgent,
    "team": Team,
    "mcp": Mcp,
    "servers": Server,
}


def parse_options(values: Mapping[str, Any]) -> Options:
    """Validate one level of options. None means not given."""
    values = {key: value for key, value in values.items() if value is not None or key not in _KNOWN}
    if not values:
        return Options.model_construct()
    try:
        return Options.model_validate(values)
    except ValidationError as error:
        # Not chained: pydantic's error holds the input, which may be a key.
        raise _explain(error.errors()) from None


_KNOWN = {spelling for name in Options.model_fields for spelling in (name, to_camel(name))}


def _explain(problems: "list[ErrorDetails]") -> ConfigError:
    problem = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
    # A location also names the member of a union that was tried.
    *parents, last = (_SNAKE.get(str(part), str(part)) for part in problem["loc"])
    parents = [part for part in parents if part not in _BRANCHES]
    if problem["type"] == "extra_forbidden":
        section = Server if parents[:2] == ["mcp", "servers"] else _NESTED.get("".join(parents[:1]), Options)
        if last in section.model_fields:
            return ConfigError(f'The option "{last}" is given twice, also as "{to_camel(last)}"; keep one.')
        return unknown("option", last, section.model_fields, ".".join(parents))
    name = ".".join(parents if last in _BRANCHES else [*parents, last])
    if problem["type"] == "literal_error":
        return unknown(Setting(name), str(problem["input"]), problem["ctx"]["expected"].split("'")[1::2])
    if problem["type"] == "model_type" and (kind := _BY_NAME.get(problem["ctx"]["class_name"])):
        return ConfigError(
            f"The option {name} must be a mapping with keys among {', '.join(kind.model_fields)}."
        )
    return ConfigError(f"The option {name} is not valid: {problem['msg'].removeprefix('Value error, ')}.")


_SECTIONS: list[type[Section]] = [Options, *_NESTED.values()]
_SNAKE = {to_camel(name): name for section in _SECTIONS for name in section.model_fields}
_BY_NAME = {section.__name__: section for section in _NESTED.values()}
_BRANCHES = {"str", *_BY_NAME}
