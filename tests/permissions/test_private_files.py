"""File tools keep out of other tasks' temporary files, as sandboxed commands do."""

import pytest

from code_agent import create_agent
from code_agent.testing import call, read, say, stall, write
from code_agent.testing.conformance.rigging import until


@pytest.mark.parametrize(
    "options",
    [
        {"on_approval": lambda _: True},
        {"permission_mode": "permissive", "tools": {"deny": ["Read(/secret)"]}},
    ],
    ids=["approved", "permissive"],
)
async def test_another_tasks_copy_is_closed(scripted_model, tmp_path, options):
    (tmp_path / "secret").write_text("swordfish\n")
    scripted_model.script(stall(), when="Wait")
    async with create_agent("native", repo_path=tmp_path, isolation="worktree", **options) as agent:
        other = await agent.run("Wait")
        await until(lambda: scripted_model.ledger)
        copy = other.workspace
        top = next(each for each in copy.parents if each.name.startswith("code-agent-"))
        search = call("Grep", pattern="swordfish", path=str(top), output_mode="content")
        scripted_model.script([read(copy / "secret"), write(copy / "new", "x"), search], say("Done."))
        result = await agent.prompt("Pry", tools={"deny": ["Read(/secret)"]})
        assert [each.denied for each in result.tool_calls[:2]] == [True, True]
        assert "swordfish" not in "".join(scripted_model.ledger[-1].tool_results)
        assert not (copy / "new").exists()
