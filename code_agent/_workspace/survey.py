"""Lists what is in the workspace at the start, through nested repositories, and freezes the ignore rules."""

import os
import re
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from code_agent._workspace import sizes
from code_agent._workspace.disk import Disk, parents
from code_agent._workspace.git import Git, Processes, split
from code_agent._workspace.repository import Repository, find_top, open_repository, read_rules

_STATUS = ("status", "--porcelain=v2", "-z", "-uall", "--ignored=matching", "--no-renames")
_FIELDS_BEFORE_PATH = {b"1": 8, b"u": 10, b"?": 1, b"!": 1}
_CLOSED_FOLDER = re.compile(rb"^warning: could not open directory '(.*?/)': ", re.MULTILINE | re.DOTALL)


@dataclass(slots=True)
class Survey:
    """Paths are relative to the workspace."""

    git: Git
    repository: Repository
    clean: list[bytes] = field(default_factory=list)
    """Files that the user's index calls unchanged."""
    others: list[bytes] = field(default_factory=list)
    """The other paths that are not ignored. Some hold no file."""
    ignored: set[bytes] = field(default_factory=set)
    """Files, and folders with a final slash, that exist but are ignored or cannot be read."""
    rules: list[bytes] = field(default_factory=list)
    """Every ignore rule, rewritten to hold from the top of the outermost work tree."""
    filtered: bool = False
    """Whether any attribute may name a filter."""


def survey(processes: Processes, root: Path, storage: Path) -> Survey:
    top = find_top(root)
    processes.deadline = time.monotonic() + sizes.MAX_LISTING_SECONDS
    try:
        found = _survey(processes, top, root, storage, b"")
        # A repository that ignores the whole workspace, such as one for dotfiles, would hide every change.
        if top != root and b"" in found.ignored:
            return _survey(processes, root, root, storage, b"")
        return found
    except subprocess.TimeoutExpired:
        raise sizes.too_large(root, f"listing it took over {sizes.MAX_LISTING_SECONDS} s") from None
    finally:
        processes.deadline = None


def _survey(processes: Processes, top: Path, root: Path, storage: Path, base: bytes) -> Survey:
    """`base` is the way from the outermost work tree to this one."""
    repository = open_repository(processes, top)
    found = Survey(repository.mirror(processes, Path(tempfile.mkdtemp(dir=storage)), root), repository)
    prefix = found.git.prefix
    # With no HEAD, status lists the whole index. Without the last option it runs git in each submodule.
    with found.git.spawn(*_STATUS, "--ignore-submodules=dirty", ".", borrow=repository.objects) as wait:
        output, warnings = wait()
    if output.count(b"\0") > sizes.MAX_FILES:
        raise sizes.too_large(root, f"it has over {sizes.MAX_FILES:,} files")
    found.ignored.update(folder[len(prefix) :] for folder in _CLOSED_FOLDER.findall(warnings))
    submodules = set()
    for record in split(output):
        path = record.split(b" ", _FIELDS_BEFORE_PATH[record[:1]])[-1][len(prefix) :]
        if record.startswith(b"1 A. N"):
            found.clean.append(path)
        elif record.startswith(b"!"):
            found.ignored.add(path)
        else:
            found.others.append(path.rstrip(b"/"))
            if record.startswith(b" S", 4) and not record.startswith(b"?"):
                submodules.add(path)

    listed = [*found.clean, *found.others, *found.ignored]
    dotfiles = [prefix + path for path in listed if path.endswith((b".gitignore", b".gitattributes"))]
    folders = {b"", *(parent + b"/" for path in (prefix, *dotfiles) for parent in parents(path))}
    found.rules, found.filtered = _anchor(repository.excludes, base), b"filter" in repository.attributes
    for folder in sorted(folders):
        here = top / os.fsdecode(folder)
        found.filtered |= b"filter" in read_rules(here / ".gitattributes")
        if not os.path.islink(here / ".gitignore"):
            found.rules += _anchor(read_rules(here / ".gitignore"), base + folder)

    _count(found, root)
    disk = Disk(root)
    for path in [path for path in found.others if _is_nested(disk, path, path in submodules)]:
        inner_top, inner_base = root / os.fsdecode(path), base + prefix + path + b"/"
        inner = _survey(processes, inner_top, inner_top, storage, inner_base)
        found.others += (path + b"/" + name for name in (*inner.clean, *inner.others))
        found.ignored.update(path + b"/" + name for name in inner.ignored)
        # The outer repository's rules stop at the door.
        found.rules += [b"!/" + _escape(inner_base) + b"**", *inner.rules]
        _count(found, root)
    return found


def _count(found: Survey, root: Path) -> None:
    if len(found.others) > sizes.MAX_UNSAVED_FILES:
        excess = f"over {sizes.MAX_UNSAVED_FILES:,} of its files are {sizes.UNSAVED}"
        raise sizes.too_large(root, excess, ((path, 1) for path in found.others))


def _is_nested(disk: Disk, path: bytes, submodule: bool) -> bool:
    with suppress(PermissionError):
        return bool(path) and disk.is_folder(path) and (submodule or bool(disk.lstat(path + b"/.git")))
    return False


def _anchor(text: bytes, folder: bytes) -> list[bytes]:
    """Rewrite the rules of `folder` so that they mean the same at the top."""
    if not folder:
        return [text]
    rules = []
    for line in text.split(b"\n"):
        pattern = line.removeprefix(b"!")
        stem = pattern.removesuffix(b"\r").rstrip(b" ").removesuffix(b"/")
        if stem and not line.startswith(b"#"):
            below = pattern.removeprefix(b"/") if b"/" in stem else b"**/" + pattern
            rules.append((b"!/" if line.startswith(b"!") else b"/") + _escape(folder) + below)
    return rules


def _escape(folder: bytes) -> bytes:
    # A rule cannot hold a line feed, so one is matched as any control character.
    return re.sub(rb"[\\*?\[]", rb"\\\g<0>", folder).replace(b"\n", b"[[:cntrl:]]")
