"""Give one task to two agents in private copies, and keep the best change that passes. It needs both keys."""

import asyncio

from code_agent import race


async def main():
    standings = await race(
        ["claude", "codex"],
        "Write slug.py, with slug(text) that turns 'A B' into 'a-b'",
        check="""python3 -B -c 'from slug import slug; assert slug("A B") == "a-b"'""",
    )
    for entry in standings:
        print(entry.name, "passed" if entry.passed else "failed", f"with {entry.lines} lines")
    if standings.winner:
        await standings.winner.result.apply()
        print("Applied the change of", standings.winner.name)


asyncio.run(main())
