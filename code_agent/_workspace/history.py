"""Gives a copy a repository of its own, which reads the user's objects and shares nothing else."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from code_agent._workspace.git import Git, Processes, join, split
from code_agent._workspace.repository import Repository

# None of these names a program or a remote.
_CARRIED = (
    r"^(core\.(autocrlf|eol|filemode|ignorecase|symlinks|precomposeunicode)"
    r"|extensions\.(objectformat|refstorage)|user\.(name|email))$"
)
# A copied file has a new inode and ctime. Without the last two, each `git status` would read every file.
_CONFIG = b"[core]\nrepositoryformatversion = 1\ntrustctime = false\ncheckstat = minimal\n"
_SHARED = ("refs", "packed-refs", "reftable", "shallow")


def lend_history(processes: Processes, repository: Repository, top: Path) -> None:
    """Make `top/.git`, with the HEAD, refs and index that the user has."""
    assert repository.git_dir
    assert repository.objects
    own, common, target = repository.git_dir, repository.objects.parent, top / ".git"
    for name in ("objects/info", "refs", "info", "hooks"):
        (target / name).mkdir(parents=True)
    indexes = [own / "index", *own.glob("sharedindex.*")]
    for source in (own / "HEAD", *indexes, *(common / name for name in _SHARED)):
        with suppress(FileNotFoundError, PermissionError):
            if source.is_dir():
                shutil.copytree(source, target / source.name, symlinks=True, dirs_exist_ok=True)
            elif source.is_file():
                shutil.copy2(source, target / source.name)  # git compares the index's mtime with the files'
    (target / "objects/info/alternates").write_bytes(_quoted(os.fsencode(repository.objects.resolve())))
    (target / "info/exclude").write_bytes(repository.excludes)
    (target / "info/attributes").write_bytes(repository.attributes)
    asking = ["config", "-z", "--file", str(common / "config"), "--get-regexp", _CARRIED]
    with processes.spawn(asking, {"GIT_DIR": os.devnull}, ok=(0, 1)) as wait:
        settings = (record.partition(b"\n") for record in split(wait()[0]))
    lines = (
        b"[%s]\n%s = %s" % (*name.split(b"."), _quoted(value if given else b"true"))
        for name, given, value in settings
    )
    (target / "config").write_bytes(_CONFIG + b"".join(lines))


def overlook(git: Git, repository: Repository, top: Path, relinked: Iterable[bytes]) -> None:
    """Keep out of `git status` in `top` what only copying changed: links, and all beyond the workspace.

    `git` is a private repository with the user's index.
    """
    paths = [git.prefix + path for path in relinked]
    if not paths and not git.prefix:
        return
    at_top = ("-C", str(git.top))
    tracked = split(git.run(*at_top, "ls-files", "-z", "--stage", borrow=repository.objects))
    merged = {record.split(b"\t", 1)[1] for record in tracked if record.split(b"\t", 1)[0].endswith(b" 0")}
    if chosen := merged.intersection(paths) | {path for path in merged if not path.startswith(git.prefix)}:
        marking = ("update-index", "--skip-worktree", "-z", "--stdin")
        git.run(*at_top, *marking, stdin=join(chosen), borrow=repository.objects)
        shutil.copy2(git.path / "index", top / ".git/index")


def _quoted(text: bytes) -> bytes:
    return b'"%s"\n' % text.replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")
