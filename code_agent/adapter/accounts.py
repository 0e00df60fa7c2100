"""Which variables name a model's account, and where its key or login may go."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from code_agent._system.footprints import all_footprints
from code_agent.errors import ConfigError
from code_agent.options import Auth

_OFF = ("", "0", "false", "no", "off", "openai", "open_ai")


class AccountRefused(ConfigError):
    """An account is set up, but cannot be used as it is. No other account may silently take its place."""


@dataclass(frozen=True, slots=True)
class Variables:
    """One provider's variables. Those in the option `env` beat the host's."""

    keys: tuple[str, ...] = ()
    """In order of preference."""
    addresses: tuple[str, ...] = ()
    switches: tuple[str, ...] = ()
    """With one of these on, the vendor's own tools send requests to another service, and we cannot."""

    def given_key(self, env: Mapping[str, str]) -> tuple[str, str] | None:
        """The name and value of the key in `env`. An empty one raises, or the host's would pay instead."""
        given = unlike_the_hosts(env, self.keys)
        if not given and unlike_the_hosts(env, self.addresses):
            given = tuple(name for name in self.keys if name in env)  # the only ones for that address
        found = _first(env, given)
        if given and not found:
            raise AccountRefused(
                f"{given[0]} in env is empty. Give the key that is to pay, or leave the variable out to use "
                "this program's own."
            )
        return found

    def host_key(self) -> tuple[str, str] | None:
        return _first(os.environ, self.keys)

    def given_address(self, env: Mapping[str, str]) -> tuple[str, str] | None:
        """The name and value of the address in `env`. It counts only beside a key in `env`."""
        found = _first(env, unlike_the_hosts(env, self.addresses))
        if found and self.keys and env.keys().isdisjoint(self.keys):
            raise AccountRefused(
                f"env has {found[0]} but no {self.keys[0]}, and no other key is sent to an address in env. "
                "Put the key beside it, or give the model's address as base_url."
            )
        return found

    def check_switches(self, env: Mapping[str, str]) -> None:
        for name in self.switches:
            if is_on(env.get(name, os.environ.get(name, ""))):
                raise AccountRefused(
                    f"{name} is set{' in env' if name in env else ''}, but code_agent cannot send requests "
                    "to that service. To use the vendor's own API or base_url instead, unset it, or set it "
                    "to 0 in env."
                )


def usual_variables(provider: str) -> Variables:
    """`PROVIDER_API_KEY`, `PROVIDER_BASE_URL` and the switches that the installed adapters declare for it."""
    switches = tuple(all_footprints().switches.get(provider, ()))
    return Variables((f"{provider.upper()}_API_KEY",), (f"{provider.upper()}_BASE_URL",), switches)


def is_on(switch: str) -> bool:
    return switch.strip().lower() not in _OFF


def unlike_the_hosts(env: Mapping[str, str], names: tuple[str, ...]) -> tuple[str, ...]:
    """The names that `env` sets. A copy of the host's variable, as in `{**os.environ}`, says nothing new."""
    return tuple(name for name in names if name in env and env[name] != os.environ.get(name))


def check_login(login: str, url: str | None, vendor_hosts: str, auth: Auth) -> None:
    """Raise unless a login may go to `url`: its host matches the pattern, or the caller has listed it."""
    if url is None or re.fullmatch(rf"https://({vendor_hosts})(:443)?(/.*)?", url):
        return
    if url.rstrip("/") not in [each.rstrip("/") for each in auth.send_login_to]:
        raise AccountRefused(
            f"The only credential is {login}, which goes only to its vendor, but base_url or a variable "
            "names another address. Give an api_key for that server (any text, if it needs none), or list "
            "the address in auth.send_login_to if it may have the login."
        )


def _first(variables: Mapping[str, str], names: tuple[str, ...]) -> tuple[str, str] | None:
    for name in names:
        if value := variables.get(name, "").strip():
            if not (value.isascii() and value.isprintable()):
                raise AccountRefused(f"{name} must be one line of ASCII text; set it again.")
            return name, value
    return None
