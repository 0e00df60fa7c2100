"""What a worker lets a request do. A request may come from anyone's workflow, so nothing in it is trusted."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args
from urllib.parse import urlsplit

from pydantic.alias_generators import to_snake

from code_agent._system.callbacks import invoke
from code_agent._system.loading import loading
from code_agent.adapter import Adapter
from code_agent.adapter.registry import adapter_names
from code_agent.agent import Agent, Merged, merge
from code_agent.agent.configured import local_agent
from code_agent.errors import CodeAgentError, ConfigError, UnsupportedError, unknown
from code_agent.fleet.cloning import check_allowed
from code_agent.fleet.objections import objections
from code_agent.fleet.privacy import NO_GIT_CONFIG, USUAL_VARIABLES, hiding_rules, shared_variables
from code_agent.fleet.request import TaskRequest, check_repo, server_names
from code_agent.options import OPTIONS, Mode, Options, overlay, parse_options
from code_agent.options.declaration import fields_set
from code_agent.permissions.calls import ApprovalRequest, Deny
from code_agent.prompts import Parts
from code_agent.tools.functions import as_tool
from code_agent.tools.tool import Tool

if TYPE_CHECKING:
    from code_agent.agent import PreparedTask

MODES: tuple[Mode, ...] = get_args(Mode)
_FROM_A_REQUEST = ("free", "limit", "switch", "examined")
"""The values of `Option.fleet` that a request may set."""

Approver = Callable[[ApprovalRequest], Any]


@dataclass(frozen=True, slots=True)
class Admitted:
    """A request as the worker may run it: on `Agent(adapters)`, with these levels of run options."""

    prompt: Parts
    adapters: list[Adapter]
    levels: list[dict[str, Any]]
    repo_url: str

    def prepare(self, agent: Agent, prompt: Parts) -> "PreparedTask":
        """Commands get few of the worker's variables, and notes belong to the repo's URL. It blocks."""
        url = self.repo_url.rstrip("/").removesuffix(".git")
        return agent.prepare(prompt, *self.levels, repo_id=url, inherits=USUAL_VARIABLES.fullmatch)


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
        shared: Sequence[str] = (),
        hidden: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        """`config` is what `create_agent` takes, and holds for every task. `adapter` is the usual one.

        A task may choose among `tools` and the servers in `mcp` by name, clone the URLs under `repos`, and
        set `variables` in its `env`. Its commands get this process's variables named in `shared`, and cannot
        read the paths in `hidden`.
        """
        if mode not in MODES:
            raise unknown("ceiling", str(mode), MODES)
        for start in repos:
            if not re.match(r"/|(https?|ssh|git|file)://.|[\w.@-]+:(?!/)", start):
                raise ConfigError(
                    f'"{start}" in repos must be the start of a git URL, such as https://host/team.'
                )
        self._shared = shared_variables(shared)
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
        self.hidden = [*hidden, *files]
        for own in self._agent(None).merged_defaults():
            given = fields_set(own.options)
            _refuse_unsupported(given, "Take it out of the worker's config.")
            if "permission_mode" in given and self._exceeds(own.options.permission_mode):
                raise ConfigError(
                    f'The config\'s permission_mode "{own.options.permission_mode}" is above the ceiling '
                    f'"{mode}"; lower the one or raise the other.'
                )

    def admit(self, request: TaskRequest, folder: Path, on_approval: Approver | None = None) -> Admitted:
        """How to run the request on its clone in `folder`, which need not exist yet. It blocks.

        `on_approval` asks the caller; it gets only the questions that the caller may answer.
        Raises ConfigError for what is above the ceiling.
        """
        check_repo(request.repo_url, request.ref)
        check_allowed(request.repo_url, self.repos)
        agents = [self._agent(choice.name) for choice in request.adapters] or [self._agent(None)]
        adapters = [each.adapter for each in agents] if request.adapters else list(agents[0].adapters)
        base = self._base(agents[0])
        configured = [merge(each, [each.defaults, *map(parse_options, base)]) for each in adapters]
        for at, choice in enumerate(request.adapters):
            if level := self._level(choice.options, configured, folder):
                adapters[at] = self._own_adapter(choice.name, level)
        levels = [*base, *(self._level(level, configured, folder) for level in request.options)]
        parsed = [parse_options(level) for level in levels]
        wanted = [merge(adapter, [adapter.defaults, *parsed]) for adapter in adapters]
        for adapter, own, merged in zip(adapters, configured, wanted, strict=True):
            if self._exceeds(mode := merged.options.permission_mode):
                raise self._above("permission_mode", f'"{mode}" allows more')
            if merged.overrides.guard and merged.overrides.asks == "guard" != own.overrides.asks:
                raise self._above("vendor", "that permission mode lets the worker's guard approve calls")
            self._check_key(adapter, own.options, merged.options)
            self._check_account(adapter, own.options, merged.options)
        last = self._final_level(wanted[0].options, on_approval) | {"repo_path": folder}
        return Admitted(request.parts(), list(adapters), [*levels, last], request.repo_url)

    def rehearse(self) -> None:
        """Raise what every task would fail with, such as a missing key or sandbox. It blocks."""
        agent = self._agent(None)
        with tempfile.TemporaryDirectory() as folder:
            own = {"repo_path": folder, "permission_mode": "strict" if self.mode == "strict" else None}
            agent.prepare("-", own, self._final_level(agent.merged_defaults()[0].options, None))

    def load_adapters(self) -> None:
        """Import the usual adapters' packages, so that the first task does not wait for that. It blocks."""
        agent = self._agent(None)
        for adapter, own in zip(agent.adapters, agent.merged_defaults(), strict=True):
            with loading(type(adapter)), suppress(CodeAgentError):  # a task that needs it says what is wrong
                adapter.installed()
                adapter.check(own.options)

    def _agent(self, name: str | None) -> Agent:
        """The worker's config with that adapter. Its tasks share the adapter's processes."""
        if name not in self._agents:
            self._agents[name] = self._new_agent(self._usual if name is None else name)
        return self._agents[name]

    def _new_agent(self, name: str | None) -> Agent:
        if name is None:
            return local_agent(self._config, store=None)
        if name not in adapter_names():  # or it could be the path of a config file
            raise unknown("adapter", name, adapter_names(), "the request")
        if isinstance(self._config, str) and self._config in adapter_names():
            return local_agent(name, store=None)
        config = [self._config] if isinstance(self._config, Adapter) else self._config
        agent = local_agent(config, adapter=name, store=None)
        if (key := agent.merged_defaults()[0].options.api_key) and (usual := self._agents.get(None)):
            owners = [
                it.name
                for it, own in zip(usual.adapters, usual.merged_defaults(), strict=True)
                if own.options.api_key == key
            ]
            if owners and name not in owners:
                raise self._above("adapter", f"the worker's api_key is for {owners[0]}")
        return agent

    def _base(self, agent: Agent) -> list[dict[str, Any]]:
        """The config as levels. What it says for one of its adapters binds a task on another one too."""
        usual, own = self._agent(None).merged_defaults(), agent.merged_defaults()[0]
        names = usual[0].options.model_fields_set - own.options.model_fields_set
        # Merged options hold no hooks, so those come from the adapters themselves.
        hooks = [each.defaults.hooks for each in self._agent(None).adapters]
        rules = [rules for each in usual for rules in each.rules if rules not in own.rules]
        return [
            {name: getattr(usual[0].options, name) for name in names if OPTIONS[name].chain == "same"},
            *(
                {"hooks": each}
                for at, each in enumerate(hooks)
                if each not in (*hooks[:at], *(it.defaults.hooks for it in agent.adapters))
            ),
            *({"tools": {"allow": each.allow, "deny": each.deny, "ask": each.ask}} for each in rules),
            fields_set(agent.shared),
            fields_set(agent.defaults),
            {"permission_mode": "strict"} if self.mode == "strict" else {},
        ]

    def _own_adapter(self, name: str, level: dict[str, Any]) -> Adapter:
        """An adapter for one task, with the options that its chain gives to that adapter alone."""
        adapter = self._new_agent(name).adapter
        # These would take the place of the worker's rules and servers, where they must add to them.
        for option in sorted(level.keys() & adapter.defaults.model_fields_set):
            if OPTIONS[option].merge in ("add", "combine"):
                raise self._above(option, "give it to the agent, not to one adapter of the chain")
        if adapter is self._agent(name).adapter:
            raise self._above(min(level), f"the worker's {name} adapter takes no options of its own")
        adapter.defaults = parse_options(overlay(fields_set(adapter.defaults), level))
        return adapter

    def _level(self, given: Mapping[str, Any], configured: Sequence[Merged], folder: Path) -> dict[str, Any]:
        # Names first: parsing some options reads files and variables.
        level = {to_snake(key): value for key, value in given.items() if value is not None}
        _refuse_unsupported(level, "Leave it out.")
        for name in sorted(level):
            if name not in OPTIONS:
                raise unknown("option", name, OPTIONS, "the request")
            if OPTIONS[name].fleet == "unsupported":
                del level[name]  # it is switched off, or it would have been refused above
            elif OPTIONS[name].fleet not in _FROM_A_REQUEST:
                raise self._above(name, "only the worker's own config sets it")
        if "mcp" in level:
            names = server_names(level["mcp"])
            servers = [_registered("MCP server", name, self._servers) for name in names.get("servers", ())]
            level["mcp"] = {**names, "servers": servers}
        options = parse_options(level)
        if options.custom_tools:
            level["custom_tools"] = [_registered("tool", name, self._tools) for name in options.custom_tools]
        for own in configured:
            for name, why in objections(
                options, own, folder, self._variables, permissive=self.mode == "permissive"
            ):
                raise self._above(name, why)
        return level

    def _check_key(self, adapter: Adapter, own: Options, wanted: Options) -> None:
        """A model's name can choose the provider, and so the address, that the config's key goes to."""
        if wanted.model == own.model or not wanted.api_key:
            return
        before, after = adapter.credentials(own), adapter.credentials(wanted)
        moved = urlsplit(before.base_url or "").netloc != urlsplit(after.base_url or "").netloc
        if moved and after.api_key == wanted.api_key.get_secret_value():
            raise self._above("model", f"{wanted.model} would send a key to another provider's address")

    def _check_account(self, adapter: Adapter, own: Options, wanted: Options) -> None:
        """Even if the worker lets a task set them, these variables would choose where its keys go."""
        if changed := {name for name, value in wanted.env.items() if value != own.env.get(name)}:
            others = [each.model for each in wanted.agents.values() if each.model != "inherit"]
            for model in (wanted.model, *others, *adapter.second_models(wanted)):
                names = adapter.variables(wanted.model_copy(update={"model": model, "base_url": None}))
                for name in sorted(changed.intersection((*names.keys, *names.addresses, *names.switches))):
                    raise self._above(f"env.{name}", "only the worker chooses the model's account")

    def _final_level(self, options: Options, caller: Approver | None) -> dict[str, Any]:
        """The worker's options that go over the request's, so that no request can undo them."""
        env = dict(self._shared)
        # Every tool is there, or a rule of the config's that names one would be taken for a misspelling.
        level: dict[str, Any] = {"custom_tools": list(self._tools.values())}
        deny = [name for name, tool in self._tools.items() if tool not in options.custom_tools]
        if options.check:
            level["isolation"] = "worktree"
        if options.permission_mode != "permissive" and options.sandbox == "auto":
            deny += hiding_rules(self.hidden)
            env |= NO_GIT_CONFIG
        env = {name: value for name, value in env.items() if name not in options.env}
        level |= {"env": env, "tools": {"deny": deny}}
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


def _refuse_unsupported(level: Mapping[str, Any], advice: str) -> None:
    for name, option in OPTIONS.items():
        if option.fleet == "unsupported" and level.get(name) not in (None, False):
            raise UnsupportedError(f"{name} does not work on a fleet: {option.fleet_reason}. {advice}")


def _registered(kind: str, name: object, known: Mapping[str, Any]) -> Any:
    if not isinstance(name, str) or name not in known:
        raise unknown(kind, str(name), known, "this worker")
    return known[name]
