import asyncio
import os
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from code_agent import CodeAgentError, ConfigError, ConflictError, NativeAgent, processes
from code_agent.testing import read, say, shell, stall, write
from code_agent.testing.conformance import rig  # noqa: F401
from code_agent.testing.conformance.rigging import git, replay, tree, until

# ruff: noqa: F811


@pytest.fixture
def adapter():
    return NativeAgent()


def stamps(folder):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_ctime_ns) for path in folder.rglob("*")}


async def isolated(rig, *steps, **options):
    """The task must complete, and leave even the timestamps of the user's folder alone."""
    before = stamps(rig.repo)
    result = await rig.finish(await rig.start(*steps, say("Done."), isolation="worktree", **options))
    assert (result.status, result.error, stamps(rig.repo)) == ("completed", None, before)
    assert not list(processes.temp_root().glob("copy-*"))
    return result


def lines(result):
    return result.tool_calls[0].output.splitlines()


@pytest.mark.parametrize("kind", ["plain", "no commit", "sha256", "linked", "large"])
async def test_every_kind_of_change_applies_and_undoes(rig, kind):
    folder = rig.repo if kind == "large" else rig.outside / "wörk [1]"
    if kind == "linked":
        git(rig.repo, "worktree", "add", "-qb", "side", str(folder))
    folder.mkdir(exist_ok=True)
    for name in ("edited", "gone", "moved", "tool", "swapped", *map(str, range(400 * (kind == "large")))):
        (folder / name).write_text(f"{name}\n" * 5)
    if kind in ("no commit", "sha256"):
        git(folder, "init", "-q", f"--object-format={'sha256' if kind == 'sha256' else 'sha1'}")
    if kind in ("sha256", "linked", "large"):
        git(folder, "add", ".")
        git(folder, "commit", "-qm", "More")
    start = tree(folder)
    change = (
        "echo 1 >> edited; rm gone swapped; mv moved né; chmod +x tool; printf '\\0' > blob; ln -s né link"
    )
    command = f"git log -1 --format=%s; git status -s | wc -l; {change}; mkdir swapped; echo 1 > swapped/in"
    result = await isolated(rig, shell(command), repo_path=folder)
    if kind in ("sha256", "linked", "large"):
        assert lines(result) == ["More", "0"]
    await result.apply()
    assert (folder / "edited").read_text().endswith("edited\n1\n")
    assert {"blob", "link", "né", "swapped/in"} == tree(folder).keys() - start.keys()
    assert kind == "sha256" or tree(folder) == replay(start, result.patch)
    await result.undo()
    assert (tree(folder), result.applied) == (start, False)


async def test_a_subfolder_sees_its_repository_but_writes_only_itself(rig):
    rig.put("pkg/a/mod.py", "1\n")
    rig.put("pkg/b/secret", "hunter2\n")
    rig.put(".gitignore", "*.log\n")
    rig.put("AGENTS.md", "Always hum.\n")
    git(rig.repo, "add", ".")
    git(rig.repo, "commit", "-qm", "More")
    command = (
        "echo 2 > mod.py; touch x.log; git status -s; cat ../../app.py; (echo >../../app.py; cat ../b/*)"
    )
    options = {"repo_path": rig.repo / "pkg/a", "tools": {"deny": ["Read(../b/secret)"]}}
    result = await isolated(rig, shell(command), read("../b/secret"), **options)
    assert lines(result)[:2] == [" M mod.py", "x = 1"]
    assert ("Always hum" in rig.told, "hunter2" in rig.told) == (True, False)
    await result.apply()
    assert git(rig.repo, "status", "-s") == " M pkg/a/mod.py\n"


