"""Makes git take some tracked files for unchanged, by flags in its index, and takes the flags off again.

The lifeline runs this too, so it needs only the standard library.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field

# `stash` and `reset` respect only the second flag, and a sparse checkout drops it from files that exist.
_TAGS_WITHOUT = {"assume-unchanged": (b"H", b"S"), "skip-worktree": (b"H", b"h")}
"""Each flag, and the tags that `ls-files -v` gives a merged entry that lacks it."""


@dataclass
class Marks:
    """Those in one index file. Its methods raise OSError."""

    git: str
    index: str
    env: dict[str, str]
    """It keeps git from the repository's settings, which could name a program."""
    added: dict[str, set[bytes]] = field(default_factory=dict)
    """Only these come off again: the user may have set flags too."""

    def choose(self, names: Sequence[bytes]) -> bool:
        """Pick the tracked files at or below these names. Returns whether any lacks a flag."""
        folders, tags = tuple(name + b"/" for name in names), self._tags(self.index)
        chosen = [name for name in tags if (name + b"/").startswith(folders)]
        for flag, lacking in _TAGS_WITHOUT.items():
            self.added.setdefault(flag, set()).update(name for name in chosen if tags[name] in lacking)
        return any(self.added.values())

    def put_on(self) -> None:
        self._update(self.index, "--")

    def take_off(self) -> None:
        if os.path.realpath(self.index) != self.index or not os.path.isfile(self.index):
            return
        if not os.path.isdir(self.env["GIT_WORK_TREE"]):  # a linked work tree's index outlasts it
            return
        try:
            self._update(self.index, "--no-")
        except OSError:  # a git that was killed leaves its lock, which is not ours to remove
            with tempfile.TemporaryDirectory(dir=os.path.dirname(self.index)) as folder:
                self._update(copy := shutil.copy2(self.index, folder), "--no-")
                os.replace(copy, self.index)

    def _update(self, index: str, prefix: str) -> None:
        merged = {name for name, tag in self._tags(index).items() if tag not in b"Mm"}
        for flag, names in self.added.items():
            if present := names & merged:
                self._run(index, "update-index", prefix + flag, "-z", "--stdin", feed=b"\0".join(present))

    def _tags(self, index: str) -> dict[bytes, bytes]:
        return {line[2:]: line[:1] for line in self._run(index, "ls-files", "-vz").split(b"\0")[:-1]}

    def _run(self, index: str, *words: str, feed: bytes = b"") -> bytes:
        env = self.env | {"GIT_INDEX_FILE": index}
        try:
            done = subprocess.run(
                [self.git, *words],
                input=feed,
                capture_output=True,
                cwd=env["GIT_WORK_TREE"],
                env=env,
                timeout=30,
            )
        except subprocess.TimeoutExpired:
            raise OSError("git did not answer") from None
        if done.returncode:
            raise OSError(done.stderr.decode(errors="replace").strip().partition("\n")[0])
        return done.stdout
