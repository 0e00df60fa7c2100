"""What undo and redo need of each task, kept on disk as the task goes. Everything here blocks.

    FOLDER/KEY/ORDER.STATE.SESSION.TASK/    one task in one workspace, each named by a hash
        log         JSON lines: the version, then what each step changed
        objects/    the earlier content of files, and after an undo the later one, as git's loose objects
        large/      the same for files that were too large to read
        patch       for an isolated task, its patch with the secret files
    FOLDER/sessions/SESSION                 the keys of the workspaces in which a session has records

Each change of state renames a record, which needs no room on the disk, and gives it the next ORDER. So no
clock decides which task is the latest. Whoever writes holds the workspace's lock.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from code_agent._workspace import sizes
from code_agent._workspace.changes import Changes
from code_agent._workspace.disk import FOLDER, Disk, display, mode_of, parents
from code_agent._workspace.objects import (
    FileVersion,
    Objects,
    Status,
    Versions,
    algorithm_of,
    pack,
    same_file,
)
from code_agent._workspace.tree import is_repository
from code_agent.errors import ConfigError

VERSION = 1

State = Literal["done", "undone", "unknown", "backend", "waiting"]
"""`backend` is a change of which some is out of a session's reach, and `waiting` one that is not applied."""


class Change(NamedTuple):
    """What a task did to one file, or to a folder, whose path ends in a slash."""

    before: FileVersion | None
    after: FileVersion | None
    ignored: bool


def moved(changes: Mapping[bytes, Change]) -> dict[bytes, bytes]:
    """For each file that was only renamed or given other permissions, the path that it has afterwards."""
    files = {path: change for path, change in changes.items() if not path.endswith(b"/")}
    now = {change.after.identity: (path, change.after) for path, change in files.items() if change.after}
    earlier = ((path, change.before) for path, change in files.items() if change.before)
    found = ((path, entry, now.get(entry.identity)) for path, entry in earlier)
    return {path: twin[0] for path, entry, twin in found if twin and same_file(entry, twin[1])}


def lost(changes: Mapping[bytes, Change]) -> list[bytes]:
    """What was overwritten or deleted with no copy."""
    unread = [path for path, it in changes.items() if it.before and not it.before.is_read]
    kept = moved(changes) if unread else {}
    return [
        path for path in unread if path not in kept and _id(changes[path].before) != _id(changes[path].after)
    ]


def named(paths: Iterable[bytes], group: Callable[[bytes], bytes] = bytes) -> list[str]:
    """For people: each file by name, but a repository or a group of many by its folder."""
    groups: dict[bytes, list[bytes]] = {}
    for path in paths:
        groups.setdefault(group(path), []).append(path)
    whole = {top for top, files in groups.items() if len(files) > 10 or is_repository(top)}
    return sorted(
        {display(name) for top, files in groups.items() for name in ([top] if top in whole else files)}
    )