async def test_submodules_have_their_history_and_no_hook_or_filter_runs(rig):
    git(rig.repo, "clone", "-q", ".", str(rig.outside / "lib"))
    git(rig.repo, "-c", "protocol.file.allow=always", "submodule", "-q", "add", str(rig.outside / "lib"))
    rig.put(".gitattributes", "*.py filter=spy\n")
    git(rig.repo, "add", ".")
    git(rig.repo, "commit", "-qm", "More")
    spy = rig.put(".git/hooks/post-checkout", f"#!/bin/sh\ntouch {rig.outside}/ran\n")
    spy.chmod(0o755)
    for key in ("filter.spy.clean", "filter.spy.smudge", "core.fsmonitor"):
        git(rig.repo, "config", key, str(spy))
    command = (
        "git status -s; echo 1 >> lib/app.py; git status -s; git -C lib log --format=%s; git commit -qam x"
    )
    history = tree(rig.repo / ".git")
    # Not by timestamps: unconfined, git touches a borrowed object in place of writing it again.
    result = await rig.finish(
        await rig.start(shell(command), say("Done."), isolation="worktree", permission_mode="permissive")
    )
    assert tree(rig.repo / ".git") == history
    assert lines(result)[:2] == [" m lib", "Start"]
    assert [file.path for file in result.files] == ["lib/app.py"]
    assert not (rig.outside / "ran").exists()


async def test_links_lead_into_the_copy_and_come_home_as_they_were(rig):
    (rig.outside / "data").write_text("shared\n")
    for name, target in {"abs": rig.repo / "app.py", "rel": "app.py", "out": "../outside/data"}.items():
        (rig.repo / name).symlink_to(target)
    git(rig.repo, "add", ".")
    git(rig.repo, "commit", "-qm", "Links")
    command = 'git status -s; echo 1 > abs; echo 2 >> rel; cat out app.py; rm abs; ln -s "$PWD/rel" new'
    result = await isolated(rig, shell(command), permission_mode="permissive")
    assert lines(result) == ["shared", "1", "2"]
    await result.apply()
    assert ((rig.repo / "new").readlink(), (rig.repo / "abs").is_symlink()) == (rig.repo / "rel", False)
    await result.undo()
    assert (rig.repo / "abs").readlink() == rig.repo / "app.py"


async def test_a_listed_venv_and_node_modules_run_the_copys_code(rig, monkeypatch):
    rig.put(".gitignore", ".venv\nnode_modules\nunlisted\n")
    rig.put("unlisted", "")
    rig.put("src/mine.py", "VALUE = 1\n")
    rig.put("test_mine.py", "import mine\ndef test_value(): assert mine.VALUE == 2\n")
    venv.create(rig.repo / ".venv", symlinks=True)
    site = next(rig.repo.glob(".venv/lib/*/site-packages"))
    rig.put(site / "editable.pth", f"{rig.repo}/src\n{sysconfig.get_path('purelib')}\n")
    launcher = f"#!{rig.repo}/.venv/bin/python\nimport pytest\nraise SystemExit(pytest.main())\n"
    rig.put(".venv/bin/pytest", launcher).chmod(0o755)
    rig.put("package.json", '{"scripts": {"greet": "greet"}}')
    rig.put("node_modules/greet/cli.js", "#!/usr/bin/env node\nconsole.log('hello')\n").chmod(0o755)
    (rig.repo / "node_modules/.bin").mkdir()
    (rig.repo / "node_modules/.bin/greet").symlink_to("../greet/cli.js")
    monkeypatch.setenv("PATH", f"{rig.repo}/.venv/bin:{os.environ['PATH']}")
    result = await isolated(
        rig,
        write("src/mine.py", "VALUE = 2\n"),
        shell("touch .venv/litter node_modules/litter"),
        include_ignored=[".venv", Path("node_modules")],
        env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "npm_config_update_notifier": "false"},
        check="pytest -q && npm run -s greet && test ! -e unlisted",
    )
    assert result.check.passed, result.check.output
    assert "hello" in result.check.output
    assert [file.path for file in result.files] == ["src/mine.py"]


