"""The workspace's git repository, as a sandboxed command sees it."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from code_agent.permissions.confinement import Confinement
from code_agent.permissions.machine import Wrap
from code_agent.programs import find_program

_MARK_UNCHANGED = """
git=$1; cd "$2"; copy=$(mktemp); cp -p "$3" "$copy"; shift 3; export GIT_INDEX_FILE="$copy"
"$git" --literal-pathspecs ls-files -z -- "$@" |
  "$git" update-index --no-split-index --assume-unchanged -z --stdin
cat "$copy"; rm "$copy"
"""


@dataclass(frozen=True, slots=True)
class Repository:
    top: Path
    own: Path
    """The folder of its index."""
    shared: Path
    """The folder of its history, which is another one for a linked worktree."""

    @property
    def folders(self) -> list[Path]:
        return list({self.own, self.shared})

    def programs(self) -> list[Path]:
        """The files that say what git runs, those of submodules included."""
        folders = self.folders
        for folder, below, files in (step for each in self.folders for step in os.walk(each / "modules")):
            if "HEAD" in files:
                folders.append(Path(folder))
                below[:] = {"modules"}.intersection(below)
        return [folder / name for folder in folders for name in ("config", "config.worktree", "hooks")]


def find_repository(workspace: Path) -> Repository | None:
    for folder in (workspace, *workspace.parents):
        entry = folder / ".git"
        if entry.is_dir():
            return Repository(folder, entry.resolve(), entry.resolve())
        with suppress(OSError, ValueError):
            own = (folder / entry.read_text().removeprefix("gitdir:").strip()).resolve()
            shared = own.parent.parent if own.parent.name == "worktrees" else own
            # Only a folder that is a repository counts: the link is the repo's text, and could name any.
            real = (shared / "objects").is_dir() and (own / "HEAD").is_file()
            return Repository(folder, own, shared) if real else None
    return None


class StandIns:
    """Copies of git's files that make it pass over masks, on which `diff`, `add` and `clean` would fail."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        """Where the copies go. No command may be able to write there."""
        self._copies: dict[bytes, Path] = {}
        self._index: tuple[object, dict[Path, Path]] = None, {}

    def confine(
        self, plain: Confinement, repository: Repository, wrap: Wrap, *, commits: bool
    ) -> Confinement:
        """The same confinement, with the copies."""
        copies = self.exclude(repository, plain.unreadable)
        if not commits:  # a command that may commit needs the real index
            closed = replace(plain, network=False)
            copies |= self.index(repository, plain.unreadable, lambda: wrap(closed))
        return replace(plain, stand_ins=copies)

    def exclude(self, repository: Repository, masked: Sequence[Path]) -> dict[Path, Path]:
        """An exclude list that also has these paths."""
        file, names = repository.shared / "info/exclude", _names(repository, masked)
        if not names or not _is_plain(file):
            return {}
        lines = [b"/" + re.sub(rb"[*?\[\\ ]", rb"\\\g<0>", name) for name in names if b"\n" not in name]
        text = b"\n".join([file.read_bytes(), *lines, b""])
        if text not in self._copies:
            self._copies[text] = self._keep(text)
        return {file: self._copies[text]}

    def index(
        self, repository: Repository, masked: Sequence[Path], confine: Callable[[], Sequence[str]]
    ) -> dict[Path, Path]:
        """An index in which these paths count as unchanged. Git is confined, since the repo configures it."""
        file, names = repository.own / "index", _names(repository, masked)
        if not names or not _is_plain(file) or not (git := find_program("git")):
            return {}
        status = file.stat()
        if self._index[0] != (key := (status.st_ino, status.st_ctime_ns, names)):
            copies, entries = {}, file.read_bytes()
            # Most masked files are untracked, and need no process to tell.
            if tracked := [name for name in names if os.path.basename(name) in entries]:
                script = ["/bin/sh", "-ec", _MARK_UNCHANGED, "sh", git, str(repository.top), str(file)]
                words = [*confine(), *script, *map(os.fsdecode, tracked)]
                with suppress(subprocess.SubprocessError):
                    marked = subprocess.check_output(
                        words,
                        stdin=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        env={"PATH": os.defpath},
                        timeout=10,
                    )
                    copies[file] = self._keep(marked)
            self._index = key, copies
        return self._index[1]

    def _keep(self, content: bytes) -> Path:
        with tempfile.NamedTemporaryFile(dir=self._folder, prefix="stand-in-", delete=False) as file:
            file.write(content)
        return Path(file.name)


def _names(repository: Repository, paths: Sequence[Path]) -> list[bytes]:
    top = os.path.join(os.fsencode(repository.top), b"")
    return [name.removeprefix(top) for name in map(os.fsencode, paths) if name.startswith(top)]


def _is_plain(file: Path) -> bool:
    """A link could name a file that the command must not read."""
    return os.path.realpath(file) == str(file) and os.path.isfile(file) and os.access(file, os.R_OK)
