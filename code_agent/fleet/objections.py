"""Which run options a request may give, and how far each may go."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic.alias_generators import to_snake

from code_agent._runtime.merge import Merged
from code_agent.fleet.request import CALLBACKS
from code_agent.options import Options
from code_agent.permissions.calls import WEB
from code_agent.permissions.policy import Policy
from code_agent.permissions.rules import parse_rule
from code_agent.permissions.runs_later import guarded_names

# Each option is in one class, or in NOT_ON_A_FLEET. One that is in none is refused.
FREE = {"reasoning", "profile", "temperature", "system_prompt", "output_schema", "isolation"}
LIMITS = {
    *("max_turns", "max_cost_usd", "max_total_tokens", "max_output_tokens"),
    *("timeout", "stall_timeout", "approval_timeout", "check_timeout"),
}
"""No higher than in the worker's config."""
SWITCHES = {"network", "private_addresses", "sandbox", "trust_repo", "debug", "trace_content", "memory"}
"""At their default, or as in the worker's config."""
EXAMINED = {"permission_mode", "tools", "env", "check", "model", "agents", "vendor", "mcp", "custom_tools"}
WORKERS = {
    *("repo_path", "additional_directories", "include_ignored", "resume", "fork", "session_id"),
    *("api_key", "auth", "base_url", "hooks", *CALLBACKS),
}
"""Only the worker sets these."""

_VENDOR_KEYS = {
    *("model", "fallback_model", "vision_model", "profile", "permission_mode", "approval_mode", "effort"),
    *("thinking", "max_thinking_tokens", "context_window", "max_result_tokens", "compaction", "vision"),
}
_MODEL = re.compile(r"(?!.*(//|\.\.))\w[\w.:/@\[\]-]*", re.ASCII)


def objections(
    asked: Options, own: Merged, folder: Path, variables: Collection[str], *, open_wide: bool
) -> Iterator[tuple[str, str]]:
    """Each option that asks for more than the worker's config `own` gives, and why.

    `variables` are those that a task may set, and `open_wide` is whether the ceiling is permissive.
    """
    given = asked.model_fields_set
    for name in sorted(given & LIMITS & own.options.model_fields_set):
        if not getattr(asked, name) <= (most := getattr(own.options, name)):
            yield name, f"the worker's config allows at most {most:g}"
    for name in sorted(given & SWITCHES - ({"network"} if open_wide else set())):
        if getattr(asked, name) not in (Options.model_fields[name].default, getattr(own.options, name)):
            yield name, "the worker's config does not set it so"
    # Some variables, such as BASH_ENV, act on the programs that start the sandbox.
    for name in sorted(asked.env.keys() - variables):
        yield f"env.{name}", "the worker's --variables does not list it"
    granted = [text for rules in own.rules for text in rules.auto_approve]
    for text in asked.tools.auto_approve if asked.tools and not open_wide else ():
        if text not in granted and _widens(text, own.options, folder):
            yield "tools.auto_approve", f"{text} reaches beyond the sandbox or the workspace"
    if asked.check:  # it runs without asking the rules
        lists = (each for rules in own.rules for _, each in rules)
        # As custom tools, since their spelling is checked later.
        custom = [text.strip() for each in lists for text in each or ()]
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
