"""A task on a fleet, as its caller sees it."""

import asyncio
import os
import random
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import BaseModel, field_validator
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import DataConverter, PayloadCodec, StorageDriverClaim

from code_agent import Allow, CodeAgentError, ConfigError, Deny, Image, UnsupportedError, create_agent
from code_agent.fleet import Ceiling, Worker
from code_agent.fleet.state import ControlMessage, LogEntry, LogState, dump
from code_agent.fleet.storage import external_storage
from code_agent.testing import call, fail, say, shell, stall, write


class Answer(BaseModel):
    count: int

    @field_validator("count")
    @classmethod
    def even(cls, count):
        assert count % 2 == 0
        return count


async def test_each_adapter_gives_the_same_events_and_result(fleet):
    async def on(adapter):
        folder, url = fleet.repo()
        prompt, seen = f"Edit on {adapter}", []
        fleet.model.script(write("new.py", "y = 2\n"), say("All done."), when=prompt)
        async with fleet.agent(adapter) as agent:
            task = await agent.run(prompt, repo_url=url, on_event=seen.append)
            result = await task.wait()
        assert (result.error, result.text, result.adapter) == (None, "All done.", adapter)
        assert seen == fleet.sound(task)
        assert [(each.path, each.change, each.added) for each in result.files] == [("new.py", "added", 1)]
        assert [each.output for each in result.tool_calls] == [
            each.output for each in seen if each.type == "tool_result"
        ]
        requests = [each for each in fleet.model.ledger if prompt in each.user_text]
        assert result.usage.output_tokens == sum(each.usage.output_tokens for each in requests)
        assert result.commit == fleet.git(folder, "rev-parse", "HEAD")
        with pytest.raises(CodeAgentError, match=r"Name a clone of your own: apply\(path\)"):
            await result.apply()
        await result.apply(folder)
        assert result.applied and (folder / "new.py").read_text() == "y = 2\n"
        await result.undo(folder)
        assert not fleet.git(folder, "status", "--porcelain")
        while task.workspace.exists():
            await asyncio.sleep(0.02)
        return [each.type for each in seen if each.type != "token"]

    native, claude, codex = await asyncio.gather(*map(on, ["native", "claude", "codex"]))
    assert native == claude == codex


async def test_the_clones_own_deny_rules_hold(fleet):
    folder, url = fleet.repo()
    (folder / ".claude").mkdir()
    (folder / ".claude/settings.json").write_text('{"permissions": {"deny": ["Edit(/kept.py)"]}}')
    fleet.commit(folder)
    fleet.model.script([write("kept.py", "1\n"), write("new.py", "1\n")], say("Done."), when="Mind the repo")
    async with fleet.agent("native") as agent:
        result = await agent.prompt("Mind the repo", repo_url=url)
    assert ([each.path for each in result.files], len(result.denials)) == (["new.py"], 1)


async def test_approvals_steering_output_and_cancel(fleet):
    _, url = fleet.repo()
    commands = [shell(f"touch {name}") for name in ("denied", "raises", "asked", "always", "always")]
    fleet.model.script(*commands, call("StructuredOutput", count=2), say("Done."), when="Approve")
    asked = []

    async def approve(request):
        asked.append(name := request.input["command"].split()[1])
        if name == "denied":
            await task.send("Mind the gap.")
        answers = {"denied": Deny("Not that."), "asked": Allow({"command": "touch changed"})}
        return (answers | {"always": Allow(always=True)})[name]

    async with fleet.agent(repo_url=url) as agent:
        task = await agent.run("Approve", tools={"ask": ["Bash"]}, on_approval=approve, output_schema=Answer)
        result = await agent.wait_for_completion(task.id)
        assert (result.error, result.output) == (None, Answer(count=2))
        assert asked == ["denied", "raises", "asked", "always"]
        assert [each.path for each in result.files] == ["always", "changed"]
        assert [each.reason for each in result.denials] == [
            "Not that.",
            "Its permission check failed with KeyError.",
        ]
        assert result.tool_calls[2].input == {"command": "touch changed"}
        assert "Mind the gap." in fleet.model.ledger[-1].user_text
        with pytest.raises(CodeAgentError, match="has ended"):
            await task.send("More.")

        fleet.model.script(call("StructuredOutput", count=1), say("Done."), when="Odd")
        odd = await agent.run("Odd", output_schema=Answer)
        assert (await odd.wait()).error.code == "invalid_output"
        assert fleet.sound(odd)[-1].phase == "failed"

        fleet.model.script(write("kept.py", "1\n"), shell("sleep 60"), when="Cancel")
        task = await agent.run("Cancel")
        await fleet.until(task, "tool_call", name="Bash")
        assert task.status == "running"
        async with fleet.agent() as other, asyncio.timeout(5):  # a heartbeat comes every 7.5 s
            result = await other.cancel(task.id)
        assert (result.status, [each.path for each in result.files]) == ("cancelled", ["kept.py"])
        assert (await task.wait()).patch == result.patch
        fleet.sound(task)

        fleet.model.script(stall(), when="Closed")
        task = await agent.run("Closed")
    assert fleet.sound(task)[-1].phase == "cancelled"


