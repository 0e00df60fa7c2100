"""The baseline and the changes since. Everything here blocks, and runs on the tracker's thread."""

import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from code_agent.workspace import sizes
from code_agent.workspace.changes import Changes, FileChange
from code_agent.workspace.disk import Disk, mode_of, parents
from code_agent.workspace.git import Git, Processes, join, split
from code_agent.workspace.index import Index
from code_agent.workspace.objects import Entry, Objects, object_id
from code_agent.workspace.patch import describe, placeholder, quote_names
from code_agent.workspace.survey import survey

# Up to here, copying every file is quicker than starting the processes that an index needs.
SMALL_FILES, SMALL_BYTES = 300, 8 << 20
# A file can change without changing its timestamps for as long as the coarsest file system's tick.
_TICK_NS = 2_000_000_000
# A line diff is not linear in time, and nobody reads one this long, so larger files count as binary.
_TEXT_BYTES = 8 << 20
# Hunks take several times the memory of their text, so past this the largest files count as binary too.
_ALL_TEXT_BYTES = 64 << 20
# Finding inexact renames compares every deleted file with every added one, hence the limit.
_DIFF = ("diff-tree", "-r", "-p", "-l200", "--full-index", "--no-ext-diff", "--no-textconv")

Versions = dict[bytes, Entry | None]


class Snapshot:
    """Follows files one by one: all of a small workspace, and of a large one those that were touched."""

    def __init__(
        self, processes: Processes, root: Path, storage: Path, unreadable: Callable[[Path], bool] | None
    ) -> None:
        self._root, self._unreadable = root, unreadable
        found = survey(processes, root, storage)
        self._git, self._ignored = found.git, found.ignored
        self._objects = Objects(self._git.path / "objects", self._git.algorithm)
        self._rules = self._git.path / "rules"
        self._rules.write_bytes(b"\n".join(found.rules) + b"\n")
        self._start: Versions = {}
        self._reported: Versions = {}
        self._finished: Versions = {}
        self._seen: dict[bytes, tuple[tuple[int, ...], Entry]] = {}
        self._nested: set[bytes] = set()
        if own := self._relative([storage]):
            self._ignored.add(own[0] + b"/")
            found.others = [path for path in found.others if not path.startswith(own[0] + b"/")]
        paths = [*found.clean, *found.others]
        self._index = None if self._is_small(paths) else Index(found)
        if self._index is None:
            self._follow(self._read(paths))
            self._ignored.update(path for path in paths if path not in self._start)
        else:
            self._follow(self._index.unread)

    def watch(self, paths: Iterable[Path]) -> None:
        new = {path for path in self._relative(paths) if path not in self._start}
        if new and self._index:
            self._follow_indexed(self._index, self._index.entries(new))
            new -= self._start.keys()
        # What did not exist at the start is an addition, even if a command has made it since.
        existed = {path for path in new if self._was_ignored(path)}
        self._follow(self._read(existed) | dict.fromkeys(new - existed))

    def step(self, paths: Iterable[Path] | None, patches: list[bytes] | None = None) -> list[FileChange]:
        named = None if paths is None else self._relative(paths)
        now = self._scan() if named is None or any(p not in self._start for p in named) else self._read(named)
        changes = self._compare(self._reported, now, *([] if patches is None else ["--binary"]))
        self._reported.update(now)
        if patches is not None and changes.patch:
            patches.append(changes.patch)
        return changes.files

    def finish(self) -> Changes:
        self._finished = self._reported | self._scan()
        return self._compare(self._start, self._finished, "--binary")

    def rebase(self) -> None:
        self._start.update(self._finished)

    def _relative(self, paths: Iterable[Path]) -> list[bytes]:
        """Those of `paths` that a patch can hold."""
        inside = (path.relative_to(self._root) for path in paths if self._root in path.parents)
        return [os.fsencode(path) for path in inside if _is_patchable(os.fsencode(path))]

    def _is_small(self, paths: Collection[bytes]) -> bool:
        if len(paths) > SMALL_FILES:
            return False
        disk, size = Disk(self._root), 0
        for path in paths:
            with suppress(PermissionError):
                size += status.st_size if (status := disk.file(path)) else 0
        return size <= SMALL_BYTES

    def _was_ignored(self, path: bytes) -> bool:
        return path in self._ignored or any(parent + b"/" in self._ignored for parent in parents(path))

    def _follow(self, versions: Mapping[bytes, Entry | None]) -> None:
        self._start.update(versions)
        self._reported.update(versions)

    def _follow_indexed(self, index: Index, entries: dict[bytes, Entry]) -> None:
        new = {path: entry for path, entry in entries.items() if path not in self._start}
        index.keep(new, self._objects)
        self._follow(new)

    def _scan(self) -> Versions:
        listing = ("ls-files", "-z", "--others", f"--exclude-from={self._rules}")
        with self._git.spawn(*listing, index="index" if self._index else "nested") as wait:
            touched = self._index.touched() if self._index else {}
            others = split(wait()[0])
        if self._index:
            self._follow_indexed(self._index, touched)
            # Git does not list a repository that stands where the index has a file.
            others += (path + b"/" for path in touched if os.path.lexists(b"%s/%s/.git" % (self._root, path)))
        while folders := [path for path in others if path.endswith(b"/")]:
            self._open(folders)
            inside = split(self._git.run(*listing, "--", *folders, index="nested"))
            others = [*(path for path in others if not path.endswith(b"/")), *set(inside) - set(folders)]
        new = (path for path in others if path not in self._start and _is_patchable(path))
        self._follow(dict.fromkeys(path for path in new if not self._was_ignored(path)))
        return self._read(self._start)

    def _open(self, folders: Iterable[bytes]) -> None:
        """Git looks inside a nested repository only if its index has an entry there, so make one up."""
        if new := set(folders) - self._nested:
            oid, name = object_id(self._git.algorithm, b"").encode(), self._git.path.name.encode()
            rows = (b"100644 %s\t%s" % (oid, self._git.prefix + folder + name) for folder in new)
            self._git.run("update-index", "-z", "--index-info", stdin=join(rows), index="nested")
            self._nested |= new

    def _read(self, paths: Iterable[bytes]) -> Versions:
        """Store the current version of each file. One that cannot be read is left out."""
        disk, settled = Disk(self._root), time.time_ns() - _TICK_NS
        versions: Versions = {}
        room = sizes.MAX_UNSAVED_BYTES
        for path in paths:
            self._git.processes.check()
            try:
                if (status := disk.file(path)) is None:
                    versions[path] = None
                    continue
                stamp = (
                    status.st_mode,
                    status.st_ino,
                    status.st_size,
                    status.st_mtime_ns,
                    status.st_ctime_ns,
                )
                if (seen := self._seen.get(path)) and seen[0] == stamp:
                    versions[path] = seen[1]
                    continue
                if status.st_size > min(room, sizes.MAX_FILE_BYTES):
                    versions[path] = Entry.unread(status)
                    self._seen[path] = stamp, Entry.unread(status)
                    continue
                room -= status.st_size
                content = disk.read(path, status)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                versions[path] = None
                continue
            except PermissionError:
                continue
            versions[path] = entry = Entry(mode_of(status), self._objects.add(content))
            if status.st_ctime_ns < settled:
                self._seen[path] = stamp, entry
        return versions

    def _compare(self, old: Versions, new: Versions, *options: str) -> Changes:
        return compare(self._git, self._objects, old, new, self._is_secret, *options)

    def _is_secret(self, path: bytes) -> bool:
        return self._unreadable is not None and self._unreadable(self._root / os.fsdecode(path))


