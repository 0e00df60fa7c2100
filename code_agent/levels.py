"""Merges the adapter's, the agent's and the run's options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel

from code_agent.adapter import Adapter, Overrides
from code_agent.errors import unknown
from code_agent.options import PROFILES, Options, ToolRules
from code_agent.registry import adapter_names

_VENDORS = {"anthropic", "openai", "native"}


@dataclass(frozen=True, slots=True)
class Merged:
    """The options that hold for one task."""

    options: Options
    rules: list[ToolRules]
    """Each level's, since `allow` lists intersect."""
    overrides: Overrides


def merge(adapter: Adapter, levels: Sequence[Options]) -> Merged:
    """Later levels win, and within a level a vendor override beats the unified option."""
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
    return Merged(Options.model_construct(**values), [each.tools for each in levels if each.tools], total)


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
