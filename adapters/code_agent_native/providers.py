"""The providers, and which of them a model's name means."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, get_args

from code_agent.adapter import ConfigError, Variables, unknown, usual_variables
from code_agent_native import abilities

Wire = Literal["chat", "responses", "messages", "gemini"]


@dataclass(frozen=True, slots=True)
class Provider:
    name: str
    wire: Wire = "chat"
    base_url: str | None = None
    """The provider's official address. None if the caller must give one."""
    key_variables: tuple[str, ...] = ()
    url_variables: tuple[str, ...] = ()
    needs_key: bool = True
    """Whether its official address needs a key."""
    names: str | None = None
    """A pattern for the start of the bare model names that are its own."""
    open_weights: bool = False
    """Whether other servers host models of those names, so that with a `base_url` they are not its own."""
    default_model: str | None = None
    prices: str | None = None
    """Its id in genai-prices. None for a server whose prices and limits are its owner's choice."""
    vision: bool | None = None
    context_window: int | None = None

    @property
    def variables(self) -> Variables:
        usual = usual_variables(self.name)
        return replace(usual, keys=self.key_variables, addresses=self.url_variables)


# With no model named, the first that has a key is chosen.
PROVIDERS = {
    each.name: each
    for each in (
        Provider(
            "openai",
            "responses",
            "https://api.openai.com/v1",
            ("OPENAI_API_KEY",),
            ("OPENAI_BASE_URL",),
            names=r"gpt-(?!oss)|o\d",
            default_model="gpt-5.5",
            prices="openai",
        ),
        Provider(
            "anthropic",
            "messages",
            "https://api.anthropic.com",
            ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
            ("ANTHROPIC_BASE_URL",),
            names="claude-",
            default_model="claude-sonnet-5-6",
            prices="anthropic",
        ),
        Provider(
            "gemini",
            "gemini",
            "https://generativelanguage.googleapis.com",
            ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
            ("GOOGLE_GEMINI_BASE_URL",),
            names="gemini-",
            default_model="gemini-3.8-flash",
            prices="google",
        ),
        Provider(
            "vertex",
            "gemini",
            "https://aiplatform.googleapis.com",
            (),
            ("GOOGLE_VERTEX_BASE_URL",),
            default_model="gemini-3.8-flash",
            prices="google",
        ),
        Provider(
            "deepseek",
            "chat",
            "https://api.deepseek.com",
            ("DEEPSEEK_API_KEY",),
            ("DEEPSEEK_BASE_URL",),
            names="deepseek-(?!ai/)",
            open_weights=True,
            default_model="deepseek-v4-pro",
            prices="deepseek",
        ),
        Provider(
            "groq",
            "chat",
            "https://api.groq.com",
            ("GROQ_API_KEY",),
            ("GROQ_BASE_URL",),
            default_model="openai/gpt-oss-120b",
            prices="groq",
        ),
        Provider(
            "mistral",
            "chat",
            "https://api.mistral.ai",
            ("MISTRAL_API_KEY",),
            ("MISTRAL_BASE_URL",),
            names="(mi|code|dev|magi|mini)stral-|pixtral-",
            open_weights=True,
            default_model="mistral-medium-latest",
            prices="mistral",
        ),
        Provider(
            "ollama",
            "chat",
            "http://localhost:11434",
            ("OLLAMA_API_KEY",),
            ("OLLAMA_BASE_URL", "OLLAMA_HOST"),
            needs_key=False,
        ),
        Provider("openai-compat", "chat", None, ("OPENAI_API_KEY",), ("OPENAI_BASE_URL",), needs_key=False),
    )
}
_BUILT_IN = frozenset(PROVIDERS)

# The API's path, added to an address that lacks it. The providers' own SDKs take addresses so.
_PATHS = {"gemini": "/v1beta", "vertex": "/v1", "groq": "/openai/v1", "mistral": "/v1", "ollama": "/v1"}


def register_provider(
    name: str,
    *,
    base_url: str,
    wire: Wire = "chat",
    key_variable: str | None = None,
    default_model: str | None = None,
    prices: str | None = None,
    vision: bool | None = None,
    context_window: int | None = None,
) -> None:
    """Make `NAME/MODEL` mean a model on another server, in this process. See docs/providers.md."""
    if not re.fullmatch(r"[\w.-]+", name):
        raise ConfigError(f'A provider\'s name holds only letters, digits, ".", "-" and "_", not {name!r}.')
    if name in _BUILT_IN:
        raise ConfigError(f'The provider "{name}" is built in; choose another name, or pass base_url.')
    if wire not in get_args(Wire):
        raise unknown("wire", wire, get_args(Wire))
    if context_window is not None and (context_window is True or context_window < 1):
        raise ConfigError("A provider's context_window must be a positive number of tokens.")
    PROVIDERS[name] = Provider(
        name,
        wire,
        _checked(base_url, "base_url"),
        (key_variable,) if key_variable else (),
        needs_key=bool(key_variable),
        default_model=default_model,
        prices=prices,
        vision=vision,
        context_window=context_window,
    )


