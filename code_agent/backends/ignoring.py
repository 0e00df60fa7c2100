"""The `.gitignore` files of a backend."""

import posixpath
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePosixPath

from pathspec import GitIgnoreSpec
from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from code_agent.backends.composite import Routes, within
from code_agent.backends.protocol import FileInfo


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
        folder = posixpath.dirname(path)
        if folder not in self._folders:
            self._folders[folder] = self(folder, "/")
        return self._folders[folder] or self._matches(path, end)

    def _matches(self, path: str, end: str) -> bool:
        for above in map(str, PurePosixPath(path).parents):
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
