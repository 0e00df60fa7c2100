"""Makes an agent for this machine from a config."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from code_agent._runtime.merge import merge
from code_agent.adapter import Adapter, Credentials
from code_agent.adapter.accounts import AccountRefused
from code_agent.adapter.choices import Choice, adapter_from, agent_spelling, config_path, reading, user_config
from code_agent.adapter.registry import adapter_class, adapter_names
from code_agent.agent import Agent
from code_agent.errors import ConfigError, Part
from code_agent.options import AGENT_ONLY, OPTIONS, parse_options, spellings

log = logging.getLogger("code_agent")

_FOR_ONE_VENDOR = {"binary", *spellings(name for name, option in OPTIONS.items() if option.chain == "own")}
"""The keys of a config that are dropped when the caller names another adapter than the config's."""


def local_agent(choice: Choice | Sequence[Choice] | None = None, /, **defaults: Any) -> Agent:
    """As `create_agent`, but it ignores a config's `temporal`."""
    return from_config(choice, defaults, lambda temporal, choice, defaults: None)


def from_config(
    choice: Choice | Sequence[Choice] | None,
    defaults: dict[str, Any],
    remote: Callable[[object, object, dict[str, Any]], Agent | None],
) -> Agent:
    """`remote` gets the config's `temporal`, its other keys and the defaults. It may return an agent."""
    defaults = agent_spelling(defaults)
    if choice is None:
        choice = user_config() or {}
    if path := config_path(choice):
        with reading(path) as content:
            return from_config(content, defaults, remote)
    if isinstance(choice, list | tuple):
        choice = {"adapter": choice}
    written = None
    if isinstance(choice, Mapping):
        choice = dict(choice)
        written = choice.pop("temporal", None)
    if agent := remote(written, choice, defaults):
        return agent
    if isinstance(choice, Mapping):
        return _from_mapping(agent_spelling(choice), defaults)
    return Agent(adapter_from(choice), **defaults)


def _from_mapping(options: dict[str, Any], defaults: dict[str, Any]) -> Agent:
    defaults = {key: options.pop(key) for key in options.keys() & AGENT_ONLY} | defaults
    written, named = options.pop("adapter", None), defaults.pop("adapter", None)
    if isinstance(written, list | tuple):
        chain = [adapter_from(each) for each in written]
        if named:
            if named not in [each.name for each in chain] or len(chain) > 1:
                options = {key: value for key, value in options.items() if key not in _FOR_ONE_VENDOR}
            chain = [each for each in chain if each.name == named] or [adapter_from(named)]
        return Agent(chain, parse_options(options), **defaults)
    if named and written and str(written).strip() != named:
        options = {key: value for key, value in options.items() if key not in _FOR_ONE_VENDOR}
    if named or written is not None:
        return Agent(adapter_from({**options, "adapter": named or written}), **defaults)
    return _first_with_credentials(options, defaults)


def _first_with_credentials(options: dict[str, Any], defaults: dict[str, Any]) -> Agent:
    level = parse_options({key: value for key, value in defaults.items() if key not in AGENT_ONLY})
    if level.api_key or parse_options(options).api_key:
        raise ConfigError("With api_key, name the adapter too, so that the key goes to the right vendor.")
    adapters = sorted(
        (adapter_class(name)(**options) for name in adapter_names()), key=lambda it: it.capabilities.fallback
    )
    problems: list[tuple[Part, ...]] = []
    ready: list[tuple[Adapter, Credentials | None]] = []
    for adapter in adapters:
        merged = merge(adapter, [adapter.defaults, level])
        try:
            adapter.installed()
            ready.append((adapter, adapter.credentials(merged.options)))
        except AccountRefused:
            ready.append((adapter, None))  # its tasks raise, rather than go to another vendor
        except ConfigError as error:
            problems.append((f"\n  {adapter.name}: ", *error.parts))
        if ready and not {"auth", "env"} & merged.options.model_fields_set:
            break
    if ready:
        adapter, found = next((each for each in ready if each[1] and each[1].from_caller), ready[0])
        source = f", with credentials from {found.source}" if found else ""
        log.info("Using the %s adapter%s.", adapter.name, source)
        return Agent(adapter, **defaults)
    log.info("No adapter has credentials; using the %s adapter.", adapters[-1].name)
    agent = Agent(adapters[-1], **defaults)
    agent.alternatives = ["\nOr set up another adapter:", *(part for each in problems[:-1] for part in each)]
    return agent
