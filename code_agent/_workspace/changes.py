"""Changes to files, as events and results carry them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from code_agent._workspace.disk import display
from code_agent._workspace.patch import sections
from code_agent.events import FileChange


class Restore(Protocol):
    """Undoes a change of which some is in a backend."""

    claimed: list[Path]

    def for_session(self, repo: Path, patch: bytes) -> tuple[bytes, Path]: ...

    async def __call__(self, log: Any, repo: Path, change: Any) -> list[str]: ...


@dataclass(slots=True, frozen=True)
class Changes:
    """The net change of a task."""

    patch: bytes = field(default=b"", repr=False)
    """The exact change, for `git apply`. Only `public` may be shown or stored in a session."""
    files: list[FileChange] = field(default_factory=list)
    restore: Restore | None = None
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
