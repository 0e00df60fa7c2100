"""Takes a patch back out of a folder, or puts one in: all of it, or none. The caller holds its lock."""

import asyncio
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from code_agent import processes
from code_agent._workspace.disk import SYMLINK, Disk, display, listed, mode_of, parents
from code_agent._workspace.git import Git, Processes
from code_agent._workspace.objects import algorithm_of, object_id
from code_agent._workspace.patch import FilePatch, check, sections
from code_agent._workspace.shortfall import require_whole
from code_agent._workspace.swap import prune, swap
from code_agent.errors import ConfigError, ConflictError, TaskError

Verb = Literal["undo", "apply"]


async def undo(root: Path, patch: bytes) -> None:
    """Raises `ConflictError`, and changes nothing, if a file is no longer as the patch left it."""
    await _in_thread(root, patch, "undo")


async def apply(root: Path, patch: bytes) -> None:
    """Raises `ConflictError`, and changes nothing, if a file is no longer as the patch found it."""
    await _in_thread(root, patch, "apply")


async def _in_thread(root: Path, patch: bytes, verb: Verb) -> None:
    if patch:
        try:
            await asyncio.to_thread(_rewind, root, patch, verb)
        except OSError as error:
            raise TaskError("internal", f"Cannot {verb} the change in {root}: {error}") from error


def checked_names(patch: bytes, verb: Verb) -> list[bytes]:
    """The files that a patch names. Raises ConfigError if it cannot be used."""
    parts = _checked(patch, verb) if patch else ()
    return [*{path: None for part in parts for path in (part.old_path, part.new_path) if path}]


def _checked(patch: bytes, verb: Verb) -> list[FilePatch]:
    try:
        parts = list(sections(patch))
        require_whole(patch, verb)
        for part in parts:
            check(part)
    except ValueError as error:
        raise ConfigError(f"Cannot {verb} this patch: {error}. Pass a result's `patch` as it is.") from error
    for path in (path for part in parts for path in (part.old_path, part.new_path) if path):
        if {b"", b".", b"..", b".git"} & set(path.lower().split(b"/")):
            raise ConfigError(f"Cannot {verb} this patch: {display(path)} is not a file of the workspace.")
    return parts


def _rewind(root: Path, patch: bytes, verb: Verb) -> None:
    """Take the files from each section's new side to its old one. To apply, the sides are swapped first."""
    parts = [part if verb == "undo" else _swapped(part) for part in _checked(patch, verb)]
    current = {part.new_path for part in parts if part.new_path}
    restored = {part.old_path for part in parts if part.old_path}
    root = root.resolve()
    algorithm = algorithm_of(next((part.new_oid for part in parts if part.new_oid), None))
    _check(Disk(root), parts, algorithm, current, restored, verb)

    # `git apply` can fail halfway, so it works on copies, where a crash leaves nothing behind.
    with tempfile.TemporaryDirectory(dir=processes.temp_root()) as private:
        (draft := Path(private, "draft")).mkdir()
        disk, drafts = Disk(root), Disk(draft)
        for path in {part.new_path for part in parts if part.old_path and part.new_path}:
            os.makedirs(os.path.dirname(drafts.root + path), exist_ok=True)
            shutil.copy(disk.root + path, drafts.root + path, follow_symlinks=False)
        git = Git(Processes(), Path(private, "git"), top=draft, cwd=draft, algorithm=algorithm)
        _draft(git, parts, verb)

        def prepare(drafts: Disk) -> None:
            _check(Disk(root), parts, algorithm, current, restored, verb)
            for part in parts:
                if part.old_path and part.new_path:
                    _keep_permissions(disk.root + part.new_path, drafts.root + part.old_path)

        swap(root, draft, verb, current, restored, prepare)
        prune(Disk(root), current)


def _draft(git: Git, parts: Sequence[FilePatch], verb: Verb) -> None:
    """Rewind the copies, and see that each is then as its section says."""
    if not (rewound := [part for part in parts if part.old_path]):  # An added file has only to be removed.
        return
    try:
        direction = ["--reverse"] if verb == "undo" else []
        git.run("apply", *direction, "--whitespace=nowarn", stdin=b"".join(bytes(p.whole) for p in rewound))
    except TaskError as error:
        raise TaskError(
            error.code, f"Cannot {verb} this patch, so nothing was changed: {error.message}"
        ) from None
    drafts = Disk(git.cwd)
    for part in map(_swapped, rewound):
        assert part.new_path
        # An id of zeros stands for the result of a merge, which is not known beforehand.
        known = part if (part.new_oid or "").strip("0") else replace(part, new_oid=None)
        if _was_edited(drafts, known, git.algorithm):
            raise ConfigError(f"Cannot {verb} this patch: its part for {display(part.new_path)} is damaged.")


def _swapped(part: FilePatch) -> FilePatch:
    return replace(
        part,
        old_path=part.new_path,
        new_path=part.old_path,
        old_mode=part.new_mode,
        new_mode=part.old_mode,
        old_oid=part.new_oid,
        new_oid=part.old_oid,
    )


def _check(
    disk: Disk,
    parts: Sequence[FilePatch],
    algorithm: str,
    current: set[bytes],
    restored: set[bytes],
    verb: Verb,
) -> None:
    conflicts = {part.new_path for part in parts if part.new_path and _was_edited(disk, part, algorithm)}
    conflicts.update(path for path in restored - current if is_taken(disk, path, current))
    if conflicts:
        raise conflict(conflicts, "undone" if verb == "undo" else "applied")


def conflict(paths: Collection[bytes], done: str) -> ConflictError:
    message = f"Nothing was {done}, because of later changes to {listed(sorted(paths))}. Revert those first."
    return ConflictError(message, files=[*map(display, sorted(paths))])


def _was_edited(disk: Disk, part: FilePatch, algorithm: str) -> bool:
    assert part.new_path
    status = disk.file(part.new_path)
    if status is None or part.new_mode not in (None, mode_of(status)):
        return True
    return bool(part.new_oid) and object_id(algorithm, disk.read(part.new_path, status)) != part.new_oid


def is_taken(disk: Disk, path: bytes, leaving: Collection[bytes]) -> bool:
    """Whether anything that stays is in the way of a file at `path`."""
    blockers = [name for name in (path, *parents(path)) if disk.lstat(name) and not disk.is_folder(name)]
    return any(name not in leaving for name in blockers) or (
        disk.is_folder(path)
        and any(is_taken(disk, path + b"/" + name, leaving) for name in os.listdir(disk.root + path))
    )


def _keep_permissions(current: bytes, draft: bytes) -> None:
    """A patch knows only the executable bit; without this, a private file would come back readable to all."""
    now, then = os.lstat(current), os.lstat(draft)
    with suppress(PermissionError):
        os.lchown(draft, now.st_uid, now.st_gid)
    if mode_of(then) != SYMLINK:
        mode = stat.S_IMODE(now.st_mode)
        if mode_of(now) != mode_of(then):
            mode = mode | (mode & 0o444) >> 2 if then.st_mode & stat.S_IXUSR else mode & ~0o111
        os.chmod(draft, mode)
