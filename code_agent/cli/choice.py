"""Makes the agent that the flags and the config file describe."""

import logging
from pathlib import Path
from typing import Any

from code_agent._runtime.merge import Merged, one_policy
from code_agent.adapter.registry import adapter_class
from code_agent.agent import Agent
from code_agent.cli.ui.screen import note
from code_agent.create import create_agent
from code_agent.options import ToolRules
from code_agent.options.file import read_config


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        cause = f" ({record.exc_info[1]!r})" if record.exc_info else ""
        note(record.getMessage() + cause)


def show_log() -> None:
    """Put what the library tells its caller, such as which adapter it picked, on standard error."""
    logging.basicConfig(handlers=[_Notes()])
    logging.getLogger("code_agent").setLevel(logging.INFO)


def choose(config: Path | None, adapter: str | None, **defaults: Any) -> Agent:
    """With no `config`, no file is read. Its tasks run here, whatever fleet the file names."""
    if adapter:
        adapter_class(adapter)  # a misspelt name is not the file's fault
    return create_agent(config or {}, adapter=adapter, temporal=False, **defaults)


def names_an_adapter(config: Path | None) -> bool:
    content = read_config(config) if config else {}
    return isinstance(content, list) or content.get("adapter") is not None


def standing(agent: Agent) -> Merged:
    """What holds for a task of this agent before the run's own options."""
    return one_policy(agent.merged_defaults(), [])


def written_rules(merged: Merged) -> ToolRules:
    """Every rule, wherever in the file it stands."""
    allowed = [each.allow for each in merged.rules if each.allow is not None]
    return ToolRules(
        allow=[rule for rules in allowed for rule in rules] if allowed else None,
        deny=list(dict.fromkeys(rule for each in merged.rules for rule in each.deny)),
        ask=list(dict.fromkeys(rule for each in merged.rules for rule in each.ask)),
        auto_approve=(merged.options.tools or ToolRules()).auto_approve,
    )
