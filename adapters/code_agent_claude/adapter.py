"""The adapter itself: all that happens before the SDK is imported."""

import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from code_agent.adapter import (
    AccountRefused,
    Adapter,
    Advice,
    Capabilities,
    ConfigError,
    Connection,
    Credentials,
    Host,
    Options,
    Overrides,
    Setup,
    Variables,
    check_login,
    find_key,
    is_on,
    read_config,
    usual_variables,
)
from code_agent_claude.login import BEARER, LOGIN, OAUTH, login_folder
from code_agent_claude.overrides import translate

if TYPE_CHECKING:
    from code_agent.adapter import RunOptions

ALIASES = ("default", "best", "fable", "opus", "opusplan", "sonnet", "haiku")


class ClaudeCodeAgent(Adapter):
    """Runs each task in a Claude Code process of its own."""

    name = "claude"
    capabilities = Capabilities(
        vendor="anthropic", packages=("claude-agent-sdk",), arguments=("binary",), resumes=True, moves=True
    )

    def __init__(
        self, *, binary: str | os.PathLike[str] | None = None, **defaults: Unpack["RunOptions"]
    ) -> None:
        """`binary` is the path of a Claude Code executable to use in place of the SDK's."""
        super().__init__(**defaults)
        self.binary = None if binary is None else Path(binary).expanduser().absolute()

    def overrides(self, section: Mapping[str, Any]) -> Overrides:
        return translate(section)

    def credentials(self, options: Options) -> Credentials:
        found = find_key(options, "anthropic", account_variables())
        if not found.api_key:
            if not _logged_in():
                raise ConfigError(
                    "Claude Code has no credentials. Set ANTHROPIC_API_KEY, ",
                    Advice("api_key", "pass api_key"),
                    ", or run `claude auth login`.",
                )
            found = replace(found, source=LOGIN)
            settings = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude", "settings.json")
            if not found.base_url and (name := other_service(settings)):
                raise AccountRefused(
                    f"{settings} sets {name}, but code_agent does not load that file, and would send "
                    "requests to Anthropic. If you want that, set base_url to https://api.anthropic.com."
                )
        if found.source in (LOGIN, OAUTH):
            check_login(f"the {found.source}", found.base_url, r"api\.anthropic\.com", options.auth)
        return found

    def variables(self, options: Options) -> Variables:
        return account_variables()

    def installed(self) -> None:
        self._program()

    def priced_as(self, options: Options) -> str | None:
        # Claude Code resolves an alias, and takes "[1m]" as a request for the long context window.
        model = (options.model or "default").lower().removesuffix("[1m]")
        return None if model in ALIASES else model

    def check(self, options: Options) -> None:
        import_module("code_agent_claude.connection")

    def open(self, setup: Setup, host: Host) -> AbstractAsyncContextManager[Connection]:
        from code_agent_claude.connection import connect

        return connect(self._program(), setup, host)

    def _program(self) -> Path:
        spec = find_spec("claude_agent_sdk")
        if spec is None or spec.origin is None:
            raise ConfigError('Claude Code is not installed. Run: pip install "code-agent-sdk[claude]"')
        program = self.binary or Path(spec.origin).with_name("_bundled") / "claude"
        if not (program.is_file() and os.access(program, os.X_OK)):
            raise ConfigError(
                f"{program} is not an executable file. ", Advice("binary", "Pass its path as binary=...")
            )
        return program


def account_variables() -> Variables:
    return replace(usual_variables("anthropic"), keys=("ANTHROPIC_API_KEY", BEARER, OAUTH))


def other_service(settings: Path) -> str | None:
    """The variable with which a settings file sends Claude Code's requests elsewhere, if it has one."""
    try:
        env = read_config(settings)["env"] if settings.is_file() else {}
        names = (*account_variables().switches, *account_variables().addresses)
        return next((name for name in names if is_on(str(env.get(name) or ""))), None)
    except (ConfigError, LookupError, TypeError, AttributeError):
        return None  # Claude Code passes over such a file too


def _logged_in() -> bool:
    folder = login_folder()
    if Path(folder or Path.home() / ".claude", ".credentials.json").is_file():
        return True
    if sys.platform == "darwin":
        from hashlib import sha256

        service = "Claude Code-credentials" + (folder and f"-{sha256(os.fsencode(folder)).hexdigest()[:8]}")
        # Without -w this reads no secret, so the keychain does not prompt.
        lookup = ["/usr/bin/security", "find-generic-password", "-s", service]
        return subprocess.run(lookup, capture_output=True, check=False).returncode == 0
    return False
