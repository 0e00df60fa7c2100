import os
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest
from agents.sandbox import Manifest
from agents.sandbox.sandboxes.unix_local import UnixLocalSandboxClient

from code_agent import NativeAgent, SandboxBackend, create_agent
from code_agent.testing import say


@pytest.fixture
def repo(tmp_path):
    (folder := tmp_path.resolve() / "repo").mkdir()
    (folder / "host.txt").write_text("on the host\n")
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    return folder


@pytest.fixture
async def agent(scripted_model, repo):
    async with create_agent(NativeAgent(), repo_path=repo) as agent:
        yield agent


@pytest.fixture
def run(agent, scripted_model):
    """Run the replies as a task that must complete. Its events are in `run.events`."""

    async def run(*replies, **options):
        scripted_model.script(*replies, say("Done."))
        task = await agent.run("Go.", **options)
        result = await task.wait(60)
        run.events = [event async for event in task.stream]
        assert (result.status, result.error) == ("completed", None)
        return result

    return run


@pytest.fixture
async def sandbox(tmp_path, scripted_model, monkeypatch):
    """Makes a backend on the local client, in a folder that holds `files`."""
    (programs := tmp_path / "bin").mkdir()
    (programs / "python3").symlink_to(os.path.realpath(sys.executable))  # a version manager's shim is slow
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")

    async def sandbox(files=None, name="box", environment=None, **arguments):
        (root := tmp_path.resolve() / name).mkdir()
        for path, text in (files or {}).items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(text.encode() if isinstance(text, str) else text)
        manifest = Manifest(root=str(root), environment={"value": environment or {}})
        session = await sessions.enter_async_context(await UnixLocalSandboxClient().create(manifest=manifest))
        return SandboxBackend(session, **{"isolated": True, **arguments})

    async with AsyncExitStack() as sessions:
        yield sandbox
