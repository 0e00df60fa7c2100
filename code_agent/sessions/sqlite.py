"""The default store."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from code_agent._system import sqlite
from code_agent._system.programs import state_folder
from code_agent.sessions.records import Message, Session
from code_agent.sessions.store import Saved


class SQLiteStore:
    """Keeps sessions in one file, by default in the user's state folder. Several processes may share it."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._given = None if path is None else Path(path).expanduser().absolute()

    @cached_property
    def path(self) -> Path:
        return Path(os.path.realpath(self._given or state_folder() / "sessions.db"))

    @property
    def folder(self) -> Path:
        return Path(f"{self.path}-files")

    async def save(self, session: Session, messages: Sequence[Message]) -> None:
        await self._ask("save", session, messages)

    async def load(self, id: str) -> Saved | None:
        saved: Saved | None = await self._ask("load", id)
        return saved

    async def get(self, id: str) -> Session | None:
        session: Session | None = await self._ask("get", id)
        return session

    async def recent(self, repo_path: Path | None, limit: int | None) -> list[Session]:
        return await self._ask("recent", repo_path, limit) or []

    async def patched(self, repo_path: Path) -> list[Session]:
        return await self._ask("patched", repo_path) or []

    async def delete(self, id: str) -> None:
        await self._ask("delete", id)

    async def aclose(self) -> None:
        """Close the file now, rather than after two idle seconds. The next use opens it again."""
        if "path" in vars(self):
            await sqlite.close(self.path)

    async def _ask(self, query: str, *arguments: Any) -> Any:
        return await sqlite.ask(self.path, "code_agent.sessions.database", query, *arguments)
