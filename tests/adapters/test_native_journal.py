"""The native loop's journal and steering, through the adapter contract."""

import asyncio
import shutil
from dataclasses import replace
from unittest.mock import AsyncMock, Mock

import pytest

from code_agent import NativeAgent
from code_agent._runtime.calls import Scheduler
from code_agent.adapter import JournalLost, Setup
from code_agent.errors import TaskError
from code_agent.options import parse_options
from code_agent.testing import fail, read, say, shell, stall, think, write
from code_agent.tools import builtin
from code_agent.tools.tool import ToolOutput

KEY = "sk-made-up-key"


@pytest.fixture
def setup(scripted_model, tmp_path):
    return Setup(
        workspace=tmp_path,
        directories=(),
        credentials=NativeAgent().credentials(parse_options({"api_key": KEY, "model": "gpt-5.5"})),
        model=None,
        reasoning=None,
        system_prompt=None,
        instructions="",
        tools={tool.name: tool for tool in builtin.BASIC},
        env={},
        scratch=tmp_path,
        private=tmp_path,
        journal=tmp_path / "journal",
        trust_repo=False,
        hooks={},
        own={},
    )


@pytest.fixture
def host():
    scheduler = Scheduler()
    return Mock(
        call_tool=AsyncMock(return_value=ToolOutput("It ran")),
        line_up=lambda name: scheduler.line_up(overlaps=False),
    )


@pytest.fixture
async def adapter():
    yield (adapter := NativeAgent())
    await adapter.aclose()


@pytest.fixture
def turn(adapter, setup, host):
    async def turn(prompt, **changes):
        async with adapter.open(replace(setup, **changes), host) as connection:
            await connection.turn([prompt])

    return turn


async def test_forks_go_on_from_the_real_items_under_the_new_setup(turn, setup, scripted_model, tmp_path):
    scripted_model.script([think("Hm"), read("a")], say("First"), say("Next"), say("Next"))
    await turn("One", reasoning="high")
    forks = [shutil.copytree(setup.journal, tmp_path / name) for name in ("left", "right")]
    await asyncio.gather(
        *(turn(fork.name, journal=fork, resume=True, model="gpt-5", instructions="Be new.") for fork in forks)
    )
    before = scripted_model.ledger[1].body["input"]
    assert before[1]["encrypted_content"]
    for request in scripted_model.ledger[2:]:
        assert request.body["input"][: len(before)] == before and "First" in request.text
        assert request.model == "gpt-5" and "Be new." in request.system
    assert sorted(each.user_text for each in scripted_model.ledger[2:]) == ["One\nleft", "One\nright"]


async def test_a_cancelled_reply_has_every_call_answered(turn, host, scripted_model):
    async def call_tool(name, arguments, **ids):
        if arguments["file_path"] == "b":
            task.cancel()
            await asyncio.sleep(60)
        return ToolOutput("It ran")

    host.call_tool = call_tool
    scripted_model.script([write(name, "") for name in "abc"], say("Done"))
    task = asyncio.create_task(turn("One"))
    with pytest.raises(asyncio.CancelledError):
        await task
    await turn("Two", resume=True)
    assert [text[:6] for text in scripted_model.ledger[1].tool_results] == ["It ran", "Interr", "Interr"]


async def test_a_failed_turn_is_kept_without_the_key(turn, setup, scripted_model):
    scripted_model.script(read("a"), fail(400), say("Done"))
    with pytest.raises(TaskError):
        await turn(f"My key is {KEY}")
    assert not any(KEY in each.read_text() for each in setup.journal.iterdir())
    await turn("Two", resume=True)
    assert scripted_model.ledger[2].tool_results == ["It ran"]


async def test_a_resumed_call_id_is_not_used_twice(turn, scripted_model, monkeypatch):
    monkeypatch.setattr("code_agent.testing.calls.token_hex", lambda size: "0")
    scripted_model.script(read("a"), say("Done"), read("a"), say("Done"))
    await turn("One")
    await turn("Two", resume=True)
    ids = [item["call_id"] for item in scripted_model.ledger[3].body["input"] if "call_id" in item]
    assert ids == ["call_0"] * 2 + [ids[2]] * 2 and ids[2] != "call_0"


@pytest.mark.parametrize(
    "damage",
    [None, lambda lines: [], lambda lines: lines[:-1], lambda lines: [*lines[:-1], b"{}\n"]],
    ids=["gone", "empty", "cut", "changed"],
)
async def test_a_damaged_journal_is_lost(damage, turn, setup, scripted_model):
    scripted_model.script(say("Done"))
    await turn("One")
    [file] = setup.journal.iterdir()
    if damage:
        file.write_bytes(b"".join(damage(file.read_bytes().splitlines(keepends=True))))
    else:
        file.unlink()
    with pytest.raises(JournalLost):
        await turn("Two", resume=True)


@pytest.mark.parametrize("ending", [read("a"), say("Done")], ids=["after results", "after the last reply"])
async def test_steering_reaches_the_next_request(ending, adapter, setup, host, scripted_model, release):
    scripted_model.script([stall(), ending], say("Noted"))
    async with adapter.open(setup, host) as connection:
        assert not await connection.steer("Early")
        task = asyncio.create_task(connection.turn(["Go"]))
        while not scripted_model.ledger:
            await asyncio.sleep(0.005)
        assert await connection.steer("Use tabs")
        release()
        await task
        assert not await connection.steer("Late")
    assert scripted_model.ledger[1].user_text == "Go\nUse tabs"
    assert "Use tabs" in str(scripted_model.ledger[1].body["input"][-1])


async def test_a_resumed_model_is_told_once_that_its_long_results_are_gone(turn, host, scripted_model):
    host.call_tool.return_value = ToolOutput("long\n" * 30_000)
    scripted_model.script(shell("work"), *[say("Done")] * 3)
    await turn("One")
    for prompt in ("Two", "Three"):
        await turn(prompt, resume=True)
    assert [each.user_text.count("no longer exist") for each in scripted_model.ledger] == [0, 0, 1, 1]