@dataclass(frozen=True, slots=True)
class Route:
    provider: Provider
    model: str
    """The name that the server knows."""
    base_url: str
    address_in_env: bool = False

    @property
    def vision(self) -> bool:
        stated = self.provider.vision
        return abilities.has_vision(self.model) if stated is None else stated

    @property
    def context_window(self) -> int | None:
        """None if unknown, as for every local model: its server sets that."""
        hosted = self.provider.prices is not None
        return self.provider.context_window or (abilities.context_window(self.model) if hosted else None)

    @property
    def priced_as(self) -> str:
        prices = self.provider.prices
        if prices is None:
            return "a self-hosted model"  # Any part of its own name might match a cloud model's.
        named = self.provider.names and re.match(self.provider.names, self.model)
        return self.model if named or self.provider.name == "vertex" else f"{prices}/{self.model}"

    @property
    def at_home(self) -> bool:
        """Whether the environment's keys and headers for this provider are meant for this address."""
        provider = self.provider
        homes = (provider.base_url, _from_environment(provider))
        return any(home and _complete(provider, home) == self.base_url for home in homes)

    @property
    def official(self) -> bool:
        home = self.provider.base_url
        return home is not None and _complete(self.provider, home) == self.base_url


def route(model: str, base_url: str | None, env: Mapping[str, str] = {}) -> Route:
    """Find a model's provider; raise ConfigError, with the accepted forms, if it has none."""
    provider, name = provider_of(model, base_url, env)
    given = None if base_url else provider.variables.given_address(env)
    address = _address(*given) if given else base_url or _from_environment(provider) or provider.base_url
    if not (name.strip() and address):
        raise ConfigError(
            f'The native loop cannot tell where to find the model "{model}". Use a name that starts with '
            '"claude-", "gpt-", "o3", "gemini-", "deepseek-" or "mistral-", or one of '
            f"{', '.join(f'{each}/NAME' for each in PROVIDERS if each != 'openai-compat')}. For another "
            "OpenAI-compatible server, set base_url or OPENAI_BASE_URL and use NAME or openai-compat/NAME."
        )
    return Route(provider, name, _complete(provider, address), bool(given))


def provider_of(model: str, base_url: str | None, env: Mapping[str, str]) -> tuple[Provider, str]:
    """A model's provider, and the name that its server knows."""
    prefix, slash, name = model.partition("/")
    if slash and prefix in PROVIDERS:
        return PROVIDERS[prefix], name
    for provider in PROVIDERS.values():
        if provider.names and re.match(provider.names, model) and not (provider.open_weights and base_url):
            return in_its_cloud(provider, env), model
    return PROVIDERS["openai-compat"], model


def uses_vertex(env: Mapping[str, str]) -> bool:
    switches = ("GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_ENTERPRISE")
    return any(env.get(name, os.environ.get(name, "")).strip().lower() in ("1", "true") for name in switches)


def in_its_cloud(provider: Provider, env: Mapping[str, str]) -> Provider:
    return PROVIDERS["vertex"] if provider.name == "gemini" and uses_vertex(env) else provider


def _from_environment(provider: Provider) -> str | None:
    for variable in provider.url_variables:
        if address := os.environ.get(variable, "").strip():
            return _address(variable, address)
    return None


def _address(variable: str, address: str) -> str:
    if variable == "OLLAMA_HOST" and "://" not in address:
        address = f"http://{address}" if re.search(r":\d+$", address) else f"http://{address}:11434"
    return _checked(address, variable)


def _checked(address: str, source: str) -> str:
    if not re.match(r"https?://[^/\s]", address):
        raise ConfigError(f"{source} must start with http:// or https:// and a host.")
    return address


def _complete(provider: Provider, address: str) -> str:
    address = address.rstrip("/")
    if provider.wire == "messages":
        return address.removesuffix("/v1")
    return address if re.search(r"/v\d\w*$", address) else address + _PATHS.get(provider.name, "")
