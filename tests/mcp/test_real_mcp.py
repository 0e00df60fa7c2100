"""Each adapter with MCP servers that others wrote."""

import asyncio

import pytest

from code_agent import create_agent
from code_agent.testing import call, say, stall

ADAPTERS = ["claude", "codex", "native"]


@pytest.mark.parametrize("adapter", ADAPTERS)
async def test_server_everything(adapter, everything, scripted_model, tmp_path):
    scripted_model.script(
        call("everything.echo", message="h\xe9llo"),
        call("everything.get-sum", a=40, b=2),
        call("everything.get-tiny-image"),
        call("everything.get-env"),
        say("Done."),
    )
    async with create_agent(adapter, repo_path=tmp_path, mcp={"servers": [everything]}) as agent:
        result = await agent.prompt("Try them.", tools={"deny": ["everything.get-env"]})
    assert (result.status, result.error) == ("completed", None)
    assert [each.is_error for each in result.tool_calls] == [False, False, False, True]
    last = scripted_model.ledger[-1]
    assert "Echo: h\xe9llo" in last.tool_results[0] and "is 42" in last.tool_results[1]
    assert (len(last.images), "PATH" in last.tool_results[3]) == (1, False)


@pytest.mark.parametrize("adapter", ADAPTERS)
async def test_server_filesystem(adapter, filesystem_server, scripted_model, tmp_path):
    (repo := tmp_path.resolve() / "repo").mkdir()
    (app := repo / "app.py").write_text("x = 1\n")
    change = call("files.edit_file", path=str(app), edits=[{"oldText": "1", "newText": "2"}])
    look = call("files.read_text_file", path=str(app))
    scripted_model.script(change, look, say("Done."), repeat=True)
    async with create_agent(adapter, repo_path=repo, mcp={"servers": [filesystem_server]}) as agent:
        strict = await agent.prompt("Edit it.", permission_mode="strict")
        auto = await agent.prompt("Edit it.")
    assert ([each.denied for each in strict.tool_calls], strict.files) == ([True, False], [])
    assert "-x = 1\n+x = 2\n" in auto.diff and app.read_text() == "x = 2\n"
    assert "x = 2" in scripted_model.ledger[-1].tool_results[1]


@pytest.mark.timeout(180)
async def test_a_python_tool_still_runs_after_the_model_was_silent_for_75_s(scripted_model, tmp_path):
    def stamp(name: str) -> str:
        """Stamp a name."""
        return f"stamped {name}"

    async def work(adapter):
        (repo := tmp_path / adapter).mkdir()
        prompt = f"The job for {adapter}."
        scripted_model.script([stall(75), call("stamp", name=adapter)], say("Done."), when=prompt)
        async with create_agent(adapter, repo_path=repo, custom_tools=[stamp]) as agent:
            result = await agent.prompt(prompt)
        assert (result.error, result.duration_s > 75) == (None, True)
        assert [each.output for each in result.tool_calls] == [f"stamped {adapter}"]

    await asyncio.gather(*map(work, ADAPTERS))
    told = "".join(text for request in scripted_model.ledger for text in request.tool_results)
    assert [told.count(f"stamped {name}") for name in ADAPTERS] == [1] * 3
    assert len(scripted_model.ledger) == 6
