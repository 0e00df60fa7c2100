"""A change too large for its patch: the patch names the files that it lacks, and is never used in part."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from code_agent._workspace import sizes
from code_agent._workspace.disk import Disk, listed
from code_agent._workspace.mirror import Mirror
from code_agent._workspace.patch import left_out
from code_agent.errors import ConfigError, TaskError


def shortfall(patch: bytes, mirror: Mirror | None, *, clone: bool = False) -> TaskError | None:
    """What to tell the caller. It blocks, to save those files from a copy that is about to be deleted."""
    if not (paths := left_out(patch)):
        return None
    if clone:
        return TaskError(
            "limit",
            f"These changes are too large for a patch: {listed(paths)}. They go with the worker's clone; "
            "`git apply --exclude=PATH` takes the rest.",
        )
    where = f"Their new versions are in {_save(mirror, paths)}" if mirror else "The workspace has every edit"
    return TaskError(
        "limit",
        f"The change is too large for a patch, which holds files of up to {sizes.MAX_FILE_BYTES >> 20} MB "
        f"and {sizes.MAX_PATCH_BYTES >> 20} MB in all, so it lacks the content of {listed(paths)}. {where}. "
        f"{_by_hand('apply') + ' ' if mirror else ''}Next time, list such files in a .gitignore.",
    )


def require_whole(patch: bytes, verb: str) -> None:
    """Or undoing `gzip big.csv` would delete the only copy of the data."""
    if paths := left_out(patch):
        raise ConfigError(
            f"Cannot {verb} this patch: it lacks the content of {listed(paths)}, which was too large. "
            f"Nothing was changed. {_by_hand(verb)}"
        )


def _by_hand(verb: str) -> str:
    command = f"git apply{' -R' * (verb == 'undo')} --exclude=PATH"
    return f"To {verb} only the other files, give the patch to `{command}`."


def _save(mirror: Mirror, paths: Sequence[bytes]) -> str:
    folder, disk = tempfile.mkdtemp(prefix="code-agent-kept-"), Disk(mirror.workspace)
    for path in filter(disk.file, paths):
        source, target = os.fsdecode(disk.root + path), Path(folder, os.fsdecode(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target, follow_symlinks=False)
        except OSError:  # not every file system has hard links
            shutil.copy2(source, target, follow_symlinks=False)
    return folder
