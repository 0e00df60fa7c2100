"""Whole calls of the file tools on the host's disk. The other side is the same tools with the backend taken
out, so that they call the operating system themselves.
"""

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO
from unittest.mock import patch

from benchmarks.harness import Bench, Row, check, since, source


class _Direct:
    """Stands where the tools have a `Disk` and its backend, and is made once."""

    def __init__(self, workspace: Path) -> None:
        from code_agent.backends.folder import open_file, store

        self.workspace, self.backend, self.changing = workspace, self, threading.Lock()
        self.to_thread, self.write, self.exists, self._open = asyncio.to_thread, store, Path.exists, open_file

    def on_host(self, path: Path) -> bool:
        return True

    def open(self, path: Path) -> BinaryIO:
        return self._open(str(path))

    def load(self, path: Path) -> bytes:
        with self._open(str(path)) as file:
            os.fstat(file.fileno())  # for the limit on its size
            return file.read()

    def entries(self, folder: str) -> dict[str, str]:
        with os.scandir(folder) as scan:
            return {
                each.name: "link" if each.is_symlink() else "folder" if each.is_dir() else "" for each in scan
            }


async def protocol(bench: Bench) -> AsyncIterator[Row]:
    """What the backend protocol costs the local file tools."""
    from code_agent import Tool, ToolContext
    from code_agent.tools import builtin
    from code_agent.tools.builtin import declare

    async def once(tool: Tool, calls: list[dict[str, Any]], *, direct: bool) -> float:
        with patch.object(declare, "ToolFiles", lambda *_: plain) if direct else nullcontext():
            start = time.perf_counter()
            outputs = [await tool.run(arguments, context) for arguments in calls]
            spent = since(start)
        check(not any(output.is_error for output in outputs), outputs[0].text)
        return spent / len(calls)

    plain = _Direct(repo := bench.repo())
    context = ToolContext(
        task_id="task",
        call_id="call",
        workspace=repo,
        cancelled=threading.Event(),
        env={},
        emit=print,
        state={},
        exits=AsyncExitStack(),
    )
    file, swap = {"file_path": source(0)}, ("value_0_0 ", "changed ")
    cases: list[tuple[Tool, list[dict[str, Any]]]] = [
        (builtin.Read, [file] * 10),
        (builtin.Write, [{"file_path": "new.py", "content": "x = 1\n" * 100}] * 10),
        (builtin.Edit, [{**file, "old_string": a, "new_string": b} for a, b in (swap, swap[::-1])] * 5),
        (builtin.LS, [{"path": os.path.dirname(source(0))}] * 10),
        (builtin.Glob, [{"pattern": "*.py"}]),
        (builtin.Grep, [{"pattern": "value_0_1 "}]),
    ]
    for tool, calls in cases:
        sides = (partial(once, tool, calls, direct=direct) for direct in (False, True))
        ours, theirs = await bench.interleave(201, *sides)
        yield Row(f"{tool.name} through the backend", "ms", ours, "direct calls", theirs, times=1.05)


BENCHMARKS = [protocol]
