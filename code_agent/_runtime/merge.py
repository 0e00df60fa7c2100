"""Merges the adapter's, the agent's and the run's options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from code_agent.adapter import Adapter, Overrides
from code_agent.adapter.accounts import unlike_the_hosts
from code_agent.adapter.registry import adapter_class, adapter_names
from code_agent.errors import Advice, ConfigError, unknown
from code_agent.options import OPTIONS, PROFILES, Options, ToolRules, overlay
from code_agent.options.declaration import by_key, fields_set
from code_agent.options.mcp import Server
from code_agent.permissions.hooks import TOOL_EVENTS, TURN_EVENTS, Hook, parse_hooks

_AGENT_LEVELS = 3
"""The adapter's, the chain's and the agent's, which outlast any one task."""


@dataclass(frozen=True, slots=True)
class Merged:
    """The options that hold for one task."""

    options: Options
    rules: list[ToolRules]
    """Each level's, since `allow` lists intersect."""
    overrides: Overrides
    servers: list[Server]
    allow_tools: list[list[str]]
    lasting: list[str]
    """The servers that were given to the adapter or the agent, which stay connected between tasks."""
    unused_keys: dict[str, str] = field(default_factory=dict, repr=False)
    """The keys that were taken out of `env`, because another one pays."""
    turn_hooks: Mapping[str, Sequence[Hook]] = field(default_factory=dict)
    """The hooks for prompts, stops and compaction. Those for tool calls are in `overrides`."""


def merge(adapter: Adapter, levels: Sequence[Options]) -> Merged:
    """`levels` start with the adapter's, the chain's and the agent's. Later ones win.

    Within a level, a vendor override beats the unified option.
    """
    values: dict[str, Any] = {}
    total = Overrides()
    turn_hooks: dict[str, list[Hook]] = {}
    key_is_latest = False
    for level in levels:
        given = fields_set(level)
        sections = _sections(adapter, level.vendor)
        own = sections.get(adapter.capabilities.vendor)
        section = adapter.overrides(own) if own else Overrides()
        hooks = (
            parse_hooks(given.pop("hooks"), "hooks", TOOL_EVENTS + TURN_EVENTS) if "hooks" in given else {}
        )
        for event in ("UserPromptSubmit", "Stop"):
            if not all(hook.matches("") for hook in hooks.get(event, ())):
                raise ConfigError(f"A {event} hook has nothing to match; leave its matcher out.")
        turn_hooks = _added(turn_hooks, {event: hooks.pop(event) for event in TURN_EVENTS if event in hooks})
        if sections:
            given["vendor"] = _with_earlier_hooks(sections, values.get("vendor", {}))
        if level.profile:
            given["reasoning"] = level.reasoning or PROFILES[level.profile]
        if section.profile:
            given["reasoning"] = PROFILES[section.profile]
        if section.model:
            given["model"] = section.model
        if section.permission_mode:
            given["permission_mode"] = section.permission_mode
        key_is_latest = bool(level.api_key) or (key_is_latest and "model" not in given)
        if level.api_key:
            values.pop("auth", None)  # it would be preferred, though it comes from an earlier level
        elif _changes_provider(adapter, values, given):
            del values["api_key"]
        values = overlay(values, given)
        total = replace(
            total,
            asks=section.asks if "permission_mode" in given else total.asks,
            guard=section.guard or total.guard,
            hooks=_added(total.hooks, hooks, section.hooks),
            own=by_key(total.own, dict(section.own)),
        )
    if key_is_latest and "api_key" in values and not adapter.takes_key(Options.model_construct(**values)):
        raise ConfigError(
            f"The api_key is from another provider than the model {values.get('model')}; change one of them."
        )
    unused_keys = _choose_paying_key(adapter, values, levels) if values.get("env") else {}
    servers = {server.id: server for level in levels if level.mcp for server in level.mcp.servers}
    lasting = [
        server.id
        for level in levels[:_AGENT_LEVELS]
        if level.mcp
        for server in level.mcp.servers
        if servers[server.id] == server
    ]
    return Merged(
        Options.model_construct(**values),
        [level.tools for level in levels if level.tools],
        total,
        list(servers.values()),
        [level.mcp.allow_tools for level in levels if level.mcp and level.mcp.allow_tools is not None],
        lasting,
        unused_keys,
        turn_hooks,
    )


def one_policy(chain: Sequence[Merged], levels: Sequence[Options]) -> Merged:
    """What holds on every adapter of a failover chain: the first one's options, and all of their rules."""
    first, *others = chain
    if not others:
        return first
    for name in sorted(name for level in levels for name in level.model_fields_set):
        if OPTIONS[name].chain == "own":
            advice = Advice("per_adapter", "give it to the adapter")
            raise ConfigError(f"Each adapter of a chain has its own {name}; ", advice, ".")
    rules, hooks, guard = list(first.rules), first.overrides.hooks, first.overrides.guard
    turn_hooks = first.turn_hooks
    for other in others:
        for name in sorted(other.options.model_fields_set):
            if OPTIONS[name].chain == "same" and _as_given(other, name) != _as_given(first, name):
                raise _differs(name)
        for each in (each for each in other.rules if each not in rules):
            if each.auto_approve:
                raise _differs("tools.auto_approve")
            rules.insert(0, each)
        if guard and other.overrides.guard not in (None, guard):
            raise _differs("the callback that guards calls")
        guard = guard or other.overrides.guard
        hooks, turn_hooks = _joined(hooks, other.overrides.hooks), _joined(turn_hooks, other.turn_hooks)
    if unused := {name for other in others for name in other.unused_keys}:
        env = {name: value for name, value in first.options.env.items() if name not in unused}
        first = replace(first, options=first.options.model_copy(update={"env": env}))
    return replace(
        first,
        rules=rules,
        turn_hooks=turn_hooks,
        overrides=replace(first.overrides, hooks=hooks, guard=guard),
    )


