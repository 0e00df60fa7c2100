"""Merges the adapter's, the agent's and the run's options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel

from code_agent.adapter import Adapter, Overrides
from code_agent.errors import ConfigError, unknown
from code_agent.options import PROFILES, Options, ToolRules
from code_agent.registry import adapter_names
from code_agent.tools.mcp.spec import Server

_VENDORS = {"anthropic", "openai", "native"}
_LASTING = 3
_PER_ADAPTER = {
    *("model", "reasoning", "profile", "temperature", "max_output_tokens", "system_prompt"),
    *("api_key", "base_url", "auth", "vendor", "tools", "backend"),
}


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


def merge(adapter: Adapter, levels: Sequence[Options]) -> Merged:
    """`levels` start with the adapter's, the chain's and the agent's. Later ones win.

    Within a level, a vendor override beats the unified option.
    """
    values: dict[str, Any] = {}
    total = Overrides()
    for level in levels:
        given = {name: getattr(level, name) for name in level.model_fields_set}
        section = _overrides(adapter, level)
        if level.profile:
            given["reasoning"] = level.reasoning or PROFILES[level.profile]
        if section.profile:
            given["reasoning"] = PROFILES[section.profile]
        if section.model:
            given["model"] = section.model
        if section.permission_mode:
            given["permission_mode"] = section.permission_mode
        if level.api_key:
            values.pop("auth", None)  # it would be preferred, though it comes from an earlier level
        elif _leaves_its_key(adapter, values, given):
            del values["api_key"]
        if level.custom_tools:
            earlier = [each for each in values.get("custom_tools", ()) if each not in level.custom_tools]
            given["custom_tools"] = [*earlier, *level.custom_tools]
        if level.output_schema is not None:
            values.pop("output_schema", None)  # a schema is one value, not settings to merge
        values = _by_key(values, given)
        total = replace(
            total,
            asks=section.asks if "permission_mode" in given else total.asks,
            guard=section.guard or total.guard,
            hooks={
                event: [*total.hooks.get(event, ()), *section.hooks.get(event, ())]
                for event in (*total.hooks, *section.hooks)
            },
            own=_by_key(total.own, section.own),
        )
    servers = {server.id: server for level in levels if level.mcp for server in level.mcp.servers}
    lasting = [
        server.id
        for level in levels[:_LASTING]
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
    )


def one_policy(chain: Sequence[Merged], levels: Sequence[Options]) -> Merged:
    """What holds on every adapter of a failover chain: the first one's options, and all of their rules."""
    first, *others = chain
    if not others:
        return first
    for name in sorted(
        {"model", "api_key", "base_url"} & {n for each in levels for n in each.model_fields_set}
    ):
        raise ConfigError(f"Each adapter of a chain has its own {name}; give it to the adapter.")
    rules, hooks, guard = list(first.rules), dict(first.overrides.hooks), first.overrides.guard
    for other in others:
        for name in sorted(other.options.model_fields_set - _PER_ADAPTER):
            if getattr(other.options, name) != getattr(first.options, name):
                raise _differs(name)
        for each in (each for each in other.rules if each not in rules):
            if each.auto_approve:
                raise _differs("tools.auto_approve")
            rules.insert(0, each)
        if guard and other.overrides.guard not in (None, guard):
            raise _differs("the callback that guards calls")
        guard = guard or other.overrides.guard
        for event, more in other.overrides.hooks.items():
            known = hooks.get(event, ())
            hooks[event] = [*known, *(hook for hook in more if hook not in known)]
    return replace(first, rules=rules, overrides=replace(first.overrides, hooks=hooks, guard=guard))


def _leaves_its_key(adapter: Adapter, earlier: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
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
    return ConfigError(f"The adapters of a chain differ in {name}, but a task has one; give it to the agent.")


def _overrides(adapter: Adapter, level: Options) -> Overrides:
    own = adapter.capabilities.vendor
    if strangers := level.vendor.keys() - _VENDORS - {own}:
        # A misspelt section would drop its guard without a word.
        known = _VENDORS | {own} | set(adapter_names())
        for name in strangers - known:
            raise unknown("section", name, sorted(known), "vendor")
    return adapter.overrides(level.vendor[own]) if level.vendor.get(own) else Overrides()


def _by_key(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(earlier)
    for key, value in later.items():
        before = merged.get(key)
        if isinstance(value, dict) and isinstance(before, dict):
            value = _by_key(before, value)
        elif isinstance(value, BaseModel) and isinstance(before, type(value)):
            value = before.model_copy(update={name: getattr(value, name) for name in value.model_fields_set})
        merged[key] = value
    return merged
