"""The baseline of a large workspace: a private index that borrows the user's blobs of unchanged files."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from code_agent._workspace import sizes
from code_agent._workspace.disk import SYMLINK, Disk, display, mode_of
from code_agent._workspace.git import join, split
from code_agent._workspace.objects import FileVersion, Objects, pack
from code_agent._workspace.survey import Survey
from code_agent.errors import TaskError

_DEBUG_RECORD = re.compile(rb"(\S) \d+ (\w+) \d\t([^\0]+)\0.*\n.*\n.*\n.*\n  size: (\d+).*\n")
_HASH_ATTEMPTS = 3
# A pack is far quicker to write and to delete than a file for each blob, but git fills one in quadratic time.
_PACK_FROM, _BATCH = 200, 5000
# Borrowed blobs are copied through memory, so many bytes at a time. Small ones all count as `_SMALL`.
_KEPT_AT_ONCE, _SMALL, _SMALL_DIGITS = 64 << 20, 10_000, 4


class Index:
    """Built once and never updated, so it always answers for the start of the task."""

    def __init__(self, survey: Survey) -> None:
        self._git, self._lender = survey.git, survey.repository.objects
        self._sizes: dict[str, int] = {}
        self.unread: dict[bytes, FileVersion] = {}
        """The files that are too large to be in it."""
        stale = sorted({*survey.others, *self._misleading(survey.filtered)} - {b""})
        # Last to first, as each removal moves the entries after it.
        remove = ("update-index", "--force-write-index", "--force-remove", "-z", "--stdin")
        self._git.run(*remove, stdin=join(reversed(stale)), borrow=self._lender)
        for attempt in range(1, _HASH_ATTEMPTS + 1):
            try:
                self._hash(stale, survey.ignored)
                break
            except TaskError as error:  # Git gives up on a file that shrinks or vanishes while it reads.
                (self._git.path / "index.lock").unlink(missing_ok=True)
                if attempt == _HASH_ATTEMPTS or error.code == "limit":
                    raise

    def _misleading(self, filtered: bool) -> list[bytes]:
        """Entries that can look unchanged although their blob is not what is on disk."""
        listing = self._git.run("ls-files", "-z", "-v", "--stage", "--debug", borrow=self._lender)
        paths, oids, lengths = [], [], []
        for match in _DEBUG_RECORD.finditer(listing):
            paths.append(match[3])
            oids.append(match[2])
            lengths.append(match[4] if match[1] == b"H" else b"")  # Or else assume-unchanged or skip-worktree
        if len(paths) != listing.count(b"\0"):
            raise TaskError("internal", "Cannot read `git ls-files --debug`; report your version of git.")
        # Converting line ends, `ident` or an encoding changes the size, and a missing blob has none.
        measure = ("cat-file", "--buffer", "--batch-check=%(objectsize)")
        blobs = self._git.run(*measure, stdin=b"\n".join([*oids, b""]), borrow=self._lender).splitlines()
        found = []
        for path, oid, length, blob in zip(paths, oids, lengths, blobs, strict=True):
            if length != blob:
                found.append(path)
            elif len(blob) > _SMALL_DIGITS:
                self._sizes[oid.decode()] = size = int(blob)
                if size > sizes.MAX_FILE_BYTES:
                    found.append(path)
        if filtered:
            ask = ("check-attr", "-z", "--stdin", "filter")
            drivers = split(self._git.run(*ask, stdin=join(paths), borrow=self._lender))[2::3]
            found += (path for path, driver in zip(paths, drivers, strict=True) if driver != b"unspecified")
        return found

    def _hash(self, paths: Sequence[bytes], ignored: set[bytes]) -> None:
        disk, weights = Disk(self._git.cwd), {}
        for path in paths:
            self._git.processes.check()
            try:
                if status := disk.file(path):
                    if mode_of(status) != SYMLINK and not os.access(disk.root + path, os.R_OK):
                        ignored.add(path)
                    elif status.st_size > sizes.MAX_FILE_BYTES:
                        self.unread[path] = FileVersion.unread(pack(status))
                    else:
                        weights[path] = status.st_size
            except PermissionError:
                ignored.add(path)
        if sum(weights.values()) > sizes.MAX_UNSAVED_BYTES:
            excess = f"over {sizes.MAX_UNSAVED_BYTES >> 30} GB of its files are {sizes.UNSAVED}"
            raise sizes.too_large(self._git.cwd, excess, weights.items())
        files = list(weights)
        add = ["-c", "core.compression=0", "update-index", "--add", "--remove", "--replace", "-z", "--stdin"]
        if len(files) > _PACK_FROM and self._can_pack():
            add[:0] = ["-c", "core.bigFileThreshold=0"]
        for start in range(0, len(files), _BATCH):
            self._git.run(*add, stdin=join(files[start : start + _BATCH]))

    def _can_pack(self) -> bool:
        """Whether update-index puts all its "big" files in one pack, and not each in its own."""
        return [int(number) for number in re.findall(rb"\d+", self._git.run("version"))] >= [2, 39]

    def entries(self, paths: Collection[bytes]) -> dict[bytes, FileVersion]:
        """The starting version of those of `paths` that had one."""
        records = (record.split(b"\t", 1) for record in split(self._git.run("ls-files", "-sz", "--", *paths)))
        return {path: _entry(*fields.split()[:2]) for fields, path in records if path in paths}

    @contextmanager
    def touched(self) -> Iterator[Callable[[], dict[bytes, FileVersion]]]:
        """Start a search. The function waits for the starting version of each file that may have changed."""

        def found() -> dict[bytes, FileVersion]:
            records = split(wait()[0])
            return {
                path: _entry(*fields[1:].split()[0:3:2])
                for fields, path in zip(records[::2], records[1::2], strict=True)
            }

        with self._git.spawn("diff-files", "-z", "--relative", "--ignore-submodules=dirty", ".") as wait:
            yield found

    def keep(self, entries: dict[bytes, FileVersion], objects: Objects) -> None:
        """Copy borrowed blobs into the snapshot, before a `git gc` of the user's can prune them."""
        batch: dict[str, bytes] = {}
        room = _KEPT_AT_ONCE
        for path, entry in entries.items():
            if entry.oid not in objects:
                batch[entry.oid] = path
                if (room := room - self._sizes.get(entry.oid, _SMALL)) <= 0:
                    self._copy(batch, objects)
                    batch, room = {}, _KEPT_AT_ONCE
        if batch:
            self._copy(batch, objects)

    def _copy(self, wanted: dict[str, bytes], objects: Objects) -> None:
        stdin = "".join(f"{oid}\n" for oid in wanted).encode()
        output = self._git.run("cat-file", "--buffer", "--batch", stdin=stdin, borrow=self._lender)
        position = 0
        for path in wanted.values():
            start = output.index(b"\n", position) + 1
            size = output[position:start].split()[-1]
            if not size.isdigit():
                raise TaskError(
                    "internal",
                    f"Cannot diff {display(path)}: git's copy of its starting version was deleted during the "
                    "task. Remove .git or rewrite its history in a task of its own.",
                )
            objects.add(memoryview(output)[start : start + int(size)])
            position = start + int(size) + 1


def _entry(mode: bytes, oid: bytes) -> FileVersion:
    return FileVersion(mode, oid.decode())
