"""Undo and redo as a user without root's rights runs them."""

import os
import subprocess
import sys

import pytest

from code_agent.testing import say, shell

UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"] * (os.geteuid() == 0)


@pytest.fixture
def cli(folder, scripted_model):
    def run(*words):
        argv = [*UNPRIVILEGED, sys.executable, "-m", "code_agent", *words]
        done = subprocess.run(argv, cwd=folder.path, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    return run


@pytest.fixture
def task(cli, scripted_model):
    def run(command, *options):
        scripted_model.script(shell(command), say("Done."))
        code, said = cli("run", "Go", "--adapter", "native", *options)
        assert code == 0, said

    return run


def state(folder):
    return folder.tree(), {path: path.lstat().st_mode for path in folder.path.rglob("*")}


def test_read_only_folders_are_undone_and_redone(folder, cli, task):
    folder.write({".gitignore": "cache\n", "src/a": "1\n", "locked/b": "1\n"})
    (folder / "locked").chmod(0o555)
    start = state(folder)
    task(
        "echo 2 >> locked/b; mkdir -p new/in cache/in; touch new/in/c cache/in/d; chmod -R a-w src new cache"
    )
    end = state(folder)
    assert end[0].keys() - start[0].keys() == {"new/in/c", "cache/in/d"}
    for verb, wanted in (("undo", start), ("redo", end), ("undo", start)):
        code, said = cli(verb)
        assert (code, state(folder)) == (0, wanted), said


def test_an_apply_that_a_folder_refuses_leaves_nothing_behind(folder, cli, task):
    folder.write({"a": "1\n", "locked/b": "1\n"})
    task("echo 2 >> a; echo 2 >> locked/b", "--isolation", "worktree")
    (folder / "locked").chmod(0o555)
    start = state(folder)
    code, said = cli("apply", "last")
    assert (code, "Permission denied" in said, state(folder)) == (1, True, start), said


def test_undo_says_that_no_change_is_left_only_when_none_is(folder, cli, task):
    folder.write({".gitignore": "out\n"})
    task("mkdir empty")
    task("echo 1 > out")
    folder.write({"out": "built later\n"})
    code, said = cli("undo")
    assert (code, "has to stay" in said, (folder / "empty").exists()) == (1, True, True), said
    assert (cli("undo"), (folder / "empty").exists()) == ((0, "undone empty/\n"), False)
    assert "is left to undo" in cli("undo")[1]