CALLER = """
import asyncio, sys
from code_agent import create_agent

async def main(address, url):
    agent = create_agent(temporal={"address": address, "task_queue": "shared", "heartbeat_timeout": 3})
    assert not [name for name in sys.modules if name.startswith(("temporalio", "fsspec"))]
    task = await agent.run("Leave", repo_url=url, tools={"ask": ["Bash"]}, on_approval=lambda _: input())
    async for event in task.stream:
        if event.type == "status" and event.phase == "awaiting_approval":
            break
    assert not {"code_agent_native", "openai", "anthropic"} & {*sys.modules}
    print(task.id)

input = __import__("threading").Event().wait
asyncio.run(main(*sys.argv[1:]))
"""


async def test_a_task_outlives_its_caller_whose_approval_is_then_denied(fleet):
    _, url = fleet.repo()
    fleet.model.script(shell("touch asked"), write("new.py", "1\n"), say("Done."), when="Leave")
    caller = subprocess.run(
        [sys.executable, "-c", CALLER, fleet.address, url],
        env={"PATH": os.defpath, "HOME": fleet.env["HOME"]},
        capture_output=True,
        text=True,
    )
    assert (caller.returncode, caller.stderr) == (0, "")
    client = await Client.connect(fleet.address)
    async with create_agent(temporal=client) as agent:
        task = await agent.attach(caller.stdout.strip())
        result = await task.wait()
        assert [each.path for each in result.files] == ["new.py"]
        assert "no answer came in time" in result.denials[0].reason
        again = await agent.attach(task.id, on_approval=lambda _: pytest.fail("It was asked long ago."))
        assert await again.wait() == result
        assert fleet.sound(again) == fleet.sound(task)


async def test_a_large_task_stays_within_the_limits_and_shows_no_key(fleet):
    folder, url = fleet.repo()
    keys = [fleet.env["ANTHROPIC_API_KEY"], fleet.env["OPENAI_API_KEY"]]
    noise = "import random; open('big.bin', 'wb').write(random.Random(1).randbytes({}))"
    image = Image(b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(2_500_000))
    fleet.model.script(shell(f'python3 -c "{noise.format(8_000_000)}"'), say("Done."), when="Stored")
    fleet.model.script(
        shell(f'python3 -c "{noise.format(4_000_000)}"'), say("word " * 20_000, 20_000), when="Inline"
    )
    fleet.model.script(write("key.txt", keys[0]), fail(401, f"Bad keys: {keys}"), when="Refused")
    async with fleet.agent(repo_url=url) as stores, fleet.agent(temporal={"storage": None}) as plain:
        with pytest.raises(ConfigError, match=r"3\.3 MB, too much for Temporal.*CODE_AGENT_STORAGE"):
            await plain.run(["Stored", image], repo_url=url)
        tasks = await asyncio.gather(
            stores.run(["Stored", image]), plain.run("Inline", repo_url=url), stores.run("Refused")
        )
        stored, inline, refused = [await task.wait() for task in tasks]
        assert "none is set here" in (await plain.wait_for_completion(stored.task_id)).error.message
        assert await stores.wait_for_completion(inline.task_id) == inline
    assert len(stored.patch) > 10_000_000
    for result, size in ((stored, 8_000_000), (inline, 4_000_000)):
        await result.apply(folder)
        assert (folder / "big.bin").read_bytes() == random.Random(1).randbytes(size)
        (folder / "big.bin").unlink()
    assert "".join(each.content for each in fleet.sound(tasks[1]) if each.type == "token") == inline.text
    assert len(inline.text) == 100_000
    assert (refused.error.code, refused.attempts, refused.patch) == ("auth", 1, b"")
    assert "left out of the patch" in (await fleet.until(tasks[2], "error")).message
    small, large, failed = [await fleet.raw(task.id) for task in tasks]
    assert sum(map(len, small)) < 100_000
    assert len(large) > 2 and sum(map(len, large)) < 2.5 * len(inline.patch)  # the log went on in a new run
    kept = b"".join([*small, *large, *failed, *(each.read_bytes() for each in fleet.storage.iterdir())])
    assert b"Bad keys" in kept and not any(key.encode() in kept for key in keys)


