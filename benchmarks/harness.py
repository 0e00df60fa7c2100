"""What every benchmark uses: a scripted model, repos, interleaved samples, and rows with goals."""

import asyncio
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.clients import Stream

T = TypeVar("T")

ROOT = Path(__file__).parent.parent
COMMAND = Path(sys.executable).with_name("code-agent")
ADAPTERS = ("claude", "codex", "native")
GREET, ANSWER = "Greet the benchmark.", "Hello from the scripted model."
DONE = {"say": ANSWER}
SMALL_REPO = 20


@dataclass
class Row:
    """Samples of one figure. Less is always better."""

    label: str
    unit: str
    ours: list[float]
    against: str = ""
    theirs: list[float] = field(default_factory=list)
    times: float | None = None
    """The goal as a ratio: our median is at most this many times theirs."""
    limit: float | None = None
    """The goal as a figure: our median is at most this."""
    headline: bool = False

    @property
    def ratio(self) -> float:
        return statistics.median(self.ours) / statistics.median(self.theirs)

    @property
    def met(self) -> bool | None:
        if self.times is not None:
            return self.ratio <= self.times
        return None if self.limit is None else statistics.median(self.ours) <= self.limit


class Bench(ExitStack):
    """One benchmark's surroundings. It has a process of its own, with a built environment."""

    def __init__(self, shared: Path, *, quick: bool) -> None:
        super().__init__()
        self.quick, self._shared = quick, shared
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir=shared)))

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def model(self, scripts: Mapping[str, Sequence[Any]] | None = None, *, once: str = "") -> None:
        """Serve these replies, by prompt, from another process. The script `once` is used up as it goes."""
        path = self.folder / "script.json"
        listed = [
            {"when": prompt, "replies": replies, "repeat": prompt != once}
            for prompt, replies in {GREET: [DONE], **(scripts or {})}.items()
        ]
        path.write_text(json.dumps(listed))
        command = [sys.executable, "-m", "code_agent.testing", str(path)]
        server = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.callback(server.terminate)
        url = server.stdout.readline().strip() if server.stdout else ""
        check(url, "the scripted model did not start")
        os.environ.update(ANTHROPIC_BASE_URL=url, OPENAI_BASE_URL=f"{url}/v1")

    def repo(self) -> Path:
        """A new copy of the small repo."""
        copy = tempfile.mkdtemp(dir=self.folder)
        return Path(shutil.copytree(self.shared_repo(SMALL_REPO), copy, dirs_exist_ok=True))

    def shared_repo(self, files: int) -> Path:
        """A repo of this many files, fifty a folder, packed as a clone is, made once for the whole run."""
        repo = self._shared / f"repo-{files}"
        if not repo.exists():
            draft = Path(tempfile.mkdtemp(dir=self.folder))
            for n in range(files):
                path = draft / source(n)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text("".join(f"value_{n}_{line} = {line}\n" for line in range(20)))
            time.sleep(1)  # git rereads every file that is as new as its index
            for words in (
                "init -q",
                "add -A",
                "-c gc.auto=0 -c maintenance.auto=false commit -qm Start",
                "repack -adq",
            ):
                subprocess.run(["git", *words.split()], cwd=draft, check=True)
            draft.rename(repo)
        return repo

    async def interleave(
        self, rounds: int, *sides: Callable[[], Awaitable[T]], warm_up: bool = True
    ) -> list[list[T]]:
        """Each side's samples. The sides take turns, and each round starts with the next of them."""
        samples: list[list[T]] = [[] for _ in sides]
        for side in sides if warm_up else ():
            await side()
        for turn in range(self.size(rounds, 1)):
            for place in range(len(sides)):
                index = (turn + place) % len(sides)
                samples[index].append(await sides[index]())
        return samples


def source(n: int) -> str:
    """The path of a repo's nth file."""
    return f"src/{n // 2500}/{n // 50}/module_{n}.py"


def check(holds: object, otherwise: object) -> None:
    if not holds:
        raise RuntimeError(f"Wrong result: {str(otherwise)[-1000:]}")


def since(start: float) -> float:
    """The milliseconds since a reading of `time.perf_counter`."""
    return (time.perf_counter() - start) * 1000


def added(with_it: Sequence[float], without: Sequence[float]) -> list[float]:
    return [one - other for one, other in zip(with_it, without, strict=True)]


async def first_token(stream: Stream, repo: Path, start: float | None = None) -> float:
    """Run a greeting to its end, and give the milliseconds to its first text."""
    start, first, text = start or time.perf_counter(), 0.0, ""
    async with aclosing(stream(GREET, repo)) as pieces:
        async for piece in pieces:
            first, text = first or since(start), text + piece
    check(text == ANSWER, text)
    return first


async def host_cpu(stream: Stream, prompt: str, repo: Path, expected: str = ANSWER) -> float:
    """The milliseconds of CPU that all threads of this process spend on a task."""
    start = time.process_time()
    pieces = [piece async for piece in stream(prompt, repo)]
    spent = (time.process_time() - start) * 1000
    check("".join(pieces) == expected, "".join(pieces))
    return spent


async def completed(agent: Any, prompt: str, repo: Path, calls: int = 0, **options: Any) -> Any:
    """The Result of a task of ours, which must complete with this many good calls."""
    result = await agent.prompt(prompt, repo_path=repo, **options)
    check(result.status == "completed" and result.text == ANSWER, result.error or result.text)
    good = sum(not call.is_error for call in result.tool_calls)
    check(good == calls, f"{good} good calls, not {calls}: {result.tool_calls[-1:]}")
    return result


async def call_times(agent: Any, prompt: str, repo: Path, expected: str, **options: Any) -> list[float]:
    """The milliseconds from each `tool_call` event to its `tool_result`, which must hold `expected`."""
    task = await agent.run(prompt, repo_path=repo, **options)
    result = await task.wait()
    check(result.status == "completed" and result.tool_calls, result.error or "no calls")
    started, times = {}, []
    async for event in task.stream:
        if event.type == "tool_call":
            started[event.call_id] = event.time
        elif event.type == "tool_result":
            check(expected in event.output, event.output)
            times.append((event.time - started[event.call_id]) * 1000)
    return times


async def process(*command: str | Path, cwd: Path = ROOT, expected: str = "") -> tuple[float, str]:
    """A whole process's milliseconds and output."""
    start = time.perf_counter()
    done = await asyncio.to_thread(
        subprocess.run, command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    spent = since(start)
    check(done.returncode == 0 and expected in done.stdout, done.stdout + done.stderr)
    return spent, done.stdout


async def process_time(*command: str | Path, cwd: Path = ROOT, expected: str = "") -> float:
    return (await process(*command, cwd=cwd, expected=expected))[0]


async def in_fresh_process(function: Callable[..., Awaitable[float]], *arguments: str) -> float:
    code = (
        f"import asyncio, {function.__module__} as m; print(asyncio.run(m.{function.__name__}(*{arguments})))"
    )
    return float((await process(sys.executable, "-c", code))[1])
