"""What a backend is."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import BinaryIO, Literal, Protocol, runtime_checkable

Kind = Literal["file", "executable", "link", "folder", "special"]

REGULAR = ("file", "executable")
MAX_WHOLE_FILE = 64 * 2**20


@dataclass(frozen=True, slots=True)
class FileInfo:
    """What lies at a path."""

    path: str
    kind: Kind
    size: int = 0
    modified: float = 0
    """In seconds since the epoch."""
    version: str = ""
    """Differs whenever the content does. If it is empty, the file is read anew each time."""
    target: str = ""
    """What a link points to."""


@runtime_checkable
class Backend(Protocol):
    """A tree of files. Paths start with `/`, which is its root, and hold no `.` or `..`.

    The methods may block, and are called from several threads. They raise OSError, whose text the model sees.
    They follow no symbolic link, since rules judge a path as it is written.

    These are used if it has them, to save work: `read_many(paths)` yields the path and content of each that
    can be read; `walk_without(folder, skipped)` may leave out those folders; `rename(source, target)` moves a
    file, or returns False to have it copied.
    """

    def stat(self, path: str) -> FileInfo | None:
        """None if nothing is there."""

    def entries(self, folder: str) -> Mapping[str, Kind]:
        """What a folder holds, by name."""

    def walk(self, folder: str) -> Iterable[FileInfo]:
        """The files and links at any depth. Those in `.git` may be left out."""

    def open(self, path: str) -> BinaryIO:
        """A file's content, seekable."""

    def write(self, path: str, data: bytes, kind: Kind | None = None) -> None:
        """Create or replace a file in one step, with any missing folders.

        With no `kind`, a file keeps its own. For a link, `data` is what it points to.
        """

    def delete(self, path: str) -> None:
        """Remove a file or a link."""


@runtime_checkable
class Shell(Protocol):
    """What a backend adds to have `Bash`."""

    folder: str
    """The absolute path at which commands see the backend's root."""
    isolated: bool
    """Whether the caller accepts it as the boundary for commands, in place of our sandbox."""

    async def run(self, script: str, env: Mapping[str, str], output: Callable[[bytes, int], None]) -> int:
        """Run bash in `folder`, with these variables added, and return its exit code.

        `output` takes what it prints, piece by piece, with the number of bytes left out of a piece's middle.
        When it returns or is cancelled, all that it started has ended.
        """


def whole(backend: Backend, path: str) -> bytes:
    """All of a file."""
    with backend.open(path) as file:
        if file.seek(0, 2) > MAX_WHOLE_FILE:
            raise OSError(f"{path} is larger than {MAX_WHOLE_FILE >> 20} MB; use a command on it instead.")
        file.seek(0)
        return file.read()
