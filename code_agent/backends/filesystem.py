"""The host's own disk."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from code_agent.backends.folder import Folder
from code_agent.backends.protocol import FileInfo, Kind
from code_agent.errors import ConfigError


class FilesystemBackend:
    """The default: `repo_path` and the rest of the disk, under the mode's rules, with `Bash`.

    With `root`, it is that folder alone, seen as `/`, with no `Bash`.
    """

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root = None if root is None else Path(os.path.realpath(os.path.expanduser(root)))
        if self.root and not (root and self.root.is_dir()):
            raise ConfigError(f'The root "{root}" of a FilesystemBackend is not a folder; make it first.')
        self._folder = Folder(str(self.root) if self.root else None)

    def stat(self, path: str) -> FileInfo | None:
        return FileInfo(*fields) if (fields := self._folder.stat(path)) else None

    def entries(self, folder: str) -> Mapping[str, Kind]:
        return self._folder.entries(folder)

    def walk(self, folder: str) -> Iterable[FileInfo]:
        return self.walk_without(folder, ())

    def walk_without(self, folder: str, skipped: Sequence[str]) -> Iterable[FileInfo]:
        return [FileInfo(*fields) for fields in self._folder.walk(folder, skipped)]

    def open(self, path: str) -> BinaryIO:
        return self._folder.open(path)

    def write(self, path: str, data: bytes, kind: Kind | None = None) -> None:
        self._folder.write(path, data, kind)

    def rename(self, source: str, target: str) -> bool:
        return self._folder.rename(source, target)

    def delete(self, path: str) -> None:
        self._folder.delete(path)


HOST = FilesystemBackend()
