"""In a packed repo of 50,000 files. No option turns the baseline off, so the task without one has it held
back until its first token. The step's diff is timed on the tracker itself; the other rows go through a task.
"""

import asyncio
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from itertools import pairwise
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
    from code_agent._workspace.tracker import Tracker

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
    from code_agent._workspace.tracker import Tracker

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


async def tracking(bench: Bench) -> AsyncIterator[Row]:
    """What telling the task's change costs for each call, beside 1 GB of ignored files."""

    async def calls(prompt: str) -> list[float]:
        task = await running.run(prompt, repo_path=repo, permission_mode=mode)
        result = await task.wait()
        check([file.path for file in result.files] == ["notes.txt"], result.error or result.files)
        await result.undo()
        times = [event.time async for event in task.stream if event.type == "tool_call"]
        return [(later - earlier) * 1000 for earlier, later in pairwise(times)][1:]

    repo = _large(bench)
    bench.callback(shutil.rmtree, repo / "node_modules")
    bench.callback((exclude := repo / ".git/info/exclude").write_text, exclude.read_text())
    exclude.write_text("node_modules/\n")
    for n in range(bench.size(25_000, 100)):
        (path := repo / f"node_modules/{n // 10}/{n}.js").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(43_000))
    steps = {
        "a command": [{"shell": f"echo {n} > notes.txt"} for n in range(7)],
        "a file tool": [{"write": ["notes.txt", f"{n}\n"]} for n in range(7)],
    }
    bench.model({name: [_after_baseline(bench, each[0]), *each[1:], DONE] for name, each in steps.items()})
    time.sleep(0 if bench.quick else 2)  # a folder that has just changed is listed at every look
    async with agent("native") as running:
        git = [await _git_status(repo) for _ in range(5)]
        for name, mode in (("a command", "auto"), ("a command", "permissive"), ("a file tool", "auto")):
            label = f"{name} in `{mode}` mode, from one call to the next"
            yield Row(label, "ms", await calls(name), "`git status`", git)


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
    from code_agent._system.programs import find_program

    async def search() -> float:
        return (await call_times(running, prompt, repo, source(321)))[0]

    repo, prompt, pattern = _large(bench), "Search the repo.", r"value_321_\d+"
    bench.model({prompt: [_after_baseline(bench, {"call": ["Grep", {"pattern": pattern}]}), DONE]})
    rg = partial(process_time, str(find_program("rg")), "-l", pattern, ".", cwd=repo, expected=source(321))
    async with agent("native") as running:
        own, theirs = await bench.interleave(5, search, rg)
    yield Row("Grep", "ms", own, "`rg -l`", theirs, 1.3)


BENCHMARKS = [baseline, diff, tracking, denial, grep]
