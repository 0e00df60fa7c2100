"""The agent that a chat starts with, and others that keep to its rules."""

import argparse
from typing import Any

from code_agent.agent import Agent
from code_agent.cli.choice import choose, standing
from code_agent.cli.flags import rules_and_folders, settings
from code_agent.create import create_agent
from code_agent.errors import ConfigError
from code_agent.options import OPTIONS
from code_agent.options.file import read_config

_KEPT = [
    name
    for name, option in OPTIONS.items()
    if option.chain == "same" and option.merge != "combine" and not (option.session or option.python_only)
]
"""The options that stay as they are when the chat changes adapter."""


class Vendors:
    def __init__(self, args: argparse.Namespace) -> None:
        config, adapter, self._given = settings(args)
        # As the agent's defaults, these would resume the session again after /clear.
        self.session = {key: self._given.pop(key) for key in ("resume", "fork") if key in self._given}
        self.first = choose(config, adapter, **self._given)
        merged = standing(self.first)
        if merged.options.isolation != "none":
            raise ConfigError("A chat edits the folder itself; take isolation out of the config file.")
        self.options = rules_and_folders(args, merged)
        self.workspace = merged.options.repo_path
        # Read once, so that a later edit of the file changes no rule.
        content = read_config(config) if config else {}
        content = {"adapter": content} if isinstance(content, list) else content
        # With a name in it, the file's key and model stay with the vendor that they were first used for.
        self._content = {**content, "adapter": content.get("adapter") or self.first.adapter.name}
        kept = {name: getattr(merged.options, name) for name in _KEPT}
        approved = merged.options.tools.auto_approve if merged.options.tools else []
        self.rules: list[dict[str, Any]] = [
            *({"tools": each} for each in merged.rules),
            {**kept, "tools": {"auto_approve": approved}},
        ]
        """Levels of options that put the first agent's rules on any other, whatever its entry in the file."""

    def make(self, name: str, model: str | None) -> Agent:
        """It blocks. Raises ConfigError."""
        model = model or (self._given.get("model") if name == self.first.adapter.name else None)
        return create_agent(self._content, temporal=False, **{**self._given, "adapter": name, "model": model})


def title(agent: Agent) -> str:
    model = agent.merged_defaults()[0].options.model
    return agent.adapter.name + (f" ({model})" if model else "")
