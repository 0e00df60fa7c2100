"""Puts the library's errors and denials in terms of flags."""

import shlex
from collections.abc import Collection
from typing import TYPE_CHECKING

from code_agent.errors import Advice, CodeAgentError, Part, Setting, TaskError

if TYPE_CHECKING:
    from code_agent.options import ToolRules
    from code_agent.permissions.calls import Cause
    from code_agent.result import Denial

_ADVICE = {
    "approver": "run on a terminal",
    "api_key": "put api_key in a config file",
    "local_model": "pass --model ollama/NAME, or set OPENAI_BASE_URL too",
    "binary": "Set binary in the config file to its path.",
    "per_adapter": "put it in that adapter's entry in the config file, or pass --adapter",
    "per_agent": "put it beside the list of adapters in the config file",
    "repo_url": "pass --repo URL, or give a batch's line a repo_url",
}


def in_flags(error: CodeAgentError, from_config: Collection[str] = ()) -> str:
    """The error's message for someone who has flags. The options `from_config` keep their names."""
    from code_agent.options import OPTIONS

    def words(part: Part) -> str:
        if isinstance(part, Advice):
            return _ADVICE[part.kind]
        if not isinstance(part, Setting) or part.option in from_config:
            return str(part)
        section, _, key = part.option.rpartition(".")
        if section or key not in OPTIONS:
            flag = f"--{key.replace('_', '-')}"
        elif declared := OPTIONS[key].flag:
            flag = declared.name
        else:
            return str(part)
        if isinstance(part.value, str):
            return f"{flag} {part.value}"
        return f"{flag} or {part.option}" if section else flag

    return (f"{error.code}: " if isinstance(error, TaskError) else "") + "".join(map(words, error.parts))


def remedies(denial: "Denial", flags: "ToolRules", config: "ToolRules") -> list[str]:
    """What to change so that the call is not denied for the same reason. Empty if a person refused it."""
    kinds = {cause.kind for cause in denial.causes}
    if "refused" in kinds:
        return []
    found = [each for cause in denial.causes for each in _against(cause, flags, config)]
    if "nobody_to_ask" not in kinds:
        return found
    if "network" in kinds:
        return [*found, "add --network"]
    if denial.rule:
        return [*found, f"add --auto-approve {_quoted(denial.rule)}"]
    if "no_sandbox" in kinds:
        return [*found, "add --sandbox external, if this container is the boundary"]
    in_any_mode = kinds & {"possible_rule", "hook"}
    return found or ["run on a terminal to be asked" + ("" if in_any_mode else ", or add --mode permissive")]


def _against(cause: "Cause", flags: "ToolRules", config: "ToolRules") -> list[str]:
    rule, found = _quoted(cause.rule or ""), []
    if cause.source in ("tools.deny", "tools.ask"):
        kind = cause.source.removeprefix("tools.")
        if cause.rule in getattr(flags, kind):
            found.append(f"drop --{kind} {rule}")
        if cause.rule in getattr(config, kind):
            found.append(f"take {rule} out of {cause.source} in the config file")
    elif cause.kind == "rule":
        found.append(f"take {rule} out of {_quoted(cause.source)}")
    elif cause.kind == "not_allowed":
        if flags.allow is not None:
            found.append(f"add --allow {rule}")
        if config.allow is not None:
            found.append(f"have {rule} in tools.allow in the config file")
    elif cause.kind == "closed" and cause.rule:
        found.append(f"add --auto-approve {rule}")
    elif cause.kind == "git":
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
