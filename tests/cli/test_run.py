import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from code_agent import event_json
from code_agent.testing import drop, edit, fail, say, shell, stall, think, write

ADAPTERS = ["claude", "codex", "native"]
NO_KEYS = dict.fromkeys(["ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "OPENAI_API_KEY", "OPENAI_BASE_URL"])


def imported(stderr):
    return {line.split("|")[-1].strip().split(".")[0] for line in stderr.splitlines() if "|" in line}


def test_piped_output_is_a_plain_transcript(cli, scripted_model):
    scripted_model.script(
        [think("Hmm."), say("Editing."), edit("app.py", "old\n", "new\n")], shell("cat app.py"), say("Done.")
    )
    done = cli.run(PYTHONPROFILEIMPORTTIME="1", FORCE_COLOR="1")
    usage = scripted_model.usage
    transcript, closing, _ = done.stdout.rstrip("\n").rsplit("\n", 2)
    assert transcript.splitlines() == [
        *["Hmm.", "Editing.", "> Edit app.py", "  modified app.py", "  @@ -1 +1 @@", "  -old", "  +new"],
        *["> Bash cat app.py", "  | new", "Done.", "", "modified app.py +1 -1"],
    ]
    assert re.fullmatch(
        rf"Completed after [\d.]+ s on native: 1 file changed, {usage.input_tokens:,} tokens in "
        rf"\({usage.cached_input_tokens:,} cached\), {usage.output_tokens} out, \$0\.\d+",
        closing,
    )
    assert done.returncode == 0
    assert "pydantic" in imported(done.stderr)
    assert "rich" not in imported(done.stderr)


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["run", "--help"]])
def test_help_imports_nothing_heavy(cli, arguments):
    done = cli(*arguments, PYTHONPROFILEIMPORTTIME="1")
    assert (done.returncode, "code-agent" in done.stdout) == (0, True)
    assert "argparse" in imported(done.stderr)
    assert not imported(done.stderr) & {"prompt_toolkit", "rich", "asyncio", "anyio"}
    assert "run" in arguments or "pydantic" not in imported(done.stderr)


def test_the_package_runs_as_a_module():
    output = subprocess.check_output([sys.executable, "-m", "code_agent", "--version"], text=True)
    assert re.fullmatch(r"code-agent \d+\.\d+\S*\n", output)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_json_is_every_event_and_nothing_else(cli, scripted_model, adapter):
    text = "caf\xe9 \x1b[2J \x9b \u2028 \U0001f600"
    scripted_model.script(write(cli.repo / "new.txt", "hi\n"), say(text))
    done = cli("run", "Do it", "--adapter", adapter, "--json", cold=True)
    events = [event_json().validate_json(line) for line in done.stdout.splitlines()]
    assert [event.seq for event in events] == list(range(len(events)))
    assert "".join(event.content for event in events if event.type == "token") == text
    assert [event.path for event in events if event.type == "diff"] == ["new.txt"]
    assert (events[-1].phase, done.returncode, done.stderr) == ("completed", 0, "")
    assert done.stdout.isascii()


def test_json_survives_half_a_surrogate_pair(cli, scripted_model):
    scripted_model.script(say("a\ud83db"))
    done = cli.run("--json", "--model", "openai-compat/local")
    events = [event_json().validate_json(line) for line in done.stdout.splitlines()]
    assert "".join(event.content for event in events if event.type == "token") == "a?b"


def test_the_prompt_can_come_from_standard_input(cli, scripted_model):
    scripted_model.script(say("ok"))
    done = cli("run", "-", "--adapter", "native", input="\ufeffFix caf\xe9\nplease".encode())
    assert (done.returncode, scripted_model.ledger[0].user_text) == (0, "Fix caf\xe9\nplease")


def test_it_says_which_adapter_it_picked(cli, scripted_model):
    scripted_model.script(say("ok"))
    done = cli("run", "Hello", ANTHROPIC_API_KEY=None)
    assert done.stderr == "Using the codex adapter, with credentials from OPENAI_API_KEY.\n"
    assert " on codex: " in done.stdout