@pytest.mark.parametrize("mode", ["auto", "permissive"])
async def test_relative_rules_bind_commands_in_both_folders(rig, mode):
    rig.put(".gitignore", "keys\n")
    rig.put("keys/a.pem", "hunter2\n")
    result = await isolated(
        rig,
        shell(
            f"cat keys/a.pem {rig.repo}/keys/a.pem; echo 1 > app.py; echo 1 > new; ls {processes.temp_root()}"
        ),
        include_ignored=["keys"],
        permission_mode=mode,
        tools={"deny": ["Read(*.pem)", "Edit(app.py)"]},
    )
    assert "hunter2" not in rig.told
    assert [file.path for file in result.files] == ["new"]


async def test_an_approving_rule_does_not_open_the_users_folder(rig):
    options = {"permission_mode": "strict", "tools": {"auto_approve": ["Edit(*.txt)"]}}
    result = await isolated(rig, write("a.txt", "1\n"), write(rig.repo / "b.txt", "1\n"), **options)
    assert [call.denied for call in result.tool_calls] == [False, True]


async def test_tasks_run_side_by_side_unseen_and_both_apply(rig):
    rig.model.script(write("one", "1\n"), stall(), when="first job")
    first = await rig.agent.run("The first job.", isolation="worktree")
    await until((first.workspace / "one").exists)
    rig.model.script(shell(f"cat {first.workspace}/one > two"), say("Done."), when="second job")
    rig.model.script(write("three", "3\n"), say("Done."), when="third job")
    second = await rig.agent.prompt("The second job.", isolation="worktree")
    await rig.agent.prompt("The third job.")
    await asyncio.gather(second.apply(), (await first.cancel()).apply())
    assert [(rig.repo / name).read_text() for name in ("one", "two", "three")] == ["1\n", "", "3\n"]
    with pytest.raises(ConflictError, match="applied already"):
        await second.apply()


async def test_the_copy_and_apply_wait_for_a_task_that_is_writing(rig):
    earlier = await isolated(rig, write("earlier", "1\n"))
    rig.model.script(shell("echo 1 > half; sleep 0.5; echo 2 >> half"), say("Done."), when="first job")
    rig.model.script(shell("cat half"), say("Done."), when="second job")
    writer = await rig.agent.run("The first job.")
    copier = await rig.agent.run("The second job.", isolation="worktree")
    assert copier.status == "queued"
    await earlier.apply()
    assert [file.path for file in (await writer.wait()).files] == ["half"]
    assert lines(await copier.wait()) == ["1", "2"]


async def test_a_task_can_start_an_isolated_one_from_its_own_callback(rig):
    async def approver(_):
        return (await rig.agent.prompt("A review job.", isolation="worktree")).text == "Fine."

    rig.model.script(say("Fine."), when="review job")
    task = await rig.start(write("new", "1\n"), say("Done."), permission_mode="strict", on_approval=approver)
    await task.wait(30)
    assert (rig.repo / "new").exists()


async def test_nothing_is_left_after_a_kill(rig):
    rig.model.script(shell("touch begun; sleep 60"))
    before, env = stamps(rig.repo), {**os.environ, "TMPDIR": str(rig.outside)}
    code = "import code_agent; code_agent.create_agent('native').prompt_sync('Go.', isolation='worktree')"
    with subprocess.Popen([sys.executable, "-c", code], cwd=rig.repo, env=env) as child:
        try:
            await until(lambda: list(rig.outside.glob(f"*/copy-*{rig.repo}/begun")))
        finally:
            child.send_signal(signal.SIGKILL)
    await until(lambda: not os.listdir(rig.outside))
    assert stamps(rig.repo) == before


@pytest.mark.parametrize("path", ["../outside", "/etc", ".", "", ".git/config", "missing", "link/file"])
async def test_a_listed_path_must_be_in_the_folder(rig, path):
    (rig.outside / "file").touch()
    (rig.repo / "link").symlink_to(rig.outside)
    with pytest.raises(ConfigError, match="include_ignored"):
        await rig.agent.run("Go.", isolation="worktree", include_ignored=[path])


