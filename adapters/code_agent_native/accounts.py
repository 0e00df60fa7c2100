"""Which model a run uses, and which key may go to it."""

import os
from dataclasses import dataclass, field

from pydantic import SecretStr

from code_agent.adapter import Credentials, Setup
from code_agent.errors import ConfigError
from code_agent.options import Auth, Options
from code_agent_native.providers import PROVIDERS, Provider, Route, route, uses_vertex
from code_agent_native.vertex import Vertex, find_vertex

_OBJECT = Route(Provider("object"), "", "")
_MARKS = {"sk-ant-": "anthropic", "AIza": "gemini", "gsk_": "groq"}


@dataclass(frozen=True, slots=True)
class Given:
    """What the caller's options say about reaching a model."""

    auth: Auth
    api_key: SecretStr | None = None
    base_url: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Account(Credentials):
    """A model, and what it takes to reach it. It travels as `Setup.credentials`."""

    route: Route
    given: Given = field(repr=False)
    vertex: Vertex | None = None
    model: object = field(default=None, repr=False)
    """The caller's own `agents.Model`, if that is the model."""


def find_account(options: Options) -> Account:
    return _account(options.model, Given(options.auth, options.api_key, options.base_url))


def account_of(setup: Setup, model: object = None) -> Account:
    """The account for the setup's model, or for a second one. Raises ConfigError."""
    assert isinstance(setup.credentials, Account)
    return beside(setup.credentials, model or setup.model)


def beside(main: Account, model: object) -> Account:
    """Another model's account. The caller's `api_key` and `base_url` stay with the main model's provider."""
    if model is None or model is main.model:
        return main
    if isinstance(model, str):
        target = route(model, main.given.base_url)
        if target == main.route:
            return main
        if target.provider == main.route.provider:
            return _account(model, main.given)
    return _account(model, Given(main.given.auth))


def _account(model: object, given: Given) -> Account:
    if model is not None and not isinstance(model, str):
        return Account("the model object", route=_OBJECT, given=given, model=model)
    target = route(model or _default_model(given), given.base_url)
    provider = target.provider
    source, key = _given_key(target, given) or (target.at_home and _variable(provider)) or ("", None)
    if key and not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{source} must be one line of ASCII text; set it again.")
    vertex = find_vertex(target, keyed=bool(key)) if provider.name == "vertex" else None
    if vertex and vertex.file:
        source = vertex.source
    elif not key:
        if provider.needs_key and target.official:
            raise ConfigError(_no_key(provider, named=bool(model)))
        source = f"{'base_url' if given.base_url else provider.name}, no key"
    return Account(source, key, target.base_url, route=target, given=given, vertex=vertex)


def _given_key(target: Route, given: Given) -> tuple[str, str] | None:
    owner = target.provider.name
    if owner == "openai-compat" and target.at_home:
        owner = "openai"
    if owner in ("openai", "anthropic") and (secret := getattr(given.auth, f"{owner}_api_key")):
        return f"auth.{owner}_api_key", secret.get_secret_value()
    issuer = _issuer(given)
    if issuer and not given.base_url and issuer != ("gemini" if owner == "vertex" else owner):
        return None
    return ("api_key", given.api_key.get_secret_value()) if given.api_key else None


def _issuer(given: Given) -> str | None:
    """The provider that `api_key` is from, if its start shows that."""
    key = given.api_key.get_secret_value() if given.api_key else ""
    return next((name for mark, name in _MARKS.items() if key.startswith(mark)), None)


def _variable(provider: Provider) -> tuple[str, str] | None:
    found = ((name, os.environ.get(name, "").strip()) for name in provider.key_variables)
    return next((each for each in found if each[1]), None)


def _default_model(given: Given) -> str:
    provider = _default_provider(given)
    chosen = os.environ.get(f"{provider.name.upper()}_MODEL", "").strip()
    return f"{provider.name}/{chosen or provider.default_model}"


def _default_provider(given: Given) -> Provider:
    if given.auth.openai_api_key or given.auth.anthropic_api_key:
        return PROVIDERS["openai" if given.auth.openai_api_key else "anthropic"]
    if given.api_key:
        return PROVIDERS[_issuer(given) or "openai"]
    if not given.base_url:
        for provider in PROVIDERS.values():
            if provider.default_model and (
                uses_vertex() if provider.name == "vertex" else _variable(provider)
            ):
                return provider
    return PROVIDERS["openai"]


def _no_key(provider: Provider, *, named: bool) -> str:
    if named:
        return f"There is no key for {provider.name}. Set {provider.key_variables[0]} or pass api_key."
    *first, last = (
        each.key_variables[0] for each in PROVIDERS.values() if each.default_model and each.key_variables
    )
    return (
        f"The native loop has no credentials. Set {', '.join(first)} or {last}, or pass api_key; "
        'for a local model, set model="ollama/NAME", or base_url and model.'
    )
