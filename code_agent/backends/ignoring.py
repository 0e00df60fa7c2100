"""The `.gitignore` files of a backend."""

import posixpath
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePosixPath

from pathspec import GitIgnoreSpec
from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from code_agent.backends.composite import Routes, within
from code_agent.backends.protocol import FileInfo

_MAX_SKIPPED = 200


class Ignored:
    """Tells which paths below `folder` git would leave out, by the present rules. Making it blocks."""

    def __init__(self, routes: Routes, folder: str, files: Iterable[FileInfo]) -> None:
        self._routes, self._folders = routes, {folder: False}
        above = [each for each in PurePosixPath(folder).parents if routes.prefix(str(each)) is not None]
        found = [routes.stat(f"{each / '.gitignore'}") for each in above if self._same(str(each), folder)]
        found += (info for info in files if info.path.endswith("/.gitignore"))
        self._rules = {
            posixpath.dirname(info.path): _spec(data)
            for info, data in routes.contents([*filter(None, found)])
        }
        # Whoever names an ignored folder wants what is in it.
        if any(self._matches(str(each), "/") for each in (folder, *above)):
            self._rules = {place: rules for place, rules in self._rules.items() if within(place, folder)}

    def __call__(self, path: str, end: str = "") -> bool:
        if "/.git/" in f"{path.lower()}/":
            return True
        if not self._rules:
            return False
        return self.folder(posixpath.dirname(path)) or self._matches(path, end)

    def folder(self, path: str) -> bool:
        if path not in self._folders:
            self._folders[path] = self(path, "/")
        return self._folders[path]

    def folders(self) -> list[str]:
        """The ignored folders that were met so far, which a walk may pass over; the highest first."""
        met = self._folders
        tops = (path for path, ignored in met.items() if ignored and not met.get(posixpath.dirname(path)))
        return sorted(tops, key=len)[:_MAX_SKIPPED]

    def _matches(self, path: str, end: str) -> bool:
        above = path
        while above != "/":
            above = posixpath.dirname(above)
            if (rules := self._rules.get(above)) and self._same(above, path):
                answer = rules.check_file(path[len(above) :].lstrip("/") + end).include
                if answer is not None:
                    return answer
        return False

    def _same(self, one: str, other: str) -> bool:
        """One backend's rules stop at another's door."""
        return self._routes.prefix(one) == self._routes.prefix(other)


def _spec(data: bytes) -> GitIgnoreSpec:
    patterns: list[GitIgnoreSpecPattern] = []
    for line in data.decode("utf-8-sig", "surrogateescape").split("\n"):
        with suppress(ValueError):  # git passes over a line that it cannot read
            patterns += GitIgnoreSpec.from_lines([line.removesuffix("\r")], backend="simple").patterns
    return GitIgnoreSpec(patterns, backend="simple")
