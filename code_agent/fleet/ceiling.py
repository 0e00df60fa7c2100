"""What a worker lets a request do. A request may come from anyone's workflow, so nothing in it is trusted."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args
from urllib.parse import urlsplit

from pydantic.alias_generators import to_snake

from code_agent.adapter import Adapter
from code_agent.agent import Agent
from code_agent.callbacks import invoke
from code_agent.config import create_agent
from code_agent.errors import ConfigError, unknown
from code_agent.fleet.cloning import check_allowed
from code_agent.fleet.request import CALLBACKS, Request, check_repo, server_names
from code_agent.levels import _PER_ADAPTER, Merged, _by_key, merge
from code_agent.options import Mode, Options, parse_options
from code_agent.permissions.calls import WEB, ApprovalRequest, Deny
from code_agent.permissions.policy import Policy
from code_agent.permissions.protected import RUNS_LATER
from code_agent.permissions.rules import exact_rule, parse_rule
from code_agent.prompts import Parts
from code_agent.registry import adapter_names
from code_agent.tools.functions import as_tool
from code_agent.tools.tool import Tool

MODES: tuple[Mode, ...] = get_args(Mode)

# Each option is in one class. One that is in none is refused.
FREE = {"reasoning", "profile", "temperature", "system_prompt", "output_schema", "isolation"}
LIMITS = {
    *("max_turns", "max_cost_usd", "max_total_tokens", "max_output_tokens"),
    *("timeout", "stall_timeout", "approval_timeout", "check_timeout"),
}
"""No higher than in the worker's config."""
SWITCHES = {
    "network",
    "private_addresses",
    "sandbox",
    "trust_repo",
    "debug",
    "trace_content",
    "memory",
    "team",
}
"""At their default, or as in the worker's config."""
EXAMINED = {"permission_mode", "tools", "env", "check", "model", "agents", "vendor", "mcp", "custom_tools"}
WORKERS = {
    *("repo_path", "additional_directories", "include_ignored", "resume", "fork", "session_id"),
    *("api_key", "auth", "base_url", "backend", *CALLBACKS),
}
"""Only the worker sets these."""

_VENDOR_KEYS = {
    *("model", "fallback_model", "vision_model", "profile", "permission_mode", "approval_mode", "effort"),
    *("thinking", "max_thinking_tokens", "context_window", "max_result_tokens", "compaction", "vision"),
}
_MODEL = re.compile(r"(?!.*(//|\.\.))\w[\w.:/@\[\]-]*", re.ASCII)
_OWN_VARIABLES = re.compile(r"TEMPORAL_.*|FSSPEC_.*|GIT_CONFIG_(COUNT|PARAMETERS|VALUE_\d+)")
_OWN_FILES = ("TEMPORAL_CONFIG_FILE", "TEMPORAL_TLS_CLIENT_KEY_PATH", "GIT_CONFIG_GLOBAL")
_OWN_PATHS = (
    *("~/.config/temporalio", "~/Library/Application Support/temporalio", "~/.config/fsspec"),
    *("~/.gitconfig", "~/.config/git/config"),  # `insteadOf` and `extraHeader` often hold a token
)

Approver = Callable[[ApprovalRequest], Any]


@dataclass(frozen=True, slots=True)
class Admitted:
    """A request as the worker may run it: on `Agent(adapters)`, with these levels of run options."""

    prompt: Parts
    adapters: list[Adapter]
    levels: list[dict[str, Any]]


