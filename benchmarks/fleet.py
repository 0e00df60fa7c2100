"""The caller, the model, `temporal server start-dev` and the workers share one machine, and the repo is
cloned from its disk. An event's delay is from its making on the worker to the caller's stream; a sample is
the worst of a task. History counts both of a task's workflows. A worker's CPU and memory (PSS) include its
children's. A step is a command that prints 1 KB and writes it to a file.
"""

import asyncio
import subprocess
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import psutil

from benchmarks.clients import agent
from benchmarks.harness import (
    ADAPTERS,
    ANSWER,
    COMMAND,
    DONE,
    GREET,
    SMALL_REPO,
    Bench,
    Row,
    added,
    check,
    since,
)

_TALK, _WORK, _STEPS, _WAIT = "Talk for a while.", "Add a module.", "Take many steps.", "Wait."
_TALK_S, _STEP_COUNT = 2, 20
_SCRIPTS: dict[str, list[Any]] = {
    _TALK: [[{"say": {"text": "word " * 50 * _TALK_S, "chunks": 50 * _TALK_S, "delay": 0.02}}, DONE]],
    _WORK: [{"write": ["new.py", "value = 1\n"]}, DONE],
    _STEPS: [*({"shell": f"seq 250 | tee step{n}.txt"} for n in range(_STEP_COUNT)), DONE],
    _WAIT: [[DONE, {"stall": None}]],
}


class _Fleet:
    def __init__(self, bench: Bench) -> None:
        from code_agent.testing.temporal import temporal_server

        bench.model(_SCRIPTS)
        self.address = bench.enter_context(temporal_server())
        self.url = bench.shared_repo(SMALL_REPO).as_uri()
        self.workers: list[subprocess.Popen[bytes]] = []
        self._bench = bench

    def start(self, workers: int, concurrency: int = 8) -> "_Fleet":
        """New workers, in place of any that it has."""
        while self.workers:
            (old := self.workers.pop()).terminate()
            old.wait()
        bench, flags = self._bench, ["--temporal", self.address, "--repos", self.url, f"-j{concurrency}"]
        logs = [bench.folder / f"worker-{n}.log" for n in range(workers)]
        for log in logs:
            with log.open("w") as file:
                worker = subprocess.Popen([COMMAND, "worker", *flags, "--adapter", "native"], stderr=file)
            self.workers.append(bench.enter_context(worker))
            bench.callback(worker.kill)
        for worker, log in zip(self.workers, logs, strict=True):
            while "Serving" not in log.read_text():
                check(worker.poll() is None, log.read_text())
                time.sleep(0.05)
        return self

    def agent(self, adapter: str = "native", **temporal: Any) -> Any:
        return agent(adapter, temporal={"address": self.address, **temporal}, repo_url=self.url)

    def total(self, measure: Any) -> float:
        """Over the first worker and its children."""
        worker, total = psutil.Process(self.workers[0].pid), 0.0
        for each in (worker, *worker.children(recursive=True)):
            with suppress(psutil.Error):
                total += measure(each)
        return total


async def _done(running: Any, prompt: str, **options: Any) -> Any:
    result = await running.prompt(prompt, **options)
    check(result.status == "completed" and result.text.endswith(ANSWER), result.error or result.text)
    return result


async def latency(bench: Bench) -> AsyncIterator[Row]:
    """The time that a fleet adds to a task, and to each event."""

    async def timed(running: Any, **options: Any) -> float:
        start = time.perf_counter()
        check((await _done(running, _WORK, **options)).files, "no patch")
        return since(start)

    async def worst_delay() -> float:
        task = await remote.run(_TALK)
        delays = [(time.time() - event.time) * 1000 async for event in task.stream]
        check((await task.wait()).status == "completed" and len(delays) > 1, "the task failed")
        return float(max(delays))

    async with _Fleet(bench).start(1).agent() as remote, agent("native", store=None) as local:
        there, here = await bench.interleave(
            15, lambda: timed(remote), lambda: timed(local, repo_path=bench.repo())
        )
        yield Row("time that a fleet adds to a task, with its clone", "ms", added(there, here), limit=500)
        [delays] = await bench.interleave(5, worst_delay)
        yield Row("an event's delay to the caller", "ms", delays, limit=300)


