"""Tries a patch on copies of a workspace's files, and tells what it amounts to as calls of Write and Edit."""

import asyncio
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from code_agent import processes
from code_agent._features.teams.placing import placed
from code_agent._workspace.disk import SYMLINK, Disk, display
from code_agent._workspace.objects import algorithm_of, object_id
from code_agent._workspace.patch import FilePatch, sections
from code_agent._workspace.shortfall import require_whole
from code_agent._workspace.undo import apply
from code_agent.errors import ConflictError, TaskError
from code_agent.tools.builtin.declare import readable

Write = tuple[str, dict[str, Any]]
Shown = Callable[[Path, bytes], str]
"""A file's content as events, hooks and approvers may see it."""


@dataclass(frozen=True, slots=True)
class Trial:
    patch: bytes
    """It applies to the files as they were copied, and to no others."""
    paths: list[Path]
    merged: list[str]
    """The files that had other changes, which stay."""
    writes: list[Write]


async def try_patch(root: Path, patch: bytes, shown: Shown) -> Trial:
    """Raises ConflictError."""
    draft = Path(await asyncio.to_thread(tempfile.mkdtemp, dir=processes.temp_root()))
    try:
        before, patch, merged = await asyncio.to_thread(_stage, root, draft, patch)
        try:
            await apply(draft, patch)
        except TaskError:  # git names no file in a form to rely on, so each is tried alone
            if clashing := [path for path, part in merged.items() if not await _fits(draft, part)]:
                raise ConflictError("The same lines have changed.", files=clashing) from None
            raise
        writes = await asyncio.to_thread(list, _writes(root, Disk(draft), patch, before, shown))
        return Trial(patch, [root / os.fsdecode(path) for path in before], list(merged), writes)
    finally:
        await asyncio.shield(asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True))


async def _fits(draft: Path, patch: bytes) -> bool:
    try:
        await apply(draft, patch)
    except TaskError:
        return False
    return True


def _stage(root: Path, draft: Path, patch: bytes) -> tuple[dict[bytes, bytes], bytes, dict[str, bytes]]:
    """Copy the files that the patch names. Returns their content, the patch for them, and its merges."""
    require_whole(patch, "apply")
    disk, copies, parts = Disk(root), Disk(draft), list(sections(patch))
    before = {path: b"" for part in parts for path in (part.old_path, part.new_path) if path}
    for path in before:
        with suppress(FileNotFoundError):
            if disk.file(path):
                os.makedirs(os.path.dirname(copies.root + path), exist_ok=True)
                shutil.copy(disk.root + path, copies.root + path, follow_symlinks=False)
                before[path] = _content(copies, path)
    pieces, merged, unplaced = [], {}, []
    for part in parts:
        pieces.append(bytes(part.whole))
        if part.old_path and part.old_oid and _edits_lines(part):
            now = object_id(algorithm_of(part.old_oid), before[part.old_path])
            if now != part.old_oid:
                result = _result(root, part)
                moved = None if result is None else placed(pieces[-1], result, before[part.old_path])
                if moved is None:
                    unplaced.append(display(part.old_path))
                    continue
                # `apply` insists on the version that this line names. Zeros say that the result is not known.
                old = f"\nindex {part.old_oid}..{part.new_oid}".encode()
                new = f"\nindex {now}..{'0' * len(now)}".encode()
                pieces[-1] = merged[display(part.old_path)] = moved.replace(old, new, 1)
    if unplaced:
        raise ConflictError("The same lines have changed, or cannot be told from others.", files=unplaced)
    return before, b"".join(pieces), merged


def _result(root: Path, part: FilePatch) -> bytes | None:
    """The file as the patch's author left it, if a private copy still has it. Its id vouches for it."""
    temporary = processes.temp_root()
    origin = re.sub(rf"^({re.escape(str(temporary))}/copy-\w+)+", "", str(root))
    for copy in temporary.glob("copy-*"):
        for folder in {str(root), origin}:
            with suppress(OSError):
                content = _content(Disk(Path(f"{copy}{folder}")), part.new_path or b"")
                if object_id(algorithm_of(part.new_oid), content) == part.new_oid:
                    return content
    return None


def _edits_lines(part: FilePatch) -> bool:
    return bool(part.new_path) and part.old_mode != SYMLINK and bytes(part.body[:4]) == b"--- "


def _writes(
    root: Path, draft: Disk, patch: bytes, before: dict[bytes, bytes], shown: Shown
) -> Iterator[Write]:
    for part in sections(patch):
        old, new = part.old_path, part.new_path
        if old:
            text = shown(file := root / os.fsdecode(old), before[old])
            edit = {"old_string": text, "new_string": "", "delete": True}
            if new == old:
                edit = _narrowed(text, shown(file, _content(draft, old)))
            yield "Edit", {"file_path": readable(str(file)), **edit}
        if new and new != old:
            text = shown(file := root / os.fsdecode(new), _content(draft, new))
            yield "Write", {"file_path": readable(str(file)), "content": text}


def _narrowed(old: str, new: str) -> dict[str, Any]:
    """From the first changed line to the last, with enough around them to be found once."""
    before, after = old.splitlines(keepends=True), new.splitlines(keepends=True)
    head = _shared(before, after)
    tail = _shared(before[head:][::-1], after[head:][::-1])
    margin = 3
    while True:
        start, rest = max(head - margin, 0), max(tail - margin, 0)
        part = "".join(before[start : len(before) - rest])
        if not (start or rest) or old.find(part) == old.rfind(part):
            return {"old_string": part, "new_string": "".join(after[start : len(after) - rest])}
        margin *= 4


def _shared(ours: list[str], theirs: list[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, ours, theirs)))


def _content(disk: Disk, path: bytes) -> bytes:
    status = disk.file(path)
    return disk.read(path, status) if status else b""
