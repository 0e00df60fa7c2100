"""File tools keep out of other tasks' temporary files, as sandboxed commands do."""

import pytest

from code_agent import CompositeBackend, FilesystemBackend, PersistentBackend, create_agent
from code_agent.testing import call, read, say, shell, stall, write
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


async def test_a_backends_journal_is_closed(scripted_model, tmp_path):
    notes = PersistentBackend(tmp_path / "notes.db")
    search = "touch began; until [ -e go ]; do sleep 0.05; done; grep -rlsa swordfish .; touch ended"
    scripted_model.script(shell(search), say("Done."))
    backend = CompositeBackend(FilesystemBackend(), {"/notes": notes})
    async with create_agent("native", repo_path=tmp_path, backend=backend) as agent:
        task = await agent.run("Search")
        await until((tmp_path / "began").exists)
        notes.write("a", "swordfish")
        with notes._transaction(writes=True) as db:
            db.execute("DELETE FROM files")
            assert b"swordfish" in (tmp_path / "notes.db-journal").read_bytes()
            (tmp_path / "go").write_text("swordfish")
            await until((tmp_path / "ended").exists)
        result = await task.wait(60)
    assert result.tool_calls[0].output.split() == ["./go"]


async def test_a_given_key_that_does_not_pay_is_hidden_unless_it_is_another_vendors(scripted_model, tmp_path):
    scripted_model.script(shell("echo $ANTHROPIC_API_KEY/$GROQ_API_KEY"), say("Done."))
    env = {"ANTHROPIC_API_KEY": "a-made-up-spare-key", "GROQ_API_KEY": "for-the-tests"}
    async with create_agent("claude", repo_path=tmp_path) as agent:
        result = await agent.prompt("Show", api_key="a-made-up-paying-key", env=env)
    assert result.tool_calls[0].output.strip() == "/for-the-tests"
