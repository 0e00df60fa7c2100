"""Which server a model's name means, and which key may go there."""

import os
import re
from dataclasses import dataclass
from typing import Literal

from code_agent.adapter import Credentials, find_key
from code_agent.errors import ConfigError
from code_agent.options import Options

DEFAULT_MODEL = "gpt-5.5"
OPENAI_URL = "https://api.openai.com/v1"


@dataclass(frozen=True, slots=True)
class Provider:
    wire: Literal["responses", "chat"]
    base_url: str | None = None
    """Its own address, which needs a key. None if the caller must give one."""
    names: str | None = None
    """A pattern for the start of the bare model names that are its own."""


PROVIDERS = {
    "openai": Provider("responses", OPENAI_URL, r"gpt-|o\d"),
    "openai-compat": Provider("chat"),
}

_FORMS = (
    'Use an OpenAI name ("gpt-5.5", "o3") or "openai/NAME"; for an OpenAI-compatible server, '
    'set base_url or OPENAI_BASE_URL and use "NAME" or "openai-compat/NAME".'
)


@dataclass(frozen=True, slots=True)
class Route:
    provider: Provider
    model: str
    """The name that the server knows."""
    base_url: str


def route(model: str | None, base_url: str | None) -> Route:
    """Find a model's provider; raise ConfigError, with the accepted forms, if it has none."""
    model = model or DEFAULT_MODEL
    prefix, slash, name = model.partition("/")
    if slash and prefix in PROVIDERS:
        provider = PROVIDERS[prefix]
    else:
        owners = (each for each in PROVIDERS.values() if each.names and re.match(each.names, model))
        provider, name = next(owners, PROVIDERS["openai-compat"]), model
    address = base_url or provider.base_url
    if not (name and address):
        raise ConfigError(f'The native loop cannot tell where to find the model "{model}". {_FORMS}')
    return Route(provider, name, address.rstrip("/"))


def is_openai(base_url: str) -> bool:
    """Whether the environment's OpenAI key and headers are meant for this address."""
    return base_url in (OPENAI_URL, os.environ.get("OPENAI_BASE_URL", "").rstrip("/"))


def find_credentials(options: Options) -> Credentials:
    found = find_key(options, "openai")
    address = route(options.model, found.base_url).base_url
    if not address.startswith(("http://", "https://")):
        raise ConfigError("OPENAI_BASE_URL must start with http:// or https://.")
    key = found.api_key if found.source != "OPENAI_API_KEY" or is_openai(address) else None
    if key:
        if not (key.isascii() and key.isprintable()):
            raise ConfigError(f"{found.source} must be one line of ASCII text; set it again.")
        return found
    if address == OPENAI_URL:
        raise ConfigError(
            "The native loop has no credentials. Set OPENAI_API_KEY or pass api_key; "
            "for an OpenAI-compatible server, set base_url and model."
        )
    return Credentials(f"{'base_url' if options.base_url else 'OPENAI_BASE_URL'}, no key", None, address)