async def test_bad_input_gets_a_clear_message(fleet, tmp_path, monkeypatch):
    _, url = fleet.repo()

    async def raises(match, **temporal):
        with pytest.raises(ConfigError, match=match):
            await fleet.agent(temporal=temporal).run("Hi", repo_url=url)

    async def fails(match, **options):
        async with fleet.agent(repo_url=url) as agent:
            result = await (task := await agent.run("Hi", **options)).wait()
        assert (result.error.code, result.attempts) == ("bad_request", 1) and match in result.error.message
        fleet.sound(task)

    (tmp_path / "file").touch()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        await asyncio.gather(
            raises(f"Cannot reach the Temporal server at {address}", address=address),
            raises('No worker serves the task queue "empty"', task_queue="empty"),
            raises("Namespace nowhere is not found", namespace="nowhere"),
            raises("temporal.storage cannot be used", storage=str(tmp_path / "file/below")),
            fails("Cannot clone", repo_url=f"{url}-missing"),
            fails("above this worker's ceiling", permission_mode="permissive"),
        )
    with pytest.raises(ConfigError, match='has no task "nothing"'):
        await fleet.agent().attach("nothing")

    # A caller's storage is never the worker's: the reference holds only a hash.
    async with fleet.agent(temporal={"storage": str(tmp_path / "elsewhere")}) as agent:
        result = await agent.prompt("Hi " * 100_000, repo_url=url)
    assert "the same storage" in result.error.message
    with pytest.raises(ConfigError, match="not a SHA-256"):
        claim = StorageDriverClaim({"sha256": "../file"})
        await external_storage(str(tmp_path / "elsewhere")).drivers[0].retrieve(None, [claim])

    monkeypatch.setenv("TEMPORAL_ADDRESS", fleet.address)
    monkeypatch.setenv("TEMPORAL_TASK_QUEUE", "shared")
    Path(config := tmp_path / "agent.toml").write_text('adapter = "native"\ntemporal = true\n')
    fleet.model.script(say("By convention."), when="Conventions")
    result = await asyncio.to_thread(create_agent(config).prompt_sync, "Conventions", repo_url=url)
    assert result.text == "By convention."


class Reversing(PayloadCodec):
    async def encode(self, payloads):
        return [Payload(data=each.SerializeToString()[::-1]) for each in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(each.data[::-1]) for each in payloads]


async def test_a_full_worker_queues_and_drains_behind_a_codec(fleet, scripted_model):
    _, url = fleet.repo()
    client = await Client.connect(fleet.address, data_converter=DataConverter(payload_codec=Reversing()))
    temporal, go = {"client": client, "task_queue": "single"}, asyncio.Event()

    async def pause() -> str:
        """Wait."""
        await go.wait()
        return "Go on."

    scripted_model.script(call("pause"), write("new.py", "1\n"), say("In confidence."))
    async with create_agent(temporal=temporal, repo_url=url) as agent:
        async with Worker(temporal, Ceiling("auto", "native", repos=[url], tools=[pause]), concurrency=1):
            first = await agent.run("One", custom_tools=["pause"], isolation="worktree", check="cat new.py")
            await fleet.until(first, "tool_call")
            second = await agent.run("Two")
            await fleet.until(second, "status", phase="queued")
            assert ((result := await second.cancel()).status, result.attempts) == ("cancelled", 0)
            await first.detach()
            asyncio.get_running_loop().call_later(0.1, go.set)
        result = await agent.wait_for_completion(first.id)  # with no worker left
    assert (result.text, result.attempts, result.check.passed) == ("In confidence.", 1, True)
    assert b"In confidence" not in b"".join(await fleet.raw(first.id))


async def test_what_cannot_work_on_a_fleet_says_why(monkeypatch):
    agent = create_agent("codex", temporal="127.0.0.1:1")
    with pytest.raises(UnsupportedError, match="which worker"):
        await agent.warm()
    with pytest.raises(UnsupportedError, match=r"task\.send"):
        agent.conversation()
    with pytest.raises(UnsupportedError, match="on_stderr does not work"):
        await agent.run("Hi", repo_url="https://example.invalid/a.git", on_stderr=print)
    for temporal, message in [
        ({"taskqueue": "a"}, 'did you mean "task_queue"'),
        ("", r"temporal\.address is not valid: it is empty"),
        (7233, "must be an address"),
    ]:
        with pytest.raises(ConfigError, match=message):
            create_agent(temporal=temporal)
    monkeypatch.setitem(sys.modules, "temporalio", None)
    with pytest.raises(UnsupportedError, match=r"code-agent-sdk\[temporal\]"):
        create_agent(temporal="127.0.0.1:1")


def test_a_record_passes_over_repeats_and_replaced_attempts():
    record, entry = LogState(), LogEntry(messages=[{"role": "user", "text": "\ud800"}])
    record.apply(ControlMessage("begin", attempt=1), 1)
    for number in (0, 0):
        record.add(1, number, True, dump(entry))
    record.add(1, 1, False, dump(entry)[:9])
    record.apply(ControlMessage("begin", attempt=2), 2)
    record.add(1, 2, True, dump(entry)[9:])
    record.apply(ControlMessage("end", attempt=1), 3)
    record.apply(ControlMessage("begin", attempt=1), 3)
    record.add(2, 0, True, dump(replace(entry, commit="second")))
    assert (record.messages, record.latest.commit, record.ending) == (entry.messages * 2, "second", None)
