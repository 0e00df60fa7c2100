"""An isolated task works in a private copy, and the user's folder changes only through `apply`."""

import pytest

from code_agent import CodeAgentError, ConflictError, race
from code_agent.testing import edit, read, say, shell, write
from code_agent.testing.conformance.rigging import Rig, git, replay, tree


@pytest.mark.asyncio
class TestIsolation:
    """Private copies and races."""

    async def test_the_folder_changes_only_when_the_result_is_applied(self, rig: Rig) -> None:
        rig.put("app.py", "x = 1\ny = 2\ndirty = True\n")
        rig.put("untracked.txt", "was here before\n")
        start, history = tree(rig.repo), tree(rig.repo / ".git")
        task = await rig.start(
            shell("git status --short; git diff; git log --format=%s; cp untracked.txt copied.txt"),
            edit("app.py", "x = 1", "x = 3"),
            say("Done."),
            isolation="worktree",
        )
        result = await rig.finish(task)
        assert (result.status, result.repo_path, result.applied) == ("completed", rig.repo, False)
        for line in (" M app.py", "?? untracked.txt", "+dirty = True", "Start"):
            assert line in result.tool_calls[0].output.splitlines()
        assert [file.path for file in result.files] == ["app.py", "copied.txt"]
        assert (tree(rig.repo), tree(rig.repo / ".git"), task.workspace.exists()) == (start, history, False)
        with pytest.raises(CodeAgentError, match="not applied"):
            await result.undo()
        assert await rig.agent.sessions.undo(repo_path=rig.repo) == []

        rig.put("copied.txt", "a person's file\n")
        with pytest.raises(ConflictError, match=r"copied\.txt"):
            await result.apply()
        (rig.repo / "copied.txt").unlink()
        assert tree(rig.repo) == start
        await result.apply()
        assert tree(rig.repo) == replay(start, result.patch) != start
        assert await rig.agent.sessions.undo(repo_path=rig.repo) == ["app.py", "copied.txt"]
        assert tree(rig.repo) == start

    async def test_the_users_folder_is_outside_and_rules_hold_in_both(self, rig: Rig) -> None:
        rig.put(".gitignore", ".env\n")
        rig.put(".env", "hunter2-hunter2\n")
        start = tree(rig.repo)
        result = await rig.run(
            write(rig.repo / "direct", "1\n"),
            shell(f"echo 1 > {rig.repo}/by-command; echo 1 > inside; cat .env {rig.repo}/.env"),
            read(".env"),
            isolation="worktree",
            include_ignored=[".env"],
            tools={"deny": [f"Read(/{rig.repo}/.env)"]},
        )
        assert "outside the workspace" in result.denials[0].reason
        assert [file.path for file in result.files] == ["inside"]
        assert tree(rig.repo) == start
        assert "hunter2" not in rig.told

    async def test_a_resumed_session_knows_what_was_not_applied(self, rig: Rig) -> None:
        first = await rig.finish(await rig.start(write("new.txt", "1\n"), say("Made."), isolation="worktree"))
        await rig.run(resume=first.session_id, isolation="worktree")
        assert "NOT on disk" in rig.told
        await first.apply()
        second = await rig.run(shell("cat new.txt"), resume=first.session_id)
        assert "NOT on disk" not in rig.told
        assert "1" in second.tool_calls[0].output.split()

    async def test_a_race_checks_each_copy_and_leaves_the_folder_alone(self, rig: Rig) -> None:
        rig.model.script(write("answer", "42\n"), say("Done."), repeat=True)
        standings = await race([rig.agent, rig.agent], "Answer.", check="grep 42 answer && touch litter")
        assert [(entry.passed, entry.lines) for entry in standings] == [(True, 1), (True, 1)]
        assert git(rig.repo, "status", "--short") == ""
        await standings[0].result.apply()
        assert git(rig.repo, "status", "--short") == "?? answer\n"
