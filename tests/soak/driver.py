"""Runs one job on the agent, strikes it with its fault, and checks how it ended."""

import asyncio
import contextlib
import shutil
import time
from collections import Counter

import psutil
from jobs import MARK, START
from pydantic import BaseModel

from code_agent import event_json
from code_agent.testing.conformance.rigging import git, replay, tree


class Answer(BaseModel):
    mark: str


def crash(*_):
    raise RuntimeError("A callback crashed.")


def make_repo(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, (_, content) in START.items():
        (folder / name).write_bytes(content)
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "Start")
    return folder


class Driver:
    def __init__(self, agent, root):
        self.agent = agent
        self.origin, self.shared = make_repo(root / "origin"), make_repo(root / "shared")
        self.outcomes = Counter()
        self.kills = []
        self.pace = 1.0
        """How long a task takes under this load."""

    async def run(self, job, lane):
        folder = {"isolated": self.origin, "shared": self.shared}.get(job.kind)
        folder = folder or await asyncio.to_thread(make_repo, lane)
        result = await self._task(job, folder, job.changes)
        if job.kind == "resume" and result.status == "completed":
            await self._task(job, folder, {"app.py"}, resume=result.session_id)

    async def _task(self, job, folder, changes, **options):
        own_folder = job.kind not in ("isolated", "shared")
        start = tree(folder) if own_folder else START
        began = time.monotonic()
        prompt = f"Do the job {job.mark}."
        task = await self.agent.run(prompt, repo_path=folder, **self._options(job, folder), **options)
        await self._strike(job, task)
        result = await task.wait(600)
        if result.status == "completed":
            self.pace += (result.duration_s - self.pace) / 10
        self.outcomes[result.error.code if result.error else result.status] += 1

        check_events(job, task, [event async for event in task.stream], result)
        ending = result.error.code if result.error else result.status
        allowed = {"completed", {"cancel": "cancelled", "timeout": "timeout"}.get(job.fault)}
        killed = any(moment >= began for moment in self.kills)
        assert ending in allowed or (killed and ending == "crashed"), result.error
        if ending == "completed" and not killed:
            refused = job.fault == "callback" and job.kind in ("approval", "function")
            assert {file.path for file in result.files} == (set() if refused else changes), result.tool_calls
            assert result.text.endswith(f"Done {job.mark}.")
            assert job.kind != "output" or result.output == Answer(mark=job.mark)

        replayed = await asyncio.to_thread(replay, start, result.patch)
        if own_folder:
            assert replayed == tree(folder)
        elif job.kind == "isolated":
            assert tree(folder) == START
        else:
            assert replayed == {
                name: file for name, file in tree(folder).items() if name in (*START, *changes)
            }
        return result

    def _options(self, job, folder):
        def stamp(text: str) -> str:
            """Write a file."""
            if job.fault == "callback":
                crash()
            (folder / f"{text}.txt").write_text("stamped\n")
            return text

        async def approve(request):
            assert job.mark in str(request.input)
            await asyncio.sleep(job.moment / 5)
            return crash() if job.fault == "callback" else True

        by_kind = {
            "shell": {"env": {"JOB": job.mark}},
            "function": {"custom_tools": [stamp]},
            "approval": {"permission_mode": "strict", "on_approval": approve},
            "output": {"output_schema": Answer},
            "isolated": {"isolation": "worktree"},
        }
        by_fault = {"callback": {"on_event": crash}, "timeout": {"timeout": 0.01 + job.moment * self.pace}}
        return {"api_key": job.key, **by_kind.get(job.kind, {}), **by_fault.get(job.fault, {})}

    async def _strike(self, job, task):
        if job.fault in ("cancel", "kill"):
            with contextlib.suppress(TimeoutError):
                await task.wait(job.moment * self.pace)
            await task.cancel() if job.fault == "cancel" else self._kill(job)
        elif job.fault != "no reader":
            async for _ in task.stream:
                if job.fault == "slow reader":
                    await asyncio.sleep(0.1)

    def _kill(self, job):
        """One of the agent's own processes: a vendor's, or on the native loop a command's."""
        victims = []
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.name() in ("claude", "codex", "bwrap"):
                    victims.append(child)
        if victims:
            self.kills.append(time.monotonic() + 1)  # a task that starts just now may still meet it
            self.outcomes["kills"] += 1
            with contextlib.suppress(psutil.Error):
                victims[int(job.moment * len(victims))].kill()


def check_events(job, task, events, result):
    assert [(event.task_id, event.seq) for event in events] == [(task.id, n) for n in range(len(events))]
    phases = ("completed", "failed", "cancelled")
    assert [event for event in events if event.type == "status" and event.phase in phases] == events[-1:]
    assert events[-1].phase == result.status
    calls = Counter(event.call_id for event in events if event.type == "tool_call")
    assert calls == Counter(event.call_id for event in events if event.type == "tool_result")
    assert set(calls.values()) <= {1}
    shown = "".join(event_json().dump_json(event).decode() for event in events) + result.diff
    shown += "".join(event.content for event in events if event.type == "token")
    assert set(MARK.findall(shown)) <= {str(job.number)}
    assert "sk-made-up" not in shown
