"""Delete, Move and Copy. They act on a link itself, never on what it points to."""

import errno
import os
import stat
from pathlib import Path
from typing import Annotated

from code_agent.tools.builtin.declare import Declared, Refusal
from code_agent.tools.builtin.disk import CHANGING, draft_for, open_file
from code_agent.tools.tool import ToolContext

_Source = Annotated[str, "The path of the file or link."]
_Destination = Annotated[str, "The whole new path, file name included. Missing folders are made."]
_Overwrite = Annotated[bool, "Replace the destination if it exists."]


def file_or_link(path: Path) -> Path:
    mode = path.lstat().st_mode
    if stat.S_ISDIR(mode):
        raise Refusal(f"{path} is a folder; name a file, or use Bash for folders.")
    if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
        raise Refusal(f"{path} is a pipe, socket or device; only files and links can be used.")
    return path


def ends(workspace: Path, file_path: str, destination: str, overwrite: bool = False) -> tuple[Path, Path]:
    """Where a move or a copy starts and lands, if it can be done."""
    source, target = file_or_link(workspace / file_path), workspace / destination
    if destination.endswith("/"):
        raise Refusal(f"{destination} names a folder; add the file's name.")
    if os.path.lexists(target):
        existing = file_or_link(target).lstat()
        # Replacing a file with a link to it would destroy the only copy.
        if os.path.samestat(source.lstat(), existing) or (
            source.exists() and os.path.samestat(source.stat(), existing)
        ):
            raise Refusal(f"{source} and {target} are the same file.")
        if not overwrite:
            raise Refusal(f"{target} exists; choose another destination, or set overwrite.")
        if not target.is_symlink() and not os.access(target, os.W_OK):
            raise Refusal(f"{target} is read-only; it was not changed.")
    return source, target


def delete(context: ToolContext, file_path: _Source) -> str:
    """Delete a file, or a symbolic link but not what it points to."""
    with CHANGING:
        path = file_or_link(context.workspace / file_path)
        path.unlink()
    return f"Deleted {path}."


def move(
    context: ToolContext, file_path: _Source, destination: _Destination, overwrite: _Overwrite = False
) -> str:
    """Move or rename a file or a symbolic link."""
    with CHANGING:
        source, target = ends(context.workspace, file_path, destination, overwrite)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            source.replace(target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
        else:
            return f"Moved {source} to {target}."
    copy(context, file_path, destination, overwrite)
    source.unlink()
    return f"Moved {source} to {target}."


def copy(
    context: ToolContext, file_path: _Source, destination: _Destination, overwrite: _Overwrite = False
) -> str:
    """Copy a file, or a symbolic link as a link."""
    source, target = ends(context.workspace, file_path, destination, overwrite)
    with draft_for(target) as draft:
        if source.is_symlink():
            draft.symlink_to(os.readlink(source))
        else:
            with open_file(source) as original:
                mode = os.fstat(original.fileno()).st_mode & 0o777
                with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                    os.fchmod(file.fileno(), mode)
                    while chunk := original.read(2**20):
                        if context.cancelled.is_set():
                            raise Refusal("The task ended, so nothing was copied.")
                        file.write(chunk)
        with CHANGING:  # only now, so that a long copy holds up no other edit
            ends(context.workspace, file_path, destination, overwrite)
            draft.replace(target)
    return f"Copied {source} to {target}."


DECLARED = {
    "Delete": Declared("Delete", delete),
    "Move": Declared("Move", move),
    "Copy": Declared("Copy", copy),
}
Delete, Move, Copy = (each.tool for each in DECLARED.values())
