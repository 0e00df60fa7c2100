"""One pool of HTTP connections for each event loop, shared by the tasks on it."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ssl import SSLContext

    from httpx2 import AsyncClient


def tls_context() -> "SSLContext":
    """The shared TLS settings. The first call is slow, so make it in a worker thread."""
    return _tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@cache
def _tls_context(*variables: str | None) -> "SSLContext":
    from httpx2 import create_ssl_context

    return create_ssl_context()


class _Pool:
    def __init__(self) -> None:
        from openai import DefaultAsyncHttpxClient

        # A redirect would take the conversation, and any header but Authorization, to another host.
        self.http = DefaultAsyncHttpxClient(verify=tls_context(), follow_redirects=False)
        self.borrowers = 0
        self.life = self._live()

    async def _live(self) -> AsyncGenerator[None, None]:
        # An ending loop closes its open generators, so the sockets are closed even if nobody calls `aclose`.
        try:
            yield
        finally:
            await self.http.aclose()


class Pools:
    """Safe to use from several threads: each touches only its own loop's pool, and those of closed loops."""

    def __init__(self) -> None:
        self._pools: dict[asyncio.AbstractEventLoop, _Pool] = {}

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator["AsyncClient"]:
        loop = asyncio.get_running_loop()
        pool = self._pools.get(loop)
        if pool is None or pool.http.is_closed:
            for ended in [each for each in list(self._pools) if each.is_closed()]:
                self._pools.pop(ended, None)
            pool = self._pools[loop] = _Pool()
            await anext(pool.life)
        pool.borrowers += 1
        try:
            yield pool.http
        finally:
            pool.borrowers -= 1
            if not pool.borrowers and self._pools.get(loop) is not pool:
                await pool.life.aclose()

    async def aclose(self) -> None:
        """Close this loop's pool; if another agent's task is using it, when that task ends."""
        pool = self._pools.pop(asyncio.get_running_loop(), None)
        if pool and not pool.borrowers:
            await pool.life.aclose()
