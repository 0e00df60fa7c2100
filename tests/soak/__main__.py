"""Many mixed tasks on one long-lived agent, with seeded faults. Exits 1 if a promise breaks."""

import argparse
import asyncio
import gc
import logging
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

import psutil
from driver import Driver
from jobs import Job

from code_agent import create_agent, processes
from code_agent.testing import built_environment
from code_agent.testing.conformance.mcp import server
from code_agent.testing.conformance.rigging import children, until

ADAPTERS = ("claude", "codex", "native")
GROWTH = 0.2


def holdings():
    """What this process holds outside itself."""
    gc.collect()
    temporary = {path.name for path in Path(tempfile.gettempdir()).rglob("*")}
    temporary -= {"seccomp", "seccomp-unix"}  # the sandbox's filters, written once for the process
    return {"processes": children(), "descriptors": psutil.Process().num_fds(), "temporary files": temporary}


def megabytes():
    """This process, and the vendor's server if one lives as long as the agent."""
    gc.collect()
    servers = [child for child in psutil.Process().children() if child.name() == "codex"]
    return [sum(each.memory_info().rss for each in part) / 2**20 for part in ([psutil.Process()], servers)]


async def soak(arguments, root, problems):
    asyncio.get_running_loop().set_exception_handler(lambda _, context: problems.append(str(context)))
    processes.temp_root()
    before = holdings()
    async with create_agent(arguments.adapter, mcp={"servers": [server()]}) as agent:
        driver, memory = Driver(agent, root), []

        async def lane(number, jobs):
            for job in jobs:
                try:
                    await driver.run(job, root / f"lane-{number}")
                except Exception:
                    problems.append(f"{job}\n{traceback.format_exc()}")

        first = min(100, arguments.tasks)
        for numbers in filter(None, (range(first), range(first, arguments.tasks))):
            jobs = (Job.of(arguments.seed, number) for number in numbers)
            await asyncio.gather(*(lane(number, jobs) for number in range(arguments.at_once)))
            memory.append(megabytes())
            print(f"  after {numbers.stop}: {memory[-1][0]:.0f} MB, and {memory[-1][1]:.0f} MB in a server")
    print(f"  {dict(driver.outcomes)}")
    if sum(memory[-1]) > sum(memory[0]) * (1 + GROWTH) or memory[-1][0] > memory[0][0] * (1 + GROWTH):
        problems.append(f"Memory grew by over {GROWTH:.0%}.")
    try:
        await until(lambda: holdings() == before)
    except TimeoutError:
        problems.append(f"It held {before} at the start, and {holdings()} at the end.")


def one(arguments):
    problems, began = [], time.monotonic()
    logging.getLogger("code_agent").addFilter(lambda record: "A callback crashed" not in str(record.exc_info))
    command = [sys.executable, Path(__file__).with_name("model.py"), str(arguments.seed)]
    with (
        tempfile.TemporaryDirectory(prefix="soak-") as folder,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as model,
    ):
        root, url = Path(folder).resolve(), model.stdout.readline().strip()
        (root / "tmp").mkdir()
        addresses = {"ANTHROPIC_BASE_URL": url, "OPENAI_BASE_URL": f"{url}/v1"}
        environment = built_environment(SimpleNamespace(env=addresses), root / "home")
        os.environ.clear()
        os.environ.update(environment, TMPDIR=str(root / "tmp"))
        tempfile.tempdir = None
        print(f"{arguments.adapter}: {arguments.tasks} tasks, seed {arguments.seed}", flush=True)
        asyncio.run(soak(arguments, root, problems))
        problems += model.communicate()[0].splitlines()
    print(*problems, f"  {len(problems)} problems in {time.monotonic() - began:.0f} s", sep="\n")
    return bool(problems)


parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
parser.add_argument("--adapter", choices=ADAPTERS, help="by default each in turn")
parser.add_argument("--tasks", type=int, default=1000)
parser.add_argument("--at-once", type=int, default=20)
parser.add_argument("--seed", type=int, default=1)
if (parsed := parser.parse_args()).adapter:
    sys.exit(one(parsed))
sys.exit(max(subprocess.call([sys.executable, *sys.argv, "--adapter", name]) for name in ADAPTERS))
