"""Journals and steering, at the adapter's own contract."""

import asyncio
import json
import os
import shutil
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from code_agent.adapter import Credentials, JournalLost, Setup
from code_agent.errors import TaskError
from code_agent.testing import call, fail, say, stall, think
from code_agent.tools.tool import Tool, ToolOutput
from code_agent_claude import ClaudeCodeAgent

KEY = "sk-ant-made-up-key-for-this-test"


class Recorder:
    """A host that answers each call with its argument. `on_call` runs first."""

    def __init__(self):
        self.steps, self.events = [], []
        self.spent, self.emit = self.steps.append, self.events.append
        self.on_call = None

    def retrying(self, error, message_id=None):
        pass

    async def finish(self, call_id, output, *, is_error=False):
        return ""

    async def call_tool(self, name, arguments, *, call_id):
        if self.on_call:
            await self.on_call(arguments["text"])
        return ToolOutput(f"echo of {arguments['text']}")


@pytest.fixture
def connect(scripted_model, tmp_path):
    @asynccontextmanager
    async def connect(earlier=None, **changes):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        for name in ("repo", "private", "private/journal"):
            (folder / name).mkdir()
        host = Recorder()
        host.journal = connect.journal = folder / "private/journal"
        if earlier:
            shutil.copytree(earlier, host.journal, dirs_exist_ok=True)
        fields = {
            "workspace": folder / "repo",
            "directories": (),
            "credentials": Credentials("api_key", KEY, scripted_model.url),
            "model": None,
            "reasoning": None,
            "system_prompt": None,
            "instructions": "",
            "tools": {"echo": Tool("echo", "Echoes.", {"type": "object"}, None)},
            "env": {"PATH": os.defpath},
            "scratch": folder,
            "private": folder / "private",
            "journal": host.journal,
            "resume": bool(earlier),
            "trust_repo": False,
            "hooks": {},
            "own": {},
        }
        async with ClaudeCodeAgent().open(Setup(**fields | changes), host) as connection:
            yield connection, host

    return connect


async def test_a_resumed_conversation_has_its_messages_and_the_new_setup(connect, scripted_model):
    scripted_model.script([think("hmm"), call("echo", text="a")], say("first"), say("second"), say("third"))
    async with connect(instructions="Old rule") as (connection, host):
        await connection.turn(["One"])
        async with connect(host.journal, instructions="New rule") as (connection, host):
            await connection.turn(["Two"])
    request = scripted_model.ledger[-1]
    assert ("Old rule" in request.text, "New rule" in request.system) == (False, True)
    assert str(host.journal.parents[1] / "repo") in request.text
    assert request.tool_results == ["echo of a"]
    assert '"signature": "c2NyaXB0ZWQ="' in json.dumps(request.body)
    assert [step.input_tokens for step in host.steps] == [request.usage.input_tokens]
    async with connect(host.journal, model="claude-haiku-4-5", tools={}) as (connection, _):
        await connection.turn(["Three"])
    request = scripted_model.ledger[-1]
    assert (request.model, request.tools, request.replies) == ("claude-haiku-4-5", [], 3)


@pytest.mark.parametrize("written", [0, 0.3])
async def test_a_turn_that_is_cut_keeps_its_calls_and_results(connect, scripted_model, written):
    scripted_model.script([say("Well"), *(call("echo", text=text) for text in "abc")], say("ok"))

    async def cut(text):
        if text == "b":
            await asyncio.sleep(written)
            turn.cancel()
            await asyncio.Event().wait()

    async with connect() as (connection, host):
        host.on_call = cut
        await asyncio.wait([turn := asyncio.create_task(connection.turn(["One"]))])
    async with connect(host.journal) as (connection, _):
        await connection.turn(["Two"])
    request = scripted_model.ledger[-1]
    assert [each.strip() for each in request.tool_results] == [
        "echo of a",
        *["Interrupted before it ended."] * 2,
    ]
    assert (request.user_text.count("One"), json.dumps(request.body["messages"]).count("Well")) == (1, 1)


async def test_a_stop_from_inside_a_call_prevents_the_next_request(connect, scripted_model):
    scripted_model.script(call("echo", text="a"), say("ok"))

    async def stop(text):
        turn.cancel()

    async with connect() as (connection, host):
        host.on_call = stop
        await asyncio.wait([turn := asyncio.create_task(connection.turn(["One"]))])
        await asyncio.sleep(0.2)
    assert len(scripted_model.ledger) == 1
    async with connect(host.journal) as (connection, _):
        await connection.turn(["Two"])
    assert scripted_model.ledger[-1].tool_results == ["echo of a"]


async def test_a_key_that_the_server_quotes_is_not_kept(connect, scripted_model):
    scripted_model.script(fail(403, f"{KEY} is not allowed"))
    async with connect() as (connection, host):
        with pytest.raises(TaskError):
            await connection.turn(["One"])
    (file,) = host.journal.iterdir()
    assert "One" in file.read_text()
    assert KEY not in file.read_text()


@pytest.mark.parametrize(
    "damage", [b"", b"\xff{", b"[1]\n", b'{"parentUuid":null,"uuid":"a","type":"odd"}\n']
)
async def test_a_damaged_journal_is_lost(connect, tmp_path, damage):
    (folder := tmp_path / "damaged").mkdir()
    (folder / "claude.jsonl").write_bytes(damage)
    with pytest.raises(JournalLost):
        async with connect(folder):
            pass


async def test_steering_during_a_call_and_during_the_last_reply(connect, scripted_model):
    scripted_model.script(call("echo", text="a"), [say("done"), stall(0.3)], say("noted"))
    async with connect() as (connection, host):
        assert not await connection.steer("Too early")
        host.on_call = lambda _: connection.steer("/compact the tabs")
        turn = asyncio.create_task(connection.turn(["One"]))
        while not host.events:
            await asyncio.sleep(0.01)
        assert await connection.steer("And the spaces")
        await turn
        assert not await connection.steer("Too late")
    _, second, third = scripted_model.ledger
    assert "/compact the tabs" in second.text
    assert "And the spaces" in third.user_text
    assert "".join(event.content for event in host.events) == "donenoted"
