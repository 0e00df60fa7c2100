"""A cold task has a new agent or client, and a new vendor process, in a host that has done its imports.
The other rows each take a fresh Python process.
"""

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from benchmarks.clients import MODELS, PEERS, Client, agent, ours
from benchmarks.harness import (
    ADAPTERS,
    ANSWER,
    COMMAND,
    DONE,
    GREET,
    Bench,
    Row,
    completed,
    first_token,
    in_fresh_process,
    process,
    process_time,
    since,
    source,
)

_WORK = "Read, write and run."
_SDKS = {"claude_agent_sdk", "openai_codex", "agents", "openai", "anthropic", "mcp"}


async def imports(bench: Bench) -> AsyncIterator[Row]:
    """Import the package and make an agent."""

    async def timed(code: str, after: str = "") -> float:
        clock = f"import sys, time; t = time.perf_counter(); {code}; print(time.perf_counter() - t); {after}"
        return float((await process(sys.executable, "-c", clock))[1]) * 1000

    making = "from code_agent import create_agent, {0}; create_agent({0}())"
    no_sdk = f"loaded = {_SDKS} & set(sys.modules); assert not loaded, loaded"
    classes = ("ClaudeCodeAgent", "CodexAgent", "NativeAgent")
    sides = [partial(timed, making.format(name), no_sdk) for name in classes]
    peer, *own = await bench.interleave(15, partial(timed, "import openai_codex"), *sides, warm_up=False)
    for adapter, samples in zip(ADAPTERS, own, strict=True):
        label = f"{adapter}: import and make an agent"
        yield Row(label, "ms", samples, "`import openai_codex`", peer, 1 / 4, headline=adapter == "codex")


async def cold(bench: Bench) -> AsyncIterator[Row]:
    """A cold task's first token."""

    async def once(client: Client) -> float:
        start = time.perf_counter()
        async with client() as stream:
            return await first_token(stream, repo, start)

    bench.model()
    repo = bench.repo()
    for adapter, (name, peer) in PEERS.items():
        own, theirs = await bench.interleave(5, partial(once, partial(ours, adapter)), partial(once, peer))
        yield Row(f"{adapter}: a cold task's first token", "ms", own, name, theirs, 1.2)


async def one_shot(bench: Bench) -> AsyncIterator[Row]:
    """The whole process of `code-agent run`."""
    bench.model()
    repo = bench.repo()
    for adapter, goal in (("claude", 1.1), ("codex", 1 / 2), ("native", None)):
        flags = (f"--repo={repo}", f"--adapter={adapter}", f"--model={MODELS[adapter]}")
        script = (sys.executable, "-m", "benchmarks.clients", adapter, GREET, repo)
        own, theirs = await bench.interleave(
            3,
            partial(process_time, COMMAND, "run", GREET, *flags, expected=ANSWER),
            partial(process_time, *script, expected=ANSWER),
            warm_up=adapter == "codex",  # it sets its home up on the first start
        )
        label = f"{adapter}: one-shot `code-agent run`"
        yield Row(label, "ms", own, PEERS[adapter][0], theirs, goal, headline=goal is not None)


async def longest_stall(adapter: str, repo: str) -> float:
    longest = 0.0

    async def tick() -> None:
        nonlocal longest
        while True:
            start = time.perf_counter()
            await asyncio.sleep(0.001)
            longest = max(longest, since(start) - 1)

    async with agent(adapter) as running:
        ticking = asyncio.create_task(tick())
        await asyncio.sleep(0)
        await completed(running, _WORK, Path(repo), calls=3)
    ticking.cancel()
    return longest


async def stalls(bench: Bench) -> AsyncIterator[Row]:
    """The longest stall of the event loop in a process's first task."""

    async def once(adapter: str) -> float:
        return await in_fresh_process(longest_stall, adapter, str(bench.repo()))

    bench.model({_WORK: [{"read": source(0)}, {"write": ["new.py", "x = 1\n"]}, {"shell": "ls"}, DONE]})
    samples = await bench.interleave(3, *(partial(once, each) for each in ADAPTERS), warm_up=False)
    for adapter, own in zip(ADAPTERS, samples, strict=True):
        yield Row(f"{adapter}: the event loop's longest stall, lazy imports included", "ms", own, limit=50)


BENCHMARKS = [imports, cold, one_shot, stalls]
