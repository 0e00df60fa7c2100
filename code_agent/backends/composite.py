"""Several backends as one tree."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from code_agent.backends.filesystem import FilesystemBackend
from code_agent.backends.protocol import REGULAR, Backend, FileInfo, Kind
from code_agent.backends.tables import PersistentBackend
from code_agent.errors import ConfigError


def within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def is_host(backend: Backend) -> bool:
    return isinstance(backend, FilesystemBackend) and backend.root is None


def store_of(backend: Backend) -> Path | None:
    """Where a backend keeps its files on the host's disk."""
    if isinstance(backend, FilesystemBackend):
        return backend.root
    return backend.path if isinstance(backend, PersistentBackend) else None


def place_of(backend: Backend) -> Path:
    """The same for two backends that hold the same files. One with no store gets a made-up place."""
    return store_of(backend) or Path(os.devnull, str(id(getattr(backend, "session", backend))))


def checked(backend: object, where: str) -> Backend:
    if isinstance(backend, type) or not isinstance(backend, Backend):
        raise ConfigError(f"{where} must be a backend, such as StateBackend(), not {backend!r}.")
    return backend


class Routes:
    """Sends each path to the backend with the longest prefix, which sees only the rest of the path."""

    def __init__(self, table: Iterable[tuple[str, Backend]]) -> None:
        self.table: dict[str, Backend] = {}
        """By prefix, the longest first. None has a final slash, so the root's is empty."""
        for prefix, backend in table:
            parts = backend.table if isinstance(backend, Routes) else {"": backend}
            self.table |= {prefix.rstrip("/") + rest: each for rest, each in parts.items()}
        self.table = dict(sorted(self.table.items(), key=lambda item: -len(item[0])))
        for prefix, backend in self.table.items():
            if prefix and is_host(backend):
                raise ConfigError(
                    f"The whole disk cannot be put at {prefix}. Give FilesystemBackend a root, "
                    "or make it the default backend or the first environment."
                )
        # Its files would have two names, and a rule would hold for only one of them.
        if len({*map(place_of, self.table.values())}) < len(self.table):
            raise ConfigError("One backend is given for two places; give each place its own.")

    def prefix(self, path: str) -> str | None:
        return next((prefix for prefix in self.table if within(path, prefix)), None)

    def stat(self, path: str) -> FileInfo | None:
        if any(within(prefix, path) for prefix in self.table):
            return FileInfo(path, "folder")
        with self._route(path) as (backend, inner):
            return replace(info, path=path) if (info := backend.stat(inner)) else None

    def entries(self, folder: str) -> Mapping[str, Kind]:
        start = len(folder.rstrip("/")) + 1
        routed: dict[str, Kind] = {each[start:].partition("/")[0]: "folder" for each in self._below(folder)}
        if routed and self.prefix(folder) is None:
            return routed
        ignored = (FileNotFoundError,) if routed else ()
        with suppress(*ignored), self._route(folder) as (backend, inner):
            return {**backend.entries(inner), **routed}
        return routed

    def walk(self, folder: str, skipped: Sequence[str] = ()) -> Iterable[FileInfo]:
        """The folders in `skipped` may be left out."""
        below = self._below(folder)
        for start in below if below and self.prefix(folder) is None else [folder, *below]:
            prefix = self.prefix(start)
            # A folder that holds a route need not exist otherwise.
            ignored = (FileNotFoundError,) if below and start.rstrip("/") != prefix else ()
            with suppress(*ignored), self._route(start) as (backend, inner):
                own = [each[len(prefix or "") :] for each in skipped if self.prefix(each) == prefix]
                without = own and getattr(backend, "walk_without", None)
                listed = without(inner, own) if without else backend.walk(inner)
                found = (replace(info, path=f"{prefix}{info.path}") for info in listed)
                yield from (info for info in found if not below or self.prefix(info.path) == prefix)

    def open(self, path: str) -> BinaryIO:
        with self._route(path) as (backend, inner):
            return backend.open(inner)

    def write(self, path: str, data: bytes, kind: Kind | None = None) -> None:
        if any(within(prefix, path) for prefix in self.table):
            raise OSError(f"{path} is a folder; name a file in it.")
        with self._route(path) as (backend, inner):
            backend.write(inner, data, kind)

    def rename(self, source: str, target: str) -> bool:
        """Move a file in one step, with its whole mode. False if no one backend can."""
        with self._route(source) as (backend, old):
            rename, prefix = getattr(backend, "rename", None), self.prefix(source) or ""
            if not rename or self.prefix(target) != prefix:
                return False
            return rename(old, target[len(prefix) :]) is not False

    def delete(self, path: str) -> None:
        with self._route(path) as (backend, inner):
            backend.delete(inner)

    def contents(self, files: Sequence[FileInfo]) -> Iterator[tuple[FileInfo, bytes]]:
        """Each regular file with its content, but for those that are gone or closed."""
        groups: dict[str, dict[str, FileInfo]] = {}
        for info in files:
            if info.kind in REGULAR and (prefix := self.prefix(info.path)) is not None:
                groups.setdefault(prefix, {})[info.path[len(prefix) :]] = info
        for prefix, group in groups.items():
            backend = self.table[prefix]
            if many := getattr(backend, "read_many", None):
                yield from ((group[path], data) for path, data in many(list(group)))
                continue
            for path, info in group.items():
                with suppress(FileNotFoundError, PermissionError), backend.open(path) as file:
                    yield info, file.read()

    def _below(self, folder: str) -> list[str]:
        return [each for each in self.table if each != folder.rstrip("/") and within(each, folder)]

    @contextmanager
    def _route(self, path: str) -> Iterator[tuple[Backend, str]]:
        path = posixpath.join("/", path)
        if (prefix := self.prefix(path)) is None:
            raise OSError(f"{path} is outside the backend's root; use a path in {' or '.join(self.table)}.")
        backend = self.table[prefix]
        try:
            yield backend, path[len(prefix) :] or "/"
        except OSError as error:
            # The model knows a file by its path in this tree, not by where it is kept.
            if error.filename and not is_host(backend):
                error.filename = path
            elif root := getattr(backend, "root", None):
                error.args = (str(error).replace(f"{root}/", f"{prefix}/"),)
            raise


class CompositeBackend(Routes):
    """`default`, but for the folders in `routes`, as in `{"/memories/": other}`."""

    def __init__(self, default: Backend, routes: Mapping[str, Backend]) -> None:
        self.default = checked(default, "The default of a CompositeBackend")
        if not isinstance(routes, Mapping):
            raise ConfigError('The routes of a CompositeBackend must be a mapping, as {"/memories/": other}.')
        self.routes: dict[str, Backend] = {}
        for prefix, backend in routes.items():
            folder = prefix.removesuffix("/") if isinstance(prefix, str) else ""
            if not folder.startswith("/") or {"", ".", ".."} & {*folder[1:].split("/")} or "\0" in folder:
                raise ConfigError(f'The route "{prefix}" must be an absolute folder, such as "/memories/".')
            if folder in self.routes:
                raise ConfigError(f'The route "{prefix}" is given twice; keep one.')
            self.routes[folder] = checked(backend, f'The route "{prefix}"')
        super().__init__([("", default), *self.routes.items()])
