"""Diffs come from the file system. `Rig.run` replays every patch; these add what it cannot see."""

import asyncio
import shutil

import pytest

from code_agent import ApprovalRequest, ConfigError, ConflictError
from code_agent.testing import read, say, shell, stall, write
from code_agent.testing.conformance.rigging import Rig, tree


@pytest.mark.asyncio
class TestDiffs:
    """Diffs from the file system, and undo."""

    @pytest.mark.parametrize("in_git", [True, False])
    async def test_shell_edits_are_in_the_patch_and_earlier_dirt_is_not(self, rig: Rig, in_git: bool) -> None:
        rig.put("app.py", "x = 1\ny = 2\nearlier_dirt = True\n")
        rig.put("untracked.txt", "was here before\n")
        rig.put("old name.txt", "a file that moves\n" * 5)
        rig.put("doomed.txt", "goodbye\n")
        if not in_git:
            shutil.rmtree(rig.repo / ".git")
        history = tree(rig.repo / ".git")
        result = await rig.run(
            shell("echo 'z = 3' >> app.py && printf '\\0\\377' > blob.bin"),
            shell("mv 'old name.txt' né.txt && rm doomed.txt && ln -s app.py link && chmod +x app.py"),
        )
        assert {file.path: file.change for file in result.files} == {
            "app.py": "modified",
            "blob.bin": "added",
            "doomed.txt": "deleted",
            "link": "added",
            "né.txt": "renamed",
        }
        assert "+earlier_dirt" not in result.diff
        steps = [event.path for event in rig.of("file_write")]
        assert (sorted(steps[:2]), sorted(steps[2:])) == (
            ["app.py", "blob.bin"],
            ["app.py", "doomed.txt", "link", "né.txt"],
        )
        assert tree(rig.repo / ".git") == history

    async def test_events_show_each_step_and_the_result_the_net_change(self, rig: Rig) -> None:
        result = await rig.run([write("brief.txt", "soon gone\n"), shell("rm brief.txt")])
        assert [event.change for event in rig.of("file_write")] == ["added", "deleted"]
        assert (result.patch, result.files, result.diff) == (b"", [], "")

    async def test_an_ignored_file_counts_only_when_a_file_tool_names_it(self, rig: Rig) -> None:
        rig.put(".gitignore", "*.log\n")
        result = await rig.run(shell("echo noise > build.log"), write("notes.log", "meant\n"))
        assert [file.path for file in result.files] == ["notes.log"]

    async def test_a_long_diff_is_cut_in_its_event_and_whole_in_the_result(self, rig: Rig) -> None:
        result = await rig.run(shell("seq 100000 > numbers"))
        (event,) = rig.of("diff")
        assert (event.truncated, event.added) == (True, 100_000)
        assert len(event.diff) < len(result.diff)

    async def test_tasks_in_one_folder_take_turns(self, rig: Rig) -> None:
        (rig.repo / "inner").mkdir()
        rig.model.script([stall(0.3), write("inner/one", "1\n")], say("Done."), when="first job")
        rig.model.script(write("two", "2\n"), say("Done."), when="second job")
        rig.model.script(read("app.py"), say("Done."), when="third job")
        first = await rig.agent.run("The first job.")
        second = await rig.agent.run("The second job.", repo_path=rig.repo / "inner")
        reader = await rig.agent.run("The third job.", permission_mode="strict")
        assert (second.status, reader.status == "queued") == ("queued", False)
        results = [await rig.finish(task) for task in (first, second, reader)]
        assert [[file.path for file in result.files] for result in results] == [["inner/one"], ["two"], []]

    async def test_a_task_started_from_inside_another_in_its_folder_raises(self, rig: Rig) -> None:
        async def approver(_: ApprovalRequest) -> bool:
            with pytest.raises(ConfigError, match="neither could end"):
                await asyncio.create_task(rig.agent.prompt("Review this."))
            return True

        await rig.run(write("new", "1\n"), permission_mode="strict", on_approval=approver)
        assert (rig.repo / "new").exists()

    async def test_undo_takes_back_shell_edits_but_never_a_later_edit(self, rig: Rig) -> None:
        start = tree(rig.repo)
        result = await rig.run(shell("rm app.py; echo 1 > new"))
        rig.put("new", "a person's edit\n")
        with pytest.raises(ConflictError, match="new"):
            await result.undo()
        assert not (rig.repo / "app.py").exists()
        rig.put("new", "1\n")
        await result.undo()
        assert (tree(rig.repo), result.applied) == (start, False)
        assert (await rig.agent.sessions.messages(result.session_id))[-1].role == "undo"
