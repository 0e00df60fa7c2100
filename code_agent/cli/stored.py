"""Opens the store of sessions, and finds the one that a person means."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from pathlib import Path
from typing import TypeVar

from code_agent.errors import ConfigError
from code_agent.sessions.catalog import Sessions
from code_agent.sessions.records import RELAYED, Session
from code_agent.sessions.sqlite import SQLiteStore

T = TypeVar("T")


def with_sessions(work: Callable[[Sessions], Awaitable[T]]) -> T:
    async def opened() -> T:
        async with aclosing(Sessions(SQLiteStore())) as sessions:
            return await work(sessions)

    return asyncio.run(opened())


async def latest(sessions: Sessions, folder: str | Path) -> list[Session]:
    """A folder's sessions, latest first. Not a teammate's, which can end after its leader's."""
    return [each for each in await sessions.list(folder) if not each.title.startswith(RELAYED)]


async def find(sessions: Sessions, name: str, folder: str | Path | None = None) -> Session:
    """By its id, by a prefix that only its id has, or as `last`: the folder's latest."""
    if name == "last":
        for session in await latest(sessions, folder or "."):
            return session
        raise ConfigError(
            f"No session has run in {Path(folder or '.').absolute()}; `code-agent sessions` lists them all."
        )
    found = [each for each in await sessions.list() if each.id.startswith(name)]
    match [each for each in found if each.id == name] or found:
        case [session]:
            return session
        case []:
            raise ConfigError(f"Unknown session {name!r}; `code-agent sessions` lists them.")
    some = ", ".join(each.id for each in found[:5])
    raise ConfigError(f"{len(found)} sessions start with {name!r}, such as {some}; give more of the id.")