async def survival(bench: Bench) -> AsyncIterator[Row]:
    """200 tasks over two workers, one of which is killed halfway."""
    count, fleet, results = bench.size(200, 12), _Fleet(bench).start(2, bench.size(8, 3)), []
    start = time.perf_counter()
    async with fleet.agent(heartbeat_timeout=5) as running:
        for ending in asyncio.as_completed([running.prompt(_WORK) for _ in range(count)]):
            results.append(await ending)
            if len(results) == count // 2:
                fleet.workers[0].kill()
    whole = [it for it in results if it.status == "completed" and it.diff.endswith("\n+value = 1\n")]
    moved = sum(it.attempts > 1 for it in results)
    check(moved or bench.quick, "the killed worker had no task")
    yield Row(
        f"{count} tasks on two workers, one killed halfway: lost", "tasks", [count - len(whole)], limit=0
    )
    yield Row("the same: moved to the other worker", "tasks", [moved])
    yield Row("the same: time for all", "s", [since(start) / 1000])


async def cost(bench: Bench) -> AsyncIterator[Row]:
    """What a task costs the server and a worker, for sizing a fleet."""
    from temporalio.client import Client

    async def sample(running: Any, prompt: str) -> list[float]:
        before = fleet.total(lambda each: sum(each.cpu_times()[:4]))
        task_id, events = (await _done(running, prompt)).task_id, list[Any]()
        for name in (task_id, f"{task_id}/log"):
            await (handle := client.get_workflow_handle(name)).result()
            events += (await handle.fetch_history()).events
        cpu = fleet.total(lambda each: sum(each.cpu_times()[:4])) - before
        return [len(events), sum(each.ByteSize() for each in events) / 1000, cpu * 1000]

    fleet, at_once = _Fleet(bench), bench.size(10, 2)
    client = await Client.connect(fleet.address)
    for adapter in ADAPTERS[-1:] if bench.quick else ADAPTERS:
        async with fleet.start(1, at_once).agent(adapter) as running:
            prompts = (GREET, _STEPS, _TALK) if adapter == "native" else (GREET, _STEPS)
            await _done(running, GREET)
            sides = (lambda each=each: sample(running, each) for each in prompts)
            bare, *longer = await bench.interleave(3 if adapter == "native" else 1, *sides, warm_up=False)
            parts = {"a task of one reply": bare}
            for (name, count), own in zip(
                [("step", _STEP_COUNT), ("second of text", _TALK_S)], longer, strict=False
            ):
                parts[f"each {name}"] = [
                    [it / count for it in added(*pair)] for pair in zip(own, bare, strict=True)
                ]
            for name, samples in parts.items():
                events, size, cpu = map(list, zip(*samples, strict=True))
                if adapter == "native":
                    yield Row(f"history for {name}", "events", events)
                    yield Row(f"history for {name}, in bytes", "KB", size)
                yield Row(f"{adapter}: worker CPU for {name}", "ms", cpu)

            idle = fleet.total(lambda each: each.memory_full_info().pss) / 1e6
            for task in await asyncio.gather(*(running.run(_WAIT) for _ in range(at_once))):
                async for event in task.stream:
                    if event.type == "token":
                        break
                check(task.status == "running", task.status)
            busy = fleet.total(lambda each: each.memory_full_info().pss) / 1e6
            yield Row(
                f"{adapter}: worker memory for each of {at_once} tasks", "MB", [(busy - idle) / at_once]
            )
            yield Row(f"{adapter}: an idle worker's memory", "MB", [idle])


BENCHMARKS = [latency, survival, cost]