def compare(
    git: Git,
    objects: Objects,
    old: Versions,
    new: Versions,
    is_secret: Callable[[bytes], bool],
    *options: str,
) -> Changes:
    changed = [path for path, entry in new.items() if entry != old[path]]
    # `git apply` can fail on a rename whose file or symlink trades places with a folder.
    swaps = not set(changed).isdisjoint(parent for path in changed for parent in parents(path))
    command = (*_DIFF, *options, "--no-renames" if swaps else "--find-renames")
    known = {path: size for path in changed if (size := objects.size_of(old[path], new[path])) is not None}
    held = known.keys() - sizes.beyond(sizes.MAX_PATCH_BYTES, known)
    small = {path: known[path] for path in held if known[path] <= _TEXT_BYTES}
    text = small.keys() - sizes.beyond(_ALL_TEXT_BYTES, small)
    patches = []
    for paths, binary in ((text, "auto"), (held - text, "true")):
        if paths:
            trees = [objects.add_tree({path: side[path] for path in paths}) for side in (old, new)]
            # From a subfolder, git would show only the part of the trees that has its name.
            settings = ("-C", str(git.top), "-c", f"diff.default.binary={binary}")
            patches.append(git.run(*settings, *command, *trees, index="none"))
    for path in sorted(set(changed) - held):
        patches.append(
            placeholder(path, *(entry.mode if entry else None for entry in (old[path], new[path])))
        )
    if not patches:
        return Changes()
    patch = quote_names(b"".join(patches))
    return Changes(patch, sorted(describe(patch, is_secret), key=lambda file: file.path))


def _is_patchable(path: bytes) -> bool:
    return b"/.git/" not in b"/%s/" % path.lower()
