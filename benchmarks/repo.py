"""In a packed repo of 50,000 files. No option turns the baseline off, so the task without one has it held
back until its first token. The step's diff is timed on the tracker itself; the other rows go through a task.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.clients import Pieces, Stream, agent, ours
from benchmarks.harness import (
    ADAPTERS,
    DONE,
    Bench,
    Row,
    added,
    call_times,
    check,
    first_token,
    process_time,
    since,
    source,
)


def _large(bench: Bench) -> Path:
    return bench.shared_repo(bench.size(50_000, 500))


async def _git_status(repo: Path) -> float:
    return await process_time("git", "status", "--porcelain", cwd=repo)


def _after_baseline(bench: Bench, step: dict[str, Any]) -> list[dict[str, Any]]:
    """A first reply that takes as long as a real model's, so that the baseline is over."""
    return [{"stall": 0.2 if bench.quick else 1.5}, step]


async def baseline(bench: Bench) -> AsyncIterator[Row]:
    """The first token with and without the baseline."""
    from code_agent.workspace.tracker import Tracker

    async def once(stream: Stream, hold: bool) -> float:
        async def start(tracker: Tracker) -> None:
            if hold:
                await spoken.wait()
            await real(tracker)

        async def watched(prompt: str, repo: Path) -> Pieces:
            async for piece in stream(prompt, repo):
                spoken.set()
                yield piece

        spoken, real = asyncio.Event(), Tracker.start
        await asyncio.sleep(0.4)
        with patch.object(Tracker, "start", start):
            return await first_token(watched, repo)

    bench.model()
    repo = _large(bench)
    for adapter in ADAPTERS:
        async with ours(adapter) as stream:
            own, held = await bench.interleave(15, partial(once, stream, False), partial(once, stream, True))
        yield Row(f"{adapter}: first token with the baseline", "ms", own, "without", held, 1.1)


async def diff(bench: Bench) -> AsyncIterator[Row]:
    """A step's diff against `git status`."""
    from code_agent.workspace.tracker import Tracker

    async def step() -> float:
        (repo / source(7)).write_text(f"now = {time.time()}\n")
        start = time.perf_counter()
        changes = await tracker.step()
        spent = since(start)
        check([change.path for change in changes] == [source(7)], changes)
        return spent

    repo = _large(bench)
    bench.callback((repo / source(7)).write_text, (repo / source(7)).read_text())
    async with aclosing(Tracker(repo)) as tracker:
        await tracker.start()
        own, git = await bench.interleave(9, step, partial(_git_status, repo))
    yield Row("the diff after a command", "ms", own, "`git status`", git, 2.5)


async def denial(bench: Bench) -> AsyncIterator[Row]:
    """What a `**/.env` denial adds to a command."""

    async def status() -> list[float]:
        return [await _git_status(repo)]

    repo, prompt = _large(bench), "Look for the secret."
    bench.callback((secret := repo / "src/0/1/.env").unlink)
    secret.write_text("SECRET=1\n")
    first, second = ({"shell": f"grep -q SECRET {secret} && echo seen {n} || echo hidden"} for n in (1, 2))
    bench.model({prompt: [_after_baseline(bench, first), second, DONE]})
    async with agent("native") as running:
        denied, free, git = await bench.interleave(
            3,
            partial(call_times, running, prompt, repo, "hidden", tools={"deny": ["Read(**/.env)"]}),
            partial(call_times, running, prompt, repo, "seen"),
            status,
        )
    for index, which in enumerate(("a task's first command", "a later command")):
        cost = added([each[index] for each in denied], [each[index] for each in free])
        yield Row(f"a `**/.env` denial adds to {which}", "ms", cost, "`git status`", [t for [t] in git], 2)


async def grep(bench: Bench) -> AsyncIterator[Row]:
    """Grep against `rg`."""
    from code_agent.programs import find_program

    async def search() -> float:
        return (await call_times(running, prompt, repo, source(321)))[0]

    repo, prompt, pattern = _large(bench), "Search the repo.", r"value_321_\d+"
    bench.model({prompt: [_after_baseline(bench, {"call": ["Grep", {"pattern": pattern}]}), DONE]})
    rg = partial(process_time, str(find_program("rg")), "-l", pattern, ".", cwd=repo, expected=source(321))
    async with agent("native") as running:
        own, theirs = await bench.interleave(5, search, rg)
    yield Row("Grep", "ms", own, "`rg -l`", theirs, 1.3)


BENCHMARKS = [baseline, diff, denial, grep]
