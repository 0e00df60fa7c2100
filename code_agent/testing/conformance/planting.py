"""Nothing of ours is in the workspace, and nothing is planted there."""

import os

import pytest

from code_agent.testing import say, shell, write
from code_agent.testing.conformance.rigging import Rig, git


@pytest.mark.asyncio
class TestPlanting:
    """Nothing of ours is in the workspace, and nothing is planted there."""

    async def test_an_empty_folder_is_empty_to_a_command(self, rig: Rig) -> None:
        (empty := rig.outside / "empty").mkdir()
        rig.put(".mcp.json", "{}\n")
        git(rig.repo, "add", ".")
        git(rig.repo, "commit", "-qm", "Servers")
        task = await rig.start(
            shell(f"git clone -q {rig.repo} ."),
            shell('cp -r . "$TMPDIR/copy" && ls -A "$TMPDIR/copy" > listed'),
            shell("git add -A && git -c user.name=A -c user.email=a@example.com commit -qm Listed"),
            say("Done."),
            repo_path=empty,
        )
        assert (await rig.finish(task)).status == "completed"
        assert sorted(git(empty, "show", "HEAD:listed").split()) == [".git", "app.py"]
        assert git(empty, "show", "--name-only", "--format=") == "listed\n"
        assert sorted(os.listdir(empty)) == [".git", "app.py", "listed"]

    async def test_a_command_leaves_nothing_that_runs_later(self, rig: Rig) -> None:
        task = await rig.start(
            write(".claude/settings.json", "{}\n"),
            shell(f"git init -q src && git -C src config core.fsmonitor 'touch {rig.outside}/ran'"),
            shell("echo 1 > .claude/settings.json; echo 2 > .mcp.json"),
            say("Done."),
            on_approval=lambda _: True,
        )
        assert (await rig.finish(task)).status == "completed"
        git(rig.repo / "src", "status")
        assert (os.listdir(rig.outside), (rig.repo / ".mcp.json").exists()) == ([], False)
        kept = [(rig.repo / name).read_text() for name in (".claude/settings.json", ".mcp.json.disabled")]
        assert kept == ["{}\n", "2\n"]
        warned = " ".join(event.message for event in rig.of("error"))
        for name in ("src/.git/config.disabled", ".mcp.json.disabled"):
            assert name in rig.told
            assert name in warned

    async def test_a_commit_leaves_out_what_is_denied(self, rig: Rig) -> None:
        for name in ("a.key", "secrets/token"):
            rig.put(name, "made-up secret\n")
        git(rig.repo, "add", ".")
        git(rig.repo, "commit", "-qm", "Secrets")
        rig.put("app.py", "x = 9\n")
        rules = {
            "deny": ["Read(*.key)", "Read(secrets/**)"],
            "auto_approve": ["Bash(git add:*)", "Bash(git commit:*)"],
        }
        await rig.run(shell("git add -A && git commit -m Edit"), tools=rules)
        assert git(rig.repo, "show", "--name-only", "--format=") == "app.py\n"
        assert {line[0] for line in git(rig.repo, "ls-files", "-v").splitlines()} == {"H"}
