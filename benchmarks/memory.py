"""What memory adds is the first token of a native task with 10,000 notes, less that of the same task without
memory, just before it.
"""

import time
from collections.abc import AsyncIterator

from benchmarks.clients import ours
from benchmarks.harness import Bench, Row, check, first_token, since


async def notes(bench: Bench) -> AsyncIterator[Row]:
    """A task's start, and a search, with 10,000 notes."""
    from code_agent import Memory
    from code_agent._features.memory.notes import TYPES

    async def added() -> float:
        without = await first_token(plain, repo)
        return await first_token(remembering, repo) - without

    async def search() -> float:
        start = time.perf_counter()
        found = await memory.search("Which port does service-42 listen on?")
        spent = since(start)
        check("service-42 " in found[0].text, found[0])
        return spent

    bench.model()
    memory, count = Memory(repo := bench.repo()), bench.size(10_000, 100)
    for n in range(count):
        text = f"The service-{n} listens on port {20_000 + n}, and its tests need the database to be running."
        await memory.add(text, TYPES[n % len(TYPES)])
    async with ours("native") as plain, ours("native", memory=True) as remembering:
        [starts] = await bench.interleave(15, added)
    [searches] = await bench.interleave(7, search)
    yield Row(f"what {count:,} notes add to a task's first token", "ms", starts, limit=20)
    yield Row(f"searching {count:,} notes", "ms", searches)


BENCHMARKS = [notes]