def test_a_retry_and_a_failure_are_shown(cli, scripted_model):
    scripted_model.script([say("Half a"), drop()], fail(401, "Bad key"))
    done = cli.run()
    assert done.returncode == 1
    assert "Half a\n[retrying] " in done.stdout
    assert "Failed after" in done.stdout
    assert re.match("code-agent: auth: .*Bad key", done.stderr)


def test_a_locale_that_is_not_utf8_gets_escapes(cli, scripted_model):
    scripted_model.script(say("caf\xe9 \u4e16"))
    done = cli.run(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, r"caf\xe9 \u4e16")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: PROMPT"),
        ([" "], "The prompt is empty"),
        (["-"], "not UTF-8"),
        (["x", "--adapter", "codx"], 'did you mean "codex"?'),
        (["x", "--mode", "strikt"], 'Unknown --mode "strikt"; did you mean "strict"?'),
        (["x", "--repo", "gone"], "gone (--repo) does not exist"),
        (["x", "--repo", ""], "--repo: it is empty"),
        (["x", "--add-dir", "app.py"], "app.py (--add-dir) is not a readable folder"),
        (["x", "--deny", "bash"], 'in --deny or tools.deny; did you mean "Bash"?'),
        (["x", "--config", "gone.toml"], "Cannot read the config file gone.toml"),
        (["x", "--frob\x1b[2J"], "unrecognized arguments: --frob\\x1b[2J"),
    ],
)
def test_bad_input_names_its_cause(cli, scripted_model, arguments, message):
    done = cli("run", "--json", *arguments, input=b"\xff")
    assert (done.returncode, done.stdout, scripted_model.ledger) == (2, "", [])
    assert message in done.stderr


def test_errors_name_flags_and_not_python_options(cli):
    keyless, unconfined = cli("run", "x", **NO_KEYS), cli.run(CODE_AGENT_BWRAP="/bin/false")
    assert (keyless.returncode, unconfined.returncode) == (2, 2)
    assert "or put api_key in a config file" in keyless.stderr
    assert "--sandbox external" in unconfined.stderr
    assert "--deny Bash" in unconfined.stderr
    assert not re.search(r"on_approval|pass api_key|\w=", keyless.stderr + unconfined.stderr)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_ctrl_c_cancels_and_shows_the_change_so_far(cli, scripted_model, adapter):
    scripted_model.script(shell("echo hi > made.txt; sleep 60"))
    terminal = cli.terminal(adapter=adapter)
    cli.wait_for_file("made.txt")
    terminal.type("\x03")
    assert terminal.wait() == 130
    assert "  +hi\n\nadded made.txt +1 -0\nCancelled after" in terminal.text
    assert "Traceback" not in terminal.text


def test_sigterm_cancels_too(cli, scripted_model):
    scripted_model.script([say("Thinking", chunks=1), stall()])
    process = cli.start("run", "x", "--adapter", "native", "--json")
    while json.loads(process.stdout.readline())["type"] != "token":
        pass
    process.send_signal(signal.SIGTERM)
    assert json.loads(process.stdout.readlines()[-1])["phase"] == "cancelled"
    assert (process.wait(), process.stderr.read()) == (130, "")


def test_a_second_signal_ends_a_run_whose_reader_is_stuck(cli, scripted_model):
    scripted_model.script([say("x" * 500_000), shell("touch began; sleep 60")])
    process = cli.start("run", "x", "--adapter", "native")
    cli.wait_for_file("began")
    process.send_signal(signal.SIGINT)
    time.sleep(1.5)
    process.send_signal(signal.SIGINT)
    assert process.wait(10) == 130


def test_a_closed_pipe_stops_the_task_quietly(cli, scripted_model):
    scripted_model.script([say("Hello"), stall()])
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = cli.run(stdout=pipe)
    assert (done.returncode, done.stderr) == (141, "")
