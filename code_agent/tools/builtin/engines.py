"""Searches a folder with ripgrep, or with `git grep` where there is none, to the same effect."""

import asyncio
import os
import re
import secrets
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from code_agent import processes
from code_agent._system.programs import find_program
from code_agent.tools.builtin.declare import Refusal

MAX_COLUMNS = 500

# Nothing of the host's: its variables name config files, and config files name programs.
_ENV = {
    "PATH": os.defpath,
    "LC_ALL": "C.UTF-8",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
}
_GIT_SETTINGS = (
    "core.fsmonitor=false",
    f"core.excludesFile={os.devnull}",
    "safe.bareRepository=explicit",
    "grep.fullName=false",
)


@dataclass(frozen=True, slots=True)
class Query:
    pattern: str
    ignore_case: bool = False
    multiline: bool = False


@dataclass(frozen=True, slots=True)
class FoundLine:
    file: bytes
    number: int
    matches: bool
    text: bytes


class Engine:
    """Files are named relative to `folder`. Symbolic links, `.git` and ignored files are left out."""

    def __init__(self, folder: Path) -> None:
        """It looks at the disk, so it blocks."""
        self.folder = folder
        self._rg = find_program("rg")
        self._root = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)
        self._env = _ENV
        if self._rg:
            return
        if not (git := find_program("git")):
            raise Refusal("Searching needs ripgrep or git; install one of them.")
        self._git = [git, "--no-pager", *(word for each in _GIT_SETTINGS for word in ("-c", each))]
        if self._root not in (None, folder):
            ask = [*self._git, "check-ignore", "--quiet", "--no-index", "."]
            if subprocess.run(ask, cwd=folder, env=_ENV, capture_output=True, timeout=10).returncode == 0:
                # git finds nothing in an ignored folder unless it is kept from seeing the repo.
                self._env = {**_ENV, "GIT_DIR": os.devnull}

    def modified(self, name: bytes) -> float:
        with suppress(OSError):
            return os.lstat(os.path.join(self.folder, os.fsdecode(name))).st_mtime
        return 0

    async def files(self, query: Query | None, names: str = "") -> list[bytes]:
        """The files that match, or all. `names` is a hint: a glob that the wanted files' names fit."""
        if self._rg:
            # A type, because --glob would bring ignored files back.
            narrow = [f"--type-add=wanted:{names}", "--type=wanted"] if names else []
            options = ["--files-with-matches", *self._query(query)] if query else ["--files"]
            output = await self._all([*options, *narrow])
        else:
            # ls-files needs a repo, so all files are listed as those that lack a random word.
            options = ["-l", "-I", *self._query(query)] if query else ["-LaF", "-e", secrets.token_hex(16)]
            output = await self._all(options)
        return output.split(b"\0")[:-1]

    async def counts(self, query: Query, files: Sequence[bytes]) -> list[tuple[bytes, int]]:
        output = await self._all(["-c", *self._query(query)], files)
        return sorted((name, int(n)) for name, n in re.findall(rb"(?:\./)?([^\0]+)\0(\d+)\n", output))

    async def lines(
        self, query: Query, files: Sequence[bytes], before: int, after: int, limit: int
    ) -> list[FoundLine]:
        """The first `limit` lines that match or stand near a match, in the order of the sorted `files`."""
        options = ["-n", f"-B{before}", f"-A{after}", *self._query(query)]
        # git marks a matching line only by giving it a column.
        options += ["-j1", "--no-heading"] if self._rg else ["--column"]
        shape = rb"([^\0]+)\0(\d+)(?:(:)|-)(.*)" if self._rg else rb"([^\0]+)\0(\d+)\0(\d+\0)?(.*)"
        found: list[FoundLine] = []
        rest = name_start = b""
        async with self._running(options, files) as output:
            while len(found) < limit and (chunk := await output.read(2**16)):
                *whole, rest = (rest + chunk).split(b"\n")
                rest = rest[: 4096 + 8 * MAX_COLUMNS]
                for line in whole:
                    if parts := re.match(shape, name_start + line):
                        found.append(FoundLine(parts[1], int(parts[2]), bool(parts[3]), parts[4]))
                        name_start = b""
                    elif line != b"--":
                        name_start += line + b"\n"
        return found[:limit]

    def _query(self, query: Query) -> list[str]:
        if "\0" in query.pattern:
            raise Refusal("The pattern holds a NUL character, which no text file does.")
        if query.multiline and not self._rg:
            raise Refusal("multiline needs ripgrep, which is not installed; search for one line instead.")
        return [
            "--engine=auto" if self._rg else "-P",
            *["-i"] * query.ignore_case,
            *["--multiline", "--multiline-dotall"] * query.multiline,
            *("-e", query.pattern),
        ]

    async def _all(self, options: list[str], files: Sequence[bytes] = ()) -> bytes:
        async with self._running(options, files) as output:
            return await output.read()

    def _command(self, options: list[str], files: Sequence[bytes]) -> list[str]:
        paths = [
            "--",
            *("./-" if name == b"-" else os.fsdecode(name) for name in files),
        ]  # - is standard input
        if self._rg:
            outside = [] if self._root else ["--no-require-git", "--no-ignore-parent"]
            walk = ["--hidden", "--glob=!.git", "--no-ignore-dot", "--no-ignore-global", *outside]
            form = ["--null", "--with-filename", "--no-messages", "--no-ignore-messages"]
            return [self._rg, "--no-config", *walk, *form, *options, *paths]
        walk = [] if files else ["--exclude-standard"]
        grep = ["--literal-pathspecs", "grep", "--no-index", "--no-textconv", "--no-color", "-z"]
        return [*self._git, *grep, *walk, *options, *paths]

    @asynccontextmanager
    async def _running(
        self, options: list[str], files: Sequence[bytes]
    ) -> AsyncIterator[asyncio.StreamReader]:
        argv, env = self._command(options, files), self._env
        pipe = subprocess.PIPE
        process = await processes.spawn(
            argv, env=env, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe
        )
        assert process.stdout and process.stderr
        complaints = asyncio.ensure_future(process.stderr.read())
        try:
            yield process.stdout
            if process.stdout.at_eof() and await process.wait() not in (0, 1) and (said := await complaints):
                raise Refusal(f"The search failed: {said[-2000:].decode(errors='replace').strip()}")
        finally:
            complaints.cancel()
            await processes.kill(process)
