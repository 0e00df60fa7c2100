"""Notes what could run later before a command starts, and afterwards sets aside what the command added.

The lifeline runs this too, so it and its imports need only the standard library.
"""

import hashlib
import itertools
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from code_agent._sandbox.finder import Finder
from code_agent.permissions.autorun import (
    DISABLED,
    EDITOR_FILES,
    EDITOR_WORKSPACE,
    SERVER_LIST,
    is_harmless,
    is_installed,
)
from code_agent.permissions.gitfiles import (
    STEERING,
    enclosing_trees,
    entries,
    folder_of,
    harmless_part,
    is_git_folder,
    pointed_at,
    read,
    seems_tracked,
)

Kind = Literal["git", "settings", "program", "denied", "way"]
"""The text of the first two is judged. Of a `way`, only the links that lead to it matter."""


class SweepAction(NamedTuple):
    """One thing that a sweep did."""

    what: Literal["disabled", "reduced", "denied", "relinked", "failed"]
    path: str
    detail: str
    """Where the command's version is now, if there was one; or why that failed."""


@dataclass(frozen=True, kw_only=True)
class WritableArea:
    """Where a command can write. Every path is absolute, and folders are resolved."""

    folders: Sequence[str]
    confined: bool
    """If not, only the denials hold."""
    opened: Sequence[str]
    """The git folders that the command may write to."""
    masked: Sequence[str]
    """What is read-only in any case, if it exists."""
    denied: Sequence[str]
    closed: Sequence[str]
    """What may not be read either. No copy of it may stay in the workspace, so it goes to `attic`."""
    attic: str
    git: str
    agent_folders: Sequence[str]
    """The names of the folders from which a vendor's program would run code."""


