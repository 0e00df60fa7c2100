"""Teams and worktrees."""

import os
import random
from pathlib import Path
from typing import Any

import pytest

from code_agent import UnsupportedError, processes
from code_agent.testing import call, say, shell, write
from code_agent.testing.conformance.rigging import Record, Rig, running, tree, until


def copies() -> list[Path]:
    return list(processes.temp_root().glob("copy-*"))


@pytest.mark.asyncio
class TestTeams:
    """Teams."""

    async def test_teammates_on_two_adapters_work_under_the_leaders_rules(self, rig: Rig) -> None:
        other = "codex" if rig.adapter.name == "native" else "native"
        team = {
            "adapters": {"own": rig.adapter, "other": {"adapter": other, "permission_mode": "permissive"}}
        }
        rig.model.script(shell("cp draft ann"), say("Ann is done."), when="First job")
        rig.model.script(write("again", "2\n"), say("Ann again."), when="One more thing")
        far = rig.outside / "far"
        steps = (write("bob", "1\n"), write(far, "1\n"), shell("touch denied"), say("Bob is done."))
        rig.model.script(*steps, when="Second job")
        result = await rig.run(
            [
                write("draft", "1\n"),
                call("TeamCreate", name="ann", prompt="First job."),
                call("TeamCreate", name="bob", prompt="Second job.", adapter="other"),
                call("TeamWait", all=True),
            ],
            [call("TeamApply", name="ann"), call("SendMessage", to="ann", message="One more thing.")],
            call("TeamWait"),
            call("TeamApply", name="ann"),
            team=team,
            tools={"deny": ["Bash(touch:*)"]},
        )
        assert all(report in rig.told for report in ("Ann is done.", "Bob is done.", "Ann again."))
        assert [file.path for file in result.files] == ["again", "ann", "draft"]
        woken = [each for each in rig.model.ledger if "One more thing" in each.user_text]
        assert "Ann is done." in woken[0].text
        ann, bob = (each.call_id for each in result.tool_calls if each.name == "TeamCreate")
        assert [each.denied for each in result.tool_calls if each.parent_call_id == bob] == [
            False,
            True,
            True,
        ]
        said = "".join(each.content for each in rig.of("token") if each.parent_call_id == ann)
        assert said == "Ann is done.Ann again."
        assert (os.listdir(rig.outside), copies(), result.team["ann"].patch) == ([], [], b"")
        assert result.team["bob"].adapter == other
        await result.team["bob"].apply()
        assert (rig.repo / "bob").read_text() == "1\n"

    async def test_steering_ends_a_wait_and_cancel_ends_a_teammate_and_keeps_its_work(self, rig: Rig) -> None:
        seconds = f"60.{random.getrandbits(40)}"
        rig.model.script(shell(f"echo 1 > half; sleep {seconds}"), when="Long job")
        replies = [call("TeamCreate", name="ann", prompt="Long job."), call("TeamWait", all=True)]
        rig.model.script(call("TeamWait"), when="Hurry")
        task = await rig.start(replies, team={"adapters": ["native"]})
        await until(lambda: running(seconds))
        await task.send("Hurry.")
        await until(lambda: "Hurry." in rig.told)
        await task.cancel()
        assert (running(seconds), copies()) == ([], [])
        result = await rig.finish(task)
        assert (result.files, [file.path for file in result.team["ann"].files]) == ([], ["half"])

    async def test_a_worktree_is_entered_and_left_where_the_adapter_can_move(
        self, rig: Rig, record_property: Record
    ) -> None:
        moves = rig.adapter.capabilities.moves
        record_property("capability", ["`EnterWorktree` and `ExitWorktree`", "yes" if moves else "refused"])
        if not moves:
            with pytest.raises(UnsupportedError, match="cannot change folder"):
                await rig.agent.run("Go.", team=True, tools={"auto_approve": ["EnterWorktree"]})
            await rig.run(team=True)
            assert ("TeamCreate" in rig.told, "EnterWorktree" in rig.told) == (True, False)
            return
        seen: list[Any] = []

        def look() -> None:
            """Look at the user's folder."""
            seen.append(sorted(tree(rig.repo)))

        enter = call("EnterWorktree")
        result = await rig.run(
            [enter, write("a", "1\n"), shell("cp a b"), call("look"), call("ExitWorktree", action="keep")],
            [enter, shell("rm a"), call("ExitWorktree", action="discard")],
            [enter, shell("cp a c")],
            team=True,
            custom_tools=[look],
        )
        assert (seen, [file.path for file in result.files], copies()) == ([["app.py"]], ["a", "b"], [])
        await result.team["leader"].apply()
        assert (rig.repo / "c").read_text() == "1\n"
