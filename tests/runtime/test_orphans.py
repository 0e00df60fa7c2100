"""However a host or a vendor ends, nothing of ours is left, and no work is lost."""

import asyncio
import gc
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from code_agent import create_agent, processes
from code_agent._runtime import pool as spares
from code_agent.testing import say, shell, stall, write
from code_agent.testing.conformance.rigging import running, until

ADAPTERS = ["claude", "codex", "native"]

HOST = """
import asyncio, os, signal, sys
from code_agent import create_agent

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
adapter, mode, ending, leave = sys.argv[1:]
# Its shell outlives the end of its input, as many servers do.
line = '"$0" -m code_agent.testing.mcp_server; sleep 60'
server = {"id": "test", "command": "sh", "args": ["-c", line, sys.executable]}
agent = create_agent(adapter, permission_mode=mode, mcp={"servers": [server]})

async def main():
    asyncio.get_running_loop().slow_callback_duration = 60  # a busy machine is not what is tested
    await agent.warm(system_prompt="For another task.")
    task = await agent.run("The goal.", session_id="job", timeout=6 if ending == "timeout" else None)
    if ending == "timeout":
        assert (await task.wait()).error.code == "timeout"
        open(leave + ".timed-out", "w").close()
    while not os.path.exists(leave):
        await asyncio.sleep(0.02)

try:
    if ending.startswith("sync"):
        from code_agent._system.loops import block_on

        async def warm():
            asyncio.get_running_loop().slow_callback_duration = 60
            await agent.warm(system_prompt="For another task.")

        block_on(warm())
        assert agent.prompt_sync("The goal.", session_id="job").status == "completed"
    else:
        asyncio.run(main())
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.fixture
def repo(scripted_model, tmp_path):
    (folder := tmp_path.resolve() / "repo").mkdir()
    return folder


def alive(family):
    found = []
    for process in family:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def kill(family):
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()


async def settles(leftovers):
    deadline = time.monotonic() + 5
    while leftovers() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    assert not leftovers()


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize(
    ("ending", "mode"),
    [
        *(("kill", "auto"), ("kill", "permissive"), ("ctrl-c", "auto"), ("sync ctrl-c", "permissive")),
        *(("exit", "permissive"), ("sync exit", "auto"), ("timeout", "permissive")),
    ],
)
async def test_nothing_outlives_the_host(scripted_model, repo, tmp_path, adapter, ending, mode):
    word, leave, temp = f"60.{random.getrandbits(40)}", tmp_path / "leave", tmp_path / "temp"
    temp.mkdir()
    command = f"(setsid sleep {word} >/dev/null 2>&1 &); until [ -e go ]; do sleep 0.05; done"
    scripted_model.script(shell("echo found-$((6*7)) | tee kept"), shell(command), say("Done."))
    with (
        (log := tmp_path / "log").open("w") as output,
        subprocess.Popen(
            [sys.executable, "-X", "dev", "-c", HOST, adapter, mode, ending, leave],
            cwd=repo,
            env={**os.environ, "TMPDIR": str(temp)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as host,
    ):
        family = []
        try:
            await until(lambda: running(word) or host.poll() is not None)
            assert host.poll() is None, log.read_text()
            family = [*psutil.Process(host.pid).children(recursive=True), *running(word)]
            if ending == "kill":
                host.kill()
            elif ending.endswith("ctrl-c"):
                os.killpg(host.pid, signal.SIGINT)
            elif ending == "sync exit":
                (repo / "go").touch()
            else:
                if ending == "timeout":
                    await until(leave.with_suffix(".timed-out").exists)
                    assert running(word) == []
                leave.touch()
            code = {"kill": -9, "ctrl-c": 130}.get(ending.removeprefix("sync "), 0)
            assert (host.wait(15), log.read_text()) == (code, "")
            await settles(lambda: alive(family) + os.listdir(temp))
        finally:
            host.kill()
            kill(alive(family))
    assert len(scripted_model.ledger) == (3 if ending == "sync exit" else 2)
    assert {*os.listdir(repo)} - {"go"} == {"kept"}
    if (ending, mode) == ("kill", "auto"):
        async with create_agent(adapter, repo_path=repo) as agent:
            roles = [each.role for each in await agent.sessions.messages("job") if each.role != "diff"]
            result = await agent.prompt("Go on.", resume="job")
        assert roles == ["user", *["tool_call", "tool_result"] * 2]
        request = scripted_model.ledger[2]
        assert (result.text, "The goal." in request.text, "found-42" in request.text) == ("Done.", True, True)
        usage = result.usage
        assert (usage.input_tokens, usage.requests) == (request.usage.input_tokens, 1)


@pytest.fixture
def vendors():
    """Gives the live children of this process that the test has started since it began."""
    processes.temp_root()
    before = psutil.Process().children()
    return lambda: alive(each for each in psutil.Process().children() if each not in before)


@pytest.mark.parametrize("adapter", ["claude", "codex"])
async def test_a_killed_vendor_crashes_its_tasks_and_the_next_one_works(
    scripted_model, tmp_path, vendors, adapter
):
    word = f"60.{random.getrandbits(40)}"
    scripted_model.script(write("kept", "1\n"), stall(), when="Job streaming")
    scripted_model.script(write("kept", "1\n"), shell(f"sleep {word}"), when="Job running")
    scripted_model.script(say("Done."), when="Go on.")
    async with create_agent(adapter) as agent:
        tasks = []
        for name in ("streaming", "running"):
            (tmp_path / name).mkdir()
            tasks.append(await agent.run(f"Job {name}", repo_path=tmp_path / name))
        await until(lambda: len(scripted_model.ledger) == 4 and running(word))
        vendor = [each for each in vendors() if adapter in os.path.basename(each.exe())]
        assert len(vendor) == (1 if adapter == "codex" else 2)
        kill(vendor)
        for task in tasks:
            result = await task.wait(10)
            assert (result.error.code, [file.path for file in result.files]) == ("crashed", ["kept"])
            assert result.usage.output_tokens > 0
        await settles(lambda: running(word))
        again = await agent.prompt("Go on.", resume=result.session_id, repo_path=result.repo_path)
    assert (again.text, "Job running" in scripted_model.ledger[-1].text, vendors()) == ("Done.", True, [])


@pytest.mark.parametrize("adapter", ["claude", "codex"])
@pytest.mark.parametrize("pause", [0, 0.3], ids=["just now", "earlier"])
async def test_a_vendor_killed_while_it_waits_is_replaced_unnoticed(
    scripted_model, repo, vendors, adapter, pause
):
    scripted_model.script(say("One."), say("Two."))
    async with create_agent(adapter, repo_path=repo) as agent, agent.conversation() as chat:
        await agent.warm()
        for prompt, text in (("The goal.", "One."), ("Go on.", "Two.")):
            assert vendors()
            kill(vendors())
            await asyncio.sleep(pause)
            task = await chat.run(prompt)
            assert [event async for event in task.stream if event.type == "error"] == []
            assert (await task.wait()).text == text
    assert [scripted_model.ledger[1].text.count(text) for text in ("The goal.", "One.", "Go on.")] == [1] * 3


@pytest.mark.parametrize("adapter", ADAPTERS)
async def test_spares_are_few_and_do_not_linger(scripted_model, repo, vendors, monkeypatch, adapter):
    before = set(processes.temp_root().glob("task-*"))

    def waiting():
        return len(set(processes.temp_root().glob("task-*")) - before)

    scripted_model.script(say("Done."), repeat=True)
    agent = create_agent(adapter, repo_path=repo)
    try:
        await agent.prompt("Only once.")
        assert waiting() == 0
        await agent.prompt("And again.")
        assert waiting() == 1
        monkeypatch.setattr(spares, "MAX_SPARES", 2)
        for number in range(2):
            await agent.warm(system_prompt=f"Number {number}.")
        await settles(lambda: waiting() != 2 or len(vendors()) > 2)

        vendor, agent = agent.adapter, None
        gc.collect()
        await settles(waiting)

        agent = create_agent(vendor, repo_path=repo)
        monkeypatch.setattr(spares, "IDLE_SECONDS", 2)
        await agent.warm()
        assert waiting() == 1
        await settles(waiting)
        assert len(vendors()) == (adapter == "codex")  # its shared server has a timer of its own
    finally:
        await (agent or vendor).aclose()
    assert vendors() == []
