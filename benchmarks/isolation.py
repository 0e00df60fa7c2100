"""Private copies and races. The copy is timed by itself, from an empty folder until a task could start in it.
The race's model takes two seconds a reply, and its slowest entrant is also timed alone, in place.
"""

import shutil
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from functools import partial

from benchmarks.clients import agent
from benchmarks.harness import ADAPTERS, DONE, Bench, Row, check, completed, process_time, since, source


async def copy(bench: Bench) -> AsyncIterator[Row]:
    """An isolated copy of 50,000 files against `git worktree add`."""
    from code_agent import processes
    from code_agent._workspace.mirror import Mirror
    from code_agent._workspace.worktree import Worktree

    async def ours() -> float:
        mirror, start = Mirror(processes.temp_root() / "copy-bench", repo), time.perf_counter()
        await (worktree := Worktree(mirror)).make()
        spent = since(start)
        check((mirror.workspace / source(files - 1)).is_file(), "the copy lacks a file")
        await worktree.remove()
        return spent

    async def git() -> float:
        spent = await process_time(
            "git", "worktree", "add", "-q", "--detach", bench.folder / "tree", cwd=repo
        )
        shutil.rmtree(bench.folder / "tree")
        await process_time("git", "worktree", "prune", cwd=repo)
        return spent

    repo = bench.shared_repo(files := bench.size(50_000, 500))
    own, theirs = await bench.interleave(3, ours, git)
    yield Row(f"an isolated copy of {files:,} files", "ms", own, "`git worktree add`", theirs, 1.2)


async def three_way(bench: Bench) -> AsyncIterator[Row]:
    """A three-way race against its slowest entrant."""
    from code_agent import race

    async def together() -> float:
        repo, start = bench.repo(), time.perf_counter()
        standings = await race(agents, prompt, check="test -e answer", repo_path=repo)
        spent = since(start)
        check(all(entry.passed for entry in standings), standings)
        return spent

    async def alone(index: int) -> float:
        repo, start = bench.repo(), time.perf_counter()
        await completed(agents[index], prompt, repo, calls=1)
        return since(start)

    prompt, thinking = "Write the answer.", {"stall": 0.2 if bench.quick else 2}
    bench.model({prompt: [[thinking, {"write": ["answer", "42\n"]}], [thinking, DONE]]})
    async with AsyncExitStack() as stack:
        agents = [await stack.enter_async_context(agent(adapter)) for adapter in ADAPTERS]
        own, *each = await bench.interleave(3, together, *(partial(alone, n) for n in range(len(agents))))
    yield Row("a three-way race", "ms", own, "its slowest entrant", max(each, key=sum), 1.3)


BENCHMARKS = [copy, three_way]
