"""Host CPU is that of the Python process, without the vendor's. Memory is PSS while every task is in
mid-reply: for us the host and its children, and for `codex exec` its processes alone.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.clients import PEERS, Client, Stream, codex_exec, ours
from benchmarks.harness import Bench, Row, check, first_token, host_cpu, in_fresh_process, since

_TALK, _HOLD = "Talk at length.", "Start, and hold on."


async def deltas(bench: Bench) -> AsyncIterator[Row]:
    """Host CPU for 20,000 deltas."""
    count = bench.size(20_000, 500)
    text = "".join(f"{n:05} " for n in range(count))
    bench.model({_TALK: [{"say": {"text": text, "chunks": count}}]})
    for adapter, goal in (("claude", 1.4), ("codex", 1 / 3), ("native", 1 / 4)):
        name, client = PEERS[adapter]
        async with ours(adapter) as stream, client() as peer:

            async def once(side: Stream) -> float:
                return await host_cpu(side, _TALK, bench.repo(), text)

            for side in (stream, peer):
                await first_token(side, bench.repo())
            own, theirs = await bench.interleave(3, partial(once, stream), partial(once, peer), warm_up=False)
        yield Row(f"{adapter}: host CPU for {count:,} deltas", "ms", own, name, theirs, goal, headline=True)


async def held_memory(side: str, *folders: str) -> float:
    async def hold(folder: str) -> None:
        async with aclosing(stream(_HOLD, Path(folder))) as pieces:
            check(await anext(pieces, None), "a task ended without a word")
            await everyone.wait()
            await everyone.wait()

    everyone, total = asyncio.Barrier(len(folders) + 1), 0
    async with ours("codex") if side == "ours" else codex_exec() as stream, asyncio.TaskGroup() as tasks:
        for folder in folders:
            tasks.create_task(hold(folder))
        await everyone.wait()
        host = psutil.Process()
        for each in host.children(recursive=True) + [host] * (side == "ours"):
            with suppress(psutil.NoSuchProcess):
                total += each.memory_full_info().pss
        await everyone.wait()
    return total / 1e6


async def crowd(bench: Bench) -> AsyncIterator[Row]:
    """100 Codex tasks at once, in 100 folders."""

    async def burst(client: Client) -> tuple[float, float]:
        start = time.perf_counter()
        async with client() as stream:
            ends = await asyncio.gather(
                *(first_token(stream, each) for each in repos), return_exceptions=True
            )
            spent = since(start)
        lost = [end for end in ends if isinstance(end, BaseException)]
        check(len(lost) < count, lost[:1])
        return spent / (count - len(lost)), len(lost)

    count = bench.size(100, 4)
    bench.model({_HOLD: [[{"say": "Started."}, {"think": "Holding on."}, {"stall": None}]]})
    repos = [bench.repo() for _ in range(count)]
    clients: list[Client] = [partial(ours, "codex"), codex_exec]
    for client in clients:
        async with client() as stream:
            await first_token(stream, repos[0])
    own, theirs = await bench.interleave(2, *(partial(burst, each) for each in clients), warm_up=False)
    label, peer = f"codex: {count} tasks at once", "`codex exec`"
    times = [[spent for spent, _ in side] for side in (own, theirs)]
    yield Row(f"{label}, time for each", "ms", times[0], peer, times[1], 1 / 2, headline=True)
    yield Row(f"{label}, lost in all rounds", "tasks", [sum(lost for _, lost in own)], limit=0)
    sides = (partial(in_fresh_process, held_memory, side, *map(str, repos)) for side in ("ours", "exec"))
    memory = await bench.interleave(1, *sides, warm_up=False)
    yield Row(f"{label}, memory", "MB", memory[0], peer, memory[1], 1 / 3, headline=True)


BENCHMARKS = [deltas, crowd]
