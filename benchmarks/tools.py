"""A call is timed from its `tool_call` event to its `tool_result`. A bridged call's cost is a whole step less
a step that calls an unknown tool, which the vendor answers by itself. Memory is how far the host's peak RSS
rises over its RSS after a first, small task.
"""

import resource
import statistics
import sys
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.clients import Stream, agent, ours
from benchmarks.harness import (
    ADAPTERS,
    DONE,
    GREET,
    Bench,
    Row,
    added,
    call_times,
    check,
    completed,
    first_token,
    in_fresh_process,
    since,
    source,
)


def rules(count: int) -> list[str]:
    """Half for commands and half for paths. The last denies `forbidden`."""
    listed = [f"Read(private_{n}/**)" if n % 2 else f"Bash(program_{n} run:*)" for n in range(count - 1)]
    return [*listed, "Bash(forbidden:*)"]


def functions(count: int) -> list[Callable[..., str]]:
    def make(n: int) -> Callable[..., str]:
        def look_up(key: str, limit: int = 10) -> str:
            """Look a key up in one of the tables."""
            return f"found {key}"

        look_up.__name__ = f"look_up_{n}"
        return look_up

    return [make(n) for n in range(count)]


async def _median_call(*arguments: Any, **options: Any) -> float:
    return statistics.median(await call_times(*arguments, **options))


async def gate(bench: Bench) -> AsyncIterator[Row]:
    """The gate with 200 rules."""
    reads = [{"read": source(n)} for n in range(20)]
    commands = [{"shell": f"git status && ls src | forbidden {n}"} for n in range(20)]
    bench.model({"Read the files.": [*reads, DONE], "Run the commands.": [*commands, DONE]})
    repo = bench.repo()
    async with agent("native", tools={"deny": rules(200)}) as running:
        read, command = await bench.interleave(
            5,
            partial(_median_call, running, "Read the files.", repo, "value_"),
            partial(_median_call, running, "Run the commands.", repo, "Bash(forbidden:*)"),
        )
    yield Row("200 rules: a whole Read call, with the gate", "ms", read, limit=5)
    yield Row("200 rules: a line of three commands that the last rule denies", "ms", command, limit=5)


async def sandbox(bench: Bench) -> AsyncIterator[Row]:
    """What the sandbox adds to a command."""
    prompt = "Run the commands."
    probes = [{"shell": f"test -w .git && echo free || echo confined {n}"} for n in range(bench.size(10, 2))]
    bench.model({prompt: [*probes, DONE]})
    for adapter in ADAPTERS:
        async with agent(adapter) as running:
            inside, outside = await bench.interleave(
                3,
                partial(_median_call, running, prompt, bench.repo(), "confined"),
                partial(_median_call, running, prompt, bench.repo(), "free", sandbox="external"),
                warm_up=False,
            )
        yield Row(f"{adapter}: the sandbox adds to a command", "ms", added(inside, outside), limit=30)


async def bridge(bench: Bench) -> AsyncIterator[Row]:
    """What a bridged call adds to a step."""
    from code_agent import tool

    async def step(running: Any, name: str) -> float:
        repo, start = bench.repo(), time.perf_counter()
        await completed(running, f"Call {name}.", repo, calls=0 if name == "unknown" else steps)
        return since(start) / steps

    steps, (reader, writer) = bench.size(20, 3), functions(2)
    kinds = {
        "look_up_0": "a read-only Python tool",
        "look_up_1": "a Python tool that may write, with its diff,",
        "tables.look_up_0": "a read-only MCP tool on stdio",
    }
    names = ["unknown", *kinds]
    bench.model(
        {
            f"Call {name}.": [*({"call": [name, {"key": str(n)}]} for n in range(steps)), DONE]
            for name in names
        }
    )
    for adapter in ("claude", "codex"):
        async with agent(
            adapter, custom_tools=[tool(read_only=True)(reader), writer], mcp=tables(1)
        ) as running:
            await completed(running, GREET, bench.repo())
            plain, *bridged = await bench.interleave(
                5, *(partial(step, running, name) for name in names), warm_up=False
            )
        for kind, samples in zip(kinds.values(), bridged, strict=True):
            yield Row(f"{adapter}: {kind} adds to a step", "ms", added(samples, plain), limit=10)


def tables(count: int) -> dict[str, Any]:
    """The `mcp` option for a server with this many tools."""
    server = {"id": "tables", "command": sys.executable, "args": ["-m", __name__, str(count)]}
    return {"servers": [server | {"env": {"PYTHONPATH": str(Path(__file__).parent.parent)}}]}


async def many(bench: Bench) -> AsyncIterator[Row]:
    """What 200 tools add to a task's start."""

    async def once(stream: Stream) -> float:
        return await first_token(stream, bench.repo())

    bench.model()
    for adapter in ADAPTERS:
        async with ours(adapter, custom_tools=functions(200)) as laden, ours(adapter) as plain:
            samples = await bench.interleave(5, partial(once, laden), partial(once, plain))
        yield Row(
            f"{adapter}: 200 Python tools add to the first token, with no spare",
            "ms",
            added(*samples),
            limit=50,
        )


async def peak_rise(prompt: str, repo: str, expected: str) -> float:
    async with agent("native") as running:
        await completed(running, GREET, Path(repo))
        before = psutil.Process().memory_info().rss
        [call] = (await completed(running, prompt, Path(repo), calls=1)).tool_calls
    check(expected in call.output, call.output)
    return float(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 1e6


async def memory(bench: Bench) -> AsyncIterator[Row]:
    """Peak memory for a slice of a 1 GB file, and for a command that prints 1 GB."""
    megabytes, repo = bench.size(1000, 10), bench.repo()
    (repo / ".gitignore").write_text("huge.log\n")
    with (repo / "huge.log").open("w") as file:
        file.writelines(("x" * 99 + "\n") * 10_000 for _ in range(megabytes))
        file.write("the last line\n")
    end = {"file_path": "huge.log", "offset": megabytes * 10_000 - 50}
    steps = {
        "a slice at the end of a file of": {"call": ["Read", end]},
        "a command that prints": {"shell": "cat huge.log"},
    }
    bench.model({prompt: [step, DONE] for prompt, step in steps.items()})
    for prompt in steps:
        rise = await in_fresh_process(peak_rise, prompt, str(repo), "the last line")
        yield Row(f"memory for {prompt} {megabytes:,} MB", "MB", [rise], limit=100)


BENCHMARKS = [gate, sandbox, bridge, many, memory]

if __name__ == "__main__":
    from mcp.server import MCPServer
    from mcp.types import ToolAnnotations

    server: MCPServer[Any] = MCPServer("tables", log_level="ERROR")
    for function in functions(int(sys.argv[1])):
        server.add_tool(function, annotations=ToolAnnotations(read_only_hint=True))
    server.run()
