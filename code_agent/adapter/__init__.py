"""The whole contract between the core and an adapter.

An adapter only translates. For each task the core calls, in this order:

    overrides(section)       the vendor's settings, as unified ones
    credentials(options)     who pays
    check(options)           refuse what cannot be honoured
    open(setup, host)        a Connection, then `turn` for each prompt

and the adapter reports back through `Host`. To stop a task, the core cancels the asyncio task that is
inside `open` or `turn`, once; leaving `open` must end all of the vendor's work, promptly.

An adapter imports nothing else of the core: the names in `__all__`, and `code_agent.adapter.support` for
what only an open connection needs.
"""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Unpack

from code_agent._system.callbacks import invoke
from code_agent._system.footprints import Footprint
from code_agent._system.loading import load
from code_agent.adapter.accounts import (
    AccountRefused,
    Variables,
    check_login,
    is_on,
    unlike_the_hosts,
    usual_variables,
)
from code_agent.errors import Advice, ConfigError, Setting, TaskError, UnsupportedError, unknown
from code_agent.events import Event, ReasoningEvent, StatusEvent, TokenEvent
from code_agent.images import Image
from code_agent.options import PROFILES, Auth, Mode, Options, Profile, Reasoning, parse_options
from code_agent.options.file import read_config
from code_agent.options.file import slip as json_hint
from code_agent.options.section import NO_FLAG, Amount, Count, Section
from code_agent.permissions.calls import ESCALATE, SHELL, Allow, Call, Decision, Deny
from code_agent.permissions.hooks import TOOL_EVENTS, Hook, parse_hooks
from code_agent.permissions.protected import MIN_KEY_LENGTH
from code_agent.tools.tool import Tool, ToolOutput

if TYPE_CHECKING:
    from code_agent.run_options import RunOptions as RunOptions

__all__ = [
    "ESCALATE",
    "NO_FLAG",
    "PROFILES",
    "SHELL",
    "TOOL_EVENTS",
    "AccountRefused",
    "Adapter",
    "Advice",
    "Allow",
    "Amount",
    "Auth",
    "Call",
    "CallHandler",
    "Capabilities",
    "ConfigError",
    "Connection",
    "Count",
    "Credentials",
    "Decision",
    "Deny",
    "Event",
    "Footprint",
    "Hook",
    "Host",
    "Image",
    "JournalLost",
    "Listener",
    "Mode",
    "Options",
    "Overrides",
    "Place",
    "Reasoning",
    "ReasoningEvent",
    "Section",
    "Setting",
    "Setup",
    "StatusEvent",
    "Step",
    "TaskError",
    "TokenEvent",
    "Tool",
    "ToolOutput",
    "UnsupportedError",
    "Variables",
    "check_login",
    "find_key",
    "invoke",
    "is_on",
    "json_hint",
    "load",
    "parse_hooks",
    "read_config",
    "unknown",
    "unlike_the_hosts",
    "usual_variables",
]


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What differs between adapters, as data."""

    vendor: str
    """Its section of the `vendor` option. The adapter's name means the same section."""
    packages: tuple[str, ...] = ()
    """The distributions that it runs on, for `code-agent doctor`."""
    arguments: tuple[str, ...] = ()
    """What its constructor takes besides the run options, for `code-agent schema`."""
    refuses: frozenset[str] = frozenset()
    """The options that it cannot honour. Giving one raises UnsupportedError."""
    model_objects: bool = False
    """Whether `model` may be an object of its library's, besides a name."""
    hides_messages: frozenset[int] = frozenset()
    """The HTTP statuses for which the vendor puts its own words in place of the model server's."""
    resumes: bool = False
    """Whether it keeps a journal. If not, its sessions continue from the transcript."""
    moves: bool = False
    """Whether every tool that takes a path is the core's, so that a task can change folder as it runs."""
    backends: bool = False
    """Whether it reaches files and commands only through `Setup.tools`, so that it can take `backend`."""
    fallback: bool = False
    """Whether `create_agent()` picks it only when no other adapter has credentials."""


@dataclass(frozen=True, slots=True)
class Credentials:
    """How to reach the model."""

    source: str
    """Where they come from, for people: a variable's name, an option or a login; never the value."""
    api_key: str | None = field(default=None, repr=False)
    """None for a vendor's own login, and for a server that needs no key."""
    base_url: str | None = None
    other_keys: tuple[str, ...] = field(default=(), repr=False, kw_only=True)
    """The keys of the task's other models, such as a sub-agent's."""
    from_caller: bool = field(default=False, kw_only=True)
    """Whether the key came with the options, `env` included, and not from the host."""
    address_in_env: bool = field(default=False, kw_only=True)

    @property
    def secrets(self) -> list[str]:
        """The keys that nothing may show."""
        return [key for key in (self.api_key, *self.other_keys) if key and len(key) >= MIN_KEY_LENGTH]

    def conceal(self, record: bytes) -> bytes:
        """JSON for a journal, without the keys. A prompt or a server's error message may quote one."""
        for key in self.secrets:
            record = record.replace(json.dumps(key)[1:-1].encode(), b"[key]")
        return record