class Ceiling:
    """The most that a caller can get from one worker. See docs/scaling.md."""

    def __init__(
        self,
        mode: Mode = "auto",
        config: Any = None,
        *,
        adapter: str | None = None,
        tools: Sequence[Callable[..., Any] | Tool] = (),
        mcp: Any = None,
        repos: Sequence[str] = (),
        variables: Sequence[str] = (),
        hidden: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        """`config` is what `create_agent` takes, and holds for every task. `adapter` is the usual one.

        A task may choose among `tools` and the servers in `mcp` by name, clone the URLs under `repos`, and
        set `variables` in its `env`. It cannot read the paths in `hidden`.
        """
        if mode not in MODES:
            raise unknown("ceiling", str(mode), MODES)
        for start in repos:
            if not re.match(r"/|(https?|ssh|git|file)://.|[\w.@-]+:(?!/)", start):
                raise ConfigError(
                    f'"{start}" in repos must be the start of a git URL, such as https://host/team.'
                )
        self.mode, self.repos, self._variables = mode, list(repos), set(variables)
        self._config, self._usual, self._agents = config, adapter, dict[str | None, Agent]()
        self._tools = {tool.name: tool for tool in map(as_tool, tools)}
        if len(self._tools) < len(tools):
            raise ConfigError("Two of the worker's tools have one name; rename one with @tool(name=...).")
        registered = parse_options({"mcp": mcp}).mcp
        self._servers = {server.id: server for server in (registered.servers if registered else ())}
        files = [
            each for each in (config, mcp) if isinstance(each, str | os.PathLike) and os.path.isfile(each)
        ]
        self.hidden = [*hidden, *files, *_OWN_PATHS, *filter(None, map(os.environ.get, _OWN_FILES))]
        for own in self._agent(None).standing():
            if "permission_mode" in own.options.model_fields_set and self._exceeds(
                own.options.permission_mode
            ):
                raise ConfigError(
                    f'The config\'s permission_mode "{own.options.permission_mode}" is above the ceiling '
                    f'"{mode}"; lower the one or raise the other.'
                )

    def admit(self, request: Request, folder: Path, on_approval: Approver | None = None) -> Admitted:
        """How to run the request on its clone in `folder`, which need not exist yet. It blocks.

        `on_approval` asks the caller; it gets only the questions that the caller may answer.
        Raises ConfigError for what is above the ceiling.
        """
        check_repo(request.repo_url, request.ref)
        check_allowed(request.repo_url, self.repos)
        agents = [self._agent(choice.name) for choice in request.adapters] or [self._agent(None)]
        adapters = [each.adapter for each in agents] if request.adapters else list(agents[0].adapters)
        base = self._base(agents[0])
        standing = [merge(each, [each.defaults, *map(parse_options, base)]) for each in adapters]
        for at, choice in enumerate(request.adapters):
            if level := self._level(choice.options, standing, folder):
                adapters[at] = self._own_adapter(choice.name, level)
        levels = [*base, *(self._level(level, standing, folder) for level in request.options)]
        parsed = [parse_options(level) for level in levels]
        wanted = [merge(adapter, [adapter.defaults, *parsed]) for adapter in adapters]
        for adapter, own, merged in zip(adapters, standing, wanted, strict=True):
            if self._exceeds(mode := merged.options.permission_mode):
                raise self._above("permission_mode", f'"{mode}" allows more')
            if merged.overrides.guard and merged.overrides.asks == "guard" != own.overrides.asks:
                raise self._above("vendor", "that permission mode lets the worker's guard approve calls")
            self._check_key(adapter, own.options, merged.options)
        last = self._last_word(wanted[0].options, on_approval) | {"repo_path": folder}
        return Admitted(request.parts(), list(adapters), [*levels, last])

    def rehearse(self) -> None:
        """Raise what every task would fail with, such as a missing key or sandbox. It blocks."""
        agent = self._agent(None)
        with tempfile.TemporaryDirectory() as folder:
            own = {"repo_path": folder, "permission_mode": "strict" if self.mode == "strict" else None}
            agent._plan("-", [own, self._last_word(agent.standing()[0].options, None)])

    def _agent(self, name: str | None) -> Agent:
        """The worker's config with that adapter. Its tasks share the adapter's processes."""
        if name not in self._agents:
            self._agents[name] = self._new_agent(self._usual if name is None else name)
        return self._agents[name]

    def _new_agent(self, name: str | None) -> Agent:
        if name is None:
            return create_agent(self._config, store=None, temporal=False)
        if name not in adapter_names():  # or it could be the path of a config file
            raise unknown("adapter", name, adapter_names(), "the request")
        if isinstance(self._config, str) and self._config in adapter_names():
            return create_agent(name, store=None)
        config = [self._config] if isinstance(self._config, Adapter) else self._config
        agent = create_agent(config, adapter=name, store=None, temporal=False)
        if (key := agent.standing()[0].options.api_key) and (usual := self._agents.get(None)):
            owners = [
                it.name
                for it, own in zip(usual.adapters, usual.standing(), strict=True)
                if own.options.api_key == key
            ]
            if owners and name not in owners:
                raise self._above("adapter", f"the worker's api_key is for {owners[0]}")
        return agent

    def _base(self, agent: Agent) -> list[dict[str, Any]]:
        """The config as levels. What it says for one of its adapters binds a task on another one too."""
        usual, own = self._agent(None).standing(), agent.standing()[0]
        names = usual[0].options.model_fields_set - own.options.model_fields_set - _PER_ADAPTER
        rules = [rules for each in usual for rules in each.rules if rules not in own.rules]
        return [
            {name: getattr(usual[0].options, name) for name in names},
            *({"tools": {"allow": each.allow, "deny": each.deny, "ask": each.ask}} for each in rules),
            _given(agent._shared),
            _given(agent.defaults),
            {"permission_mode": "strict"} if self.mode == "strict" else {},
        ]

    def _own_adapter(self, name: str, level: dict[str, Any]) -> Adapter:
        """An adapter for one task, with the options that its chain gives to that adapter alone."""
        adapter = self._new_agent(name).adapter
        # These would take the place of the worker's rules and servers, where they must add to them.
        for option in sorted(
            level.keys() & {"tools", "mcp", "custom_tools"} & adapter.defaults.model_fields_set
        ):
            raise self._above(option, "give it to the agent, not to one adapter of the chain")
        if adapter is self._agent(name).adapter:
            raise self._above(min(level), f"the worker's {name} adapter takes no options of its own")
        adapter.defaults = parse_options(_by_key(_given(adapter.defaults), level))
        return adapter

    def _level(self, given: Mapping[str, Any], standing: Sequence[Merged], folder: Path) -> dict[str, Any]:
        # Names first: parsing some options reads files and variables.
        level = {to_snake(key): value for key, value in given.items() if value is not None}
        for name in sorted(level.keys() - FREE - LIMITS - SWITCHES - EXAMINED):
            if name not in Options.model_fields and name not in WORKERS:
                raise unknown("option", name, Options.model_fields, "the request")
            raise self._above(name, "only the worker's own config sets it")
        if "mcp" in level:
            names = server_names(level["mcp"])
            servers = [_registered("MCP server", name, self._servers) for name in names.get("servers", ())]
            level["mcp"] = {**names, "servers": servers}
        options = parse_options(level)
        if options.custom_tools:
            level["custom_tools"] = [_registered("tool", name, self._tools) for name in options.custom_tools]
        for own in standing:
            for name, why in self._objections(options, own, folder):
                raise self._above(name, why)
        return level

    def _objections(self, asked: Options, own: Merged, folder: Path) -> Iterator[tuple[str, str]]:
        given, open_wide = asked.model_fields_set, self.mode == "permissive"
        for name in sorted(given & LIMITS & own.options.model_fields_set):
            if not getattr(asked, name) <= (most := getattr(own.options, name)):
                yield name, f"the worker's config allows at most {most:g}"
        for name in sorted(given & SWITCHES - ({"network"} if open_wide else set())):
            if getattr(asked, name) not in (Options.model_fields[name].default, getattr(own.options, name)):
                yield name, "the worker's config does not set it so"
        # Some variables, such as BASH_ENV, act on the programs that start the sandbox.
        for name in sorted(asked.env.keys() - self._variables):
            yield f"env.{name}", "the worker's --variables does not list it"
        granted = [text for rules in own.rules for text in rules.auto_approve]
        for text in asked.tools.auto_approve if asked.tools and not open_wide else ():
            if text not in granted and _widens(text, own.options, folder):
                yield "tools.auto_approve", f"{text} reaches beyond the sandbox or the workspace"
        if asked.check:  # it runs without asking the rules
            lists = (each for rules in own.rules for _, each in rules)
            custom = [
                text.strip() for each in lists for text in each or ()
            ]  # their spelling is checked later
            policy = Policy("permissive", own.rules, [folder], custom=custom)
            if (verdict := policy.judge("Bash", {"command": asked.check})).denial or verdict.questions:
                yield "check", "the worker's rules do not let that command run unasked"
        for vendor, section in asked.vendor.items():
            for key in (key for key in section if to_snake(key) not in _VENDOR_KEYS):
                yield f"vendor.{vendor}.{key}", "only the worker's own config sets it"
        agents = {name: {"model": agent.model} for name, agent in asked.agents.items()}
        for name, model in _models({"model": asked.model, "agents": agents, "vendor": asked.vendor}):
            if not (isinstance(model, str) and _MODEL.fullmatch(model)):
                yield name, "it must be a model's name, with no address"

    def _check_key(self, adapter: Adapter, own: Options, wanted: Options) -> None:
        """A model's name can choose the provider, and so the address, that the config's key goes to."""
        if wanted.model == own.model or not wanted.api_key:
            return
        before, after = adapter.credentials(own), adapter.credentials(wanted)
        moved = urlsplit(before.base_url or "").netloc != urlsplit(after.base_url or "").netloc
        if moved and after.api_key == wanted.api_key.get_secret_value():
            raise self._above("model", f"{wanted.model} would send a key to another provider's address")

    def _last_word(self, options: Options, caller: Approver | None) -> dict[str, Any]:
        env = {name: "" for name in os.environ if _OWN_VARIABLES.fullmatch(name)}
        # Every tool is there, or a rule of the config's that names one would be taken for a misspelling.
        level: dict[str, Any] = {"custom_tools": list(self._tools.values())}
        deny = [name for name, tool in self._tools.items() if tool not in options.custom_tools]
        if options.check:
            level["isolation"] = "worktree"
        if options.permission_mode != "permissive" and options.sandbox == "auto":
            paths = (os.path.realpath(os.path.expanduser(path)) for path in self.hidden)
            there = [path for path in paths if os.path.exists(path) and path != os.devnull]
            deny += [exact_rule("Read", path) for path in there]
            env["GIT_CONFIG_GLOBAL"] = os.devnull  # git fails on a config that it cannot read
        level |= {"env": env | options.env, "tools": {"deny": deny}}
        if caller is None:
            return level

        async def approve(request: ApprovalRequest) -> Any:
            # The gate judges a changed input again, so one that widens the call comes back here.
            if not request.widens or self.mode == "permissive":
                return await invoke(caller, request)
            if options.on_approval:
                return await invoke(options.on_approval, request)
            return Deny(f'This is above the worker\'s ceiling ("{self.mode}"), because {request.reason}.')

        return level | {"on_approval": approve}

    def _exceeds(self, mode: Mode) -> bool:
        return MODES.index(mode) > MODES.index(self.mode)

    def _above(self, option: str, why: str) -> ConfigError:
        return ConfigError(f'The option {option} is above this worker\'s ceiling ("{self.mode}"): {why}.')


def _given(options: Options) -> dict[str, Any]:
    return {name: getattr(options, name) for name in options.model_fields_set}


def _registered(kind: str, name: object, known: Mapping[str, Any]) -> Any:
    if not isinstance(name, str) or name not in known:
        raise unknown(kind, str(name), known, "this worker")
    return known[name]


def _widens(text: str, own: Options, folder: Path) -> bool:
    """Whether an `auto_approve` rule settles a question that a caller may not answer."""
    name, bracket, _ = text.partition("(")
    rule = parse_rule(text, "auto_approve", [folder], [name.strip()] if not bracket else ())
    if rule.bare:
        return not own.network and any(map(rule.covers, WEB))
    outside = any(anchor.folder == "/" for anchor in rule.anchors)
    return bool(rule.command) or outside or any(each in text for each in RUNS_LATER)


def _models(values: Mapping[str, Any], where: str = "") -> Iterator[tuple[str, object]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _models(value, f"{where}{key}.")
        elif value is not None and key.lower().endswith("model"):
            yield f"{where}{key}", value
