"""A task's own change, kept apart from what others do in its folder. It blocks, on the tracker's thread."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from code_agent._workspace.changes import Changes
from code_agent._workspace.comparing import SecretFilter, compare
from code_agent._workspace.disk import FOLDER, parents
from code_agent._workspace.merging import without
from code_agent._workspace.objects import FileVersion, Status, Versions, same_content, same_file
from code_agent._workspace.record import Change, Record, lost, named
from code_agent._workspace.scopes import Scopes
from code_agent._workspace.snapshot import Pairs, Snapshot
from code_agent._workspace.tree import is_repository


class OwnChanges:
    def __init__(
        self,
        root: Path,
        snapshot: Snapshot,
        unreadable: Callable[[Path], bool],
        keys: Sequence[str],
        record: Record | None,
    ) -> None:
        self._root, self._snapshot, self._record = root, snapshot, record
        self._unreadable, self._keys = unreadable, [os.fsencode(key) for key in keys]
        self._changes: dict[bytes, Change] = {}
        self._unsaved: set[bytes] = set()
        self._patch_start: Versions = {}
        """Where the patch of an ignored file starts, if a command changed it before a file tool named it."""
        self._finished: Versions = {}
        self._beyond_undo: set[bytes] = set()
        self._denied_content: set[str] = set()
        """That of the denied files which the task changed, so that it stays hidden under another name."""

    def step(
        self, paths: Sequence[Path] | None, scopes: Scopes | None, *options: str, thorough: bool = False
    ) -> Changes:
        """Look at `paths`, or else everywhere, and give what the task did. With no `scopes`, it did all."""
        snapshot = self._snapshot
        if paths is None:
            written = snapshot.relative(scopes.written()) if scopes and snapshot.has_blind_spots else ()
            pairs = snapshot.look(None if thorough else written)
        else:
            pairs = snapshot.look_at(snapshot.relative(paths))
        # Only now, so that whatever made a change that was seen is among them.
        covers = scopes.covering() if scopes else lambda _: True
        root, own = os.path.join(self._root, ""), Pairs()
        for path, (old, new) in pairs.items():
            if _is_same(old, new):
                self._restate(path, old, new)
            elif covers(root + os.fsdecode(path).removesuffix("/")):
                own[path] = old, new
            elif path in self._changes:
                self._take_out(path, new)
        self._beyond_undo.update(path for path in snapshot.unreadable if covers(root + os.fsdecode(path)))
        for path in sorted(own):
            earlier = self._changes.get(path)
            if earlier or not self._in_anothers_repository(path):
                before = earlier.before if earlier else own[path][0]
                ignored = path in self._patch_start or not snapshot.in_patch(path)
                self._set(path, Change(before, own[path][1], ignored))
        return self._compare({path: pair for path, pair in own.items() if snapshot.in_patch(path)}, *options)

    def save(self, *, busy: bool) -> None:
        """Bring the record up to date. `busy` says that a call is under way."""
        if self._record:
            self._record.add(
                {path: self._changes.get(path) for path in self._unsaved}, self._snapshot.objects, busy=busy
            )
        self._unsaved.clear()

    def finish(self) -> Changes:
        """The net change as of the latest step."""
        changes, shown = self._changes, self._snapshot.in_patch
        pairs = {
            path: (self._patch_start.get(path, it.before), it.after)
            for path, it in changes.items()
            if shown(path)
        }
        self._finished = {path: after for path, (_, after) in pairs.items()}
        ignored = [path for path in changes if not shown(path) and _is_worth_naming(path)]
        return replace(
            self._compare(pairs, "--binary"),
            ignored=self._named(ignored),
            replaces_ignored=bool(self._patch_start) or any(changes[path].before for path in ignored),
            unrestorable=self._named([*lost(changes), *self._beyond_undo]),
        )

    def rebase(self) -> None:
        """Leave what `finish` last gave out of the change."""
        for path, entry in self._finished.items():
            self._patch_start.pop(path, None)
            if change := self._changes.get(path):
                self._set(path, Change(entry, change.after, ignored=False))

    def _set(self, path: bytes, change: Change) -> None:
        self._unsaved.add(path)
        if _is_same(change.before, change.after):
            self._changes.pop(path, None)
        else:
            self._changes[path] = change
            if change.before and _has_content(change.before) and self._is_denied(path):
                self._denied_content.add(change.before.oid)

    def _restate(self, path: bytes, old: FileVersion | None, new: FileVersion | None) -> None:
        """Note more about a file that is as it was, such as its content once a file tool names it."""
        if (change := self._changes.get(path)) and old and new and not path.endswith(b"/"):
            if (
                change.before
                and not change.before.is_read
                and self._snapshot.in_patch(path)
                and change.ignored
            ):
                self._patch_start.setdefault(path, new)
            if new.is_read or not old.is_read:
                self._set(path, change._replace(after=new))

    def _take_out(self, path: bytes, theirs: FileVersion | None) -> None:
        """Somebody else has changed a file that the task had changed; undo must keep that."""
        change, objects = self._changes[path], self._snapshot.objects
        before, whole = without(change.before, change.after, theirs, objects.read, objects.add)
        if not whole and not path.endswith(b"/"):
            self._beyond_undo.add(path)
        self._patch_start.pop(path, None)
        self._set(path, Change(before, theirs, change.ignored))

    def _in_anothers_repository(self, path: bytes) -> bool:
        """Undo takes back a repository that the task made, whole, and never a part of another one."""
        if b".git/" not in path.lower():
            return False
        folders = (folder for parent in parents(path.rstrip(b"/")) if is_repository(folder := parent + b"/"))
        return any((change := self._changes.get(folder)) is None or change.before for folder in folders)

    def _named(self, paths: Iterable[bytes]) -> list[str]:
        snapshot = self._snapshot
        return named(paths, lambda path: path if snapshot.in_patch(path) else snapshot.group(path))

    def _compare(self, pairs: Pairs, *options: str) -> Changes:
        old = {path: pair[0] for path, pair in pairs.items()}
        new = {path: pair[1] for path, pair in pairs.items()}
        denied = self._denied_content

        def is_denied(path: bytes) -> bool:
            return self._is_denied(path) or ((entry := new[path]) is not None and entry.oid in denied)

        snapshot = self._snapshot
        return compare(
            snapshot.git, snapshot.objects, old, new, SecretFilter(is_denied, self._keys), *options
        )

    def _is_denied(self, path: bytes) -> bool:
        return self._unreadable(self._root / os.fsdecode(path))


def _is_same(one: FileVersion | None, other: FileVersion | None) -> bool:
    if not (one and other):
        return one is other
    permissions = {one.permissions, other.permissions} - {None}
    return len(permissions) < 2 and (
        same_content(one, other) or (one.mode == other.mode and same_file(one, other))
    )


def _has_content(it: FileVersion) -> bool:
    return bool(it.mode != FOLDER and it.is_read and it.status and Status.unpack(it.status).size)


def _is_worth_naming(path: bytes) -> bool:
    return not path.endswith(b"/") or is_repository(path)