class Watch:
    """One command's."""

    def __init__(self, scope: WritableArea, made: Collection[str], finder: Finder) -> None:
        """`made` is what earlier commands of the task made, which stays writable."""
        self._scope = scope
        self._finder = finder
        self._whole = (".git", *scope.agent_folders)
        self._roots = (*scope.folders, *scope.opened)
        self.fixed = {os.path.realpath(path) for path in scope.masked if os.path.exists(path)}
        """What is read-only for the command, so that any change to it is a person's."""
        self.found: set[str] = set()
        self._links: dict[str, str] = {}
        self._stamps: dict[str, object] = {}
        self._texts: dict[str, bytes] = {}
        self._named: dict[str, Kind] = dict.fromkeys(scope.denied, "denied")
        found = []
        for path in self._walk():
            found.append(path)
            if path not in made and not is_installed(path) and path not in scope.opened:
                if shut := _shut_folder(path):
                    self.fixed.add(shut)
                elif _name(path) in self._whole and not os.path.islink(path):
                    self.fixed.add(path)
        self.found = {*found}
        self._trees = self._work_trees(found)
        items = [*self._items(found), *self._named.items()]
        items += ((path, "program") for tree, _ in self._trees for path in pointed_at(scope.git, tree))
        for path, kind in items:
            self._note(path, kind, made)
        for path in scope.closed:
            self._links |= _links(path)

    def __getstate__(self) -> dict[str, object]:
        """The lifeline gets none of the listings, which can be large."""
        return vars(self) | {"_finder": new_finder(self._scope.agent_folders)}

    def keep(self, path: str) -> None:
        """Take what is at this path now for the user's."""
        self.fixed.discard(path)  # replacing a file takes its mask away
        self._links.pop(path, None)
        for file in _files(path):
            with suppress(OSError):  # a running command may just have removed it
                self._stamps[file] = _stamp(file)
                if os.path.islink(file):
                    self._links[file] = os.readlink(file)

    def sweep(self) -> list[SweepAction]:
        """It can be called at any time, and again."""
        changes: list[SweepAction] = []

        @contextmanager
        def trying(path: str) -> Iterator[None]:
            try:
                yield
            except FileNotFoundError:
                pass
            except OSError as error:
                changes.append(SweepAction("failed", path, error.strerror or str(error)))

        with ExitStack() as modes:
            found = self._walk_everywhere(modes)
            for link, target in self._links.items():
                with trying(link):
                    changes += self._relink(link, target)
            # Settings come first: those that are taken out point at nothing.
            for path, kind in itertools.chain(self._items(found), self._named.items(), self._pointed(found)):
                with trying(path):
                    changes += self._check(path, kind)
        return changes

    def _note(self, path: str, kind: Kind, made: Collection[str]) -> None:
        self._links |= _links(path)
        real = os.path.realpath(path)
        if kind == "way" or real in self._scope.opened:
            return
        if kind in ("program", "denied"):
            self._named.setdefault(path, kind)
        if not self._is_open(real) or not os.path.lexists(real):
            return
        if kind == "git":
            self._texts[real] = read(real) or b""
        # A harmless file further down is judged afterwards instead, so that its folder can be removed.
        at_top = os.path.dirname(os.path.dirname(path)) in self._roots and path not in made
        inert = kind == "settings" and not at_top and not is_installed(real) and self._is_inert(real)
        if kind == "git" or is_installed(real) or inert:
            self.keep(real)
        elif os.path.isfile(f"{real}/_/husky.sh"):  # each `npm install` writes the same text there again
            self.keep(real)
            self.fixed |= {each for each in entries(real) if _name(each) != "_" and not os.path.islink(each)}
        else:
            self.fixed.add(real)

    def _is_open(self, real: str) -> bool:
        """Whether the command can change this path."""
        if not any(real.startswith(os.path.join(root, "")) for root in self._roots):
            return False
        while real != "/" and real not in self.fixed:
            real = os.path.dirname(real)
        return real == "/"

    def _walk(self) -> Iterator[str]:
        """Every path with a name that matters, and every folder that cannot be listed."""
        roots = set(self._roots if self._scope.confined else ())
        seen: set[str] = set()
        while roots:
            found = sorted({*map(str, self._finder.find(map(Path, roots)))} - seen)
            yield from found
            seen.update(found)
            roots = {path for path in found if _name(path) in self._whole and _is_folder(path)} - self.fixed

    def _walk_everywhere(self, modes: ExitStack) -> list[str]:
        """A command can shut a folder to hide what is in it, so each is opened until `modes` closes."""
        tried = {"", *self.fixed}
        while True:
            found = list(self._walk())
            self.found.update(found)
            if not (shut := set(map(_shut_folder, found)) - tried):
                return found
            tried |= shut
            for folder in shut:
                with suppress(OSError):
                    modes.enter_context(_opened(folder))

    def _items(self, found: Iterable[str]) -> Iterator[tuple[str, Kind]]:
        for path in found:
            folder, name = os.path.dirname(path), _name(path)
            if name == "head":
                if is_git_folder(folder):
                    yield from _git_items(folder)
            elif name in EDITOR_FILES:
                if os.path.islink(path):
                    yield from ((f"{path}/{each}", "program") for each in EDITOR_FILES[name])
            elif os.path.islink(path):
                yield path, "program"
            elif not os.path.isdir(path):
                yield (path, "git") if name == ".git" else (path, "settings")
                if name == ".git":
                    yield folder_of(folder), "way"
            elif name == ".git" and path not in self.fixed:
                yield from _git_items(path)  # even an unfinished one, which `git init` would complete
            elif name in self._scope.agent_folders:
                for file in entries(path) if path in self.fixed else _files(path):
                    yield file, "program" if os.path.islink(file) else "settings"

    def _work_trees(self, found: Sequence[str]) -> set[tuple[str, str]]:
        """Each with its git folder."""
        trees = {os.path.dirname(path) for path in found if _name(path) == ".git"}
        trees |= set(
            filter(is_git_folder, (os.path.dirname(path) for path in found if _name(path) == "head"))
        )
        for folder in self._scope.folders if self._scope.confined else ():
            trees |= {folder, *enclosing_trees(folder)}
        return {(tree, folder_of(tree)) for tree in trees}

    def _pointed(self, found: Sequence[str]) -> Iterator[tuple[str, Kind]]:
        """A new work tree can borrow the user's settings, and with them a relative path to hooks."""
        for tree, _ in self._work_trees(found) - self._trees:
            yield from ((path, "program") for path in pointed_at(self._scope.git, tree))

    def _relink(self, link: str, target: str) -> list[SweepAction]:
        if not self._is_open(link) or is_installed(link) or _links(link).get(link) == target:
            return []
        if not _is_folder(folder := os.path.dirname(link)) or _links(folder):
            return []
        moved = self._set_aside(link) if os.path.lexists(link) else ""
        with _opened(folder) as descriptor:
            os.symlink(target, os.path.basename(link), dir_fd=descriptor)
        return [SweepAction("relinked", link, moved)]

    def _check(self, path: str, kind: Kind) -> Iterator[SweepAction]:
        what: Literal["denied", "disabled"] = "denied" if kind == "denied" else "disabled"
        for link, target in _links(path).items():
            if self._links.get(link) != target and self._is_open(link):
                yield SweepAction(what, link, self._set_aside(link))
                return
        real = os.path.realpath(path)
        if (
            kind == "way"
            or real in self._scope.opened
            or not self._is_open(real)
            or not os.path.lexists(real)
        ):
            return
        if kind in ("git", "settings") and os.path.isdir(real):
            return
        partly_theirs = any(f"{each}/".startswith(f"{real}/") for each in (*self._stamps, *self.fixed))
        for file in _files(real) if partly_theirs else [real]:
            if self._stamps.get(file) == _stamp(file) or not self._is_open(file):
                continue
            if kind == "git":
                yield from self._reduce(file)
            elif kind != "settings" or not self._is_inert(file):
                yield SweepAction(what, file, self._set_aside(file))

    def _is_inert(self, file: str) -> bool:
        """With a second name it could be changed unseen, but package managers link every file."""
        if (text := read(file)) is None or not is_harmless(file, text, self._scope.agent_folders):
            return False
        return is_installed(file) or os.stat(file).st_nlink == 1

    def _reduce(self, file: str) -> Iterator[SweepAction]:
        text, part = read(file), None
        if text is not None and _name(file) == ".git":
            target = os.path.realpath(folder_of(os.path.dirname(file)))
            inside = any(f"{target}/".startswith(os.path.join(root, "")) for root in self._roots)
            part = text if not text or (inside and is_git_folder(target)) else None
        elif text is not None:
            part = harmless_part(self._scope.git, file, text, self._texts.get(file, b""))
        # By a second name, a file tool could change it unasked.
        if part is not None and part == text and os.lstat(file).st_nlink == 1:
            return
        moved = self._set_aside(file)
        if part is not None:
            with _opened(os.path.dirname(file)) as folder:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with open(os.open(os.path.basename(file), flags, 0o644, dir_fd=folder), "wb") as new:
                    new.write(part)
        yield SweepAction("disabled" if part is None else "reduced", file, moved)

    def _set_aside(self, path: str) -> str:
        """Give it a name that nothing acts on. It may be a person's, so it is never deleted."""
        folder, name = os.path.split(path)
        with _opened(folder) as descriptor:
            names = (f"{name[:60]}{f'.{n}' if n > 1 else ''}{DISABLED}" for n in itertools.count(1))
            free = next(each for each in names if not os.path.lexists(f"{folder}/{each}"))
            os.rename(name, free, src_dir_fd=descriptor, dst_dir_fd=descriptor)
            if any(f"{each}/".startswith(f"{path}/") for each in self._scope.closed):
                return self._to_attic(f"{folder}/{free}")
            if any(seems_tracked(tree, path) for tree in enclosing_trees(path)[:1]):
                with suppress(OSError):  # where it is, the new name would go into the next commit
                    return self._to_attic(f"{folder}/{free}")
        return f"{folder}/{free}"

    def _to_attic(self, path: str) -> str:
        os.makedirs(self._scope.attic, mode=0o700, exist_ok=True)
        return shutil.move(path, tempfile.mkdtemp(dir=self._scope.attic))


