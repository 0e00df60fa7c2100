"""Brings a worktree's patch into a task's workspace, file by file through the task's gate."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from code_agent import processes
from code_agent.errors import ConflictError
from code_agent.host import TaskHost
from code_agent.permissions.calls import WRITERS, Call
from code_agent.tools.builtin.declare import MAX_TEXT, Refusal, readable
from code_agent.tools.tool import Tool
from code_agent.workspace.changes import Changes
from code_agent.workspace.disk import Disk
from code_agent.workspace.mirror import Mirror
from code_agent.workspace.patch import sections
from code_agent.workspace.undo import apply

if TYPE_CHECKING:
    from code_agent.run import Run

_NAMED = 50


def summary(changes: Changes) -> str:
    more = f" and {len(changes.files) - _NAMED} more" if len(changes.files) > _NAMED else ""
    return ", ".join(f"{file.path} ({file.change})" for file in changes.files[:_NAMED]) + more


async def so_far(run: "Run", mirror: Mirror | None) -> Changes:
    """The change of a task that is in a copy, as the origin would take it."""
    if not (run.reporter and mirror):
        return Changes()
    changes = await run.reporter.so_far()
    return await asyncio.to_thread(mirror.homeward, changes, run.plan.policy.unreadable)


async def deliver(run: "Run", changes: Changes, call_id: str, note: Callable[[], Awaitable[object]]) -> str:
    """All of the patch, or a Refusal and none. `note` is called once it is in, even if this is cancelled."""
    root = run.plan.policy.folders[0]
    tools: dict[str, Tool] = {tool.name: tool for tool in run.setups.tools.values() if tool.name in WRITERS}
    host, passed = TaskHost(run, tools, call_id), list[str]()

    async def move() -> None:
        await apply(root, changes.patch)
        await note()

    try:
        for number, (name, arguments) in enumerate(await _as_calls(root, changes.patch), 1):
            decision = await host.decide(call := Call(f"{call_id}-{number}", name, arguments, "apply_patch"))
            if not decision.allowed:
                raise Refusal(f"Nothing was applied, because of {arguments['file_path']}. {decision.reason}")
            passed.append(call.id)
            if decision.changed:
                raise Refusal(f"Nothing was applied: a callback changed {arguments['file_path']}'s edit.")
        moving = asyncio.create_task(move())
        try:
            await asyncio.shield(moving)
        finally:
            await asyncio.wait([moving])  # files that moved after the task's last diff would not be in it
        remarks = [await host.finish(each, "Applied.") for each in passed]
    except (ConflictError, Refusal) as error:
        for each in passed:
            await host.finish(each, "Nothing was applied.", is_error=True)
        if isinstance(error, Refusal):
            raise Refusal(f"{error} The work is kept.") from None
        raise Refusal(
            f"Conflict: {', '.join(error.files[:_NAMED])} changed in the workspace since this work began, so "
            "nothing was applied. The work is kept. Make its edits yourself, or put those files back and "
            f"try again. Its diff:\n{changes.diff[:MAX_TEXT]}"
        ) from None
    finally:
        host.close()
    return "\n".join(filter(None, [f"Applied: {summary(changes)}.", *remarks]))


async def _as_calls(root: Path, patch: bytes) -> list[tuple[str, dict[str, Any]]]:
    """The writes that the patch amounts to. It is tried on copies, so nobody is asked about a conflict."""
    draft = Path(await asyncio.to_thread(tempfile.mkdtemp, dir=processes.temp_root()))
    try:
        before = await asyncio.to_thread(_stage, root, draft, patch)
        await apply(draft, patch)
        return await asyncio.to_thread(list, _calls(root, draft, patch, before))
    finally:
        await asyncio.shield(asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True))


def _stage(root: Path, draft: Path, patch: bytes) -> dict[bytes, str]:
    """Copy the files that the patch names. Returns their text."""
    disk, copies, texts = Disk(root), Disk(draft), {}
    for path in filter(None, {path for part in sections(patch) for path in (part.old_path, part.new_path)}):
        with suppress(FileNotFoundError):
            if disk.file(path):
                os.makedirs(os.path.dirname(copies.root + path), exist_ok=True)
                shutil.copy(disk.root + path, copies.root + path, follow_symlinks=False)
                texts[path] = _text(copies, path)
    return texts


def _calls(
    root: Path, draft: Path, patch: bytes, before: dict[bytes, str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    for part in sections(patch):
        old, new = part.old_path, part.new_path
        if old:
            edit = {"file_path": _named(root, old), "old_string": before[old], "new_string": ""}
            yield "Edit", edit | ({"new_string": _text(Disk(draft), old)} if new == old else {"delete": True})
        if new and new != old:
            yield "Write", {"file_path": _named(root, new), "content": _text(Disk(draft), new)}


def _named(root: Path, path: bytes) -> str:
    return readable(str(root / os.fsdecode(path)))


def _text(disk: Disk, path: bytes) -> str:
    status = disk.file(path)
    return disk.read(path, status).decode(errors="replace") if status else ""
