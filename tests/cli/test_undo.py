"""`undo` and `redo` across processes."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from code_agent.testing import say, shell, stall, write

ADAPTERS = pytest.mark.parametrize("adapter", ["claude", "codex", "native"])


@ADAPTERS
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP])
def test_a_killed_task_is_undone_as_far_as_its_last_finished_call(cli, scripted_model, adapter, number):
    scripted_model.script(write("first", "1\n"), say("Done."))
    assert cli.run().returncode == 0
    scripted_model.script(shell("echo new >> app.py; echo 2 > second"), shell("touch running; sleep 60"))
    host = cli.start("run", "Go on", "--adapter", adapter)
    cli.wait_for_file("running")
    host.send_signal(number)
    host.communicate()
    done, left = cli("undo"), ["running"] * (number == signal.SIGKILL)
    assert (done.returncode, "was cut off in a call" in done.stderr) == (0, bool(left))
    assert sorted(os.listdir(cli.repo)) == ["app.py", "first", *left]
    assert (cli.repo / "app.py").read_text() == "old\n"
    assert "redone app.py\n" in cli("redo").stdout
    assert (cli.repo / "second").read_text() == "2\n"
    assert cli("redo").returncode == 1


def test_a_task_killed_in_its_first_call_is_unknown_and_hides_the_one_before(cli, scripted_model):
    scripted_model.script(write("first", "1\n"), say("Done."), shell("touch running; sleep 60"))
    cli.run()
    host = cli.start("run", "Go on", "--adapter", "native")
    cli.wait_for_file("running")
    host.kill()
    done = cli("undo")
    assert (done.returncode, "unknown" in done.stderr, (cli.repo / "first").exists()) == (1, True, True)
    cli("sessions", "delete", "last")
    assert cli("undo").stdout == "undone first\n"
    cli("sessions", "delete", "last")
    assert list(Path(os.environ["CODE_AGENT_HOME"]).glob("*/changes/*/*")) == []


@ADAPTERS
def test_tasks_of_two_processes_take_turns(cli, scripted_model, adapter):
    (cli.repo / "inner").mkdir()
    wait = "touch running; until [ -e go ]; do sleep 0.02; done; echo 1 > inner/one"
    scripted_model.script(shell(wait), say("Done."), when="First job")
    scripted_model.script(write("two", "2\n"), say("Done."), when="Second job")
    first = cli.start("run", "First job", "--adapter", adapter)
    cli.wait_for_file("running")
    second = cli.start("run", "Second job", "--adapter", adapter, "--repo", "inner", "--json")
    assert '"queued"' in second.stdout.readline()
    assert len(scripted_model.ledger) == 1
    (cli.repo / "go").touch()
    assert [(each.communicate(), each.returncode)[1] for each in (first, second)] == [0, 0]
    assert cli("undo", "--repo", "inner").stdout == "undone two\n"
    assert cli("undo").stdout == "undone inner/one\nundone running\n"


# The folder becomes a disk of 2 MB. The script's lines then run there, as root of a namespace of its own.
SMALL_DISK = """
mount -t tmpfs -o size=2m tmpfs "$SMALL"
code-agent run First --adapter native >&2
code-agent run Second --adapter native --mode permissive; echo "run $?"
rm -f "$SMALL/filler"
code-agent undo; echo "undo $?"
"""


@pytest.mark.parametrize("full", ["CODE_AGENT_HOME", "TMPDIR"])
def test_a_full_disk_never_makes_undo_take_the_wrong_task(cli, scripted_model, tmp_path, full):
    (small := tmp_path / "small").mkdir()
    fill = shell(f"echo more >> app.py; cat /dev/zero > {small}/filler")
    scripted_model.script(write("first", "1\n"), say("Done."), write("second", "2\n"), fill, stall(20))
    env = {**os.environ, "SMALL": str(small), full: str(small)}
    argv = ["unshare", "--map-root-user", "--mount", "sh", "-c", SMALL_DISK]
    done = subprocess.run(argv, cwd=cli.repo, env=env, capture_output=True, text=True)
    assert "run 1" in done.stdout, done.stderr
    if full == "TMPDIR":
        assert ("change unknown" in done.stdout, done.stdout[-7:]) == (True, "undo 1\n")
    else:
        assert done.stdout.endswith("undone second\nundo 0\n"), done.stderr
    assert (cli.repo / "first").exists()
