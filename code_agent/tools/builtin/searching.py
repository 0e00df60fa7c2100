"""Grep, Glob and Tree."""

import asyncio
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Literal

from annotated_types import Ge

from code_agent._system.loading import loading
from code_agent.tools.builtin.declare import MAX_TEXT, Declared, Refusal, disk_of, readable
from code_agent.tools.builtin.engines import MAX_COLUMNS, Engine, FoundLine, Query
from code_agent.tools.tool import ToolContext

if TYPE_CHECKING:
    from code_agent.tools.builtin.backend_search import BackendEngine

MAX_FOUND = 200
MAX_BRANCHES = 1000
_MAX_ENTRIES = 5000
_BATCH = 200


class _Scope:
    """The files that one call may report. A glob only filters the walk, so it cannot lead outside."""

    engine: "Engine | BackendEngine"

    def __init__(self, context: ToolContext, path: str, glob: str) -> None:
        self._context, disk = context, disk_of(context)
        self._workspace, self.folder = os.path.join(disk.workspace, ""), disk.workspace / path
        self._only: bytes | None = None
        self._glob = (
            "./" + glob[len(inside) :] if glob.startswith(inside := os.path.join(self.folder, "")) else glob
        )
        if self._glob.startswith(("/", "~/")) or ".." in self._glob.split("/"):
            raise Refusal(
                f'The glob "{glob}" leads outside path. Put the folder in path, and the rest in the glob.'
            )
        self._fits = _matcher(self._glob) if glob else lambda name: True
        on_host = disk.on_host(self.folder)
        info = None if on_host else disk.stat(self.folder)
        self.is_file = not (info.kind == "folder" if info else on_host and self.folder.is_dir())
        if self.is_file:
            with disk.open(self.folder) as file:
                if b"\0" in file.read(8000):
                    raise Refusal(f"{self.folder} is binary; inspect it with a command.")
            real = self.folder.resolve() if on_host else self.folder
            self.folder, self._only = real.parent, os.fsencode(real.name)
        self._real = self.folder.resolve() if on_host else self.folder
        if on_host:
            self.engine = Engine(self.folder)
        else:
            from code_agent.tools.builtin.backend_search import BackendEngine

            self.engine = BackendEngine(context, self.folder, info if self.is_file else None, self._shows)

    async def files(self, query: Query | None) -> Iterator[bytes]:
        """The files in order. Judging them takes time, so draw on the iterator in a thread."""
        if self._only:
            return self._wanted([self._only])
        simple = re.fullmatch(r"(?:[\w.*/-]*/)?([\w.*-]*[\w.]\*?|[\w.*-]*\{[\w.]+(?:,[\w.]+)*\})", self._glob)
        return self._wanted(
            await self.engine.files(query, simple[1] if simple and "**" not in simple[1] else "")
        )

    def _wanted(self, found: list[bytes]) -> Iterator[bytes]:
        for name in sorted(found):
            if self._shows(os.fsdecode(name)):
                yield name

    def _shows(self, name: str) -> bool:
        hidden = self._context.unreadable
        folders = {self.folder, self._real}  # the path may lead through a link
        return self._fits(name) and not (hidden and any(hidden(each / name) for each in folders))

    def show(self, name: bytes) -> str:
        """A path that the other tools accept: relative inside the workspace, else absolute."""
        path = os.path.normpath(os.path.join(self.folder, os.fsdecode(name)))
        return readable(path.removeprefix(self._workspace))


def _matcher(pattern: str) -> Callable[[str], bool]:
    with loading("wcmatch"):
        from wcmatch import glob

    flags = glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB | glob.NEGATE | glob.NEGATEALL
    # As in .gitignore, a glob without a slash fits a name at any depth.
    flags |= 0 if "/" in pattern else glob.MATCHBASE
    try:
        return glob.compile(pattern.removeprefix("./"), flags=flags).match
    except Exception as error:  # its class is private
        raise Refusal(f"The glob has too many alternatives: {error}.") from error


async def _take(files: Iterator[bytes], count: int) -> list[bytes]:
    return await asyncio.to_thread(lambda: list(islice(files, count)))


