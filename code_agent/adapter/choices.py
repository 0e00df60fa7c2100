"""Turns a name, a mapping or a config file into an adapter."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from code_agent.adapter import Adapter
from code_agent.adapter.registry import adapter_class
from code_agent.errors import ConfigError, Setting
from code_agent.options.file import FORMATS, read_config

Choice = Adapter | str | os.PathLike[str] | Mapping[str, Any]


def config_path(choice: object) -> Path | None:
    named = isinstance(choice, str) and Path(choice).suffix.lower() in FORMATS
    return (
        Path(choice)
        if isinstance(choice, str | os.PathLike) and (named or not isinstance(choice, str))
        else None
    )


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    content = read_config(path)
    try:
        if not isinstance(content, Mapping | list):
            raise ConfigError('It must hold a mapping, such as {"adapter": "codex"}, or a list of them.')
        yield content
    except ConfigError as error:
        # A config file names options as Python does, so they must not be shown as flags.
        parts = (str(part) if isinstance(part, Setting) else part for part in error.parts)
        raise ConfigError(*parts, f" (Using the config file {path}.)") from None


def adapter_from(choice: object) -> Adapter:
    if isinstance(choice, Adapter):
        return choice
    if path := config_path(choice):
        with reading(path) as content:
            return adapter_from(content)
    if isinstance(choice, str):
        return adapter_class(choice.strip())()
    if isinstance(choice, Mapping):
        options = agent_spelling(choice)
        if not isinstance(name := options.pop("adapter", None), str):
            raise ConfigError('The key "adapter" must be a name, such as "codex".')
        return adapter_class(name.strip())(**options)
    call = f"; did you mean {choice.__name__}()?" if isinstance(choice, type) else "."
    raise ConfigError(f"create_agent takes an adapter, its name, a mapping or a config file's path{call}")


def user_config() -> Path | None:
    """The config file that applies when none is named. One in the repo never does."""
    if named := os.environ.get("CODE_AGENT_CONFIG"):
        return Path(named)
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "code-agent")
    found = [path for suffix in FORMATS if os.path.exists(path := folder / f"config{suffix}")]
    if len(found) > 1:
        raise ConfigError(f"There are two config files, {found[0]} and {found[1]}; keep one.")
    return found[0] if found else None


def agent_spelling(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "max_concurrency" if key == "maxConcurrency" else str(key): value for key, value in options.items()
    }
