"""Moves a finished task's change in and out of the user's folder, by its record or else by its patch."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from code_agent._workspace import undo
from code_agent._workspace.disk import parents
from code_agent._workspace.objects import same_content
from code_agent._workspace.record import Change, ChangeLog, Record, named
from code_agent._workspace.rewind import Verb, rewind
from code_agent.errors import CodeAgentError, ConfigError, TaskError

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Stored:
    """What a result or a session knows of a task's change."""

    session_id: str
    task_id: str
    patch: bytes = field(default=b"", repr=False)
    lacks: Sequence[str] = ()
    """What undo or apply needs, and only the record has."""
    known: bool = True


async def apply(log: ChangeLog | None, root: Path, change: Stored) -> list[str]:
    record = await _in_thread(log.find, root, change.task_id) if log else None
    return await _by_patch(log, record, root, change, "apply")


async def take_back(log: ChangeLog | None, root: Path, change: Stored) -> list[str]:
    record = await _in_thread(log.find, root, change.task_id) if log else None
    if record and change.known and record.state != "waiting":
        if record.state == "undone":
            raise CodeAgentError("This change is not applied, so there is nothing to undo.")
        # A record that its task could not finish, as on a full disk, knows less than a whole patch does.
        if not change.patch or change.lacks or (await _in_thread(record.read)).ended:
            return await replay(root, record, "undo")
    return await _by_patch(log, record, root, change, "undo")


async def replay(root: Path, record: Record, verb: Verb) -> list[str]:
    """Undo or redo a recorded change, and give its paths."""
    return await _in_thread(_replay, root, record, verb)


def _replay(root: Path, record: Record, verb: Verb) -> list[str]:
    content = record.read()
    if record.state == "unknown" or (content.busy and not content.changes):
        raise _unknown(content.session_id)
    outcome = rewind(root, record, content, verb)
    record.mark("undone" if verb == "undo" else "done")
    folders = {path for path in content.changes if path.endswith(b"/")}
    shown = {path for path in outcome.paths if not content.changes[path].ignored}
    folders -= {folder + b"/" for path in shown for folder in parents(path)}

    def group(path: bytes) -> bytes:
        return [path, *(folder for each in parents(path) if (folder := each + b"/") in folders)][-1]

    log = logging.getLogger("code_agent")
    if outcome.left:
        log.warning(
            "These stay as they are, since they changed after the task, have no earlier copy, or may be the "
            "only copy of something: %s",
            _some(named(outcome.left, group)),
        )
    if content.busy and verb == "undo":
        log.warning("The task was cut off in a call. What that call had changed is unknown, and stays.")
    return named(outcome.paths, group)


async def _by_patch(
    log: ChangeLog | None, record: Record | None, root: Path, change: Stored, verb: undo.Verb
) -> list[str]:
    """It makes a record, so that the next undo or redo finds this change in its place."""
    if not change.known:
        raise _unknown(change.session_id)
    patch = change.patch
    if change.lacks:
        if not (record and (record.path / "patch").exists()):
            raise ConfigError(
                f"Cannot {verb} this change: its patch leaves out {_some(change.lacks)}, and what was kept "
                "apart for that is not on this machine any more. Nothing was changed."
            )
        patch = await _in_thread((record.path / "patch").read_bytes)
    move: Callable[[Path, bytes], Awaitable[None]] = undo.apply if verb == "apply" else undo.undo
    paths = await _in_thread(undo.checked_names, patch, verb)
    if not (log and paths):
        await move(root, patch)
        return named(paths)
    kept = record or log.new(root, change.session_id, change.task_id)
    try:
        if not record:
            await _in_thread(kept.mark, "waiting")
        first = await _in_thread(kept.take_versions, root, paths)
        await move(root, patch)
    except BaseException:
        if not record:
            await _in_thread(kept.remove)
        raise

    def note() -> None:
        second = kept.take_versions(root, paths)
        before, after = (first, second) if verb == "apply" else (second, first)
        changes: dict[bytes, Change | None] = dict.fromkeys(kept.read().changes)
        for path in (path for path in before if not same_content(before[path], after[path])):
            changes[path] = Change(before[path], after[path], ignored=path.endswith(b"/"))
        kept.add(changes, None, busy=False)
        kept.end()
        kept.mark("done" if verb == "apply" else "undone")

    try:
        await _in_thread(note)
    except TaskError as error:  # the files have moved, so this is no failure
        logging.getLogger("code_agent").warning("The undo record does not show this: %s", error)
    return named(paths)


async def _in_thread(work: Callable[..., T], *arguments: object) -> T:
    try:
        return await asyncio.to_thread(work, *arguments)
    except OSError as error:
        raise TaskError("internal", f"Cannot move the change: {error}") from error


def _unknown(session_id: str) -> CodeAgentError:
    return CodeAgentError(
        f"Nothing was done: what a task of the session {session_id!r} changed is unknown, since it was "
        "cut off or its files could not be looked at. Check the folder by hand. To undo an earlier task, "
        "name its session, or delete this one."
    )


def _some(paths: Iterable[str]) -> str:
    first, rest = (found := list(paths))[:10], len(found) - 10
    return ", ".join(map(repr, first)) + (f" and {rest} more" if rest > 0 else "")
