"""`CodexAgent`: credentials, and which shared server a connection gets."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from importlib import import_module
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
    read_config,
    usual_variables,
)
from code_agent_codex import bundled
from code_agent_codex.overrides import parse_overrides

if TYPE_CHECKING:
    from code_agent.adapter import RunOptions
    from code_agent_codex.server import Server


@dataclass(frozen=True, slots=True, kw_only=True)
class _Login(Credentials):
    file: Path


class CodexAgent(Adapter):
    """OpenAI's Codex. `binary` names a `codex` of your own, in place of the wheel's."""

    name = "codex"
    capabilities = Capabilities(
        vendor="openai",
        arguments=("binary",),
        packages=("openai-codex-cli-bin",),
        refuses=frozenset({"temperature", "max_output_tokens"}),
        hides_messages=frozenset({429, 500}),
        resumes=True,
    )

    def __init__(
        self, *, binary: str | os.PathLike[str] | None = None, **defaults: Unpack["RunOptions"]
    ) -> None:
        super().__init__(**defaults)
        self.binary = binary
        # A login, whether git can be run, and whether settings are checked belong to a whole process.
        self._servers: dict[tuple[asyncio.AbstractEventLoop, Path | None, bool, bool], Server] = {}

    def overrides(self, section: Mapping[str, Any]) -> Overrides:
        return parse_overrides(section)

    def credentials(self, options: Options) -> Credentials:
        found = find_key(options, "openai", self.variables(options))
        if found.api_key:
            return found
        if login := _login():
            source = f"the Codex login in {login}"
            check_login(source, found.base_url, r"api\.openai\.com|chatgpt\.com", options.auth)
            if not found.base_url and (setting := _other_service(config := login.with_name("config.toml"))):
                raise AccountRefused(
                    f"{config} sets {setting}, but code_agent does not load that file, and would send "
                    "requests to OpenAI. Pass api_key and base_url, or set CODEX_HOME to a folder with "
                    "only a link to the login."
                )
            return _Login(source, None, found.base_url, file=login)
        if options.base_url:
            return Credentials("base_url, with no key", None, options.base_url)
        raise ConfigError(
            "Codex has no credentials: set OPENAI_API_KEY, ",
            Advice("api_key", "pass api_key"),
            ", or run `codex login`.",
        )

    def variables(self, options: Options) -> Variables:
        return replace(usual_variables("openai"), keys=("OPENAI_API_KEY", "CODEX_API_KEY"))

    def installed(self) -> None:
        self._program()

    def check(self, options: Options) -> None:
        import_module("code_agent_codex.thread")

    @asynccontextmanager
    async def open(self, setup: Setup, host: Host) -> AsyncIterator[Connection]:
        from code_agent_codex.server import Server
        from code_agent_codex.thread import Thread

        login = setup.credentials.file if isinstance(setup.credentials, _Login) else None
        # Otherwise Codex passes over a misspelt setting in silence.
        strict = any(key.startswith("config.") for key in setup.own)
        place = (asyncio.get_running_loop(), login, setup.trust_repo, strict)
        server = self._servers.get(place)
        if server is None or server.ended:
            for other, each in self._servers.copy().items():
                if each.ended:
                    self._servers.pop(other, None)
            server = self._servers[place] = Server(
                self._program(), login, trust_repo=setup.trust_repo, strict=strict
            )
        thread = Thread(server, setup, host)
        try:
            await thread.start()
            yield thread
        finally:
            await thread.close()

    async def aclose(self) -> None:
        for place in list(self._servers):
            if place[0] is asyncio.get_running_loop() and (server := self._servers.pop(place, None)):
                await server.retire()

    def _program(self) -> Path:
        if self.binary is None:
            if path := bundled.codex():
                return path
            raise ConfigError('Codex is not installed; run: pip install "code-agent-sdk[codex]"')
        if found := shutil.which(os.path.expanduser(self.binary)):
            return Path(found).absolute()
        raise ConfigError(f"The Codex binary {self.binary} is missing or not executable; check `binary`.")


def _other_service(config: Path) -> str | None:
    """The setting with which the user's own Codex sends its requests elsewhere, if there is one."""
    try:
        settings = read_config(config) if config.is_file() else {}
    except ConfigError:
        return None  # their Codex does not start with it either
    if settings.get("model_provider", "openai") != "openai":
        return "model_provider"
    return "openai_base_url" if settings.get("openai_base_url") else None


def _login() -> Path | None:
    path = Path(os.environ.get("CODEX_HOME") or "~/.codex", "auth.json").expanduser().absolute()
    return path if os.path.isfile(path) else None
