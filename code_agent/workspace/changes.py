"""Changes to files, as events and results carry them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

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
    """The exact change, for `git apply`."""
    files: list[FileChange] = field(default_factory=list)
    restore: "Restore | None" = None
    """What undoes it, if some of it is not on the host's disk."""

    @property
    def diff(self) -> str:
        """The change as text, for reading."""
        return "".join(file.diff for file in self.files)
