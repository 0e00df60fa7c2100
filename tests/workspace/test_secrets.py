"""A file that a rule keeps from the model reaches it through no patch and no snapshot."""

import pytest

from code_agent import NativeAgent, ToolContext, processes
from code_agent.testing import call, say, shell
from code_agent.testing.conformance import rig  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def adapter():
    return NativeAgent()


async def test_a_teammates_diff_and_the_snapshots_hide_a_denied_file(rig):
    rig.put("conf/real", "KEY=hunter2\n")
    (rig.repo / ".env").symlink_to("conf/real")

    def rotate(context: ToolContext) -> None:
        (context.workspace / "conf/real").write_text("KEY=hunter3\n")
        (context.workspace / "app.py").write_text("theirs\n")
        rig.put("app.py", "mine\n")

    rig.model.script(call("rotate"), say("Rotated."), when="Rotate")
    task = await rig.start(
        call("TeamCreate", name="keys", prompt="Rotate"),
        call("TeamWait"),
        call("TeamApply", name="keys"),
        call("Grep", pattern="hunter", path=str(processes.temp_root()), output_mode="content"),
        shell(f"grep -ra hunter {processes.temp_root()}"),
        say("Done."),
        team=True,
        custom_tools=[rotate],
        tools={"deny": ["Read(.env)"]},
        permission_mode="permissive",
    )
    result = await rig.finish(task)
    assert (b"hunter" in result.team["keys"].patch, result.team["keys"].outside_patch) == (
        False,
        ["conf/real"],
    )
    assert "+theirs" in rig.told  # the conflict shows the diff
    assert "KEY=hunter" not in repr([rig.events, [request.text for request in rig.model.ledger]])


@pytest.mark.parametrize("isolation", ["none", "worktree"])
async def test_a_lock_file_that_the_repo_keeps_from_file_tools_stays_in_the_patch(rig, isolation):
    rig.put(".claude/settings.json", '{"permissions": {"deny": ["Read(*.lock)", "Read(./token)"]}}')

    def build(context: ToolContext) -> None:
        for name in ("uv.lock", "token", "own.lock"):
            (context.workspace / name).write_text(f"text of {name}\n")

    options = {"custom_tools": [build], "tools": {"deny": ["Read(own.lock)"]}, "isolation": isolation}
    result = await rig.finish(await rig.start(call("build"), say("Done."), **options))
    assert (result.outside_patch, result.patch.count(b"+text of")) == (["own.lock", "token"], 1)
    assert "+text of uv.lock" in result.diff
