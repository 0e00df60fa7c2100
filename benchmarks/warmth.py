"""A new task's first token on a long-lived agent or client. Each timed task follows untimed ones of its own
side. A spare connection cannot help tasks that come back to back or in new folders, nor the first task, which
is the cold task above. `codex exec` has no deltas, so its first token is its whole, short message.
"""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from benchmarks.clients import PEERS, Stream, claude_connected, codex_exec, ours
from benchmarks.harness import Bench, Row, first_token

PAUSE_S = 0.8


async def _after_pause(stream: Stream, repo: Path) -> float:
    await first_token(stream, repo)
    await asyncio.sleep(PAUSE_S)
    return await first_token(stream, repo)


async def spaced(bench: Bench) -> AsyncIterator[Row]:
    """Tasks 0.8 s apart."""

    async def connected_by_hand() -> float:
        async with claude_connected(repo) as stream:
            await asyncio.sleep(PAUSE_S)
            return await first_token(stream, repo)

    bench.model()
    repo = bench.repo()
    for adapter, goal, other, other_goal in (
        ("claude", 1 / 5, "a `ClaudeSDKClient` connected beforehand", None),
        ("codex", 1 / 2, "`codex exec`", 1 / 5),
    ):
        name, client = PEERS[adapter]
        async with ours(adapter) as stream, client() as peer, codex_exec() as program:
            own, theirs, others = await bench.interleave(
                9,
                partial(_after_pause, stream, repo),
                partial(_after_pause, peer, repo),
                connected_by_hand if adapter == "claude" else partial(_after_pause, program, repo),
            )
        label = f"{adapter}: first token, tasks 0.8 s apart"
        yield Row(label, "ms", own, name, theirs, goal, headline=True)
        yield Row(label, "ms", own, other, others, other_goal, headline=other_goal is not None)


async def unhelped(bench: Bench) -> AsyncIterator[Row]:
    """Tasks back to back, and tasks in a new folder each."""

    async def back_to_back(stream: Stream) -> float:
        return [await first_token(stream, repo) for _ in range(3)][-1]

    async def new_folder(stream: Stream) -> float:
        folder = bench.repo()
        await asyncio.sleep(0.2)
        return await first_token(stream, folder)

    bench.model()
    repo = bench.repo()
    for adapter, (name, client) in PEERS.items():
        for case, once in (("back to back", back_to_back), ("a new folder each time", new_folder)):
            async with ours(adapter) as stream, client() as peer:
                own, theirs = await bench.interleave(3, partial(once, stream), partial(once, peer))
            yield Row(f"{adapter}: first token, {case}", "ms", own, name, theirs)


BENCHMARKS = [spaced, unhelped]
