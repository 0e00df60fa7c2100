"""What a task's running calls can be writing. A change outside all of that is somebody else's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


class SeenWrites(Protocol):
    """Knows which paths a command has tried to change."""

    def written(self) -> Iterator[Path]: ...

    def covering(self) -> Callable[[str], bool]: ...


@dataclass(frozen=True, eq=False, slots=True)
class Scope:
    """One call's."""

    paths: Sequence[Path] | None = None
    """A file tool's targets. None stands for wherever the witness says or, with none, for anywhere."""
    witness: SeenWrites | None = None

    def covering(self) -> Callable[[str], bool]:
        if self.paths is not None:
            return {str(each) for path in self.paths for each in (path, *path.parents)}.__contains__
        return self.witness.covering() if self.witness else bool


class Scopes:
    """The event loop opens and closes them, and the tracker's thread reads them."""

    def __init__(self) -> None:
        self.open: tuple[Scope, ...] = ()

    def add(self, scope: Scope) -> None:
        self.open += (scope,)

    def remove(self, scope: Scope) -> None:
        self.open = tuple(each for each in self.open if each is not scope)

    def written(self) -> Iterator[Path]:
        return (path for scope in self.open if scope.witness for path in scope.witness.written())

    def covering(self) -> Callable[[str], bool]:
        """Whether an absolute path may have been changed by the task."""
        tests = [scope.covering() for scope in self.open]
        return lambda path: any(test(path) for test in tests)