def new_finder(agent_folders: Sequence[str]) -> Finder:
    endings = (
        *(f"/{name}{end}" for name in (".git", *agent_folders) for end in ("", "/")),
        *(f"/{folder}/{name}" for folder, names in EDITOR_FILES.items() for name in names),
        *(f"/{name}" for name in ("head", SERVER_LIST, *EDITOR_FILES)),
        EDITOR_WORKSPACE,
    )
    return Finder(partial(_ends_with, endings))


def _ends_with(endings: tuple[str, ...], path: str) -> bool:
    return path.lower().endswith(endings)


def _git_items(folder: str) -> Iterator[tuple[str, Kind]]:
    yield from ((f"{folder}/{name}", "git") for name in STEERING)
    yield f"{folder}/hooks", "way"
    if not os.path.islink(f"{folder}/hooks"):
        hooks = entries(f"{folder}/hooks")
        yield from ((hook, "program") for hook in hooks if not hook.endswith((".sample", DISABLED)))


def _name(path: str) -> str:
    return os.path.basename(path).lower()


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _shut_folder(path: str) -> str:
    """The folder that keeps us from looking at or into this path, if any."""
    if not os.access(parent := os.path.dirname(path), os.X_OK):
        return parent
    return path if _is_folder(path) and not os.access(path, os.R_OK | os.X_OK) else ""


def _stamp(file: str) -> object:
    """A file that is written again with the same text has not changed."""
    status = os.lstat(file)
    if stat.S_ISREG(status.st_mode) and (text := read(file)) is not None:
        return status.st_mode, status.st_nlink, hashlib.sha256(text).digest()
    return status.st_ino, status.st_ctime_ns, status.st_size


def _files(path: str) -> list[str]:
    """All but folders at or below a path, and nothing of a repository there."""
    files, stack = [], [path]
    while stack:
        if _is_folder(path := stack.pop()):
            stack += (each for each in entries(path) if _name(each) != ".git")
        elif os.path.lexists(path):
            files.append(path)
    return files


def _links(path: str) -> dict[str, str]:
    """The symbolic links that a path goes through, in the order met, with their targets."""
    links: dict[str, str] = {}
    folder, parts = "/", path.split("/")[::-1]
    for _ in range(4096):  # links can form a loop
        if not parts:
            break
        step = os.path.normpath(os.path.join(folder, parts.pop()))
        try:
            links[step] = target = os.readlink(step)
        except OSError:
            folder = step
            continue
        parts += target.split("/")[::-1]
        folder = "/" if target.startswith("/") else folder
    return links


@contextmanager
def _opened(folder: str) -> Iterator[int]:
    """A folder in which we can act. No link is followed, as a running command could swap one in."""
    with ExitStack() as stack:
        flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
        descriptor = None
        for part in Path(folder).parts:
            descriptor = os.open(part, flags, dir_fd=descriptor)
            stack.callback(os.close, descriptor)
        assert descriptor is not None
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            same = f"/proc/self/fd/{descriptor}" if hasattr(os, "O_PATH") else descriptor
            mode = stat.S_IMODE(os.stat(descriptor).st_mode)
            os.chmod(same, mode | stat.S_IRWXU)
            stack.callback(os.chmod, same, mode)
        yield descriptor
