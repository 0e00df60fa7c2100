"""Gives a task the tools of its MCP servers, and keeps an agent's servers between tasks."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from code_agent._mcp.allowing import Allowed
from code_agent._system.loading import load
from code_agent._system.loops import shielded
from code_agent.errors import TaskError
from code_agent.options.mcp import Server
from code_agent.tools.tool import Tool

if TYPE_CHECKING:
    from code_agent._mcp.connection import Listing
    from code_agent._mcp.link import Link

IDLE_SECONDS = 600.0
MAX_IDLE = 16
"""How many kept servers that no task is using stay connected, on each event loop."""

_loaded = False


class Bridge:
    """One agent's MCP connections."""

    def __init__(self) -> None:
        self._kept: dict[asyncio.AbstractEventLoop, list[Link]] = {}
        weakref.finalize(self, _abandon, self._kept).atexit = False

    @asynccontextmanager
    async def tools(
        self,
        servers: Sequence[Server],
        allow: Sequence[Sequence[str]],
        *,
        keep: Collection[str],
        workspace: Path,
        on_elicitation: Callable[..., Any] | None,
        warn: Callable[[TaskError], None],
    ) -> AsyncIterator[list[Tool]]:
        """Connect all the servers, and give those of their tools that match every list in `allow`.

        Servers whose ids are in `keep` stay connected afterwards. An optional server's failure goes
        to `warn`; any other raises `TaskError`.
        """
        allowed = Allowed(allow)
        if not servers:
            allowed.check([], [], down=[])
            yield []
            return
        await _load()
        from code_agent._mcp.offering import offer

        links = [self._take(server.placed(workspace), server.id in keep) for server in servers]
        try:
            listings = await _listings(links, warn)
            allowed.check(
                [tool.name for listing in listings.values() for tool in listing.tools],
                [link.server.id for link, listing in listings.items() if listing.resources],
                down=[link.server.id for link in links if link not in listings],
            )
            yield offer(listings, allowed, on_elicitation)
        finally:
            await _close(self._release(links))

    async def aclose(self) -> None:
        """End the kept connections of the current event loop. The next task connects anew."""
        await _close(self._kept.pop(asyncio.get_running_loop(), []))

    def _take(self, server: Server, keep: bool) -> "Link":
        from code_agent._mcp.link import Link

        for loop in list(self._kept):
            if loop.is_closed():
                self._kept.pop(loop, None)
        kept = self._kept.setdefault(asyncio.get_running_loop(), []) if keep else []
        link = next((each for each in kept if each.server == server), None)
        if link is None:
            kept.append(link := Link(server))
        link.users += 1
        if link.expiry:
            link.expiry.cancel()
        return link

    def _release(self, links: list["Link"]) -> list["Link"]:
        """The links that are to end, now that a task has let go of these."""
        loop = asyncio.get_running_loop()
        kept, ending = self._kept.get(loop, []), []
        for link in links:
            link.users -= 1
            if link.users:
                continue
            if link in kept:
                kept.remove(link)
                kept.append(link)
                link.expiry = loop.call_later(IDLE_SECONDS, link.close)
            else:
                ending.append(link)
        for link in [each for each in kept if not each.users][:-MAX_IDLE]:
            kept.remove(link)
            ending.append(link)
        return ending


async def _load() -> None:
    global _loaded
    if not _loaded:  # `mcp` takes a second to import
        await asyncio.to_thread(load, "code_agent._mcp.offering")
        _loaded = True


async def _listings(links: list["Link"], warn: Callable[[TaskError], None]) -> dict["Link", "Listing"]:
    async def fetch(link: "Link") -> "Listing | None":
        try:
            return await link.listing()
        except TaskError as error:
            if not link.server.optional:
                raise
            warn(error)
            return None

    fetches = [asyncio.create_task(fetch(link)) for link in links]
    try:
        listings = await asyncio.gather(*fetches)
    finally:
        for each in fetches:  # one failure does not wait for a slow server
            each.cancel()
    return {link: listing for link, listing in zip(links, listings, strict=True) if listing}


async def _close(links: Iterable["Link"]) -> None:
    """End the links together. A cancellation takes effect once they are gone."""
    owners = {owner for link in links for owner in link.close()}
    interrupted = None
    while owners := {owner for owner in owners if not owner.done()}:
        try:
            with shielded():
                await asyncio.wait(owners)
        except asyncio.CancelledError as error:
            interrupted = error
    if interrupted:
        raise interrupted


def _abandon(kept: dict[asyncio.AbstractEventLoop, list["Link"]]) -> None:
    for loop, links in kept.items():
        for link in links:
            with suppress(RuntimeError):  # a loop that has closed took its connections with it
                loop.call_soon_threadsafe(link.close)