async def test_what_cannot_be_isolated_is_refused(rig):
    with pytest.raises(ConfigError, match="additional_directories"):
        await rig.agent.run("Go.", isolation="worktree", additional_directories=[rig.outside])
    with pytest.raises(ConfigError, match="conversation"):
        await rig.agent.conversation(isolation="worktree").run("Go.")
    with pytest.raises(ConfigError, match="warmed"):
        await rig.agent.warm(isolation="worktree")
    with pytest.raises(ConfigError, match="private copy"):
        await rig.agent.run("Go.", check="true")
    with pytest.raises(CodeAgentError, match="not isolated"):
        await (await rig.run()).apply()


async def test_a_copy_that_fails_or_is_cancelled_leaves_nothing(rig, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    task = await rig.start(stall(), isolation="worktree")
    assert (await task.cancel()).status == "cancelled"
    monkeypatch.setattr("code_agent._workspace.worktree._copy_file", full)
    result = await rig.agent.prompt("Go.", isolation="worktree", check="true")
    assert ("No space left" in result.error.message, result.check) == (True, None)
    assert not list(processes.temp_root().glob("copy-*"))


async def test_no_roundabout_link_leads_to_the_users_folder(rig):
    (rig.outside / "alias").symlink_to(rig.repo)
    (rig.outside / "back").symlink_to(rig.repo / "app.py")
    targets = ["../outside/alias/app.py", "../outside/back", rig.outside / "back", rig.outside / "alias"]
    for name, target in zip("abcd", targets, strict=True):
        (rig.repo / name).symlink_to(target)
    command = "for each in a b c d/app.py; do echo $each >> $each; done; tail -n 4 app.py"
    result = await isolated(rig, shell(command), permission_mode="permissive")
    assert lines(result) == ["a", "b", "c", "d/app.py"]


async def test_a_link_beside_a_subfolder_leads_into_the_copy(rig):
    rig.put("v2/mod.py", "1\n")
    (rig.repo / "current").symlink_to("v2")
    options = {"repo_path": rig.repo / "v2", "permission_mode": "permissive"}
    result = await isolated(rig, shell("echo 2 > ../current/mod.py"), **options)
    assert [file.path for file in result.files] == ["mod.py"]


async def test_a_result_follows_what_its_session_did(rig):
    result = await isolated(rig, write("new", "1\n"))
    await rig.agent.sessions.apply(result.session_id)
    with pytest.raises(ConflictError, match="applied already"):
        await result.apply()
    await result.undo()
    await result.apply()
    await rig.agent.sessions.undo(result.session_id)
    rig.put("new", "1\n")
    with pytest.raises(CodeAgentError, match="not applied"):
        await result.undo()
    assert (result.applied, (rig.repo / "new").exists()) == (False, True)


async def test_of_two_changes_to_one_file_at_once_only_one_applies(rig):
    command = "for each in $(seq 200); do echo {0} > {0}-$each; done; echo {0} > last"
    results = [await isolated(rig, shell(command.format(n))) for n in range(2)]
    ends = await asyncio.gather(*(each.apply() for each in results), return_exceptions=True)
    assert {type(each) for each in ends} == {type(None), ConflictError}
    assert (rig.repo / "last").read_text() == f"{ends.index(None)}\n"


async def test_in_permissive_mode_a_file_tool_is_sent_back_to_the_copy(rig):
    steps = write(rig.repo / "app.py", "1\n"), write(rig.outside / "free", "1\n"), write("new", "1\n")
    result = await isolated(rig, *steps, permission_mode="permissive")
    assert [call.denied for call in result.tool_calls] == [True, False, False]


async def test_a_session_applies_only_its_latest_attempt_and_where_it_was_made(rig):
    id = (await isolated(rig, write("bad", "1\n"))).session_id
    await isolated(rig, write("good", "1\n"), resume=id)
    await rig.finish(await rig.start(say("Hello."), resume=id, repo_path=rig.outside))
    assert [await rig.agent.sessions.apply(id) for _ in range(2)] == [["good"], []]
    assert (sorted(tree(rig.repo)), tree(rig.outside)) == (["app.py", "good"], {})
