"""The order of one reply's calls, and what lent tools look like to the model."""

import asyncio
import base64
import os

import pytest

from code_agent import CodexAgent, create_agent, tool
from code_agent.testing import call, edit, patch, say, shell, write
from code_agent.testing.steps import Call
from code_agent.tools.tool import Tool
from code_agent_codex.call_queue import CallQueue

both_modes = pytest.mark.parametrize("model", [None, "gpt-5.5"], ids=["code-mode", "direct"])
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


@pytest.fixture
def repo(tmp_path):
    (tmp_path / "repo").mkdir()
    return tmp_path / "repo"


@pytest.fixture
async def agent(scripted_model, repo):
    async with create_agent(CodexAgent(), repo_path=repo) as agent:
        yield agent


@pytest.fixture
def overtaken(monkeypatch):
    """Treats each patch as if Codex had come to a later call first, which it does only by chance."""
    real = CallQueue.listed

    def listed(self, *args, **keywords):
        real(self, *args, **keywords)
        self._places["later"] = None
        self.reached("later")
        del self._places["later"]

    monkeypatch.setattr(CallQueue, "listed", listed)


@both_modes
async def test_calls_that_arrive_together_run_in_the_models_order(agent, scripted_model, repo, model):
    for _ in range(6):
        reply = [write("log", "0\n"), edit("log", "0", "1"), shell("echo 2 >> log"), edit("log", "2", "3")]
        scripted_model.script([*reply, call("nothing"), shell("echo 4 >> log"), shell("cat log")], say("ok"))
        result = await agent.prompt("Go", model=model)

        assert (repo / "log").read_text() == "1\n3\n4\n"
        assert [each.name for each in result.tool_calls if not each.is_error] == [
            *("Write", "Edit", "Bash", "Edit", "Bash", "Bash")
        ]
        assert "1\n3\n4" in scripted_model.ledger[-1].tool_results[6]


async def test_an_overtaken_patch_is_applied_once_and_the_model_hears_so(
    overtaken, agent, scripted_model, repo
):
    (repo / "a").write_bytes(b"x\r\nx\r\n")
    scripted_model.script(edit("a", "x", "y"), say("ok"))
    result = await agent.prompt("Go", model="gpt-5.5")

    assert (repo / "a").read_bytes() == b"y\r\nx\r\n"
    assert [(each.name, each.is_error) for each in result.tool_calls] == [("Edit", False)]
    assert scripted_model.ledger[-1].tool_results == ["Success. Updated the following files:\nM a"]


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("*** Update File: deep/a\n@@\n-other\n+y", "Failed to find"),
        ("*** Add File: locked\n+x", "Edit(locked)"),
        ("*** Add File:  locked\n+x", "Edit(locked)"),
        ("*** Add File: link/../../escaped\n+x", "symbolic link"),
    ],
)
async def test_an_overtaken_patch_is_all_or_nothing(overtaken, agent, scripted_model, repo, rest, cause):
    (repo / "deep/er").mkdir(parents=True)
    (repo / "deep/a").write_text("x\n")
    (repo / "link").symlink_to("deep/er")
    scripted_model.script(patch(f"*** Add File: first\n+x\n{rest}"), say("ok"))
    result = await agent.prompt("Go", model="gpt-5.5", tools={"deny": ["Edit(locked)"]})

    assert sorted(os.listdir(repo)) == ["deep", "link"] and not (repo.parent / "escaped").exists()
    assert [each.is_error for each in result.tool_calls] == [True, True]
    assert cause in scripted_model.ledger[-1].tool_results[0]


@both_modes
async def test_neighbouring_reads_run_together_and_writers_alone(agent, scripted_model, model):
    barrier, log = asyncio.Barrier(3), []

    @tool(read_only=True)
    async def meet():
        await asyncio.wait_for(barrier.wait(), 60)

    async def change():
        log.append("in")
        await asyncio.sleep(0.05)
        log.append("out")

    names = ["meet"] * 3 + ["change"] * 2
    source = f"for (const all of {[names[:3], names[3:]]}) await Promise.all(all.map(n => tools[n]({{}})))"
    scripted_model.script(list(map(call, names)) if model else Call("exec", {"input": source}), say("ok"))
    result = await agent.prompt("Go", model=model, custom_tools=[meet, change])

    assert [each.is_error for each in result.tool_calls] == [False] * 5
    assert log == ["in", "out"] * 2


@both_modes
async def test_a_tools_image_reaches_the_model_as_an_image(agent, scripted_model, repo, model):
    (repo / "a.png").write_bytes(base64.b64decode(PIXEL))
    scripted_model.script(call("Read", file_path="a.png"), say("ok"))
    await agent.prompt("Go", model=model)

    assert len(scripted_model.ledger) == 2
    assert scripted_model.ledger[1].images == [f"data:image/png;base64,{PIXEL}"]
    assert PIXEL not in scripted_model.ledger[1].tool_results[0]


@both_modes
async def test_the_model_sees_what_codex_drops_from_a_schema(agent, scripted_model, model):
    day = {"anyOf": [{"type": "string", "pattern": "^PATTERN"}, {"type": "null"}]}
    large = {f"f{n}": {"type": "string", "description": f"FIELD-{n} {'x' * 200}"} for n in range(40)}
    tools = [
        Tool(name, "", {"type": "object", "properties": properties}, None)
        for name, properties in {
            "small": {"day": day, "n": {"type": "integer", "default": 4711}},
            "large": large,
        }.items()
    ]
    scripted_model.script(say("ok"))
    await agent.prompt("Go", model=model, custom_tools=tools)

    assert all(word in scripted_model.ledger[0].text for word in ("^PATTERN", "4711", "FIELD-39"))


@both_modes
@pytest.mark.parametrize("reply", [[shell("true")], [shell("true"), write("a", "x\n")], [write("no", "x\n")]])
async def test_a_limit_stops_codex_before_its_next_request(agent, scripted_model, model, reply):
    scripted_model.script(reply, repeat=True)
    result = await agent.prompt("Go", model=model, max_turns=2, tools={"deny": ["Edit(no)"]})

    assert result.error.code == "limit"
    assert (len(scripted_model.ledger), len(result.tool_calls)) == (2, 2 * len(reply))
