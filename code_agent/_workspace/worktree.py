"""Makes and deletes the private copy that an isolated task works in. The user's folder is only read."""

import asyncio
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from code_agent._workspace import sizes
from code_agent._workspace.disk import Disk, parents
from code_agent._workspace.git import Processes
from code_agent._workspace.history import lend_history, overlook
from code_agent._workspace.instructions import instruction_files
from code_agent._workspace.mirror import Mirror
from code_agent._workspace.repository import open_repository
from code_agent._workspace.survey import survey
from code_agent.errors import TaskError

_THREADS, _BATCH = 4, 500
_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
# Launchers and editable installs name the user's folder, and would run its code in place of the task's.
_NAMES_ITS_FOLDER = re.compile(rb"(^|/)(\.?bin/[^/]+|[^/]+\.(pth|egg-link)|__editable__[^/]*\.py)$")
_MAX_LAUNCHER = 1 << 20


def _never_linked() -> tuple[str, ...]:
    """Their readers follow no link out of the repository."""
    return (".gitignore", ".gitattributes", *instruction_files())


class Worktree:
    """`ignored` are paths, relative to the workspace, to copy although git ignores them."""

    def __init__(self, mirror: Mirror, ignored: Sequence[str] = ()) -> None:
        self._mirror, self._ignored = mirror, [os.fsencode(os.path.normpath(path)) for path in ignored]
        self._source = os.path.join(os.fsencode(mirror.origin), b"")
        self._target = os.path.join(os.fsencode(mirror.workspace), b"")
        self._nested = mirror.origin.is_relative_to(mirror.root.parent)
        """Whether the origin is a copy too. Commands cannot see it, so nothing may lead there."""
        self._processes = Processes()
        self._links: list[bytes] = []
        self._outward: set[Path] = set()
        self._folders: list[bytes] = []
        self.borrowed: list[Path] = [mirror.origin]
        """The user's folders that the copy reads from."""

    async def make(self) -> None:
        """Cancelled, it returns once it has stopped writing."""
        work = asyncio.get_running_loop().run_in_executor(None, self._make)
        try:
            await asyncio.shield(work)
        except OSError as error:
            raise TaskError("internal", f"Cannot copy {self._mirror.origin}: {error}") from error
        finally:
            self._processes.stop()
            await asyncio.gather(work, return_exceptions=True)

    async def remove(self) -> None:
        await asyncio.to_thread(remove_tree, self._mirror.root)

    def _make(self) -> None:
        mirror = self._mirror
        mirror.workspace.mkdir(parents=True)
        with tempfile.TemporaryDirectory(dir=mirror.root.parent) as storage:
            found = survey(self._processes, mirror.origin, Path(storage))
            listed = dict.fromkeys([*found.clean, *found.others])
            extra = [path for top in self._ignored for path in self._walk(top) if path not in listed]
            extra = list(dict.fromkeys(extra))
            self._weigh([*listed, *extra])
            self._copy([*listed, *extra])
            for path in filter(_NAMES_ITS_FOLDER.search, extra):
                self._relocate(self._target + path)
            for path in self._folders:
                os.makedirs(self._target + path, exist_ok=True)
                if path in listed:  # a submodule, or a repository inside the workspace
                    self._lend(mirror.origin / os.fsdecode(path))
            top = found.repository.top
            self._lend(top)
            self._link_surroundings(top)
            relinked = [path for path in self._links if self._link(path)]
            self._link_outward()
            if found.repository.git_dir:
                overlook(found.git, found.repository, mirror.twin(top), relinked)

    def _walk(self, top: bytes) -> Iterator[bytes]:
        """All at and below a path, following no link."""
        disk, pending = Disk(self._mirror.origin), [top]
        while pending:
            self._processes.check()
            yield (path := pending.pop())
            with suppress(PermissionError, FileNotFoundError):
                if disk.is_folder(path):
                    pending += (path + b"/" + name for name in os.listdir(self._source + path))

    def _weigh(self, paths: Iterable[bytes]) -> None:
        weights = {}
        for path in paths:
            self._processes.check()
            try:
                weights[path] = os.lstat(self._source + path).st_size
            except OSError:
                continue
        if sum(weights.values()) > sizes.MAX_ISOLATED_BYTES:
            excess = f"a private copy of it would take over {sizes.MAX_ISOLATED_BYTES >> 30} GB"
            raise sizes.too_large(self._mirror.origin, excess, weights.items())

    def _copy(self, paths: Iterable[bytes]) -> None:
        disk, ours = Disk(self._mirror.origin), os.fsencode(self._mirror.root.parent) + b"/"
        by_folder: dict[bytes, list[bytes]] = {}
        for path in filter(None, paths):
            by_folder.setdefault(path.rpartition(b"/")[0], []).append(path)
        batches: list[list[bytes]] = [[]]
        for folder, files in by_folder.items():
            with suppress(PermissionError):
                private = not self._nested and (self._source + folder + b"/").startswith(ours)
                if disk.is_folder(folder) and not private:
                    os.makedirs(self._target + folder, exist_ok=True)
                    if len(batches[-1]) >= _BATCH:
                        batches.append([])
                    batches[-1] += files
        with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1), "code-agent-copy") as pool:
            list(pool.map(self._copy_batch, batches))

    def _copy_batch(self, paths: Sequence[bytes]) -> None:
        for path in paths:
            self._processes.check()
            try:
                status = os.lstat(self._source + path)
                source = os.open(self._source + path, _READ) if stat.S_ISREG(status.st_mode) else None
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                continue
            if source is not None:
                try:
                    _copy_file(source, self._target + path, status)
                finally:
                    os.close(source)
            elif stat.S_ISLNK(status.st_mode):
                self._links.append(path)
            elif stat.S_ISDIR(status.st_mode):
                self._folders.append(path)

    def _relocate(self, path: bytes) -> None:
        """Links are made later, so this cannot write through one."""
        if os.path.isfile(path) and os.path.getsize(path) <= _MAX_LAUNCHER:
            file = Path(os.fsdecode(path))
            content, mode = file.read_bytes(), file.stat().st_mode
            if b"\0" not in content and (moved := self._mirror.text(content)) != content:
                file.unlink()  # it may be read-only
                file.write_bytes(moved)
                file.chmod(mode)

    def _lend(self, top: Path) -> None:
        if os.path.lexists(top / ".git") and not os.path.lexists(self._mirror.twin(top / ".git")):
            repository = open_repository(self._processes, top)
            if repository.objects:
                lend_history(self._processes, repository, self._mirror.twin(top))
                self.borrowed += [top, repository.objects]
                if self._nested:  # only its own commits, and the way to the user's objects
                    objects = self._mirror.twin(top / ".git/objects")
                    (objects / "info/alternates").unlink()  # it names a folder that commands cannot see
                    shutil.copytree(repository.objects, objects, symlinks=True, dirs_exist_ok=True)

    def _link_surroundings(self, top: Path) -> None:
        """For a subfolder, link to the rest of its repository, where tools look for their settings."""
        mirror, rules = self._mirror, []
        for step in (mirror.origin, *mirror.origin.parents)[: len(mirror.origin.relative_to(top).parts)]:
            for entry in step.parent.iterdir():
                if entry == step or entry.name == ".git":
                    continue
                if entry.name in _never_linked() and entry.is_file() and not entry.is_symlink():
                    shutil.copy2(entry, mirror.twin(entry))
                else:
                    mirror.twin(entry).symlink_to(self._reachable(entry))
                rules.append(re.sub(rb"[\\*?\[ ]", rb"\\\g<0>", os.fsencode(entry.relative_to(top))))
        if rules:
            with mirror.twin(top / ".git/info/exclude").open("ab") as file:
                file.writelines(b"/%s\n" % rule.replace(b"\n", b"?") for rule in rules)

    def _link(self, path: bytes) -> bool:
        """Have a link lead to the copy of its target, or else to the target. Whether its text changed."""
        mirror, text = self._mirror, os.fsdecode(os.readlink(self._source + path))
        written = Path(os.path.normpath(mirror.origin / os.fsdecode(next(parents(path), b"")) / text))
        moved = self._in_the_copy(written) if os.path.isabs(text) else None
        os.symlink(os.fsencode(moved or text), self._target + path)
        if not os.path.isabs(text) and not written.is_relative_to(mirror.origin):
            self._outward.add(written)
        return moved is not None

    def _in_the_copy(self, path: Path) -> Path | None:
        """The twin of a path that is in the user's folder, or that leads there through other links."""
        for real in (Path(os.path.realpath(path.parent), path.name), Path(os.path.realpath(path))):
            if real.is_relative_to(self._mirror.origin):
                return self._mirror.twin(real)
        return None

    def _reachable(self, path: Path) -> Path:
        return self._in_the_copy(path) or (Path(os.path.realpath(path)) if self._nested else path)

    def _link_outward(self) -> None:
        """Where a relative link leaves the copy, put a link to its target, or back into the copy."""
        for target in sorted(self._outward):
            twin = self._mirror.twin(target)
            # Beyond an earlier link lie the user's own folders.
            if not os.path.lexists(twin) and Path(os.path.realpath(twin)) == twin:
                twin.parent.mkdir(parents=True, exist_ok=True)
                twin.symlink_to(self._reachable(target))


def _copy_file(source: int, path: bytes, status: os.stat_result) -> None:
    """Through descriptors, with half the system calls of `shutil.copy2`."""
    target = os.open(path, _CREATE, stat.S_IMODE(status.st_mode) & 0o777)
    try:
        if sys.platform == "linux":
            left = status.st_size
            while left > 0 and (sent := os.sendfile(target, source, None, left)):
                left -= sent
        else:
            with open(source, "rb", closefd=False) as old, open(target, "wb", closefd=False) as new:
                shutil.copyfileobj(old, new)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    finally:
        os.close(target)


def remove_tree(root: Path) -> None:
    shutil.rmtree(root, ignore_errors=True)
    if root.exists():  # a command left folders that cannot be written, as Go's module cache does
        for folder, names, _ in os.walk(root):
            for path in (os.path.join(folder, name) for name in names):
                if not os.path.islink(path):
                    with suppress(OSError):
                        os.chmod(path, 0o700)
        shutil.rmtree(root, ignore_errors=True)
