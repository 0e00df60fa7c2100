import os
import random
import shutil

import pytest

from code_agent import ToolContext
from code_agent._workspace.git import Processes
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


async def test_edits_to_different_parts_of_a_file_merge_and_to_the_same_part_conflict(rig):
    rig.put("long", text := "".join(f"line {n}.\n" for n in range(40)))
    rig.put("bin", "\0" + text)
    jobs = {
        "ann": edit("long", "line 2.", "two\nlines"),
        "bob": [edit("long", "line 30.", "thirty"), edit("app.py", "x = 1", "x = 2")],
        "cat": [edit("long", "line 20.", "twenty"), edit("app.py", "x = 1", "x = 3")],
        "dan": shell("echo dan >> bin"),
    }
    for name, job in jobs.items():
        rig.model.script(job, say("Over."), when=f"Job of {name}")
    starts = [call("TeamCreate", name=name, prompt=f"Job of {name}.") for name in jobs]
    applies = [call("TeamApply", name=name) for name in jobs]
    mine = shell("sed -i 's/line 1[.]/mine/' bin")
    result = await rig.run([*starts, mine, call("TeamWait", all=True), *applies], team=True)
    _, bob, cat, dan = (each.output for each in result.tool_calls if each.name == "TeamApply")
    assert bob.endswith("check the result: long.")
    assert (cat[:24], dan[:21]) == ("Conflict: app.py changed", "Conflict: bin changed")
    merged = text.replace("line 2.", "two\nlines").replace("line 30.", "thirty")
    assert (rig.repo / "long").read_text() == merged
    assert [name for name in jobs if result.team[name].patch] == ["cat", "dan"]


async def test_the_gate_is_shown_the_changed_part_and_nothing_secret(rig):
    def rotate(context: ToolContext):
        """Change a file that the model cannot read."""
        (context.workspace / ".env").write_text("hush 2\n")

    asked, key = [], os.environ["OPENAI_API_KEY"]
    rig.put("a", "1\n2\n3\n4\nx\n5\n6\n7\n" * 2 + "".join(f"line {n}\n" for n in range(2000)))
    rig.put("b", f"{key}\nx\n")
    rig.put(".env", "hush 1\n")
    rig.model.script(shell("sed -i 13s/x/y/ a; echo y >> b"), say("Over."), when="Job of ann")
    rig.model.script(call("rotate"), say("Over."), when="Go on")
    result = await rig.run(
        [START, WAIT, APPLY, call("SendMessage", to="ann", message="Go on."), WAIT, APPLY],
        team=True,
        custom_tools=[rotate],
        tools={"ask": ["Edit"], "deny": ["Read(.env)"]},
        on_approval=lambda request: asked.append(request) or True,
    )
    assert len(str(asked[0].input)) < 1000
    assert "@@ -10,7 +10,7 @@" in asked[0].diff
    assert asked[1].input["new_string"] == "[key]\nx\ny\n"
    assert result.denials[0].input["file_path"] == str(rig.repo / ".env")
    assert "hush" not in str([rig.events, result.denials])


async def test_many_files_come_home_with_few_processes_and_ignored_ones_are_in_the_diff(rig, monkeypatch):
    started, spawn = [], Processes.spawn
    monkeypatch.setattr(Processes, "spawn", lambda *args, **more: started.append(1) or spawn(*args, **more))
    rig.put(".gitignore", "built\n")
    rig.model.script([shell("touch $(seq 100)"), write("built", "1\n")], say("Over."), when="Job of ann")
    result = await rig.run([START, WAIT, APPLY], team=True)
    assert (len(result.files), len(started) < 100) == (101, True)


async def test_a_teammates_work_outlives_a_discarded_worktree_and_a_sub_agent_knows_the_folder(rig):
    rig.model.script(write("theirs", "1\n"), say("Over."), when="Job of ann")
    rig.model.script(say("Seen."), when="Look around")
    discard, look = call("ExitWorktree", action="discard"), call("Agent", prompt="Look around.")
    result = await rig.run([START, WAIT, ENTER, APPLY, discard, ENTER, write("mine", "1\n"), look], team=True)
    assert {name: [file.path for file in each.files] for name, each in result.team.items()} == {
        "ann": [],
        "leader": ["theirs"],
        "leader 2": ["mine"],
    }
    [sub_agent] = [each for each in rig.model.ledger if "Look around" in each.user_text]
    assert "/copy-" in sub_agent.text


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


BODY = "a\nb\nc\nx = {}\nd\ne\nf\n"


def twins(first=0, second=0):
    return f"one\n{BODY.format(first)}two\n{BODY.format(second)}end"


@pytest.mark.parametrize(
    ("mine", "merged"),
    [
        ("new\n" * 8 + twins(), "new\n" * 8 + twins(second=1)),
        (twins(first=9), twins(9, 1)),
        (twins(second=9), None),
        (f"two\n{BODY.format(0)}end", f"two\n{BODY.format(1)}end"),
        (f"one\n{BODY.format(0)}end", None),
    ],
    ids=["shifted", "twin edited", "itself edited", "twin deleted", "itself deleted"],
)
async def test_an_edit_in_a_file_that_repeats_itself_lands_where_it_was_meant_or_conflicts(rig, mine, merged):
    rig.put("twins", twins())
    rig.model.script(write("twins", twins(second=1)), say("Over."), when="Job of ann")
    result = await rig.run([START, WAIT, write("twins", mine), APPLY], team=True)
    assert (rig.repo / "twins").read_text() == (merged or mine)
    assert last(result, "TeamApply").output.startswith("Applied" if merged else "Conflict: twins")


async def test_a_worktree_that_is_gone_can_be_discarded(rig):
    folders = []

    def before(given):
        assert given["cwd"] != str(rig.repo)
        shutil.rmtree(given["cwd"])

    hooks = {
        "PreToolUse": [{"matcher": "ExitWorktree", "hooks": [before]}],
        "PostToolUse": [{"matcher": "ExitWorktree", "hooks": [lambda given: folders.append(given["cwd"])]}],
    }
    steps = [ENTER, write("b", "b\n"), call("ExitWorktree", action="discard"), write("c", "c\n")]
    result = await rig.run(*steps, team=True, hooks=hooks)
    assert ([file.path for file in result.files], folders) == (["c"], [str(rig.repo)])
