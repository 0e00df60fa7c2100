"""Cancel is timed from the call to its Result. Saving is timed on the default store, with a call and a result
of 1 KB for each step.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.clients import agent
from benchmarks.harness import ADAPTERS, Bench, Row, check, since

_TALK, _SLEEP = "Talk slowly.", "Run a slow command."


async def cancel(bench: Bench) -> AsyncIterator[Row]:
    """Cancel in mid-stream and in mid-command."""

    async def once(running: Any, prompt: str) -> float:
        task = await running.run(prompt, repo_path=(repo := bench.repo()))
        async for event in task.stream:
            if event.type in ("token", "tool_call"):
                break
        async with asyncio.timeout(30):
            while prompt == _SLEEP and not (repo / "started").exists():
                await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        start = time.perf_counter()
        result = await task.cancel()
        spent = since(start)
        check(result.status == "cancelled", result.error or result.status)
        return spent

    talk = {"say": {"text": " ".join(map(str, range(3000))), "chunks": 3000, "delay": 0.01}}
    bench.model({_TALK: [talk], _SLEEP: [{"shell": "touch started && sleep 60"}]})
    for adapter in ADAPTERS:
        async with agent(adapter) as running:
            samples = await bench.interleave(3, partial(once, running, _TALK), partial(once, running, _SLEEP))
        for moment, own in zip(("mid-stream", "mid-command"), samples, strict=True):
            yield Row(f"{adapter}: cancel in {moment}", "ms", own, limit=300)


def _session(name: str, folder: Path) -> Any:
    from code_agent import Session

    return Session(name, None, None, "Fix the failing test", "native", folder, time.time(), time.time())


async def saving(bench: Bench) -> AsyncIterator[Row]:
    """Saving a step, early and late in a session."""
    from code_agent import Message

    async def step(name: str) -> float:
        history = histories[name]
        fields: dict[str, Any] = {"call_id": str(len(history)), "name": "Read"}
        history.append(Message("tool_call", input={"file_path": "a.py"}, **fields))
        history.append(Message("tool_result", "x" * 1000, **fields))
        start = time.perf_counter()
        await sessions.store.save(_session(name, bench.folder), tuple(history))
        return since(start)

    histories: dict[str, list[Message]] = {"early": [], "late": []}
    async with aclosing(agent("native").sessions) as sessions:
        for name in ["late"] * 995 + ["early"] * 5:
            await step(name)
        samples = await bench.interleave(9, partial(step, "early"), partial(step, "late"), warm_up=False)
        for name, history in histories.items():
            check(await sessions.messages(name) == history, f"the {name} session differs")
    yield Row("saving a step, around step 10", "ms", samples[0], limit=2)
    yield Row("saving a step, around step 1,000", "ms", samples[1], "step 10", samples[0], limit=2)


async def listing(bench: Bench) -> AsyncIterator[Row]:
    """Listing 10,000 sessions."""
    from code_agent import Message

    async def once() -> float:
        start = time.perf_counter()
        listed = await sessions.list()
        spent = since(start)
        check(len(listed) == count, len(listed))
        return spent

    count = bench.size(10_000, 100)
    async with aclosing(agent("native").sessions) as sessions:
        for n in range(count):
            await sessions.store.save(_session(str(n), bench.folder / str(n % 100)), [Message("user", "Hi")])
        [samples] = await bench.interleave(7, once)
    yield Row(f"listing {count:,} sessions", "ms", samples, limit=100)


BENCHMARKS = [cancel, saving, listing]
