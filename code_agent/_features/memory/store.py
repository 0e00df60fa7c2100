"""One repo's notes, as the caller and the tools reach them."""

import builtins
import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from code_agent._features.memory.notes import MAX_NOTE, TYPES, Note, NoteType, Organised
from code_agent._system import sqlite
from code_agent._system.programs import state_folder
from code_agent.errors import ConfigError, unknown
from code_agent.permissions.protected import MIN_KEY_LENGTH, inherited_variables
from code_agent.sessions.records import encodable

STALE_AFTER = 90 * 86400.0

_TABLES = "code_agent._features.memory.tables"


class Memory:
    """The notes of the repo that holds a folder. Any number of tasks and processes may share them."""

    def __init__(self, repo_path: str | os.PathLike[str] = ".", *, _repo_id: str | None = None) -> None:
        if not os.path.isdir(folder := os.path.expanduser(repo_path)):
            raise ConfigError(f"There is no folder {os.fspath(repo_path)!r} to keep notes for.")
        name = hashlib.sha256(
            os.fsencode(_repo_id or _repository(Path(os.path.realpath(folder))))
        ).hexdigest()[:32]
        self.path = Path(os.path.realpath(state_folder()), "memory", f"{name}.db")
        """The file, which exists once a note has been saved."""

    async def add(self, text: str, type: NoteType = "project") -> Note:
        """Save a note. Any model key among this process's variables is taken out of it."""
        if not isinstance(text, str) or not text.strip():
            raise ConfigError("A note must be text, and not empty.")
        if len(text := _without_keys(encodable(text.strip()))) > MAX_NOTE:
            raise ConfigError(
                f"The note has {len(text):,} characters, and the limit is {MAX_NOTE:,}. Nothing was saved; "
                "shorten it, or split it into several."
            )
        _check(type or "")
        self._make_room()
        note: Note = await self._ask("save", type, text)
        return note

    async def list(self, type: NoteType | None = None, *, stale: bool = False) -> builtins.list[Note]:
        """Newest first. With `stale`, those that `organise` set aside instead."""
        _check(type)
        return await self._ask("list", type, bool(stale)) or []

    async def search(self, query: str, type: NoteType | None = None, limit: int = 10) -> builtins.list[Note]:
        """The best matches first. The query is plain text, in any script; an empty one gives the newest."""
        _check(type)
        if not isinstance(query, str) or not isinstance(limit, int) or limit is True or limit < 1:
            raise ConfigError("A search needs text as its query, and a limit from 1.")
        return await self._ask("search", query, type, limit) or []

    async def forget(self, *ids: int) -> builtins.list[Note]:
        """Delete notes for good, and return them. If one is unknown, none is deleted."""
        for id in (id for id in ids if type(id) is not int):
            raise ConfigError(f"A note's id is a whole number, not {id!r}.")
        found: builtins.list[Note] = await self._ask("forget", [*dict.fromkeys(ids)]) or []
        for id in sorted(set(ids) - {note.id for note in found}):
            raise ConfigError(f"This repo has no note {id}, so nothing was forgotten. Search for its id.")
        return found

    async def organise(self, stale_after: float = STALE_AFTER) -> Organised:
        """Merge duplicates, and set aside the project and reference notes that are older, in seconds."""
        if isinstance(stale_after, bool) or not isinstance(stale_after, int | float) or not stale_after >= 0:
            raise ConfigError("stale_after must be a number of seconds, from 0.")
        return await self._ask("organise", time.time() - stale_after) or Organised([], [])

    async def _latest(self, each: int) -> tuple[builtins.list[Note], int]:
        return await self._ask("latest", each) or ([], 0)

    def _check(self) -> None:
        """Raise ConfigError for a file that cannot be read, such as a newer version's. It blocks."""
        self._make_room()  # the sandbox can hide only a folder that exists
        sqlite.ask_now(self.path, _TABLES, "latest", 0)

    def _make_room(self) -> None:
        with suppress(OSError):  # saving reports it
            self.path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)

    async def _ask(self, query: str, *arguments: Any) -> Any:
        return await sqlite.ask(self.path, _TABLES, query, *arguments)


def _check(type: str | None) -> None:
    if type is not None and type not in TYPES:
        raise unknown("note type", str(type), TYPES)


def _without_keys(text: str) -> str:
    variables = dict(os.environ)
    for name in variables.keys() - inherited_variables(variables, secrets=True, keys=()).keys():
        if len(key := variables[name].strip()) >= MIN_KEY_LENGTH:
            text = text.replace(key, "[key]")
    return text


def _repository(folder: Path) -> Path:
    """What all of a repository's folders and worktrees have in common. A plain folder stands for itself."""
    from code_agent._workspace.repository import find_top

    own = find_top(folder) / ".git"
    with suppress(OSError, ValueError):
        entry = _target(own, "gitdir: ")
        # Any download can hold a `.git` file that names another repository; only a worktree is named back.
        if entry.parent.name == "worktrees" and _target(entry / "gitdir") == own:
            return entry.parent.parent
    return own


def _target(file: Path, prefix: str = "") -> Path:
    if not file.is_file():
        raise FileNotFoundError(file)
    with file.open("rb") as opened:  # it holds one path
        written = os.fsdecode(opened.read(8192).rstrip(b"\r\n")).removeprefix(prefix)
    return Path(os.path.realpath(file.parent / written))
