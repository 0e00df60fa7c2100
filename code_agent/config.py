"""Turns what `create_agent` is given into an agent."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from code_agent.accounts import AccountRefused
from code_agent.adapter import Adapter, Credentials
from code_agent.agent import Agent
from code_agent.config_file import FORMATS, read_config
from code_agent.errors import ConfigError
from code_agent.levels import merge
from code_agent.options import parse_options
from code_agent.registry import adapter_class, adapter_names

log = logging.getLogger("code_agent")

Choice = Adapter | str | os.PathLike[str] | Mapping[str, Any]

_AGENT_KEYS = {"max_concurrency", "store"}
_ONE_VENDORS = {"api_key", "apiKey", "base_url", "baseUrl", "model", "binary"}
"""What a config's own adapter keeps to itself when the caller names another."""


def create_agent(choice: Choice | Sequence[Choice] | None = None, /, **defaults: Any) -> Agent:
    """Make an agent from an adapter, its name, a mapping such as `{"adapter": "codex"}`, or a config file.

    A list of these is a failover chain. With nothing, it takes the file in `CODE_AGENT_CONFIG`, else the one
    in the user's config folder, else the first adapter that has credentials. `defaults` are run options,
    `max_concurrency`, `store`, `adapter` to use a config with another adapter than its own, and `temporal`
    to run the tasks on a fleet of workers.
    """
    defaults = _agent_spelling(defaults)
    if choice is None:
        choice = user_config() or {}
    if path := _config_path(choice):
        with _reading(path) as content:
            return create_agent(content, **defaults)
    if isinstance(choice, list | tuple):
        choice = {"adapter": choice}
    written = None
    if isinstance(choice, Mapping):
        choice = dict(choice)
        written = choice.pop("temporal", None)
    temporal = defaults.pop("temporal", None)
    if temporal is True and written:
        temporal = written
    elif isinstance(written, Mapping) and isinstance(temporal, str | Mapping):
        temporal = {**written, **({"address": temporal} if isinstance(temporal, str) else temporal)}
    if (temporal := written if temporal is None else temporal) not in (None, False):
        from code_agent.fleet.agent import FleetAgent

        return FleetAgent(temporal, choice, **defaults)
    if isinstance(choice, Mapping):
        return _from_mapping(_agent_spelling(choice), defaults)
    return Agent(_adapter(choice), **defaults)


def _config_path(choice: object) -> Path | None:
    named = isinstance(choice, str) and Path(choice).suffix.lower() in FORMATS
    return (
        Path(choice)
        if isinstance(choice, str | os.PathLike) and (named or not isinstance(choice, str))
        else None
    )


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    content = read_config(path)
    try:
        if not isinstance(content, Mapping | list):
            raise ConfigError('It must hold a mapping, such as {"adapter": "codex"}, or a list of them.')
        yield content
    except ConfigError as error:
        raise ConfigError(f"{error} (Using the config file {path}.)") from None


def _adapter(choice: object) -> Adapter:
    if isinstance(choice, Adapter):
        return choice
    if path := _config_path(choice):
        with _reading(path) as content:
            return _adapter(content)
    if isinstance(choice, str):
        return adapter_class(choice.strip())()
    if isinstance(choice, Mapping):
        options = _agent_spelling(choice)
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


def _agent_spelling(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "max_concurrency" if key == "maxConcurrency" else str(key): value for key, value in options.items()
    }


def _from_mapping(options: dict[str, Any], defaults: dict[str, Any]) -> Agent:
    defaults = {key: options.pop(key) for key in _AGENT_KEYS & options.keys()} | defaults
    written, named = options.pop("adapter", None), defaults.pop("adapter", None)
    if isinstance(written, list | tuple):
        chain = [_adapter(each) for each in written]
        if named:
            if named not in [each.name for each in chain] or len(chain) > 1:
                options = {key: value for key, value in options.items() if key not in _ONE_VENDORS}
            chain = [each for each in chain if each.name == named] or [_adapter(named)]
        return Agent(chain, parse_options(options), **defaults)
    if named and written and str(written).strip() != named:
        options = {key: value for key, value in options.items() if key not in _ONE_VENDORS}
    if named or written is not None:
        return Agent(_adapter({**options, "adapter": named or written}), **defaults)
    return _first_with_credentials(options, defaults)


def _first_with_credentials(options: dict[str, Any], defaults: dict[str, Any]) -> Agent:
    level = parse_options({key: value for key, value in defaults.items() if key not in _AGENT_KEYS})
    if level.api_key or parse_options(options).api_key:
        raise ConfigError("With api_key, name the adapter too, so that the key goes to the right vendor.")
    adapters = sorted(
        (adapter_class(name)(**options) for name in adapter_names()), key=lambda it: it.capabilities.fallback
    )
    problems: list[str] = []
    ready: list[tuple[Adapter, Credentials | None]] = []
    for adapter in adapters:
        merged = merge(adapter, [adapter.defaults, level])
        try:
            adapter.installed()
            ready.append((adapter, adapter.credentials(merged.options)))
        except AccountRefused:
            ready.append((adapter, None))  # its tasks raise, rather than go to another vendor
        except ConfigError as error:
            problems.append(f"  {adapter.name}: {error}")
        if ready and not {"auth", "env"} & merged.options.model_fields_set:
            break
    if ready:
        adapter, found = next((each for each in ready if each[1] and each[1].from_caller), ready[0])
        source = f", with credentials from {found.source}" if found else ""
        log.info("Using the %s adapter%s.", adapter.name, source)
        return Agent(adapter, **defaults)
    log.info("No adapter has credentials; using the %s adapter.", adapters[-1].name)
    agent = Agent(adapters[-1], **defaults)
    agent.alternatives = "\n".join(["Or set up another adapter:", *problems[:-1]])
    return agent
