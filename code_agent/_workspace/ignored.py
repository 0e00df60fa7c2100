"""Which files a patch leaves out, by the ignore rules of the task's start, and which of them get a copy."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from code_agent._workspace import sizes
from code_agent._workspace.disk import parents
from code_agent._workspace.git import Git, join, split
from code_agent._workspace.survey import Survey


class IgnoreRules:
    def __init__(self, survey: Survey) -> None:
        self._home, self._rules, self._ignored = survey.git, survey.rules, survey.ignored
        self._tops: dict[bytes, bytes | None] = {b"": None}

    def top(self, path: bytes) -> bytes | None:
        """The outermost folder around `path`, or else `path` itself, that was ignored at the start."""
        folder = path[: path.rstrip(b"/").rfind(b"/") + 1]
        if folder not in self._tops:
            for each in [*reversed([parent + b"/" for parent in parents(folder)])]:
                if each not in self._tops:
                    above = self._tops[each[: each[:-1].rfind(b"/") + 1]]
                    self._tops[each] = above or (each if each in self._ignored else None)
        return self._tops[folder] or (path if path in self._ignored else None)

    def among(self, files: Collection[bytes]) -> set[bytes]:
        """Those of these new files that a patch leaves out."""
        found = {path for path in files if self.top(path) or not is_patchable(path)}
        rest = [b"./" + self._home.prefix + path for path in files if path not in found]
        if rest and self._git:
            asking = ("--no-literal-pathspecs", "check-ignore", "--no-index", "-z", "--stdin")
            with self._git.spawn(*asking, stdin=join(rest), ok=(0, 1)) as wait:
                found.update(path[2 + len(self._home.prefix) :] for path in split(wait()[0]))
        return found

    @cached_property
    def _git(self) -> Git | None:
        """A repository with those rules alone. Its work tree is empty, so no later `.gitignore` counts."""
        rules, home = b"\n".join(self._rules) + b"\n", self._home
        if all(not line.strip() or line.startswith((b"#", b"!")) for line in rules.split(b"\n")):
            return None
        (empty := home.path / "empty").mkdir()
        git = Git(home.processes, home.path / "rules", top=empty, cwd=empty, algorithm="sha1")
        (git.path / "info/exclude").write_bytes(rules)
        return git


class Allowance:
    """The room that is left for copies of ignored files."""

    def __init__(self, *, empty: bool = False) -> None:
        self._files = 0 if empty else sizes.MAX_IGNORED_FILES
        self._bytes = sizes.MAX_IGNORED_BYTES

    def choose(
        self, files: Iterable[bytes], group: Callable[[bytes], bytes], size: Callable[[bytes], int]
    ) -> tuple[list[bytes], list[bytes]]:
        """The files to copy, and the few that are too large for that.

        Small groups come first, so that `node_modules` cannot crowd out `.env`.
        """
        groups = defaultdict[bytes, list[bytes]](list)
        for path in files:
            groups[group(path)].append(path)
        chosen: list[bytes] = []
        for members in sorted(groups.values(), key=len):
            if len(members) <= self._files:
                self._files -= len(members)
                chosen += members
        chosen.sort(key=size)
        for count, path in enumerate(chosen):
            if size(path) > min(self._bytes, sizes.MAX_IGNORED_FILE_BYTES):
                return chosen[:count], chosen[count:]
            self._bytes -= size(path)
        return chosen, []


def is_patchable(path: bytes) -> bool:
    return b"/.git/" not in b"/%s/" % path.lower()
