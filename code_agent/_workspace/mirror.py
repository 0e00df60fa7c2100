"""Where an isolated task's copy is: under a private folder, at the whole path of the user's own."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from code_agent._workspace.changes import Changes
from code_agent._workspace.disk import SYMLINK
from code_agent._workspace.objects import algorithm_of, object_id
from code_agent._workspace.patch import FilePatch, describe, sections


@dataclass(frozen=True, slots=True)
class Mirror:
    """One prefix turns any path into its twin, so rules and links carry over without being parsed again."""

    root: Path
    origin: Path
    held: bool = False
    """Whether the origin is the workspace of a task that waits for this copy, so that no lock is needed."""
    outer: "Mirror | None" = None
    """The copy that the origin is, if it is one."""

    @property
    def workspace(self) -> Path:
        return self.twin(self.origin)

    def twin(self, path: str | Path) -> Path:
        return Path(f"{self.root}{path}")

    def variable(self, value: str) -> str:
        """PATH and its like, with the copy in place of the user's folder wherever the copy has that path."""

        def moved(entry: str) -> str:
            inside = entry.startswith("/") and Path(os.path.normpath(entry)).is_relative_to(self.origin)
            return str(self.twin(entry)) if inside and os.path.exists(self.twin(entry)) else entry

        value = self.outer.variable(value) if self.outer else value
        return ":".join(map(moved, value.split(":"))) if str(self.origin) in value else value

    def text(self, content: bytes) -> bytes:
        """A file's content, with the copy in place of the user's folder."""
        origin = re.escape(os.fsencode(self.origin))
        return re.sub(rb"(?<![\w./-])%s(?![\w.-])" % origin, lambda _: os.fsencode(self.workspace), content)

    def to_origin(self, changes: Changes) -> Changes:
        """The change, with its absolute links into the copy leading into the user's folder."""
        if os.fsencode(self.root) not in changes.patch:
            return changes
        moved = replace(changes, patch=b"".join(map(self._relinked, sections(changes.patch))))
        shown = {file.path: file for file in describe(moved.public, lambda _: False)}
        return replace(moved, files=[shown.get(file.path, file) for file in changes.files])

    def _relinked(self, part: FilePatch) -> bytes:
        whole = bytes(part.whole)
        if SYMLINK not in (part.old_mode, part.new_mode):
            return whole
        for sign, oid in ((b"-", part.old_oid), (b"+", part.new_oid)):
            prefix = b"\n" + sign + os.fsencode(self.root)
            if oid and (found := re.search(re.escape(prefix) + rb"(/.*)\n\\", whole)):
                home = object_id(algorithm_of(oid), found[1])
                whole = whole.replace(prefix, b"\n" + sign).replace(oid.encode(), home.encode(), 1)
        return whole
