"""A whole task at ten times a usual size, against the usual size. Nothing may grow faster than its job, so
the goal is at most 10x. Tasks run on the native loop unless a row names another adapter. The command line's
times include starting Python, and so show less growth.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.clients import MODELS, agent
from benchmarks.harness import ADAPTERS, COMMAND, DONE, Bench, Row, check, completed, process, since
from benchmarks.native import reads
from benchmarks.tools import rules as deny_rules
from benchmarks.tools import tables


@dataclass
class _Job:
    steps: list[Any]
    folder: Callable[[], Path]
    files: int = 0
    """How many files it changes."""
    defaults: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


def _sizes(bench: Bench, usual: int) -> tuple[int, int]:
    usual = bench.size(usual, max(usual // 20, 1))
    return usual, 10 * usual


async def _growth(bench: Bench, what: str, jobs: dict[int, _Job]) -> AsyncIterator[Row]:
    async def in_python(running: Any, size: int) -> float:
        job = jobs[size]
        repo, start = job.folder(), time.perf_counter()
        result = await completed(running, f"Do job {size}.", repo, calls=len(job.steps), **job.options)
        spent = since(start)
        check(len(result.files) == job.files, f"{len(result.files)} files changed, not {job.files}")
        return spent

    async def on_command_line(size: int) -> float:
        job, config = jobs[size], bench.folder / "config.json"
        config.write_text(
            json.dumps({"adapter": "native", "model": MODELS["native"]} | job.defaults | job.options)
        )
        spent, output = await process(
            COMMAND, "run", f"Do job {size}.", "--repo", job.folder(), "--config", config, "--json"
        )
        events = [json.loads(line) for line in output.splitlines()]
        good = sum(event["type"] == "tool_result" and not event["is_error"] for event in events)
        written = sum(event["type"] == "file_write" for event in events)
        check((good, written) == (len(job.steps), job.files), output)
        return spent

    bench.model({f"Do job {size}.": [*job.steps, DONE] for size, job in jobs.items()})
    usual, large = jobs
    async with (
        agent("native", **jobs[usual].defaults) as one,
        agent("native", **jobs[large].defaults) as other,
    ):
        python = await bench.interleave(3, partial(in_python, one, usual), partial(in_python, other, large))
    shell = await bench.interleave(1, *(partial(on_command_line, size) for size in jobs), warm_up=False)
    for way, (small, big) in (("Python", python), ("command line", shell)):
        yield Row(f"{large:,} {what}, {way}", "ms", big, f"{usual:,}", small, 10)


def repo_size(bench: Bench) -> AsyncIterator[Row]:
    """A command that changes one file, in 5,000 and 50,000."""
    step = [{"shell": "date +%N > stamp"}]
    jobs = {size: _Job(step, partial(bench.shared_repo, size), files=1) for size in _sizes(bench, 5000)}
    return _growth(bench, "files in the repo", jobs)


def changed_files(bench: Bench) -> AsyncIterator[Row]:
    """A command that changes 100 and 1,000 files."""
    command = "for n in $(seq {}); do echo $n > new_$n.txt; done"
    jobs = {size: _Job([{"shell": command.format(size)}], bench.repo, size) for size in _sizes(bench, 100)}
    return _growth(bench, "changed files", jobs)


def result_size(bench: Bench) -> AsyncIterator[Row]:
    """A command that prints 1 and 10 MB."""
    command = "seq 9999999 | head -c {}000"
    jobs = {size: _Job([{"shell": command.format(size)}], bench.repo) for size in _sizes(bench, 1000)}
    return _growth(bench, "KB of a command's output", jobs)


def rules(bench: Bench) -> AsyncIterator[Row]:
    """Ten reads and a command under 200 and 2,000 rules."""
    steps = [*reads(10)[:-1], {"shell": "ls"}]
    jobs = {
        size: _Job(steps, bench.repo, defaults={"tools": {"deny": deny_rules(size)}})
        for size in _sizes(bench, 200)
    }
    return _growth(bench, "rules", jobs)


def mcp_tools(bench: Bench) -> AsyncIterator[Row]:
    """One call to a server with 20 and 200 tools."""
    step = [{"call": ["tables.look_up_0", {"key": "a"}]}]
    jobs = {size: _Job(step, bench.repo, defaults={"mcp": tables(size)}) for size in _sizes(bench, 20)}
    return _growth(bench, "MCP tools", jobs)


async def session_length(bench: Bench) -> AsyncIterator[Row]:
    """One more turn on a session of 30 and 300 steps."""
    sizes, repo, jobs = _sizes(bench, 30), bench.repo(), {}
    bench.model({f"Read {size} files.": reads(size) for size in sizes})
    async with agent("native") as running:
        for size in sizes:
            result = await completed(running, f"Read {size} files.", repo, calls=size)
            jobs[size] = _Job([], lambda: repo, options={"resume": result.session_id, "fork": True})
    async for row in _growth(bench, "steps in a forked session", jobs):
        yield row


async def concurrent_tasks(bench: Bench) -> AsyncIterator[Row]:
    """Tasks at once that write a file in a folder each: 5 and 50, or 1 and 10 on Claude Code."""

    async def burst(running: Any, count: int) -> float:
        repos, start = [bench.repo() for _ in range(count)], time.perf_counter()
        await asyncio.gather(*(completed(running, "Write a file.", repo, calls=1) for repo in repos))
        return since(start)

    bench.model({"Write a file.": [{"write": ["new.py", "x = 1\n"]}, DONE]})
    for adapter in ADAPTERS:
        usual, large = _sizes(bench, 1 if adapter == "claude" else 5)
        async with agent(adapter) as running:
            await burst(running, 1)
            sides = partial(burst, running, usual), partial(burst, running, large)
            small, big = await bench.interleave(3, *sides, warm_up=False)
        yield Row(f"{adapter}: {large} tasks at once, Python", "ms", big, str(usual), small, 10)


BENCHMARKS = [repo_size, changed_files, result_size, rules, mcp_tools, session_length, concurrent_tasks]
