"""Takes a recorded change out of its folder, or puts it back. It blocks, and the caller holds the lock."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from code_agent import processes
from code_agent._workspace import sizes
from code_agent._workspace.disk import EXECUTABLE, SYMLINK, Disk, display, mode_of, parents
from code_agent._workspace.merging import without
from code_agent._workspace.objects import FileVersion, Status, algorithm_of, object_id, pack
from code_agent._workspace.record import Change, Content, Record, lost, moved
from code_agent._workspace.swap import swap
from code_agent._workspace.tree import is_repository
from code_agent._workspace.undo import conflict, is_taken
from code_agent.errors import ConfigError

Verb = Literal["undo", "redo"]

_SUSPECT_BYTES = 1 << 20


class Outcome(NamedTuple):
    paths: list[bytes]
    """The files, or the folders of a change that has no files."""
    left: list[bytes]
    """The files that stay as they are, though the task changed them."""


def rewind(root: Path, record: Record, content: Content, verb: Verb) -> Outcome:
    """Raises ConflictError, and changes nothing, if a file that is not ignored has changed since."""
    changes = content.changes
    for path in changes:
        if {b"", b".", b".."} & set(path.removesuffix(b"/").split(b"/")):
            raise ConfigError(f"The undo record {record.path} is damaged: it names {display(path)}.")
    if verb == "redo":
        changes = {path: Change(it.after, it.before, it.ignored) for path, it in changes.items()}
    plan = _Plan(Disk(root), record, changes, verb, cut_off=verb == "undo" and not content.ended)
    plan.carry_out()
    return Outcome(sorted(plan.files if plan.files or plan.left else changes), sorted(plan.left))


class _Plan:
    """Takes each path from its `after` to its `before`."""

    def __init__(
        self, disk: Disk, record: Record, changes: dict[bytes, Change], verb: Verb, *, cut_off: bool
    ) -> None:
        self._disk, self._record, self._verb = disk, record, verb
        self._folders = {path: change for path, change in changes.items() if path.endswith(b"/")}
        self.files = {path: change for path, change in changes.items() if not path.endswith(b"/")}
        self.left: set[bytes] = set()
        self._seen = {path: self._status(path) for path in self.files}
        self._conflicts: set[bytes] = set()
        self._merged: dict[bytes, Change | None] = {}
        self._done: set[bytes] = set()
        """The files that are as they should be already."""
        # A renamed file goes back as itself, so it needs no copy and keeps its later edits.
        self._carried = {path: source for path, source in moved(self.files).items() if self._seen[source]}
        self._sort_out(cut_off)
        if verb == "undo":
            self._keep_what_may_be_the_only_copy(lost(changes))
        self._keep_repositories_whole()
        for path in self._coming() - (leaving := self._leaving()):
            if is_taken(disk, path, leaving):
                self._give_way(path)
        if self._conflicts:
            raise conflict(self._conflicts, f"{verb}ne")

    def _sort_out(self, cut_off: bool) -> None:
        sources = set(self._carried.values())
        for path, change in list(self.files.items()):
            vacant = change.ignored and path in self._carried and not self._seen[path]
            if not (path in sources or vacant or self._holds(path, change.after)):
                if path not in self._carried and self._holds(path, change.before):
                    self._done.add(path)
                elif not (cut_off and self._merge(path, change)):
                    self._give_way(path)
            elif change.before and path not in self._carried and not self._record.holds(change.before):
                if not change.ignored and self._verb == "undo":
                    raise ConfigError(
                        f"Nothing was undone: there is no copy of {display(path)} from before the task, "
                        f"since a file of over {sizes.MAX_FILE_BYTES >> 20} MB gets none."
                    )
                if path in sources:  # it was moved over this file, and moves back all the same
                    self.files[path] = change._replace(before=None)
                else:
                    self._leave(path)
            elif change.ignored and self._seen[path] and not self._can_take(path):
                self._give_way(path)

    def _merge(self, path: bytes, change: Change) -> bool:
        """Keep what came after a killed task's last finished call, if it is in other lines."""
        status = self._seen[path]
        if not (status and change.before and change.after and self._record.holds(change.after)):
            return False
        if status.st_size > sizes.MAX_FILE_BYTES or not self._record.holds(change.before):
            return False
        objects = self._record.objects(change.after.oid)
        now = FileVersion(mode_of(status), objects.add(self._disk.read(path, status)), pack(status))
        before, whole = without(change.before, change.after, now, objects.read, objects.add)
        if whole:
            self._merged[path] = self.files[path] = Change(before, now, change.ignored)
        return whole

    def _give_way(self, path: bytes) -> None:
        """A later build changes ignored files, which must not stop the rest from being undone."""
        if self.files[path].ignored and path not in self._carried and path not in self._carried.values():
            self._leave(path)
        else:
            self._conflicts.add(path)

    def _leave(self, path: bytes) -> None:
        if self.files.pop(path, None):
            self.left.add(path)

    def _keep_what_may_be_the_only_copy(self, gone: list[bytes]) -> None:
        """As after `gzip big.csv`, or a move of a folder that was never looked into."""
        if not gone:
            return
        self.left.update(gone)
        folders = [it.before for path in gone if (it := self._folders.get(path)) and it.before]
        moved_before = max((Status.unpack(folder.status).changed for folder in folders), default=0)
        sources = set(self._carried.values())
        for path, change in list(self.files.items()):
            status = self._seen[path]
            if not status or change.before or path in sources:
                continue
            if (
                change.ignored
                or status.st_size >= _SUSPECT_BYTES
                or status.st_ctime_ns <= moved_before
                or b"\0" in self._disk.read(path, status)
            ):
                self._leave(path)

    def _keep_repositories_whole(self) -> None:
        """One that has been worked in since stays. `git status` alone may rewrite its index."""
        for folder in (path for path, it in self._folders.items() if is_repository(path) and not it.before):
            if not self._disk.is_folder(folder[:-1]):
                continue
            inside, index = set(self._walk(folder)), folder + b"index"
            if index in self.left and inside - self._leaving() == {index} and (status := self._status(index)):
                self.left.remove(index)
                now = FileVersion.unread(pack(status))
                self._merged[index] = self.files[index] = Change(None, now, ignored=True)
            if inside - self._leaving():
                for path in [path for path in self.files if path.startswith(folder)]:
                    del self.files[path]
                self.left = {path for path in self.left if not path.startswith(folder)} | {folder}

    def _walk(self, folder: bytes) -> Iterator[bytes]:
        for parent, _, names in os.walk(self._disk.root + folder):
            yield from (os.path.join(parent, name).removeprefix(self._disk.root) for name in names)

    def _leaving(self) -> set[bytes]:
        return {path for path in self.files if self._seen[path] and path not in self._done}

    def _coming(self) -> set[bytes]:
        return {path for path, change in self.files.items() if change.before and path not in self._done}

    def _status(self, path: bytes) -> os.stat_result | None:
        try:
            return self._disk.file(path)
        except PermissionError:
            return None

    def _can_take(self, path: bytes) -> bool:
        folder = os.path.dirname(self._disk.root + path)
        return os.access(folder, os.W_OK) or os.stat(folder).st_uid == os.geteuid()

    def _holds(self, path: bytes, entry: FileVersion | None) -> bool:
        status = self._seen[path]
        if not (status and entry):
            return not (status or entry)
        if mode_of(status) != entry.mode:
            return False
        now, then = Status.unpack(pack(status)), Status.unpack(entry.status) if entry.status else None
        if not entry.is_read:
            return then is not None and (now.size, now.modified) == (then.size, then.modified)
        if now.size > sizes.MAX_FILE_BYTES:
            return False
        return object_id(algorithm_of(entry.oid), self._disk.read(path, status)) == entry.oid

    def carry_out(self) -> None:
        root, leaving, coming = Path(os.fsdecode(self._disk.root)), self._leaving(), self._coming()
        for path in leaving - {source for path, source in self._carried.items() if path in coming}:
            self._keep(path)
        if self._merged and self._verb == "undo":
            self._record.add(self._merged, None, busy=False)

        def prepare(drafts: Disk) -> None:
            for path in coming:
                os.makedirs(os.path.dirname(drafts.root + path), exist_ok=True)
                self._draft(path, drafts.root + path)
            again = Disk(root)
            if edited := {path for path in leaving if _stamp(again.file(path)) != _stamp(self._seen[path])}:
                raise conflict(edited, f"{self._verb}ne")

        with self._writable_folders():
            if leaving or coming:
                with tempfile.TemporaryDirectory(dir=processes.temp_root()) as private:
                    (draft := Path(private, "draft")).mkdir()
                    swap(root, draft, self._verb, leaving, coming, prepare)
            for path in coming & self._carried.keys():
                self._dress(self._disk.root + path, self.files[path].before, self._carried[path])
            self._settle_folders(Disk(root))
        disk = Disk(root)
        for path, change in sorted(self._folders.items(), reverse=True):
            with suppress(OSError):
                if change.before and change.before.status and disk.is_folder(path[:-1]):
                    _own(disk.root + path[:-1], Status.unpack(change.before.status))

    @contextmanager
    def _writable_folders(self) -> Iterator[None]:
        """Tasks leave read-only folders, as Go's module cache is, and edit the files in them."""
        above = {folder for path in (*self.files, *self._folders) for folder in parents(path.rstrip(b"/"))}
        with ExitStack() as afterwards:
            for folder in above:
                with suppress(OSError):
                    status = self._disk.lstat(folder)
                    if status and stat.S_ISDIR(status.st_mode) and not status.st_mode & stat.S_IWUSR:
                        os.chmod(self._disk.root + folder, status.st_mode | stat.S_IWUSR)
                        afterwards.callback(self._lock_again, folder, status.st_mode)
            yield

    def _lock_again(self, folder: bytes, mode: int) -> None:
        with suppress(OSError):
            if Disk(Path(os.fsdecode(self._disk.root))).is_folder(folder):
                os.chmod(self._disk.root + folder, mode)

    def _keep(self, path: bytes) -> None:
        """Nothing leaves the folder before the record has it."""
        entry, status = self.files[path].after, self._seen[path]
        assert entry and status
        if not entry.is_read:
            (kept := self._record.large(entry)).parent.mkdir(exist_ok=True)
            kept.unlink(missing_ok=True)
            _link(self._disk.root + path, os.fsencode(kept))
        elif not self._record.holds(entry):
            self._record.objects(entry.oid).add(self._disk.read(path, status))

    def _draft(self, path: bytes, draft: bytes) -> None:
        entry, _, ignored = self.files[path]
        assert entry
        if source := self._carried.get(path):
            _link(self._disk.root + source, draft)
            return
        if not entry.is_read:
            _link(os.fsencode(self._record.large(entry)), draft)
        elif entry.mode == SYMLINK:
            os.symlink(self._record.objects().read(entry.oid), draft)
        else:
            mode = 0o777 if entry.mode == EXECUTABLE else 0o666
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(self._record.objects().read(entry.oid))
            if ignored and entry.status:  # or a stale build would look newer than its sources
                os.utime(draft, ns=(Status.unpack(entry.status).modified,) * 2)
        self._dress(draft, entry, path)

    def _dress(self, target: bytes, entry: FileVersion | None, present: bytes) -> None:
        """Set the owner and permissions: those of the file `present`, unless the task changed them."""
        now, after = self._seen.get(present), self.files[present].after if present in self.files else None
        if not (entry and entry.status):
            return
        wanted = Status.unpack(entry.status)
        if now and after and after.mode == entry.mode and after.permissions == entry.permissions:
            wanted = Status.unpack(pack(now))
        _own(target, wanted)

    def _settle_folders(self, disk: Disk) -> None:
        for path, change in sorted(self._folders.items(), reverse=True):
            kept = any(parent + b"/" in self.left for parent in parents(path))
            if not (change.before or kept) and disk.is_folder(path[:-1]):
                with suppress(OSError):
                    os.rmdir(disk.root + path[:-1])
        made = Disk(Path(os.fsdecode(disk.root)))
        for path, change in sorted(self._folders.items()):
            if change.before and path not in self.left:
                with suppress(OSError):
                    if made.is_folder(path[:-1].rpartition(b"/")[0]) and not made.lstat(path[:-1]):
                        os.mkdir(disk.root + path[:-1], 0o700)


def _stamp(status: os.stat_result | None) -> tuple[int, int, int] | None:
    """Not its ctime, which a new link moves."""
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)


def _own(path: bytes, status: Status) -> None:
    with suppress(OSError):
        os.lchown(path, status.user, status.group)
    if not os.path.islink(path):
        with suppress(PermissionError):
            os.chmod(path, stat.S_IMODE(status.mode))


def _link(source: bytes, target: bytes) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # another file system, or one with no hard links
        shutil.copy2(source, target, follow_symlinks=False)
