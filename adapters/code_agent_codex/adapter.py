"""`CodexAgent`: credentials, and which shared server a connection gets."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from code_agent.adapter import (
    Adapter,
    Capabilities,
    Connection,
    Credentials,
    Host,
    Overrides,
    Setup,
    find_key,
)
from code_agent.errors import ConfigError
from code_agent.options import Options
from code_agent_codex import bundled
from code_agent_codex.overrides import parse_overrides

if TYPE_CHECKING:
    from code_agent_codex.server import Server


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

    def __init__(self, *, binary: str | os.PathLike[str] | None = None, **defaults: Any) -> None:
        super().__init__(**defaults)
        self.binary = binary
        # A login, and whether git can be run, belong to a whole process.
        self._servers: dict[tuple[asyncio.AbstractEventLoop, Path | None, bool], Server] = {}

    def overrides(self, section: Mapping[str, Any]) -> Overrides:
        return parse_overrides(section)

    def credentials(self, options: Options) -> Credentials:
        found = find_key(options, "openai")
        if found.api_key:
            return found
        if key := os.environ.get("CODEX_API_KEY", "").strip():
            return Credentials("CODEX_API_KEY", key, found.base_url)
        if login := _login():
            return Credentials(f"the Codex login in {login}", None, found.base_url)
        if options.base_url:
            return Credentials("base_url, with no key", None, options.base_url)
        raise ConfigError("Codex has no credentials: set OPENAI_API_KEY, pass api_key, or run `codex login`.")

    def installed(self) -> None:
        self._program()

    def check(self, options: Options) -> None:
        import_module("code_agent_codex.thread")

    @asynccontextmanager
    async def open(self, setup: Setup, host: Host) -> AsyncIterator[Connection]:
        from code_agent_codex.server import Server
        from code_agent_codex.thread import Thread

        login = None if setup.credentials.api_key else _login()
        place = (asyncio.get_running_loop(), login, setup.trust_repo)
        server = self._servers.get(place)
        if server is None or server.ended:
            for other, each in self._servers.copy().items():
                if each.ended:
                    self._servers.pop(other, None)
            server = self._servers[place] = Server(self._program(), login, trust_repo=setup.trust_repo)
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


def _login() -> Path | None:
    path = Path(os.environ.get("CODEX_HOME") or "~/.codex", "auth.json").expanduser().absolute()
    return path if os.path.isfile(path) else None
