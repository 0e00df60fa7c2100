"""One real Temporal server and two worker processes, which all the tests of a process share."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
from temporalio.client import Client

from code_agent import create_agent
from code_agent.testing import ScriptedModel, built_environment
from code_agent.testing.temporal import temporal_server

WORKER = """
import asyncio, os, sys
from code_agent.fleet import Ceiling, Worker

def whoami() -> str:
    "The worker's process id."
    return str(os.getpid())

async def main(address, queue, storage, repos, ready):
    ceiling = Ceiling("auto", "native", repos=[repos], tools=[whoami])
    worker = Worker({"address": address, "task_queue": queue, "storage": storage}, ceiling, grace=1)
    waiting = asyncio.create_task(worker.ready.wait())
    waiting.add_done_callback(lambda done: done.cancelled() or open(ready, "w").close())
    await worker.run()

asyncio.run(main(*sys.argv[1:]))
"""


class Fleet:
    """`model` serves every worker, so give each test's script a `when`."""

    def __init__(self, address, model, root):
        self.address, self.model, self.root = address, model, root
        self.storage, self.repos = root / "storage", root / "repos"
        self.temporal = {"address": address, "task_queue": "shared", "storage": str(self.storage)}
        self.env = built_environment(model, root / "home")
        self.workers = []

    def agent(self, choice=None, temporal=(), **defaults):
        return create_agent(choice or {}, temporal=self.temporal | dict(temporal), **defaults)

    def repo(self, files=None):
        """A new repository with one commit, and its URL."""
        (folder := self.repos / uuid.uuid4().hex).mkdir(parents=True)
        for name, content in (files or {"app.py": "x = 1\n"}).items():
            (folder / name).write_text(content)
        self.git(folder, "init", "-qb", "main")
        self.commit(folder)
        return folder, folder.as_uri()

    def commit(self, folder):
        self.git(folder, "add", "-A")
        self.git(folder, "commit", "-qm", "A commit")

    def git(self, folder, *arguments):
        return subprocess.check_output(["git", *arguments], cwd=folder, env=self.env, text=True).strip()

    def replenish(self, wait=True):
        """Start workers until two are alive. With `wait`, return once one of them serves."""
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        while len(self.workers) < 2:
            ready = self.root / uuid.uuid4().hex
            arguments = [self.address, "shared", self.storage, self.repos.as_uri(), ready]
            with open(f"{ready}.log", "w") as log:
                worker = subprocess.Popen(
                    [sys.executable, "-c", WORKER, *arguments], env=self.env, cwd=self.root, stderr=log
                )
            worker.ready = ready
            self.workers.append(worker)
        while wait and not any(worker.ready.exists() for worker in self.workers):
            for worker in self.workers:
                assert worker.poll() is None, Path(f"{worker.ready}.log").read_text()
            time.sleep(0.02)

    def worker(self, pid):
        return next(worker for worker in self.workers if worker.pid == int(pid))

    async def raw(self, task_id, address=None):
        """Every run of the task's two workflows, as the server stores it."""
        client, runs = await Client.connect(address or self.address), []
        for id in (task_id, f"{task_id}/log"):
            run_id = None
            while run_id != "":
                events = (await client.get_workflow_handle(id, run_id=run_id).fetch_history()).events
                runs.append(b"".join(event.SerializeToString() for event in events))
                run_id = events[0].workflow_execution_started_event_attributes.continued_execution_run_id
        return runs

    @staticmethod
    async def until(task, type, **fields):
        """The task's first such event."""
        async for event in task.stream:
            if event.type == type and all(getattr(event, name) == each for name, each in fields.items()):
                return event
        pytest.fail(f"No {type} event with {fields}: {await task.wait()}")

    @staticmethod
    def sound(task):
        """Check what holds for every stream, and give its events."""
        events = task.stream.events
        assert [(each.seq, each.task_id) for each in events] == [(n, task.id) for n in range(len(events))]
        ends = [each for each in events if getattr(each, "phase", "") in ("completed", "failed", "cancelled")]
        assert ends == events[-1:] and ends
        calls, results = ([e.call_id for e in events if e.type == t] for t in ("tool_call", "tool_result"))
        assert sorted(calls) == sorted(results)
        return events

    def close(self):
        for worker in self.workers:
            worker.send_signal(signal.SIGKILL)
            worker.wait()


@pytest.fixture(scope="session")
def temporal_address():
    """The address of a real server."""
    with temporal_server() as address:
        yield address


@pytest.fixture(scope="session")
def shared_fleet(temporal_address, tmp_path_factory):
    with ExitStack() as stack:
        fleet = Fleet(
            temporal_address, stack.enter_context(ScriptedModel()), tmp_path_factory.mktemp("fleet")
        )
        stack.callback(fleet.close)
        yield fleet


@pytest.fixture
def fleet(shared_fleet, monkeypatch):
    """Two workers that may clone `fleet.repo()`, and have the tool `whoami`. The caller has no key."""
    for name in [name for name in os.environ if name.startswith(("TEMPORAL_", "CODE_AGENT_"))]:
        monkeypatch.delenv(name)
    for name in shared_fleet.model.env:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", os.devnull)
    shared_fleet.replenish()
    return shared_fleet
