"""Journals and steering, at the adapter's own contract."""

import asyncio
import json
import os
import shutil
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from code_agent._runtime.calls import Scheduler
from code_agent.adapter import Credentials, JournalLost, Setup
from code_agent.errors import TaskError
from code_agent.options import Options
from code_agent.testing import call, fail, say, stall, think
from code_agent.testing.conformance.rigging import until
from code_agent.tools.tool import Tool, ToolOutput
from code_agent_claude import ClaudeCodeAgent

KEY = "sk-ant-made-up-key-for-this-test"


class Recorder:
    """A host that answers each call with its argument. `on_call` runs first."""

    def __init__(self):
        self.steps, self.events = [], []
        self.spent, self.emit = self.steps.append, self.events.append
        self.on_call, self._scheduler = None, Scheduler()

    def line_up(self, name):
        return self._scheduler.line_up(overlaps=name == "Agent")

    def stderr(self, line):
        pass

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


async def test_a_compacted_conversation_resumes_from_its_summary(connect, scripted_model):
    steps = [[say(f"step{number} " * 500), call("echo", text="a")] for number in range(3)]
    overflow = fail(400, code="context_overflow")
    scripted_model.script(*steps, overflow, say("<summary>So far</summary>"), say("first"), say("second"))
    async with connect() as (connection, host):
        await connection.turn(["One"])
    async with connect(host.journal) as (connection, host):
        await connection.turn(["Two"])
    before, after = scripted_model.ledger[-2:]
    assert "So far" in after.user_text
    assert "step0" not in after.text
    assert (after.tool_results, after.replies) == (before.tool_results, before.replies + 1)
    assert len(host.steps) == 1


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


async def test_steering_during_a_call_and_during_the_last_reply(connect, scripted_model, release):
    scripted_model.script(call("echo", text="a"), [say("done"), stall()], say("noted"))
    async with connect() as (connection, host):
        assert not await connection.steer("Too early")
        host.on_call = lambda _: connection.steer("/compact the tabs")
        turn = asyncio.create_task(connection.turn(["One"]))
        while not host.events:
            await asyncio.sleep(0.01)
        assert await connection.steer("And the spaces")
        release()
        await turn
        assert not await connection.steer("Too late")
    _, second, third = scripted_model.ledger
    assert "/compact the tabs" in second.text
    assert "And the spaces" in third.user_text
    assert "".join(event.content for event in host.events) == "donenoted"


async def test_a_spare_sends_what_a_new_connection_sends(connect, scripted_model, tmp_path):
    scripted_model.script(say("ok"), repeat=True)
    (repo := tmp_path / "shared").mkdir()
    async with connect(workspace=repo) as (spare, host):
        await asyncio.sleep(0.5)
        assert not scripted_model.ledger
        await spare.turn(["One"])
    async with connect(workspace=repo) as (connection, _):
        await connection.turn(["One"])
    async with connect(host.journal, workspace=repo) as (connection, _):
        await connection.turn(["Two"])
    warm, cold, resumed = (request.body for request in scripted_model.ledger)
    assert (warm["messages"], warm["system"][1:]) == (cold["messages"], cold["system"][1:])
    assert resumed["messages"][0] == cold["messages"][0]


async def test_a_spare_learns_of_a_new_repository(connect, scripted_model, tmp_path):
    scripted_model.script(say("ok"))
    async with connect() as (spare, _):
        (tmp_path / ".git").mkdir()
        await spare.turn(["One"])
    assert "Is a git repository now: True" in scripted_model.ledger[0].user_text


@pytest.mark.parametrize(("calls", "size"), [(12, 65_000), (1, 450_000)])
async def test_reads_run_together_and_reach_the_model_whole(connect, scripted_model, calls, size):
    texts = [f"{number} ".ljust(size, "x") for number in range(calls)]
    scripted_model.script([call("Agent", text=text) for text in texts], say("ok"))
    together, started = asyncio.Barrier(calls), []

    async def meet(text):
        started.append(text)
        await asyncio.wait_for(together.wait(), 60)

    tools = {"Agent": Tool("Agent", "Echoes.", {"type": "object"}, None, read_only=True)}
    async with connect(tools=tools) as (connection, host):
        host.on_call = meet
        await connection.turn(["One"])
    assert [len(each) for each in scripted_model.ledger[1].tool_results] == [size + len("echo of ")] * calls
    assert [each[:3] for each in started] == [each[:3] for each in texts]


async def test_a_huge_result_keeps_its_ends(connect, scripted_model):
    scripted_model.script(call("echo", text="word " * 200_000 + "the end"), say("ok"))
    async with connect() as (connection, _):
        await connection.turn(["One"])
    (result,) = scripted_model.ledger[1].tool_results
    assert (result[:7], result[-7:], len(result) > 490_000) == ("echo of", "the end", True)


async def test_a_spare_that_died_is_a_crash(connect):
    async with connect() as (spare, _):
        spare._process.halt()
        await until(spare._failed.done)
        with pytest.raises(TaskError, match="crashed"):
            await spare.turn(["One"])


async def test_temperature_and_output_limit(connect, scripted_model):
    scripted_model.script(say("ok"))
    async with connect(model="claude-sonnet-4-5", temperature=0, max_output_tokens=500) as (connection, _):
        await connection.turn(["One"])
    body = scripted_model.ledger[0].body
    assert (body["temperature"], body["max_tokens"]) == (0, 500)
    assert body.get("thinking", {"type": "disabled"}) == {"type": "disabled"}


@pytest.mark.parametrize("status", [400, 404])
async def test_a_bad_request_is_final(connect, scripted_model, status):
    scripted_model.script(fail(status, "no such thing"), [stall(0.2), say("never")])
    async with connect() as (connection, host):
        with pytest.raises(TaskError, match="no such thing"):
            await connection.turn(["One"])
    assert not host.events


async def test_a_refused_beta_is_left_out(connect, scripted_model):
    scripted_model.script(fail(400, "context_management: Extra inputs are not permitted"), say("ok"))
    async with connect() as (connection, _):
        await connection.turn(["One"])
    assert ["context_management" in request.body for request in scripted_model.ledger] == [True, False]


@pytest.mark.parametrize(
    ("model", "priced"),
    [(None, None), ("sonnet", None), ("opus[1m]", None), ("claude-sonnet-4-5[1m]", "claude-sonnet-4-5")],
)
def test_an_alias_has_no_price(model, priced):
    assert ClaudeCodeAgent().priced_as(Options(model=model)) == priced
