"""A batch's memory is the resident size of the Python process, after a garbage collection. Each task writes
a file in a private copy, and is stored as a session. Each `--help` sample is a whole process.
"""

import gc
import sys
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import psutil

from benchmarks.clients import agent
from benchmarks.harness import COMMAND, DONE, Bench, Row, check, process_time

_WORK = "Add a module."


async def memory(bench: Bench) -> AsyncIterator[Row]:
    """Memory over a batch of 1,000 tasks."""
    from code_agent import run_batch

    count, ended, sizes = bench.size(1000, 20), 0, []

    async def sample(record: dict[str, Any]) -> None:
        nonlocal ended
        check(record["files"] == ["new.py"], record)
        ended += 1
        if ended in (count // 5, count):
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss / 1e6)

    bench.model({_WORK: [{"write": ["new.py", "value = 1\n" * 500]}, DONE]})
    lines = [f"{_WORK} This is number {n}." for n in range(count)]
    async with agent("native", repo_path=bench.repo()) as running:
        summary = await run_batch(running, lines, bench.folder / "out", on_result=sample)
    check(summary.ok and ended == count, summary)
    label = f"native: memory after a batch of {count:,} tasks"
    yield Row(label, "MB", sizes[1:], f"after {count // 5} of them", sizes[:1], 1.05)


async def help(bench: Bench) -> AsyncIterator[Row]:
    """The whole process of `code-agent --help`."""
    own, bare = await bench.interleave(
        15,
        partial(process_time, COMMAND, "--help", expected="batch"),
        partial(process_time, sys.executable, "-c", "import argparse"),
    )
    yield Row("`code-agent --help`", "ms", own, "`python -c 'import argparse'`", bare, 3)


BENCHMARKS = [memory, help]
