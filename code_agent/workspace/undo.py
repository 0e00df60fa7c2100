"""Takes a patch back out of a folder, or puts one in: all of it, or none."""

import asyncio
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from code_agent import processes
from code_agent.errors import ConfigError, ConflictError, TaskError
from code_agent.workspace.disk import SYMLINK, Disk, display, mode_of, parents
from code_agent.workspace.git import Git, Processes
from code_agent.workspace.objects import object_id
from code_agent.workspace.patch import Section, sections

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
            await asyncio.to_thread(_rewind_alone, root, patch, verb)
        except OSError as error:
            raise TaskError("internal", f"Cannot {verb} the change in {root}: {error}") from error


def _rewind_alone(root: Path, patch: bytes, verb: Verb) -> None:
    """Or two processes could both find no conflict, and one overwrite the other. This leaves no lock file."""
    with ExitStack() as held:
        with suppress(OSError):  # NFS cannot lock a folder, and one that is gone is a conflict
            held.callback(os.close, folder := os.open(root, os.O_RDONLY | os.O_DIRECTORY))
            fcntl.flock(folder, fcntl.LOCK_EX)
            held.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # a forked child would hold it on
        _rewind(root, patch, verb)


def _rewind(root: Path, patch: bytes, verb: Verb) -> None:
    """Take the files from each section's new side to its old one. To apply, the sides are swapped first."""
    try:
        parts = [part if verb == "undo" else _swapped(part) for part in sections(patch)]
    except ValueError as error:
        raise ConfigError(f"Cannot {verb} this patch: {error}. Pass a result's `patch` as it is.") from error
    current = {part.new_path for part in parts if part.new_path}
    restored = {part.old_path for part in parts if part.old_path}
    for path in current | restored:
        if {b"", b".", b"..", b".git"} & set(path.lower().split(b"/")):
            raise ConfigError(f"Cannot {verb} this patch: {display(path)} is not a file of the workspace.")
    root = root.resolve()
    algorithm = "sha256" if any(len(part.new_oid or "") == 64 for part in parts) else "sha1"
    _check(Disk(root), parts, algorithm, current, restored, verb)

    # `git apply` can fail halfway, so it works on copies, where a crash leaves nothing behind.
    with tempfile.TemporaryDirectory(dir=processes.temp_root()) as private:
        (draft := Path(private, "draft")).mkdir()
        disk, drafts = Disk(root), Disk(draft)
        reversible = [part for part in parts if part.old_path]  # An added file has only to be removed.
        for path in {part.new_path for part in reversible if part.new_path}:
            os.makedirs(os.path.dirname(drafts.root + path), exist_ok=True)
            shutil.copy(disk.root + path, drafts.root + path, follow_symlinks=False)
        if reversible:
            git = Git(Processes(), Path(private, "git"), top=draft, cwd=draft, algorithm=algorithm)
            direction = ["--reverse"] if verb == "undo" else []
            git.run("apply", *direction, "--whitespace=nowarn", stdin=b"".join(p.whole for p in reversible))
        # Inside `root`, a rename can place them.
        scratch = Path(tempfile.mkdtemp(prefix=f".code-agent-{verb}-", dir=root))
        drafts, backup = Disk(scratch / "draft"), scratch / "backup"
        try:
            shutil.move(draft, scratch)
            backup.mkdir()
            _check(Disk(root), parts, algorithm, current, restored, verb)
            for part in parts:
                if part.old_path and part.new_path:
                    _keep_permissions(disk.root + part.new_path, drafts.root + part.old_path)
            _swap(disk.root, drafts.root, os.fsencode(backup), current, restored)
            shutil.rmtree(backup)
            _prune(Disk(root), current)
        finally:
            # If even putting files back failed, the backup holds their only copies.
            if not (backup.exists() and any(backup.iterdir())):
                shutil.rmtree(scratch)


def _swapped(part: Section) -> Section:
    return replace(
        part, old_path=part.new_path, new_path=part.old_path, new_mode=part.old_mode, new_oid=part.old_oid
    )


def _check(
    disk: Disk,
    parts: Sequence[Section],
    algorithm: str,
    current: set[bytes],
    restored: set[bytes],
    verb: Verb,
) -> None:
    conflicts = {part.new_path for part in parts if part.new_path and _was_edited(disk, part, algorithm)}
    conflicts.update(path for path in restored - current if _is_taken(disk, path, current))
    if conflicts:
        files = [display(path) for path in sorted(conflicts)]
        names = ", ".join(files[:10]) + (f" and {len(files) - 10} more" if len(files) > 10 else "")
        done = "undone" if verb == "undo" else "applied"
        message = f"Nothing was {done}, because of later changes to {names}. Revert those first."
        raise ConflictError(message, files=files)


def _was_edited(disk: Disk, part: Section, algorithm: str) -> bool:
    assert part.new_path
    status = disk.file(part.new_path)
    if status is None or part.new_mode not in (None, mode_of(status)):
        return True
    return bool(part.new_oid) and object_id(algorithm, disk.read(part.new_path, status)) != part.new_oid


def _is_taken(disk: Disk, path: bytes, leaving: Collection[bytes]) -> bool:
    """Whether anything that stays is in the way of a file at `path`."""
    blockers = [name for name in (path, *parents(path)) if disk.lstat(name) and not disk.is_folder(name)]
    return any(name not in leaving for name in blockers) or (
        disk.is_folder(path)
        and any(_is_taken(disk, path + b"/" + name, leaving) for name in os.listdir(disk.root + path))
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


def _swap(root: bytes, draft: bytes, backup: bytes, current: set[bytes], restored: Iterable[bytes]) -> None:
    with ExitStack() as rollback:

        def move(source: bytes, target: bytes) -> None:
            shutil.move(os.fsdecode(source), os.fsdecode(target))
            rollback.callback(shutil.move, os.fsdecode(target), os.fsdecode(source))

        for number, path in enumerate(sorted(current)):
            move(root + path, b"%s/%d" % (backup, number))
        for number, path in enumerate(sorted(restored), len(current)):
            for folder in reversed(list(parents(path))):
                if not os.path.lexists(root + folder):
                    os.mkdir(root + folder)
                    rollback.callback(os.rmdir, root + folder)
            if os.path.lexists(root + path):  # A folder that by now holds no file.
                move(root + path, b"%s/%d" % (backup, number))
            move(draft + path, root + path)
        rollback.pop_all()


def _prune(disk: Disk, paths: Iterable[bytes]) -> None:
    """Remove the folders that the undo left empty, as git does."""
    for folder in sorted({folder for path in paths for folder in parents(path)}, reverse=True):
        with suppress(OSError):
            if disk.is_folder(folder):
                os.rmdir(disk.root + folder)
