"""Makes the agent that the flags and the config file describe."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from code_agent.agent import Agent
from code_agent.cli.screen import note
from code_agent.config import create_agent
from code_agent.config_file import read_config
from code_agent.registry import adapter_class

_ONE_ADAPTERS_OWN = {"api_key", "apiKey", "base_url", "baseUrl", "model", "binary"}


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        cause = f" ({record.exc_info[1]!r})" if record.exc_info else ""
        note(record.getMessage() + cause)


def show_log() -> None:
    """Put what the library tells its caller, such as which adapter it picked, on standard error."""
    logging.basicConfig(handlers=[_Notes()])
    logging.getLogger("code_agent").setLevel(logging.INFO)


def choose(config: Path | None, adapter: str | None, **defaults: Any) -> Agent:
    """`adapter` replaces the file's. The file's other settings stay, but for those of its own adapter."""
    if adapter is None:
        return create_agent(config or {}, **defaults)
    adapter_class(adapter)  # a misspelt name is not the file's fault
    content = read_config(config) if config else {}
    if isinstance(content, Mapping) and str(content.get("adapter") or adapter).strip() != adapter:
        shared = {key: value for key, value in content.items() if key not in _ONE_ADAPTERS_OWN}
        return create_agent(shared, adapter=adapter, **defaults)
    return create_agent(config or {}, adapter=adapter, **defaults)
