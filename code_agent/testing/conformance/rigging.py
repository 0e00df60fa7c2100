"""The fixture of every conformance test: a repo, a scripted model, an agent, and what holds for any task."""

import asyncio
import http.server
import os
import subprocess
import tempfile
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import pytest_asyncio

from code_agent import Adapter, Agent, Event, Result, Task, create_agent, event_json
from code_agent.testing import ScriptedModel, Step, say

Tree = dict[str, tuple[str, bytes]]
Record = Callable[[str, object], None]
"""pytest's `record_property`."""


def git(folder: Path, *arguments: str, feed: bytes | None = None) -> str:
    done = subprocess.run(["git", *arguments], cwd=folder, input=feed, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def tree(folder: Path) -> Tree:
    """Every file and link, with its kind."""
    found: Tree = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if ".git" in name.parts:
            continue
        if path.is_symlink():
            found[str(name)] = ("link", os.fsencode(os.readlink(path)))
        elif path.is_file():
            found[str(name)] = ("program" if path.stat().st_mode & 0o100 else "file", path.read_bytes())
    return found


def replay(start: Tree, patch: bytes) -> Tree:
    """What `git apply` makes of the starting tree."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name, (kind, content) in start.items():
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            if kind == "link":
                path.symlink_to(os.fsdecode(content))
            else:
                path.write_bytes(content)
                path.chmod(0o755 if kind == "program" else 0o644)
        if patch:
            git(folder, "apply", "--whitespace=nowarn", feed=patch)
        return tree(folder)


async def until(condition: Callable[[], object]) -> None:
    pause = 0.01
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(pause)
            pause = min(pause * 1.3, 0.1)  # some conditions read the whole process table


def running(word: str) -> list[psutil.Process]:
    """The live processes with this argument, which a test made up for its own command."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if word in process.cmdline() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def children() -> set[int]:
    alive = psutil.Process().children(recursive=True)
    return {child.pid for child in alive if "code-agent-lifeline" not in child.cmdline()}


@contextmanager
def web_server(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Serve a folder on loopback. Gives its URL, and the list of paths that were asked for."""
    asked: list[str] = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_: object) -> None:
            asked.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


@dataclass
class Rig:
    """`repo` is a git repository that holds `app.py`; `outside` is an empty folder beside it."""

    adapter: Adapter
    agent: Agent
    model: ScriptedModel
    repo: Path
    outside: Path
    events: list[Event]
    """Those of the task that ended last."""

    def put(self, name: str | Path, content: str) -> Path:
        (path := self.repo / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        return path

    def of(self, kind: str) -> list[Any]:
        return [event for event in self.events if event.type == kind]

    @property
    def told(self) -> str:
        """Everything that the model was shown in its latest request."""
        return self.model.ledger[-1].text

    def vendor(self, **section: Any) -> dict[str, Any]:
        return {self.adapter.capabilities.vendor: section}

    async def start(
        self, *replies: Step | Sequence[Step], prompt: Any = "Do the work.", **options: Any
    ) -> Task:
        self.model.script(*replies)
        return await self.agent.run(prompt, **options)

    async def run(self, *replies: Step | Sequence[Step], **options: Any) -> Result:
        """Run the replies and a closing one. The task must complete, with a true patch and true usage."""
        start, first = tree(self.repo), len(self.model.ledger)
        result = await self.finish(await self.start(*replies, say("Done."), **options))
        assert (result.status, result.error) == ("completed", None)
        if ".gitignore" not in start and not result._delivery.changes.secret:
            assert replay(start, result.patch) == tree(self.repo)
        self.check_usage(result, first)
        return result

    def check_usage(self, result: Result, first: int = 0) -> None:
        for name in ("input_tokens", "cached_input_tokens", "output_tokens"):
            billed = sum(getattr(request.usage, name) for request in self.model.ledger[first:])
            assert getattr(result.usage, name) == billed
            assert sum(event.value for event in self.of("metric") if event.name == name) == billed

    async def finish(self, task: Task) -> Result:
        """Wait for a task, and check what holds for the events of any."""
        result = await task.wait(90)
        self.events = events = [event async for event in task.stream]
        assert [(event.task_id, event.seq) for event in events] == [(task.id, n) for n in range(len(events))]
        endings = [
            event for event in self.of("status") if event.phase in ("completed", "failed", "cancelled")
        ]
        assert endings == events[-1:]
        assert endings[0].phase == result.status == task.status
        calls = Counter(event.call_id for event in self.of("tool_call"))
        assert calls == Counter(event.call_id for event in self.of("tool_result"))
        assert set(calls.values()) <= {1}
        keys = {request.api_key for request in self.model.ledger if request.api_key}
        for event in events:
            text = event_json().dump_json(event)
            assert event_json().validate_json(text) == event
            assert not any(key.encode() in text for key in keys)
        return result


@pytest_asyncio.fixture
async def rig(adapter: Adapter, scripted_model: ScriptedModel, tmp_path: Path) -> AsyncIterator[Rig]:
    repo, outside = tmp_path.resolve() / "repo", tmp_path.resolve() / "outside"
    repo.mkdir()
    outside.mkdir()
    (repo / "app.py").write_text("x = 1\ny = 2\n")
    git(repo, "init", "-q")
    git(repo, "add", ".")
    git(repo, "commit", "-qm", "Start")
    async with create_agent(adapter, repo_path=repo) as agent:
        yield Rig(adapter, agent, scripted_model, repo, outside, [])
