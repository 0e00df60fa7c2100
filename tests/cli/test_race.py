import os
import re
import signal
import time

import pytest

from code_agent.testing import ScriptedModel, say, shell, write

CHECK = ("--check", "sleep 0.5; cat app.py; grep -q new app.py")


@pytest.fixture
def field(tmp_path):
    """Flags for two entrants, of which the second passes."""
    with ScriptedModel() as wrong, ScriptedModel() as right:
        flags = []
        for name, model, text in (("wrong", wrong, "\x1b[2Jbad\r-x\n"), ("right", right, "new\n")):
            model.script(write("app.py", text), say("Done."))
            config = tmp_path / f"{name}.toml"
            config.write_text(f'adapter = "native"\nmodel = "openai/{name}"\nbase_url = "{model.url}/v1"\n')
            flags += ["--agent", str(config)]
        yield flags


def test_piped_it_prints_plain_lines_and_applies_only_when_told(cli, field):
    done = cli("race", "Fix it", *field, *CHECK)
    assert (done.returncode, (cli.repo / "app.py").read_text()) == (0, "old\n")
    assert "native:openai/right: checking\n" in done.stdout
    assert re.search(r"^1  native:openai/right +completed +passed +\+1 -1 +[\d.]+ s", done.stdout, re.M)
    assert "\x1b" not in done.stdout
    assert cli("undo").returncode == 1
    last = cli("apply", "last")
    assert (last.returncode, "only the slowest" in last.stderr) == (2, True)
    session = re.search(r"code-agent apply (\S+)", done.stderr)[1]
    assert cli("apply", session).stdout == "applied app.py\n"
    assert (cli("apply", session).returncode, (cli.repo / "app.py").read_text()) == (1, "new\n")
    loser = cli("apply", re.findall(r"code-agent apply (\S+)", done.stderr)[1])
    assert (loser.returncode, loser.stderr.endswith("\nconflict app.py\n")) == (1, True)


def test_apply_takes_the_winner_and_undo_takes_it_back(cli, field):
    assert cli("race", "Fix it", *field, *CHECK, "--apply").returncode == 0
    assert (cli.repo / "app.py").read_text() == "new\n"
    assert (cli("undo").returncode, (cli.repo / "app.py").read_text()) == (0, "old\n")


def test_with_no_winner_nothing_is_applied(cli, field):
    done = cli("race", "Fix it", *field, "--check", "false", "--apply")
    assert (done.returncode, (cli.repo / "app.py").read_text()) == (1, "old\n")
    assert "No entrant passed." in done.stdout


def test_a_signal_cancels_every_entrant(cli, scripted_model):
    scripted_model.script(shell("sleep 60"), repeat=True)
    process = cli.start("race", "Wait", "--agent", "native", "--agent", "native", "--apply")
    assert any("running" in line for line in process.stdout)
    process.send_signal(signal.SIGINT)
    assert (process.stdout.read().count(": cancelled"), process.wait(30)) == (2, 130)


def test_an_isolated_run_shows_its_check_and_a_signal_does_not_split_apply(cli, scripted_model):
    cli.config('check = "echo wrong; false"')
    scripted_model.script(write("app.py", "new\n"), shell("touch $(seq 300)"), say("Done."))
    done = cli.run("--isolation", "worktree")
    assert ("code-agent apply" in done.stdout, "copy-" in done.stdout) == (True, False)
    assert "did not pass the check:\n  | wrong\n" in done.stdout
    assert (cli.repo / "app.py").read_text() == "old\n"
    process = cli.start("apply", "last")
    while process.poll() is None and len(os.listdir(cli.repo)) == 1:
        time.sleep(0.001)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert (cli.repo / "app.py").read_text() == "new\n"
    assert (cli("undo").returncode, os.listdir(cli.repo)) == (0, ["app.py"])


WARN_ON_SIGNAL = """
import logging, signal
signal.signal(signal.SIGUSR1, lambda *_: logging.getLogger("code_agent").warning("A warning."))
"""


def test_on_a_terminal_it_shows_a_live_table_and_asks(cli, field, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WARN_ON_SIGNAL)
    terminal = cli.on_terminal("race", "Fix it", *field, *CHECK, PYTHONPATH=str(tmp_path))
    terminal.expect("checking")
    terminal.process.send_signal(signal.SIGUSR1)
    terminal.expect("A warning.\n")
    terminal.expect("Apply which? 1, 2,")
    terminal.type("d 2\n")
    terminal.expect("+\\x1b[2Jbad\\r-x\n")
    terminal.type("1\n")
    assert (terminal.wait(), (cli.repo / "app.py").read_text()) == (0, "new\n")


def test_run_offers_to_apply_a_change_that_the_patch_leaves_out(cli, scripted_model):
    scripted_model.script(write("settings", key := os.environ["OPENAI_API_KEY"]), say("Done."))
    session = re.search(r"code-agent apply (\S+)", cli.run("--isolation", "worktree").stdout)[1]
    assert (cli("apply", session).returncode, (cli.repo / "settings").read_text()) == (0, key)
