"""Delete, Move and Copy. They act on a link itself, never on what it points to."""

import errno
import os
from pathlib import Path
from typing import Annotated

from code_agent.backends.folder import draft_for
from code_agent.backends.protocol import FileInfo
from code_agent.tools.builtin.declare import Declared, Refusal, disk_of
from code_agent.tools.builtin.disk import ToolFiles
from code_agent.tools.builtin.seen import Seen
from code_agent.tools.tool import ToolContext

_Source = Annotated[str, "The path of the file or link."]
_Destination = Annotated[str, "The whole new path, file name included. Missing folders are made."]
_Overwrite = Annotated[bool, "Replace the destination if it exists."]


def file_or_link(disk: ToolFiles, path: Path) -> FileInfo:
    if (info := disk.stat(path)) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if info.kind == "folder":
        raise Refusal(f"{path} is a folder; name a file, or use Bash for folders.")
    if info.kind == "special":
        raise Refusal(f"{path} is a pipe, socket or device; only files and links can be used.")
    return info


def own_content(disk: ToolFiles, path: Path) -> bytes:
    """As git has it: a link holds the path that it points to."""
    info = file_or_link(disk, path)
    return os.fsencode(info.target) if info.kind == "link" else disk.load(path)


def ends(disk: ToolFiles, file_path: str, destination: str, overwrite: bool = False) -> tuple[Path, Path]:
    """Where a move or a copy starts and lands, if it can be done."""
    source, target = disk.workspace / file_path, disk.workspace / destination
    info = file_or_link(disk, source)
    if destination.endswith("/"):
        raise Refusal(f"{destination} names a folder; add the file's name.")
    # There it would point to a file that no rule has judged.
    if info.kind == "link" and not disk.on_host(source, target):
        raise Refusal(f"{source} is a symbolic link, which is not copied or moved in a backend.")
    if disk.stat(target):
        existing = file_or_link(disk, target)
        if source == target or (disk.on_host(source, target) and _is_same(source, target)):
            raise Refusal(f"{source} and {target} are the same file.")
        if not overwrite:
            raise Refusal(f"{target} exists; choose another destination, or set overwrite.")
        if disk.on_host(target) and existing.kind != "link" and not os.access(target, os.W_OK):
            raise Refusal(f"{target} is read-only; it was not changed.")
    return source, target


def _is_same(source: Path, target: Path) -> bool:
    existing = target.lstat()
    # Replacing a file with a link to it would destroy the only copy.
    return os.path.samestat(source.lstat(), existing) or (
        source.exists() and os.path.samestat(source.stat(), existing)
    )


def delete(context: ToolContext, file_path: _Source) -> str:
    """Delete a file, or a symbolic link but not what it points to."""
    disk = disk_of(context)
    with disk.changing:
        file_or_link(disk, path := disk.workspace / file_path)
        disk.backend.delete(str(path))
    return f"Deleted {path}."


def move(
    context: ToolContext, file_path: _Source, destination: _Destination, overwrite: _Overwrite = False
) -> str:
    """Move or rename a file or a symbolic link."""
    disk = disk_of(context)
    with disk.changing:
        source, target = ends(disk, file_path, destination, overwrite)
        Seen(context, target).check()
        renamed = disk.backend.rename(str(source), str(target))
    if not renamed:
        copy(context, file_path, destination, overwrite)
        disk.backend.delete(str(source))
    return f"Moved {source} to {target}."


def copy(
    context: ToolContext, file_path: _Source, destination: _Destination, overwrite: _Overwrite = False
) -> str:
    """Copy a file, or a symbolic link as a link."""
    disk = disk_of(context)
    source, target = disk.workspace / file_path, disk.workspace / destination
    if disk.on_host(source, target):
        ends(disk, file_path, destination, overwrite)
        with draft_for(str(target)) as draft:
            _fill(Path(draft), source, context)
            with disk.changing:  # only now, so that a long copy holds up no other edit
                ends(disk, file_path, destination, overwrite)
                Seen(context, target).check()
                os.replace(draft, target)
    else:
        with disk.changing:
            ends(disk, file_path, destination, overwrite)
            Seen(context, target).check()
            disk.backend.write(str(target), disk.load(source), file_or_link(disk, source).kind)
    return f"Copied {source} to {target}."


def _fill(draft: Path, source: Path, context: ToolContext) -> None:
    """On the host's disk a file of any size is copied, with its whole mode."""
    if source.is_symlink():
        draft.symlink_to(os.readlink(source))
        return
    with disk_of(context).open(source) as original:
        mode = os.fstat(original.fileno()).st_mode & 0o777
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            os.fchmod(file.fileno(), mode)
            while chunk := original.read(2**20):
                if context.cancelled.is_set():
                    raise Refusal("The task ended, so nothing was copied.")
                file.write(chunk)


DECLARED = {
    "Delete": Declared("Delete", delete),
    "Move": Declared("Move", move),
    "Copy": Declared("Copy", copy),
}
Delete, Move, Copy = (each.tool for each in DECLARED.values())
