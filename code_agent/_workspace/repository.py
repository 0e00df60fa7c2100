"""Finds the user's repository and its settings. Nothing here writes to it or runs anything that it names."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from code_agent._workspace.git import Git, Processes, split

_SETTINGS = r"^(core\.(excludesfile|attributesfile)|extensions\.objectformat)$"
_CONFIG_VARIABLES = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")


@dataclass(slots=True, frozen=True)
class Repository:
    """A work tree. For a plain folder, `git_dir` and `objects` are None."""

    top: Path
    git_dir: Path | None
    objects: Path | None
    algorithm: str
    excludes: bytes
    """The user's global ignore rules, then `info/exclude`."""
    attributes: bytes

    def mirror(self, processes: Processes, path: Path, cwd: Path) -> Git:
        """Make a private repository over the same files, with a copy of the index."""
        git = Git(
            processes, path, top=self.top, cwd=cwd, algorithm=self.algorithm, attributes=self.attributes
        )
        (path / "info/exclude").write_bytes(self.excludes)
        if self.git_dir:
            for file in (self.git_dir / "index", *self.git_dir.glob("sharedindex.*")):
                # With a newer mtime, git would miss edits made in the second that the index was written.
                with suppress(FileNotFoundError, PermissionError):
                    status = file.stat()
                    shutil.copyfile(file, path / file.name)
                    os.utime(path / file.name, ns=(status.st_atime_ns, status.st_mtime_ns))
        return git


def find_top(folder: Path) -> Path:
    """The top of the work tree that holds `folder`, or else `folder`."""
    return next((top for top in (folder, *folder.parents) if _git_dir(top)), folder)


def open_repository(processes: Processes, top: Path) -> Repository:
    git_dir = _git_dir(top)
    # Naming GIT_DIR skips git's ownership check, which guards against commands that `config` never runs.
    env = {name: os.environ[name] for name in _CONFIG_VARIABLES if name in os.environ}
    env["GIT_DIR"] = str(git_dir or os.devnull)
    with processes.spawn(["config", "-z", "--type=path", "--get-regexp", _SETTINGS], env, ok=(0, 1)) as wait:
        output, _ = wait()
    settings = dict(os.fsdecode(record).partition("\n")[::2] for record in split(output))
    defaults = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git")
    excludes = read_rules(top / settings.get("core.excludesfile", defaults / "ignore"))
    attributes = read_rules(top / settings.get("core.attributesfile", defaults / "attributes"))
    if git_dir is None:
        return Repository(top, None, None, "sha1", excludes, attributes)
    common = git_dir / _pointer(git_dir / "commondir")
    return Repository(
        top,
        git_dir,
        common / "objects",
        "sha256" if settings.get("extensions.objectformat") == "sha256" else "sha1",
        excludes + read_rules(common / "info/exclude"),
        attributes + read_rules(common / "info/attributes"),
    )


def read_rules(file: Path) -> bytes:
    """An ignore or attributes file, ready to be joined to another. Git skips the mark as well."""
    return _read(file).removeprefix(b"\xef\xbb\xbf") + b"\n"


def _git_dir(top: Path) -> Path | None:
    git_dir = top / ".git"
    if os.path.isfile(git_dir):
        git_dir = top / _pointer(git_dir).removeprefix("gitdir: ")
    return git_dir if os.path.isfile(git_dir / "HEAD") else None


def _pointer(file: Path) -> str:
    return os.fsdecode(_read(file).rstrip(b"\r\n"))


def _read(file: Path) -> bytes:
    return file.read_bytes() if os.path.isfile(file) and os.access(file, os.R_OK) else b""
