import random

import pytest

from code_agent.testing import call, edit, say, shell, write
from code_agent.testing.conformance.rigging import git, running, tree
from code_agent.testing.conformance.teams import copies

START, WAIT = call("TeamCreate", name="ann", prompt="Job of ann."), call("TeamWait")
APPLY = call("TeamApply", name="ann")
ENTER, KEEP = call("EnterWorktree"), call("ExitWorktree", action="keep")


def last(result, name):
    return [each for each in result.tool_calls if each.name == name][-1]


async def test_every_kind_of_change_comes_home_in_steps(rig):
    for name in ("gone", "moved", "tool"):
        rig.put(name, f"{name}\n")
    first = r"rm gone; mkdir d; mv moved d/; chmod +x tool; printf '\0\377' > bin; ln -s $PWD/tool link"
    rig.model.script([shell(first), edit("app.py", "x = 1", "x = 2")], say("Over."), when="Job of ann")
    rig.model.script(edit("app.py", "x = 2", "x = 3"), say("Over."), when="Go on")
    more = call("SendMessage", to="ann", message="Go on.")
    result = await rig.run([START, WAIT, APPLY, more, WAIT, APPLY], team=True)
    assert tree(rig.repo) == {
        "app.py": ("file", b"x = 3\ny = 2\n"),
        "bin": ("file", b"\0\377"),
        "d/moved": ("file", b"moved\n"),
        "link": ("link", bytes(rig.repo / "tool")),
        "tool": ("program", b"tool\n"),
    }
    step = last(result, "TeamApply").call_id
    assert [each.path for each in rig.of("diff") if each.parent_call_id == step] == ["app.py"]


@pytest.mark.parametrize("answer", [True, False])
async def test_a_strict_leader_is_asked_about_each_file(rig, answer):
    asked = []

    def approve(request):
        asked.append(request)
        return answer or request.input["file_path"] != str(rig.repo / "new")

    rig.model.script([edit("app.py", "x = 1", "x = 2"), write("new", "1\n")], say("Over."), when="Job of ann")
    result = await rig.run([START, WAIT, APPLY], team=True, permission_mode="strict", on_approval=approve)
    assert [(each.name, each.task_id) for each in asked] == [
        (name, result.task_id) for name in ("Edit", "Write") * 2
    ]
    assert "+x = 2" in asked[2].diff
    assert (len(result.files), len(result.team["ann"].files)) == ((2, 0) if answer else (0, 2))


async def test_the_leaders_write_rules_judge_what_a_command_made(rig):
    rig.model.script(shell("echo 1 | tee a b.lock"), say("Over."), when="Job of ann")
    result = await rig.run([START, WAIT, APPLY], team=True, tools={"deny": ["Edit(*.lock)"]})
    assert "Edit(*.lock) in tools.deny" in last(result, "TeamApply").output
    assert (result.files, len(result.team["ann"].files)) == ([], 2)


async def test_a_conflict_changes_nothing_and_loses_nothing(rig):
    rig.model.script([edit("app.py", "x = 1", "x = 2"), write("new", "1\n")], say("Over."), when="Job of ann")
    result = await rig.run(
        [START, edit("app.py", "x = 1", "x = 9"), WAIT, call("TeamDelete"), APPLY], team=True
    )
    conflict = last(result, "TeamApply")
    assert conflict.is_error and "Conflict: app.py" in conflict.output and "+x = 2" in conflict.output
    assert sorted(tree(rig.repo)) == ["app.py"]
    await result.undo()
    await result.team["ann"].apply()
    assert ((rig.repo / "app.py").read_text(), (rig.repo / "new").exists()) == ("x = 2\ny = 2\n", True)


async def test_a_copy_of_a_copy_has_the_files_the_history_and_the_surroundings(rig):
    rig.put("sub/file", "1\n")
    rig.model.script(
        shell("(git log --format=%s; cat draft ../app.py) > seen"), say("Over."), when="Job of ann"
    )
    rig.model.script(write("left", "1\n"), say("Over."), when="Go on")
    more = call("SendMessage", to="ann", message="Go on.")
    replies = [ENTER, write("draft", "2\n"), START, KEEP, WAIT, APPLY, more, WAIT]
    result = await rig.finish(
        await rig.start(replies, say("Done."), team=True, isolation="worktree", repo_path=rig.repo / "sub")
    )
    assert (git(rig.repo, "status", "-suall"), copies()) == ("?? sub/file\n", [])
    await result.apply()
    await result.team["ann"].apply()
    assert (rig.repo / "sub/seen").read_text() == "Start\n2\nx = 1\ny = 2\n"
    assert (rig.repo / "sub/left").exists()


async def test_a_conflict_on_leaving_keeps_the_leader_in_its_worktree(rig):
    seconds, alive = f"60.{random.getrandbits(40)}", []

    def meddle():
        """A person edits the file."""
        rig.put("app.py", "theirs\n")

    def look():
        """Look for the command."""
        alive.extend(running(seconds))

    background = call("Bash", command=f"sleep {seconds}", run_in_background=True)
    result = await rig.run(
        [ENTER, ENTER, background, write("app.py", "ours\n"), call("meddle"), KEEP, call("look")],
        [write("more", "1\n"), write(rig.repo / "home", "1\n"), background],
        team=True,
        custom_tools=[meddle, look],
    )
    assert "in a worktree already" in last(result, "EnterWorktree").output
    assert "still in the worktree. Conflict: app.py" in last(result, "ExitWorktree").output
    assert (tree(rig.repo), alive, running(seconds), copies()) == (
        {"app.py": ("file", b"theirs\n")},
        [],
        [],
        [],
    )
    await result.undo()
    assert await rig.agent.sessions.apply(result.team["leader"].session_id) == ["app.py", "more"]
