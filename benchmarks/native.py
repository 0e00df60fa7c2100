"""Each step reads one file, over the Responses API. We use the built-in Read, with every other built-in tool
on offer; a peer gets a plain function. The Runner's share is of CPU samples in which openai-agents is nearer
the top of the stack than our code. The long run has a window of 32,000 tokens, and compares its second fifth
with its last.
"""

import signal
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

from benchmarks import clients
from benchmarks.clients import Stream, agent
from benchmarks.harness import ANSWER, DONE, SMALL_REPO, Bench, Row, check, first_token, host_cpu, source


def reads(count: int) -> list[Any]:
    """A script of this many steps. They go round the small repo, since repeated calls count as a loop."""
    return [*({"read": source(n % SMALL_REPO)} for n in range(count)), DONE]


async def _cpu(stream: Stream, count: int, repo: Path) -> float:
    clients.files_read.clear()
    spent = await host_cpu(stream, f"Read {count} files.", repo)
    check(len(clients.files_read) == count, f"{len(clients.files_read)} files were read, not {count}")
    return spent


async def _runner_share(stream: Stream, count: int, repo: Path) -> float:
    def sample(_: int, frame: FrameType | None) -> None:
        while frame and not frame.f_globals.get("__name__", "").startswith(("agents.", "code_agent")):
            frame = frame.f_back
        samples.append(frame is not None and frame.f_globals["__name__"].startswith("agents."))

    samples: list[bool] = []
    signal.signal(signal.SIGPROF, sample)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        await _cpu(stream, count, repo)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return 100 * sum(samples) / len(samples)


async def steps(bench: Bench) -> AsyncIterator[Row]:
    """Host CPU for 100 and 200 tool steps."""
    counts = (bench.size(100, 5), bench.size(200, 10))
    bench.model({f"Read {count} files.": reads(count) for count in counts})
    repo = bench.repo()
    peers = {
        "openai-agents": (clients.openai_agents, 1 / 1.5),
        "pydantic-ai": (clients.pydantic_ai, 1 / 2),
        "deepagents": (clients.deepagents, 1 / 2),
    }
    async with AsyncExitStack() as exits:
        opened = [clients.ours("native"), *(client() for client, _ in peers.values())]
        streams = [await exits.enter_async_context(each) for each in opened]
        for stream in streams:
            await first_token(stream, repo)
        for count, rounds in zip(counts, (3, 2), strict=True):
            sides = (partial(_cpu, stream, count, repo) for stream in streams)
            own, *others = await bench.interleave(rounds, *sides, warm_up=False)
            for (name, (_, goal)), theirs in zip(peers.items(), others, strict=True):
                label = f"native: host CPU for {count} tool steps"
                yield Row(label, "ms", own, name, theirs, goal, headline=count == counts[0])
            share = await _runner_share(streams[0], count, repo)
            yield Row(f"the Runner's share of our {count} steps", "%", [share])


async def long_run(bench: Bench) -> AsyncIterator[Row]:
    """2,000 steps with compaction."""
    count, prompt = bench.size(2000, 100), "Read on and on."
    bench.model({prompt: reads(count), "Write the notes now": [{"say": "Files were read."}]}, once=prompt)
    host, compactions = psutil.Process(), 0
    marks: list[tuple[float, float]] = []
    async with agent("native", vendor={"native": {"context_window": bench.size(32_000, 8000)}}) as running:
        task = await running.run(prompt, repo_path=bench.repo())
        async for event in task.stream:
            if event.type == "tool_result" and not event.is_error:
                marks.append((time.perf_counter() * 1000, host.memory_info().rss / 1e6))
            compactions += event.type == "status" and event.phase == "compacting"
        result = await task.wait()
    check(result.text == ANSWER and len(marks) == count, result.error or f"{len(marks)} steps")
    check(compactions, "it never compacted")
    fifth = count // 5
    early, late = marks[fifth : 2 * fifth], marks[-fifth:]
    paces = [[(part[-1][0] - part[0][0]) / (fifth - 1)] for part in (late, early)]
    peaks = [[max(rss for _, rss in part)] for part in (late, early)]
    label = f"{count:,} steps with {compactions} compactions"
    yield Row(f"{label}: a late step's mean time", "ms", paces[0], "early", paces[1], 1.2)
    yield Row(f"{label}: RSS late", "MB", peaks[0], "early", peaks[1], 1.2)


BENCHMARKS = [steps, long_run]