def _added(*tables: Mapping[str, Sequence[Hook]]) -> dict[str, list[Hook]]:
    events = dict.fromkeys(event for table in tables for event in table)
    return {event: [hook for table in tables for hook in table.get(event, ())] for event in events}


def _joined(known: Mapping[str, Sequence[Hook]], more: Mapping[str, Sequence[Hook]]) -> dict[str, list[Hook]]:
    """Join hooks without duplicates: every adapter of a chain has the agent's, which must run once."""
    new = {
        event: [hook for hook in hooks if hook not in known.get(event, ())] for event, hooks in more.items()
    }
    return _added(known, new)


def _as_given(merged: Merged, name: str) -> object:
    return merged.options.env | merged.unused_keys if name == "env" else getattr(merged.options, name)


def _choose_paying_key(adapter: Adapter, values: dict[str, Any], levels: Sequence[Options]) -> dict[str, str]:
    """Keep only the latest level's key, be it an option or in `env`. Returns the keys removed from `env`."""
    options = Options.model_construct(**values)
    names = adapter.variables(options)
    keyed = [at for at, level in enumerate(levels) if unlike_the_hosts(level.env, names.keys)]
    if not keyed:
        return {}
    level, *later = levels[keyed[-1] :]
    in_auth = [name for name, _ in options.auth if name.upper() in names.keys]

    def has_key(level: Options) -> bool:
        return bool(level.api_key or any(getattr(level.auth, name) for name in in_auth))

    kept = unlike_the_hosts(level.env, names.keys)
    if any(map(has_key, later)):
        kept = ()
    elif not has_key(level):  # beside an option of its own level, it is a variable for commands
        kept = tuple(name for name in kept if level.env[name].strip())[:1] or kept
        values.pop("api_key", None)
        if "auth" in values:
            values["auth"] = options.auth.model_copy(update=dict.fromkeys(in_auth))
        if unlike_the_hosts(level.env, names.addresses) and not any(it.base_url for it in (level, *later)):
            values.pop("base_url", None)
    unused = {name: key for name, key in options.env.items() if name in names.keys and name not in kept}
    values["env"] = {name: value for name, value in options.env.items() if name not in unused}
    return unused


def _changes_provider(adapter: Adapter, earlier: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """Whether a level names another provider's model than the one that an earlier `api_key` came with."""
    if earlier.get("base_url") or not (
        earlier.get("api_key") and earlier.get("model") and given.get("model")
    ):
        return False
    before, after = (
        adapter.provider(Options.model_construct(**{**earlier, **given, "model": level["model"]}))
        for level in (earlier, given)
    )
    return before != after


def _differs(name: str) -> ConfigError:
    return ConfigError(
        f"The adapters of a chain differ in {name}, but a task has one; ",
        Advice("per_agent", "give it to the agent"),
        ".",
    )


def _sections(adapter: Adapter, given: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """One level's sections by vendor. An adapter's name stands for its vendor's."""
    own, sections = adapter.capabilities.vendor, dict[str, dict[str, Any]]()
    for name, section in given.items():
        vendor = own if name in (own, adapter.name) else _vendor_of(name, own)
        sections[vendor] = _both(sections.get(vendor), section, f"vendor.{vendor}")
    return sections


def _vendor_of(section: str, own: str) -> str:
    """The vendor that another adapter's section is for. It loads the installed adapters' classes."""
    vendors = {name: adapter_class(name).capabilities.vendor for name in adapter_names()}
    if section in vendors.values():
        return section
    if section not in vendors:  # a misspelt section would silently lose its guard
        raise unknown("section", section, sorted({own, *vendors, *vendors.values()}), "vendor")
    return vendors[section]


def _both(first: Any, second: Any, where: str) -> Any:
    """What two spellings of one section say together."""
    if first is None or second is None or first == second:
        return second if first is None else first
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return {key: _both(first.get(key), second.get(key), f"{where}.{key}") for key in (*first, *second)}
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return [*first, *second]
    raise ConfigError(f"{where} is also given under the adapter's name, with another value; keep one.")


def _with_earlier_hooks(
    sections: Mapping[str, dict[str, Any]], earlier: Mapping[str, dict[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Hooks add up in the merged sections too, since a teammate on another adapter reads those."""
    added = dict(sections)
    for vendor, section in sections.items():
        if hooks := earlier.get(vendor, {}).get("hooks"):
            added[vendor] = section | {"hooks": _both(hooks, section.get("hooks"), f"vendor.{vendor}.hooks")}
    return added
