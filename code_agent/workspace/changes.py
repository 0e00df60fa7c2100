"""Changes to files, as events and results carry them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from code_agent.workspace.disk import display

if TYPE_CHECKING:
    from code_agent.backends.restoring import Restore

ChangeKind = Literal["added", "modified", "deleted", "renamed"]


@dataclass(slots=True, frozen=True)
class Hunk:
    """One `@@` block of a unified diff."""

    old_start: int
    old_lines: int
    new_start: int
    new_lines: int
    lines: list[str]
    """Each with its leading space, `+`, `-` or backslash, and without its line feed."""


@dataclass(slots=True, frozen=True)
class FileChange:
    """What happened to one file. Every string is valid Unicode, whatever bytes the file holds."""

    path: str
    """Relative to the workspace."""
    change: ChangeKind
    old_path: str | None = None
    """Where a renamed file was."""
    diff: str = ""
    """A unified diff. A binary file has a one-line notice for a body; an unreadable one has nothing."""
    added: int = 0
    removed: int = 0
    hunks: list[Hunk] = field(default_factory=list)
    binary: bool = False


@dataclass(slots=True, frozen=True)
class Changes:
    """The net change of a task."""

    patch: bytes = field(default=b"", repr=False)
    """The exact change, for `git apply`. Only `public` may be shown or stored in a session."""
    files: list[FileChange] = field(default_factory=list)
    restore: "Restore | None" = None
    """What undoes it, if some of it is not on the host's disk."""
    secret: frozenset[bytes] = frozenset()
    """The files of the patch that the task may not read, or whose part holds a model's key."""
    ignored: Sequence[str] = ()
    """The changed files and folders that no patch holds."""
    replaces_ignored: bool = False
    """Whether any of those was there before, so that undoing the patch alone could lose it."""
    unrestorable: Sequence[str] = ()
    known: bool = True

    @property
    def public(self) -> bytes:
        """The patch without its secret files."""
        from code_agent.workspace.patch import sections

        if not self.secret:
            return self.patch
        parts = (
            part for part in sections(self.patch) if self.secret.isdisjoint((part.old_path, part.new_path))
        )
        return b"".join(part.whole for part in parts)

    @property
    def outside_patch(self) -> list[str]:
        return sorted({*self.ignored, *map(display, self.secret)})

    @property
    def lacks(self) -> list[str]:
        """What undo or apply needs beyond the public patch."""
        return self.outside_patch if self.secret or self.replaces_ignored else []

    @property
    def diff(self) -> str:
        """The change as text, for reading."""
        return "".join(file.diff for file in self.files)
