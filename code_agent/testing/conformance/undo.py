"""Undo takes back the task's change, and nothing else."""

import json
import os
import shutil
import time

import pytest

from code_agent import ApprovalRequest, CodeAgentError, ToolContext, event_json, processes
from code_agent._workspace import sizes
from code_agent.testing import call, edit, read, say, shell, stall, write
from code_agent.testing.conformance.rigging import Rig, git, tree, until

WAIT = "touch started; until [ -e go ]; do sleep 0.02; done"


@pytest.mark.asyncio
class TestUndo:
    """Undo takes back the task's change, and nothing else."""

    @pytest.mark.parametrize("mode", ["auto", "permissive"])
    async def test_ignored_files_come_back_and_redo_takes_them_again(self, rig: Rig, mode: str) -> None:
        rig.put(".gitignore", "/data/\n.env\n*.log\n")
        rig.put(".env", "A=1\n").chmod(0o600)
        rig.put("data/rows.csv", "1,2\n")
        rig.put("old.log", "kept\n").chmod(0o640)
        start = tree(rig.repo)
        result = await rig.run(
            shell("mv data storage; mv .env .env.local"),
            shell("cp app.py .env; rm old.log; echo 1 > new.log"),
            permission_mode=mode,
        )
        assert (result.outside_patch, result.unrestorable) == (
            [".env", "data/rows.csv", "new.log", "old.log"],
            [],
        )
        end = tree(rig.repo)
        await result.undo()
        assert (tree(rig.repo), (rig.repo / "storage").exists()) == (start, False)
        assert [(rig.repo / name).stat().st_mode & 0o777 for name in (".env", "old.log")] == [0o600, 0o640]
        assert "storage/rows.csv" in await rig.agent.sessions.redo(repo_path=rig.repo)
        assert (tree(rig.repo), (rig.repo / "data").exists()) == (end, False)
        await result.undo()
        assert tree(rig.repo) == start

    async def test_what_cannot_come_back_is_named_and_its_last_copy_stays(self, rig: Rig) -> None:
        rig.put(".gitignore", "*.csv\n")
        rig.put("moved.csv", large := "1" * (sizes.MAX_IGNORED_FILE_BYTES + 1))
        rig.put("packed.csv", large)
        result = await rig.run(shell("mv moved.csv other.csv; gzip -1 packed.csv; echo z >> app.py"))
        assert result.unrestorable == ["packed.csv"]
        await result.undo()
        assert sorted(tree(rig.repo)) == [".gitignore", "app.py", "moved.csv", "packed.csv.gz"]
        assert git(rig.repo, "diff") == ""

    async def test_what_a_person_does_between_calls_stays(self, rig: Rig) -> None:
        rig.put("notes", "one\n")
        git(rig.repo, "switch", "-qc", "other")
        rig.put("theirs", "from another branch\n")
        git(rig.repo, "add", "theirs")
        git(rig.repo, "commit", "-qm", "Other")
        git(rig.repo, "switch", "-q", "-")

        def person(request: ApprovalRequest) -> bool:
            git(rig.repo, "switch", "-q", "other")
            rig.put("notes", "one\ntwo\n")
            rig.put("app.py", (rig.repo / "app.py").read_text() + "by_hand = 1\n")
            return True

        steps = shell("echo first = 1 >> app.py"), shell("echo last = 1 | tee -a app.py")
        rules = {"ask": ["Bash(tee:*)"]}
        result = await rig.finish(await rig.start(*steps, say("Done."), tools=rules, on_approval=person))
        assert [file.path for file in result.files] == ["app.py"]
        assert ("+by_hand" in result.diff, result.files[0].added) == (False, 2)
        await result.undo()
        assert {name: content for name, (_, content) in tree(rig.repo).items()} == {
            "app.py": b"x = 1\ny = 2\nby_hand = 1\n",
            "notes": b"one\ntwo\n",
            "theirs": b"from another branch\n",
        }

    @pytest.mark.parametrize("background", [False, True])
    async def test_what_a_person_does_during_a_command_stays(self, rig: Rig, background: bool) -> None:
        rig.put("sub/old", "1\n")
        command = f"{WAIT}; rm started go; mv sub moved; echo 1 > built"
        steps = [
            call("Bash", command=command, run_in_background=True),
            shell("until [ -e built ]; do sleep 0.02; done"),
        ]
        task = await rig.start(*(steps if background else [shell(command)]), say("Done."))
        await until((rig.repo / "started").exists)
        rig.put("app.py", "saved by hand\n")
        rig.put("go", "")
        result = await rig.finish(task)
        assert {"built", "moved/old"} <= {file.path for file in result.files} <= {"built", "moved/old", "go"}
        await result.undo()
        assert (sorted(tree(rig.repo).keys() - {"go"}), tree(rig.repo)["app.py"][1]) == (
            ["app.py", "sub/old"],
            b"saved by hand\n",
        )

    async def test_a_new_repository_is_reported_and_undone(self, rig: Rig) -> None:
        rig.put("src/lib.py", "1\n")
        git(rig.repo, "add", ".")
        result = await rig.run(
            shell("cd src && git init -q && git add . && git commit -qm 1 && git config core.fsmonitor true")
        )
        assert result.outside_patch == ["src/.git/"]
        git(rig.repo / "src", "status")
        await result.undo()
        assert os.listdir(rig.repo / "src") == ["lib.py"]
        await rig.agent.sessions.redo(result.session_id)
        assert git(rig.repo / "src", "log", "--format=%s") == "1\n"

    async def test_the_latest_task_is_undone_whatever_the_clock_did(
        self, rig: Rig, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        await rig.run(write("first", "1\n"))
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() - 3600)
        await rig.run(write("second", "2\n"))
        sessions = rig.agent.sessions
        assert [await sessions.undo(repo_path=rig.repo) for _ in range(3)] == [["second"], ["first"], []]
        assert [await sessions.redo(repo_path=rig.repo) for _ in range(3)] == [["first"], ["second"], []]

    async def test_a_change_that_could_not_be_looked_at_is_unknown(self, rig: Rig) -> None:
        def break_the_snapshot(context: ToolContext) -> None:
            """As when a cleaner empties the temporary folder."""
            (context.workspace / "app.py").write_text("changed\n")
            for folder in processes.temp_root().glob("*snapshot*"):
                shutil.rmtree(folder)

        await rig.run(write("first", "1\n"))
        task = await rig.start(call("break_the_snapshot"), stall(30), custom_tools=[break_the_snapshot])
        result = await rig.finish(task)
        assert (result.status, result.change) == ("failed", "unknown")
        for undo in (result.undo(), rig.agent.sessions.undo(repo_path=rig.repo)):
            with pytest.raises(CodeAgentError, match="unknown"):
                await undo
        assert (rig.repo / "first").exists()

    @pytest.mark.parametrize("isolation", ["none", "worktree"])
    async def test_secrets_are_in_no_patch_and_can_be_undone(self, rig: Rig, isolation: str) -> None:
        def rotate(context: ToolContext) -> None:
            (context.workspace / "vault.key").write_text("hunter3\n")

        await rig.run()
        key = rig.model.ledger[0].api_key or ""
        rig.put("vault.key", "hunter2\n")
        rig.put("settings", f"KEY={key}\nDEBUG=0\n")
        rig.put("blob", f"\0{key}")
        start = tree(rig.repo)
        steps = (
            call("rotate"),
            read("settings"),
            edit("settings", "DEBUG=0", "DEBUG=1"),
            shell("echo 1 | tee -a blob app.py"),
        )
        options = {"custom_tools": [rotate], "tools": {"deny": ["Read(vault.key)"]}, "isolation": isolation}
        result = await rig.finish(await rig.start(*steps, say("Done."), **options))
        assert (result.outside_patch, "+DEBUG=1" in result.diff) == (["blob", "settings", "vault.key"], True)
        assert result.patch.count(b"diff --git") == 1
        stored = await rig.agent.sessions.messages(result.session_id)
        shown = repr(
            [result.patch, result.files, [(each.patch, json.dumps(each.to_json())) for each in stored]]
        )
        shown += repr([event_json().dump_json(event) for event in rig.events])
        assert ("hunter" in shown, key in shown) == (False, False)
        if isolation == "worktree":
            assert await rig.agent.sessions.apply(result.session_id) == [
                "app.py",
                "blob",
                "settings",
                "vault.key",
            ]
        assert (rig.repo / "vault.key").read_text() == "hunter3\n"
        await rig.agent.sessions.undo(result.session_id)
        assert tree(rig.repo) == start
