"""Resuming and steering, through the adapter's own contract."""

import asyncio
import os
import shutil
from unittest.mock import AsyncMock, Mock

import pytest

from code_agent import CodexAgent, TaskError
from code_agent._runtime.calls import Scheduler
from code_agent.adapter import JournalLost, Setup
from code_agent.options import parse_options
from code_agent.testing import call, say, stall, think
from code_agent.testing.wire import responses
from code_agent.tools.tool import Tool, ToolOutput
from code_agent_codex import settings

both_modes = pytest.mark.parametrize("model", [None, "gpt-5.5"], ids=["code-mode", "direct"])


@pytest.fixture
def host():
    scheduler = Scheduler()
    return Mock(
        call_tool=AsyncMock(return_value=ToolOutput("RESULT")),
        finish=AsyncMock(return_value=""),
        line_up=lambda name: scheduler.line_up(overlaps=False),
    )


@pytest.fixture
async def connect(scripted_model, tmp_path, host):
    adapter = CodexAgent()

    def connect(journal="first", **changes):
        (tmp_path / journal).mkdir(exist_ok=True)
        setup = dict.fromkeys(["model", "reasoning", "system_prompt"])
        setup |= dict.fromkeys(["workspace", "scratch", "private"], tmp_path)
        setup |= {"directories": (), "instructions": "OLD-RULE", "env": {}, "hooks": {}, "own": {}}
        setup |= {"credentials": adapter.credentials(parse_options({})), "trust_repo": False}
        setup |= {"tools": {"probe": Tool("probe", "", {"type": "object"}, None)}}
        return adapter.open(Setup(**setup | changes, journal=tmp_path / journal), host)

    connect.adapter = adapter
    yield connect
    await adapter.aclose()


def conversation(request):
    return [item for item in request.body["input"] if item.get("role") != "developer"]


@both_modes
async def test_forks_get_the_real_items_under_the_new_setup(connect, scripted_model, tmp_path, host, model):
    scripted_model.script([think("hm"), call("probe")], say("one"), say("two"), say("two"), say("three"))
    async with connect(model=model) as connection:
        await connection.turn(["First"])
    before = conversation(scripted_model.ledger[-1])

    async def resume(name):
        async with connect(name, resume=True, model=model, instructions="NEW-RULE") as connection:
            await connection.turn([name])

    for name in "ab":
        shutil.copytree(tmp_path / "first", tmp_path / name)
    await asyncio.gather(resume("a"), resume("b"))
    await resume("a")

    for request, added in zip(scripted_model.ledger[2:], (2, 2, 4), strict=True):
        assert conversation(request)[:-added] == before
        assert "OLD-RULE" not in request.text and request.text.count("NEW-RULE") == 1
    assert (host.call_tool.await_count, host.spent.call_count) == (1, 5)
    assert os.environ["OPENAI_API_KEY"] not in (tmp_path / "a/items.jsonl").read_text()


@both_modes
@pytest.mark.parametrize("ending", ["cancel", "crash"])
async def test_a_call_that_was_cut_off_is_answered_on_resume(connect, scripted_model, host, model, ending):
    async def hang(*args, **keywords):
        task.cancel() if ending == "cancel" else next(iter(connect.adapter._servers.values()))._life.cancel()
        await asyncio.Event().wait()

    async def first():
        async with connect(model=model) as connection:
            await connection.turn(["First"])

    scripted_model.script(call("probe"), say("ok"))
    host.call_tool = hang
    with pytest.raises((asyncio.CancelledError, TaskError)):
        await (task := asyncio.create_task(first()))
    async with connect(model=model, resume=True) as connection:
        await connection.turn(["Second"])

    assert len(scripted_model.ledger[-1].tool_results) == 1


@both_modes
async def test_a_compacted_conversation_resumes_from_its_summary(connect, scripted_model, model):
    if not model:  # its instructions alone are over the limit
        scripted_model.script(say("EARLY"))
    scripted_model.script(call("probe"), say("SUMMARY"), say("LATER"), say("ok"))
    async with connect(model=model, own={"config.model_auto_compact_token_limit": 100}) as connection:
        await connection.turn(["GOAL"])
    async with connect(model=model, resume=True) as connection:
        await connection.turn(["NEXT"])

    items = conversation(scripted_model.ledger[-1])
    assert [item["content"][0]["text"].split()[-1] for item in items] == ["GOAL", "SUMMARY", "LATER", "NEXT"]


async def test_openais_sealed_compaction_loses_the_journal(connect, scripted_model, monkeypatch):
    provider, item = settings._provider, responses._item
    sealed = {"type": "compaction", "id": "cmp_1", "encrypted_content": "SEALED"}
    monkeypatch.setattr(settings, "_provider", lambda *args: provider(*args) | {"name": "OpenAI"})
    monkeypatch.setattr(responses, "_item", lambda block: sealed if "SEAL" in repr(block) else item(block))
    scripted_model.script(call("probe"), call("SEAL"), say("LATER"))
    async with connect(model="gpt-5.5", own={"config.model_auto_compact_token_limit": 500}) as connection:
        await connection.turn(["GOAL"])

    assert "SEALED" in scripted_model.ledger[-1].text
    with pytest.raises(JournalLost):
        async with connect(resume=True):
            pass


@pytest.mark.parametrize(
    "content", [None, "", '{"type": "mess', "[]\n", '{"type": "message"}\n', '{"type":"compacted","into":[]}']
)
async def test_a_damaged_journal_is_lost(connect, tmp_path, content):
    (tmp_path / "first").mkdir()
    if content is not None:
        (tmp_path / "first/items.jsonl").write_text(content)
    with pytest.raises(JournalLost):
        async with connect(resume=True):
            pass


async def test_steering_lets_the_reply_in_flight_end(connect, scripted_model, host):
    scripted_model.script([say("a"), stall(0.3), say("b")], say("c"))
    spoke = asyncio.Event()
    host.emit.side_effect = lambda event: spoke.set()
    async with connect() as connection:
        turn = asyncio.create_task(connection.turn(["Go"]))
        await spoke.wait()
        assert await connection.steer("Also this")
        await turn
        assert not await connection.steer("Too late")

    assert "".join(each.args[0].content for each in host.emit.call_args_list) == "abc"
    assert scripted_model.ledger[-1].user_parts == ["Go", "Also this"]
    assert host.spent.call_count == 2


async def test_an_idle_connection_whose_server_died_has_crashed(connect):
    async with connect() as connection:
        next(iter(connect.adapter._servers.values()))._life.cancel()
        with pytest.raises(TaskError) as raised:
            await connection.turn(["Go"])
    assert raised.value.code == "crashed"


async def test_a_key_in_a_prompt_is_not_kept(connect, scripted_model, tmp_path):
    scripted_model.script(say("one"))
    async with connect() as connection:
        await connection.turn([f"My key is {os.environ['OPENAI_API_KEY']}."])
    assert "My key is [key]." in (tmp_path / "first/items.jsonl").read_text()
