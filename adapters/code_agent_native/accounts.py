"""Which model a run uses, and which key may go to it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import SecretStr

from code_agent.adapter import (
    Advice,
    Auth,
    ConfigError,
    Credentials,
    Options,
    Setup,
    Variables,
    unlike_the_hosts,
)
from code_agent_native.providers import (
    PROVIDERS,
    Provider,
    Route,
    in_its_cloud,
    provider_of,
    route,
    uses_vertex,
)
from code_agent_native.vertex import Vertex, find_vertex

_OBJECT = Route(Provider("object"), "", "")
_MARKS = {"sk-ant-": "anthropic", "AIza": "gemini", "gsk_": "groq"}


@dataclass(frozen=True, slots=True)
class Given:
    """What the caller's options say about reaching a model."""

    auth: Auth
    env: Mapping[str, str]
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
    return _account(options.model, _given(options))


def find_variables(options: Options) -> Variables:
    """Those of the main model's account. Unlike `find_account`, it never raises."""
    if not isinstance(options.model, str | None):
        return Variables()
    model = options.model or _default_model(_given(options))
    provider, _ = provider_of(model, options.base_url, options.env)
    # OpenAI's key is not for just any compatible server.
    stranger = provider.name == "openai-compat" and options.base_url
    return Variables() if stranger else provider.variables


def takes_key(options: Options) -> bool:
    model = options.model
    if not isinstance(model, str):
        return True
    return _fits(_given(options), provider_of(model, options.base_url, options.env)[0].name)


def _given(options: Options) -> Given:
    return Given(options.auth, options.env, options.api_key, options.base_url)


def account_of(setup: Setup, model: object = None) -> Account:
    """The account for the setup's model, or for a second one. Raises ConfigError."""
    assert isinstance(setup.credentials, Account)
    return beside(setup.credentials, model or setup.model)


def beside(main: Account, model: object) -> Account:
    """Another model's account. The caller's `api_key` and `base_url` stay with the main model's provider."""
    if model is None or model is main.model:
        return main
    if isinstance(model, str):
        target = route(model, main.given.base_url, main.given.env)
        if target == main.route:
            return main
        if target.provider == main.route.provider:
            return _account(model, main.given)
    return _account(model, Given(main.given.auth, main.given.env))


def _account(model: object, given: Given) -> Account:
    if model is not None and not isinstance(model, str):
        return Account("the model object", route=_OBJECT, given=given, model=model)
    target = route(model or _default_model(given), given.base_url, given.env)
    provider = target.provider
    provider.variables.check_switches(given.env)
    own = _given_key(target, given)
    source, key = own or (target.at_home and provider.variables.host_key()) or ("", None)
    vertex = (
        find_vertex(target, given.auth, given.env, keyed=bool(key)) if provider.name == "vertex" else None
    )
    if vertex and vertex.file:
        source = vertex.source
    elif not key:
        if provider.needs_key and target.official:
            raise _no_key(provider, named=bool(model))
        source = f"{'base_url' if given.base_url else provider.name}, no key"
    return Account(
        source, key, target.base_url, route=target, given=given, vertex=vertex, from_caller=bool(own)
    )


def _given_key(target: Route, given: Given) -> tuple[str, str] | None:
    owner = target.provider.name
    if owner == "openai-compat" and (target.at_home or target.address_in_env):
        owner = "openai"
    if owner in ("openai", "anthropic") and (secret := getattr(given.auth, f"{owner}_api_key")):
        return f"auth.{owner}_api_key", secret.get_secret_value()
    if given.api_key and _fits(given, owner):
        return "api_key", given.api_key.get_secret_value()
    return None if owner == "openai-compat" else target.provider.variables.given_key(given.env)


def _fits(given: Given, owner: str) -> bool:
    return bool(given.base_url) or _issuer(given) in (None, "gemini" if owner == "vertex" else owner)


def _issuer(given: Given) -> str | None:
    """The provider that `api_key` is from, if its start shows that."""
    key = given.api_key.get_secret_value() if given.api_key else ""
    return next((name for mark, name in _MARKS.items() if key.startswith(mark)), None)


def _has_key(provider: Provider) -> bool:
    return any(os.environ.get(name, "").strip() for name in provider.key_variables)


def _default_model(given: Given) -> str:
    provider = in_its_cloud(_default_provider(given), given.env)
    chosen = os.environ.get(f"{provider.name.upper()}_MODEL", "").strip()
    return f"{provider.name}/{chosen or provider.default_model}"


def _default_provider(given: Given) -> Provider:
    if given.auth.openai_api_key or given.auth.anthropic_api_key:
        return PROVIDERS["openai" if given.auth.openai_api_key else "anthropic"]
    if given.api_key:
        return PROVIDERS[_issuer(given) or "openai"]
    choices = [provider for provider in PROVIDERS.values() if provider.default_model]
    for provider in choices:
        if unlike_the_hosts(given.env, provider.key_variables):
            return provider
    for provider in () if given.base_url else choices:
        if uses_vertex(given.env) if provider.name == "vertex" else _has_key(provider):
            return provider
    return PROVIDERS["openai"]


def _no_key(provider: Provider, *, named: bool) -> ConfigError:
    pass_key = Advice("api_key", "pass api_key")
    if named:
        return ConfigError(
            f"There is no key for {provider.name}. Set {provider.key_variables[0]} or ", pass_key, "."
        )
    *first, last = (
        each.key_variables[0] for each in PROVIDERS.values() if each.default_model and each.key_variables
    )
    return ConfigError(
        f"The native loop has no credentials. Set {', '.join(first)} or {last}, or ",
        pass_key,
        "; for a local model, ",
        Advice("local_model", 'set model="ollama/NAME", or base_url and model'),
        ".",
    )
