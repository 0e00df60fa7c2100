"""Puts the library's errors and denials in terms of flags."""

import re
import shlex
from typing import TYPE_CHECKING

from code_agent.permissions.calls import WEB
from code_agent.permissions.rules import exact_rule

if TYPE_CHECKING:
    from code_agent.options import ToolRules
    from code_agent.result import Denial

_WORDING = {
    "(repo_path)": "(--repo)",
    "(additional_directories)": "(--add-dir)",
    'pass sandbox="external"': "pass --sandbox external",
    'sandbox="external"': "pass --sandbox external",
    'or tools={"deny": ["Bash"]}': "or pass --deny Bash",
    'tools={"deny": ["Bash"]}': "--deny Bash",
    " in include_ignored": " in --include-ignored",
    "give the race a check.": "pass --check.",
    "give the race a repo_path.": "pass --repo.",
    "network=True": "--network",
    "pass on_approval": "run on a terminal",
    "pass api_key": "put api_key in a config file",
    'set model="ollama/NAME", or base_url and model': "pass --model ollama/NAME, or set OPENAI_BASE_URL too",
    "Pass Claude Code's path as binary=...": "Set binary in the config file to Claude Code's path.",
    "give it to the adapter.": "put it in that adapter's entry in the config file, or pass --adapter.",
    "give it to the agent.": "put it beside the list of adapters in the config file.",
    "or fork it.": "or resume it with --fork.",
    "so max_cost_usd cannot hold; use max_total_tokens": "so a cost limit cannot hold; use --max-tokens",
    "pass repo_url.": "pass --repo URL, or give a batch's line a repo_url.",
    "or pass ref.": "or pass --ref.",
    "Unknown permission_mode ": "Unknown mode ",
    " in tools.allow": " in --allow or tools.allow",
    " in tools.deny": " in --deny or tools.deny",
    " in tools.ask": " in --ask or tools.ask",
    " in tools.auto_approve": " in --auto-approve or tools.auto_approve",
}


def in_flags(message: str) -> str:
    """A message that names Python's options, for someone who has flags."""
    return re.sub("|".join(map(re.escape, _WORDING)), lambda found: _WORDING[found[0]], message)


def remedies(denial: "Denial", flags: "ToolRules", config: "ToolRules") -> list[str]:
    """What to change so that the call is not denied for the same reason. Empty if a person refused it."""
    reason, found = denial.reason, []
    for kind in ("deny", "ask"):
        for rules, advice in (
            (flags, "drop --{} {}"),
            (config, "take {1} out of tools.{0} in the config file"),
        ):
            for rule in getattr(rules, kind):
                if f"rule {rule} in tools.{kind}" in reason or f"whether it matches {rule}," in reason:
                    found.append(advice.format(kind, _quoted(rule)))
    for rule, source in re.findall(r"[Tt]he rule (.+?) in (tools\.\w+|/.+?) (?:forbids|matches)", reason):
        if source.startswith("/"):
            found.append(f"take {_quoted(rule)} out of {_quoted(source)}")
    if reason.endswith("in tools.allow."):
        rule = denial.name
        if "among the paths" in reason:
            rule = exact_rule(rule, reason.partition(" is not among the paths")[0])
        if flags.allow is not None:
            found.append(f"add --allow {_quoted(rule)}")
        if config.allow is not None:
            found.append(f"have {_quoted(rule)} in tools.allow in the config file")
    elif reason.endswith("nobody to ask."):
        if denial.name in WEB and "it uses the network" in reason:
            found.append("add --network")
        elif denial.rule:
            found.append(f"add --auto-approve {_quoted(denial.rule)}")
        elif "there is no sandbox" in reason:
            found.append("add --sandbox external, if this container is the boundary")
        elif not found:
            any_mode = "whether it matches" in reason or "a hook asks" in reason
            found.append("run on a terminal to be asked" + ("" if any_mode else ", or add --mode permissive"))
    elif opening := re.search(r"ask the user to add (.+) to tools\.auto_approve\.$", reason):
        found.append(f"add --auto-approve {_quoted(opening[1])}")
    elif re.search(r"read-only in \w+ mode\.$", reason):
        found.append("add --mode permissive")
    return found


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    spelt = (
        each
        if each.isprintable() and each not in "'\\"
        else "".join(f"\\{byte:03o}" for byte in each.encode(errors="replace"))
        for each in word
    )
    return f"$'{''.join(spelt)}'"