@dataclass(frozen=True, slots=True)
class Overrides:
    """One `vendor` section, from the agent's defaults or from a run, in the core's terms."""

    permission_mode: Mode | None = None
    asks: Literal["approver", "guard", "deny"] = "approver"
    """Who answers an ask in that mode: `on_approval`; the guard, if there is no `on_approval`; or nobody."""
    model: str | None = None
    profile: Profile | None = None
    guard: Callable[[Call], Awaitable[Allow | Deny]] | None = None
    """Sees every call, in every mode."""
    hooks: Mapping[str, Sequence[Hook]] = field(default_factory=dict)
    """By event. The core runs `PreToolUse` and `PostToolUse`; the others come back in `Setup.hooks`."""
    own: Mapping[str, Any] = field(default_factory=dict)
    """What only the adapter understands. It comes back, merged over the levels, as `Setup.own`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Setup:
    """Everything that a connection is opened with, merged and checked."""

    workspace: Path
    directories: tuple[Path, ...]
    """The additional directories."""
    local: bool = True
    """False if `workspace` is a backend's, and no tool reaches the host's disk, `scratch` included."""
    credentials: Credentials
    model: Any
    """A name, None for the adapter's default, or with `Capabilities.model_objects` the caller's object."""
    reasoning: Reasoning | None
    temperature: float | None = None
    max_output_tokens: int | None = None
    system_prompt: str | None
    """Replaces the adapter's own coding prompt."""
    instructions: str
    """To append to that prompt: the repo's instructions, the sandbox's terms and the caller's text."""
    tools: Mapping[str, Tool]
    """All that the model is to be offered, and nothing else, by names that every vendor accepts.

    Where the vendor has its own form of one, the adapter may offer that and wrap each call in `decide` and
    `finish`. It offers the rest as they are, and runs them with `call_tool`.
    """
    env: Mapping[str, str] = field(repr=False)
    """The whole environment of the model's commands; not that of the vendor's process."""
    scratch: Path
    """A folder that commands can write to, deleted with the task."""
    private: Path
    """A folder that sandboxed commands cannot see, deleted with the task."""
    journal: Path | None = None
    """A folder in `private` for the vendor's own record of this conversation; None to keep none.

    It must be whole whenever `turn` has returned or `open` has been left. The core stores a copy with the
    session, and fills a later connection's journal from it, under another path and maybe for another folder.
    """
    resume: bool = False
    """Continue the conversation in `journal`, under this setup. If that fails, `open` raises JournalLost."""
    trust_repo: bool
    """Whether the vendor may load the repo's hooks, MCP servers and settings."""
    hooks: Mapping[str, Sequence[Hook]]
    own: Mapping[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """One model request, as the server billed it."""

    model: str
    input_tokens: int
    """Cached and cache-writing tokens included."""
    output_tokens: int
    cached_input_tokens: int = 0
    cache_write_tokens: int = 0
    hour_cache_write_tokens: int = 0
    """Those among them that are kept for an hour, which costs more."""
    billed: bool = True
    """False if the server reported no usage, so that the cost is unknown."""
    call_ids: Sequence[str] = ()
    """The reply's calls that may not have ended yet. The step's metrics wait for their results."""


class Listener(Protocol):
    """The half of `Host` that takes the model's text and usage."""

    def emit(self, event: Event) -> None:
        """Report tokens and reasoning, each piece once, and the `compacting` phase."""

    def retrying(self, error: TaskError, message_id: str | None = None) -> None:
        """Report that a model request is being repeated, and which message it abandons."""

    def spent(self, step: Step) -> None:
        """Report a model request's usage, once; for a reply that broke off, after `retrying`."""

    def stderr(self, line: str) -> None:
        """Report a line of the vendor's standard error, without its newline."""


class CallHandler(Protocol):
    """The half of `Host` that takes the model's calls."""

    async def decide(self, call: Call) -> Decision:
        """Judge a call of the vendor's own before it runs. Never raises; may wait long for a person."""

    async def finish(self, call_id: str, output: str, *, is_error: bool = False) -> str:
        """Report the end of such a call, and wait for its diff. A denied or ended call is passed over.

        Returns what the model should be told besides the output, often nothing. A call that succeeded
        without passing `decide` means that the gate is not live: this raises TaskError.
        """

    def rejected(self, call: Call, message: str) -> None:
        """Report a call that the vendor refused by itself, before the gate: an unknown tool, bad input."""

    async def call_tool(
        self, name: str, arguments: Mapping[str, Any], *, call_id: str, vendor_name: str | None = None
    ) -> ToolOutput:
        """Judge, run and report one of `Setup.tools`. Denials and failures come back as error outputs."""


class Place(Protocol):
    """One call's place in the core's scheduler."""

    async def reached(self) -> None:
        """Wait for the call's turn: neighbouring reads go together, and any other call alone."""

    def skip(self, instead: Callable[[], None]) -> None:
        """The call will not run. `instead` is called in its turn, to report that."""

    def end(self) -> None:
        """Let the next calls go on."""


class Host(Listener, CallHandler, Protocol):
    """The core, as one connection sees it. Call it in the order in which the model spoke."""

    def line_up(self, name: str) -> Place:
        """Take a place for a call, by its key in `Setup.tools`, if the vendor may run calls side by side."""


class Connection(Protocol):
    """One conversation with the vendor."""

    async def turn(self, prompt: Sequence[str | Image]) -> None:
        """Send a prompt, and return when the model has finished. Raise TaskError if it cannot."""

    async def steer(self, text: str) -> bool:
        """Have the running turn take in one more user message before it returns, at its next model request.

        False if it cannot, as when the turn is just ending; the core then sends the text as the next turn.
        """


class JournalLost(Exception):
    """The vendor cannot continue from its record, so the core hands it the transcript instead."""


class Adapter(ABC):
    """A vendor's agent. Making one is cheap: it imports no vendor package and starts nothing."""

    name: ClassVar[str]
    capabilities: ClassVar[Capabilities]

    def __init__(self, **defaults: Unpack["RunOptions"]) -> None:
        """Take `api_key`, `base_url` and any run option as a default."""
        self.defaults = parse_options(defaults)

    def overrides(self, section: Mapping[str, Any]) -> Overrides:
        """Translate this vendor's section of `vendor`; raise ConfigError for a bad one."""
        for key in section:
            raise unknown("key", key, (), f"vendor.{self.capabilities.vendor}")
        return Overrides()

    @abstractmethod
    def credentials(self, options: Options) -> Credentials:
        """Find the key or login, with no heavy import. Raise a ConfigError that names what to set."""

    def variables(self, options: Options) -> Variables:
        """The main model's key and address variables. A key in `env` beats an earlier level's `api_key`."""
        return Variables()

    def takes_key(self, options: Options) -> bool:
        """False if `api_key` is plainly another provider's than the main model's."""
        return True

    @abstractmethod
    def installed(self) -> None:
        """Raise ConfigError with the install command if a package is missing. Imports nothing."""

    def priced_as(self, options: Options) -> str | None:
        """The name under which the chosen model is billed; None if that is known only once it answers."""
        return options.model if isinstance(options.model, str) else None

    def second_models(self, options: Options) -> Sequence[Any]:
        """The models that its own settings add to a task. A cost limit needs their prices too."""
        return ()

    def hosted_tools(self, options: Options) -> Mapping[str, str]:
        """The settings that have the provider run a tool where the gate cannot see it, each with that tool.

        The core refuses them unless the policy would let every call of the tool run.
        """
        return {}

    def provider(self, options: Options) -> str:
        """Who serves the model, as OpenTelemetry's `gen_ai.provider.name`. An `api_key` stays with it."""
        return self.capabilities.vendor

    def sees_images(self, options: Options) -> bool:
        """Whether a prompt may hold pictures."""
        return True

    def check(self, options: Options) -> None:  # noqa: B027
        """Raise UnsupportedError for what cannot be honoured.

        It runs in a worker thread, so this is also the place to import the vendor's package.
        """

    @abstractmethod
    def open(self, setup: Setup, host: Host) -> AbstractAsyncContextManager[Connection]:
        """Start a conversation. One asyncio task enters and leaves it."""

    async def aclose(self) -> None:  # noqa: B027
        """End what the connections share. The adapter can be used again afterwards, on any event loop."""


def find_key(options: Options, provider: str, variables: Variables | None = None) -> Credentials:
    """A provider's key and address: from the options, else `env`, else the host's variables.

    Either may be None. `variables` are by default the provider's usual ones. Raises ConfigError.
    """
    variables, env = variables or usual_variables(provider), options.env
    variables.check_switches(env)
    given = None if options.base_url else variables.given_address(env)
    base_url = given[1] if given else options.base_url or os.environ.get(variables.addresses[0]) or None
    key: str | None
    if secret := getattr(options.auth, f"{provider}_api_key", None):
        source, key = f"auth.{provider}_api_key", secret.get_secret_value()
    elif secret := options.api_key:
        source, key = "api_key", secret.get_secret_value()
    else:
        source, key = variables.given_key(env) or variables.host_key() or (variables.keys[0], None)
    from_caller = bool(secret or unlike_the_hosts(env, variables.keys))
    return Credentials(source, key, base_url, from_caller=from_caller, address_in_env=bool(given))
