"""The workspace's git repository, as a sandboxed command sees it."""

import os
import re
import shutil
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from code_agent._sandbox import last_resort, marks
from code_agent._sandbox.confinement import Confinement
from code_agent._sandbox.marks import Marks
from code_agent._system.programs import find_program
from code_agent.permissions import gitfiles

_SHA256 = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"


@dataclass(frozen=True, slots=True)
class SandboxedRepo:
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


def find_repository(workspace: Path) -> SandboxedRepo | None:
    for folder in (workspace, *workspace.parents):
        entry = folder / ".git"
        if entry.is_dir():
            return SandboxedRepo(folder, entry.resolve(), entry.resolve())
        with suppress(OSError, ValueError):
            own = (folder / entry.read_text().removeprefix("gitdir:").strip()).resolve()
            shared = own.parent.parent if own.parent.name == "worktrees" else own
            # Only a folder that is a repository counts: the link is the repo's text, and could name any.
            real = (shared / "objects").is_dir() and (own / "HEAD").is_file()
            return SandboxedRepo(folder, own, shared) if real else None
    return None


class StandIns:
    """Makes git pass over masks, on which `diff`, `add` and `commit` would fail. One task's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        """Where the copies go. No command may be able to write there."""
        self._copies: dict[bytes, Path] = {}
        self._index: tuple[object, dict[Path, Path]] = None, {}
        self._marks: dict[Path, Marks] = {}
        """Those in a real index, which last while any of `_committing` runs."""
        self._committing: set[str] = set()
        self._closed = False
        self._trouble = ""
        self._lock = threading.Lock()
        self._if_killed = last_resort.LastResort(marks)

    def confine(
        self,
        call_id: str,
        plain: Confinement,
        repository: SandboxedRepo,
        gone: Sequence[Path],
        *,
        commits: bool,
    ) -> Confinement:
        """The same confinement, with copies of git's files. Call `leave` when the command has ended."""
        skipped = [*plain.unreadable, *gone]
        if commits:  # such a command needs the real index
            self.mark(call_id, repository, skipped)
            return replace(plain, stand_ins=self._exclude(repository, _names(repository, plain.unreadable)))
        # `status` lists an untracked file that is masked, as it does for the user, but warns of a folder.
        folders = _names(repository, [path for path in plain.unreadable if path.is_dir()])
        copies = self._exclude(repository, folders) | self._copy_index(
            repository, _names(repository, skipped)
        )
        return replace(plain, stand_ins=copies)

    def leave(self, call_id: str | None) -> str:
        """Note the end of one command, or of all. Returns what could not be put right."""
        with self._lock:
            self._committing -= {call_id} if call_id else set(self._committing)
            if self._committing or not self._marks:
                return ""
            self._trouble = ""
            for file, each in list(self._marks.items()):
                try:
                    each.take_off()
                    del self._marks[file]
                except OSError as error:
                    self._trouble = (
                        f"Denied files are still marked as unchanged in {file} ({error}). `git ls-files -v` "
                        "shows them; `git update-index` clears --assume-unchanged and --skip-worktree."
                    )
            if not self._marks:
                self._if_killed.set([])
            return self._trouble

    def close(self) -> str:
        self._closed = True
        trouble = self.leave(None)
        self._if_killed.set([])
        return trouble

    def _exclude(self, repository: SandboxedRepo, names: Sequence[bytes]) -> dict[Path, Path]:
        """An exclude list that also has these names."""
        file = repository.shared / "info/exclude"
        if not names or not _is_plain(file):
            return {}
        lines = [b"/" + re.sub(rb"[*?\[\\ ]", rb"\\\g<0>", name) for name in names if b"\n" not in name]
        text = b"\n".join([file.read_bytes(), *lines, b""])
        if text not in self._copies:
            self._copies[text] = copy = self._new_file()
            copy.write_bytes(text)
        return {file: self._copies[text]}

    def _copy_index(self, repository: SandboxedRepo, names: Sequence[bytes]) -> dict[Path, Path]:
        """An index in which these names count as unchanged."""
        file = repository.own / "index"
        if not names or not _is_plain(file):
            return {}
        status = file.stat()
        if self._index[0] != (key := (status.st_ino, status.st_ctime_ns, names)):
            self._index = key, {}
            if _may_track(file, names):
                with suppress(OSError):
                    copy = Path(shutil.copy2(file, self._new_file()))
                    if (each := self._new_marks(repository, copy)).choose(names):
                        each.put_on()
                        self._index = key, {file: copy}
        return self._index[1]

    def mark(self, call_id: str, repository: SandboxedRepo, paths: Sequence[Path]) -> None:
        """Have these count as unchanged in the real index, until `leave`."""
        file, names = repository.own / "index", _names(repository, paths)
        if not names or not _is_plain(file) or not _may_track(file, names):
            return
        with self._lock:
            if self._closed:  # a thread goes on after its task is cancelled
                raise OSError("the task has ended")
            # If git cannot use the index now, the command's own git will say so too.
            with suppress(OSError):
                each = self._marks.get(file) or self._new_marks(repository, file)
                if each.choose(names):
                    self._marks[file] = each
                    self._committing.add(call_id)
                    self._if_killed.set([it.take_off for it in self._marks.values()])
                    each.put_on()

    def _new_marks(self, repository: SandboxedRepo, index: Path) -> Marks:
        """Git gets an empty folder for the repository's settings and hooks, so that it runs nothing."""
        long_names = re.search(
            rb"(?i)objectformat\W+sha256", gitfiles.read(f"{repository.shared}/config") or b""
        )
        blank = self._folder / ("blank-sha256" if long_names else "blank")
        (blank / "refs").mkdir(parents=True, exist_ok=True)
        if long_names:
            (blank / "config").write_text(_SHA256)
        env = {
            "GIT_DIR": str(repository.own),
            "GIT_COMMON_DIR": str(blank),
            "GIT_OBJECT_DIRECTORY": str(repository.shared / "objects"),
            "GIT_WORK_TREE": str(repository.top),
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        return Marks(find_program("git") or "git", str(index), env)

    def _new_file(self) -> Path:
        with tempfile.NamedTemporaryFile(dir=self._folder, prefix="stand-in-", delete=False) as file:
            return Path(file.name)


def _may_track(index: Path, names: Sequence[bytes]) -> bool:
    """Most masked files are untracked, and need no process to tell, unless names are packed or elsewhere."""
    entries = index.read_bytes()
    return entries[7:8] == b"\4" or b"link\0" in entries or any(name in entries for name in names)


def _names(repository: SandboxedRepo, paths: Sequence[Path]) -> list[bytes]:
    top = os.path.join(os.fsencode(repository.top), b"")
    return [name.removeprefix(top) for name in map(os.fsencode, paths) if name.startswith(top)]


def _is_plain(file: Path) -> bool:
    """A link could name a file that the command must not read."""
    return os.path.realpath(file) == str(file) and os.path.isfile(file) and os.access(file, os.R_OK)
