"""Finds the values in a request that ask for more than the worker allows."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic.alias_generators import to_snake

from code_agent.agent import Merged
from code_agent.options import OPTIONS, Options
from code_agent.permissions.calls import SHELL, WEB
from code_agent.permissions.policy import Policy
from code_agent.permissions.rules import parse_rule
from code_agent.permissions.runs_later import guarded_names

_VENDOR_KEYS = {
    *("model", "fallback_model", "vision_model", "profile", "permission_mode", "approval_mode", "effort"),
    *("thinking", "max_thinking_tokens", "context_window", "max_result_tokens", "compaction", "vision"),
}
_MODEL = re.compile(r"(?!.*(//|\.\.))\w[\w.:/@\[\]-]*", re.ASCII)


def objections(
    asked: Options, own: Merged, folder: Path, variables: Collection[str], *, permissive: bool
) -> Iterator[tuple[str, str]]:
    """Each option that asks for more than the worker's config `own` gives, and why.

    `variables` are those that a task may set, and `permissive` is whether the ceiling's mode is.
    """
    for name in sorted(asked.model_fields_set):
        option, value, configured = OPTIONS[name], getattr(asked, name), getattr(own.options, name)
        if option.fleet == "limit" and name in own.options.model_fields_set and not value <= configured:
            yield name, f"the worker's config allows at most {configured:g}"
        already_open = permissive and name == "network"
        if option.fleet == "switch" and not already_open and value not in (option.default, configured):
            yield name, "the worker's config does not set it so"
    # Some variables, such as BASH_ENV, act on the programs that start the sandbox.
    for name in sorted(asked.env.keys() - variables):
        yield f"env.{name}", "the worker's --variables does not list it"
    granted = [text for rules in own.rules for text in rules.auto_approve]
    for text in asked.tools.auto_approve if asked.tools and not permissive else ():
        if text not in granted and _widens(text, own.options, folder):
            yield "tools.auto_approve", f"{text} reaches beyond the sandbox or the workspace"
    if asked.check:  # it runs without asking the rules
        lists = (each for rules in own.rules for _, each in rules)
        # As custom tools, since their spelling is checked later.
        custom = [text.strip() for each in lists for text in each or ()]
        policy = Policy("permissive", own.rules, [folder], custom=custom)
        if (verdict := policy.judge(SHELL, {"command": asked.check})).denial or verdict.questions:
            yield "check", "the worker's rules do not let that command run unasked"
    for vendor, section in asked.vendor.items():
        for key in (key for key in section if to_snake(key) not in _VENDOR_KEYS):
            yield f"vendor.{vendor}.{key}", "only the worker's own config sets it"
    agents = {name: {"model": agent.model} for name, agent in asked.agents.items()}
    for name, model in _models({"model": asked.model, "agents": agents, "vendor": asked.vendor}):
        if not (isinstance(model, str) and _MODEL.fullmatch(model)):
            yield name, "it must be a model's name, with no address"


def _widens(text: str, own: Options, folder: Path) -> bool:
    """Whether an `auto_approve` rule settles a question that a caller may not answer."""
    name, bracket, _ = text.partition("(")
    rule = parse_rule(text, "auto_approve", [folder], [name.strip()] if not bracket else ())
    if rule.bare:
        return not own.network and any(map(rule.covers, WEB))
    outside = any(anchor.folder == "/" for anchor in rule.anchors)
    return bool(rule.command) or outside or any(each in text for each in guarded_names(folder))


def _models(values: Mapping[str, Any], where: str = "") -> Iterator[tuple[str, object]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _models(value, f"{where}{key}.")
        elif value is not None and key.lower().endswith("model"):
            yield f"{where}{key}", value