async def grep(
    context: ToolContext,
    pattern: Annotated[str, "A regular expression, in ripgrep's syntax."],
    path: Annotated[str, "The file or folder to search; the workspace by default."] = ".",
    glob: Annotated[str, 'Search only the files that fit this, such as "*.py" or "src/**/*.{ts,tsx}".'] = "",
    output_mode: Annotated[
        Literal["files_with_matches", "content", "count"],
        "Show the files (the default), their matching lines, or how many lines match in each.",
    ] = "files_with_matches",
    ignore_case: Annotated[bool, "Ignore case."] = False,
    numbers: Annotated[bool, "With content, show line numbers; true by default."] = True,
    after: Annotated[int, "With content, lines to show after each match.", Ge(0)] = 0,
    before: Annotated[int, "With content, lines to show before each match.", Ge(0)] = 0,
    around: Annotated[int, "With content, lines to show on both sides of each match.", Ge(0)] = 0,
    around_too: Annotated[int, "The same as -C.", Ge(0)] = 0,
    multiline: Annotated[bool, "Let a match span lines."] = False,
    head_limit: Annotated[int, "The most lines or files to show; 250 by default.", Ge(0)] = 250,
    offset: Annotated[int, "How many lines or files to skip first.", Ge(0)] = 0,
) -> str:
    """Search the content of files. Hidden files are searched; binary files, symbolic links and files that git
    ignores are not, unless path names them."""
    scope: _Scope = await disk_of(context).to_thread(_Scope, context, path, glob)
    query = Query(pattern, ignore_case, multiline)
    stop = offset + min(head_limit or _MAX_ENTRIES, _MAX_ENTRIES)
    around = around or around_too
    before, after = before or around, after or around
    files = await scope.files(query)
    entries: list[str] = []
    if output_mode == "files_with_matches" and not scope.is_file:
        entries = await asyncio.to_thread(lambda: [scope.show(name) for name in islice(files, stop + 1)])
    while len(entries) <= stop and (batch := await _take(files, _BATCH)):
        if output_mode == "content":
            lines = await scope.engine.lines(query, batch, before, after, stop + 1 - len(entries))
            for previous, line in zip([None, *lines], lines, strict=False):
                follows = previous and (previous.file, previous.number + 1) == (line.file, line.number)
                gap = "--\n" if (before or after) and entries and not follows else ""
                entries.append(gap + _shown(scope, line, numbers))
        else:
            for name, count in await scope.engine.counts(query, batch):
                entries.append(scope.show(name) + (f":{count}" if output_mode == "count" else ""))
    return _page(entries, offset, stop)


def _shown(scope: _Scope, line: FoundLine, numbers: bool) -> str:
    text = readable(line.text.decode("utf-8-sig", "surrogateescape")).removesuffix("\r")
    if len(text) > MAX_COLUMNS:
        text = f"{text[:MAX_COLUMNS]}… (line cut)"
    return (":" if line.matches else "-").join([scope.show(line.file), *[str(line.number)] * numbers, text])


def _page(entries: list[str], start: int, stop: int) -> str:
    shown: list[str] = []
    size = 0
    for entry in entries[start:stop]:
        if (size := size + len(entry) + 1) > MAX_TEXT:
            break
        shown.append(entry)
    if start + len(shown) < len(entries):
        shown.append(f"(There is more; narrow the search, or continue with offset={start + len(shown)}.)")
    return "\n".join(shown) or ("No more matches." if entries else "No matches.")


async def glob(
    context: ToolContext,
    pattern: Annotated[str, 'A glob, such as "src/**/*.{ts,tsx}". One without a slash fits at any depth.'],
    path: Annotated[str, "The folder to search; the workspace by default."] = ".",
) -> str:
    """Find files by name, the latest changed first. Hidden files are found; symbolic links and files that git
    ignores are not, unless path names their folder."""
    scope: _Scope = await disk_of(context).to_thread(_Scope, context, path, pattern)
    files = await scope.files(None)
    found = await asyncio.to_thread(sorted, files, key=lambda name: -scope.engine.modified(name))
    shown = [scope.show(name) for name in found[:MAX_FOUND]]
    if len(found) > MAX_FOUND:
        shown.append(f"({len(found) - MAX_FOUND} more; narrow the pattern or the path.)")
    return "\n".join(shown) or "No files found."


async def tree(
    context: ToolContext,
    path: Annotated[str, "The folder; the workspace by default."] = ".",
    depth: Annotated[int, "How many levels to show; 3 by default.", Ge(1)] = 3,
) -> str:
    """Show how a project is laid out, as an indented tree. A folder that is not opened has its number of
    files. Symbolic links, empty folders and files that git ignores are left out."""
    scope: _Scope = await disk_of(context).to_thread(_Scope, context, path, "")
    if scope.is_file:
        raise Refusal(f"{path} is a file; name a folder.")
    return await asyncio.to_thread(_draw, await scope.files(None), depth)


def _draw(files: Iterator[bytes], depth: int) -> str:
    # A folder's key ends in an empty name, so that it sorts just before what it holds.
    counts: Counter[tuple[str, ...]] = Counter()
    for name in files:
        *folders, last = os.fsdecode(name).removeprefix("./").split("/")
        counts.update((*folders[:level], "") for level in range(1, min(len(folders), depth) + 1))
        if len(folders) < depth:
            counts[*folders, last] = 1
    levels = {key: len(key) - (not key[-1]) for key in counts}
    sizes, shown = Counter(levels.values()), 1
    while shown < depth and sizes[shown + 1] and sum(sizes[n] for n in range(shown + 2)) <= MAX_BRANCHES:
        shown += 1
    lines = []
    for key in sorted(key for key in counts if levels[key] <= shown):
        inside = f" ({counts[key]} file{'s' * (counts[key] > 1)})" if levels[key] == shown else ""
        lines.append("  " * (levels[key] - 1) + (key[-1] or f"{key[-2]}/{inside}"))
    if len(lines) > MAX_BRANCHES:
        lines[MAX_BRANCHES:] = [f"({len(lines) - MAX_BRANCHES} more; use Glob to find them.)"]
    elif sizes[shown + 1]:
        lines.append(f"(Cut to depth {shown} to fit; give a folder as path to see into it.)")
    return readable("\n".join(lines)) or "No files found."


_FLAGS = {"ignore_case": "-i", "numbers": "-n", "after": "-A", "before": "-B", "around": "-C"}
Grep = Declared("Grep", grep, read_only=True, flags={**_FLAGS, "around_too": "context"}).tool
Glob = Declared("Glob", glob, read_only=True).tool
Tree = Declared("Tree", tree, read_only=True).tool