class ChangeLog:
    """The records of one store."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def new(self, root: Path, session_id: str, task_id: str) -> "Record":
        """It is on disk from its first entry."""
        record = Record(self, self.folder / key(root), key(session_id), key(task_id))
        record.ids = {"session": session_id, "task": task_id}
        return record

    def records(self, root: Path) -> list["Record"]:
        """Those of a workspace, the one whose state changed last first."""
        folder = self.folder / key(root)
        named = sorted(_names(folder), reverse=True)
        return [Record(self, folder, session, task, (order, state)) for order, state, session, task in named]

    def find(self, root: Path, task_id: str) -> "Record | None":
        wanted = key(task_id)
        return next((record for record in self.records(root) if record.task == wanted), None)

    def forget(self, session_id: str) -> None:
        index = self.folder / "sessions" / (session := key(session_id))
        with suppress(FileNotFoundError):
            for workspace in set(index.read_text().split()):
                for record in (self.folder / workspace).glob(f"*.{session}.*"):
                    shutil.rmtree(record)
            index.unlink()


class Record:
    def __init__(
        self, log: ChangeLog, workspace: Path, session: str, task: str, place: tuple[int, str] | None = None
    ) -> None:
        self._log, self._workspace, self._place = log, workspace, place
        self.session, self.task = session, task
        """The keys of their ids."""
        self.ids: dict[str, str] = {}
        self.behind = False
        """Whether the latest write failed, so that the record lacks a step."""
        self._busy = False

    @property
    def state(self) -> str | None:
        return self._place and self._place[1]

    @property
    def path(self) -> Path:
        assert self._place
        return self._workspace / f"{self._place[0]}.{self._place[1]}.{self.session}.{self.task}"

    def mark(self, state: State) -> None:
        old = self.path if self._place else None
        place = 1 + max((name[0] for name in _names(self._workspace)), default=0), state
        new = self._workspace / f"{place[0]}.{state}.{self.session}.{self.task}"
        if old:
            old.rename(new)
        else:
            for folder in (self._log.folder.parent, self._log.folder, self._log.folder / "sessions"):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            # The store may lie in a repository, and a record holds secret files.
            (self._log.folder / ".gitignore").write_text("*\n")
            _append(self._log.folder / "sessions" / self.session, f"{self._workspace.name}\n")
            (new / "objects").mkdir(parents=True)
            try:
                _append(new / "log", json.dumps({"version": VERSION, **self.ids}) + "\n")
            except OSError:
                shutil.rmtree(new)
                raise
        self._place = place

    def add(self, changes: Mapping[bytes, Change | None], source: Objects | None, *, busy: bool) -> None:
        """Add a step, with the content that it needs from `source`. None takes a path out."""
        if not changes and busy == self._busy:
            return
        self.behind = True
        if not self._place:
            self.mark("done")
        for path, change in changes.items():
            if source and change and change.before and not path.endswith(b"/"):
                # The later content tells a finished call's edit from that of one which was cut off.
                for entry in change[:2]:
                    if entry and entry.is_read:
                        self.objects(entry.oid).take(entry.oid, source)
        rows = [[os.fsdecode(path), change and _to_json(change)] for path, change in changes.items()]
        # It starts a line of its own, in case the write before was cut short.
        _append(self.path / "log", f"\n{json.dumps({'changes': rows, 'busy': busy})}\n")
        self._busy, self.behind = busy, False

    def close(self, changes: Changes, *, isolated: bool) -> None:
        """Note the task's end. One that changed nothing leaves no record."""
        if isolated:
            if changes.secret:
                self.mark("waiting")
                (self.path / "patch").write_bytes(changes.patch)
        elif not changes.known:
            self.mark("unknown")
        elif changes.restore:
            self.mark("backend")
            self.end()
        elif self._place and not self.behind:
            if changes.files or changes.ignored or self.read().changes:
                self.end()
            else:
                self.remove()

    def end(self) -> None:
        _append(self.path / "log", '\n{"ended": true, "busy": false}\n')

    def remove(self) -> None:
        if self._place:
            shutil.rmtree(self.path)
            self._place = None

    def read(self) -> "Content":
        changes: dict[bytes, Change] = {}
        busy = ended = False
        try:
            head, *lines = (self.path / "log").read_bytes().splitlines() or [b"{}"]
            ids = json.loads(head)
            if ids.get("version", VERSION) > VERSION:
                raise ConfigError(
                    f"{self.path} is from a newer version of code-agent-sdk; upgrade to undo it."
                )
            for step in _whole(lines):
                busy, ended = step.get("busy", busy), step.get("ended", ended)
                for name, row in step.get("changes", ()):
                    changes.pop(path := os.fsencode(name), None)
                    if row:
                        changes[path] = _from_json(row)
        except FileNotFoundError:  # its host was killed while it made the record
            ids = {}
        except (ValueError, TypeError, AttributeError) as error:
            raise ConfigError(f"The undo record {self.path} is damaged ({error}); move it away.") from error
        return Content(ids.get("session", ""), ids.get("task", ""), changes, busy, ended)

    def objects(self, oid: str | None = None) -> Objects:
        return Objects(self.path / "objects", algorithm_of(oid))

    def large(self, entry: FileVersion) -> Path:
        return self.path / "large" / key(entry.oid)

    def holds(self, entry: FileVersion) -> bool:
        return entry.oid in self.objects() if entry.is_read else os.path.lexists(self.large(entry))

    def take_versions(self, root: Path, files: Iterable[bytes]) -> Versions:
        """These files as they are now, with their folders. Their content is kept."""
        disk, versions = Disk(root), Versions()
        for path in files:
            status = disk.file(path)
            if status is None or status.st_size > sizes.MAX_FILE_BYTES:
                versions[path] = status and FileVersion.unread(pack(status))
            else:
                versions[path] = FileVersion(
                    mode_of(status), self.objects().add(disk.read(path, status)), pack(status)
                )
            for folder in parents(path):
                status = disk.lstat(folder) if disk.is_folder(folder) else None
                versions[folder + b"/"] = status and FileVersion(FOLDER, "", pack(status))
        return versions


class Content(NamedTuple):
    session_id: str
    task_id: str
    changes: dict[bytes, Change]
    busy: bool
    """Whether a call was under way when the log ended."""
    ended: bool
    """False if the task's host was killed."""


def key(name: str | Path) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:32]


def _id(entry: FileVersion | None) -> str | None:
    return entry and entry.oid


def _names(workspace: Path) -> Iterator[tuple[int, str, str, str]]:
    with suppress(FileNotFoundError, NotADirectoryError):
        for parts in (name.split(".") for name in os.listdir(workspace)):
            if len(parts) == 4 and parts[0].isdecimal():
                yield int(parts[0]), parts[1], parts[2], parts[3]


def _append(file: Path, text: str) -> None:
    with open(file, "a", encoding="ascii", opener=lambda name, flags: os.open(name, flags, 0o600)) as opened:
        opened.write(text)


def _whole(lines: Iterable[bytes]) -> Iterator[Any]:
    """A kill or a full disk can cut a line short. Its step never counted."""
    for line in filter(None, lines):
        with suppress(json.JSONDecodeError):
            yield json.loads(line)


def _to_json(change: Change) -> list[Any]:
    def entry(it: FileVersion | None) -> list[Any] | None:
        return it and [it.mode.decode(), it.oid, Status.unpack(it.status) if it.status else None]

    return [entry(change.before), entry(change.after), change.ignored]


def _from_json(row: list[Any]) -> Change:
    def entry(it: list[Any] | None) -> FileVersion | None:
        return FileVersion(it[0].encode(), it[1], Status(*it[2]).pack() if it[2] else b"") if it else None

    return Change(entry(row[0]), entry(row[1]), row[2])
