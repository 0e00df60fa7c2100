import json
import signal
import time

from code_agent.testing import fail, say, stall, write

BATCH = ("batch", "tasks.jsonl", "--adapter", "native")


def tasks(cli, *ids):
    (cli.repo / "tasks.jsonl").write_text("".join(json.dumps({"id": id, "prompt": id}) + "\n" for id in ids))


def records(cli):
    return [json.loads(line) for line in (cli.repo / "tasks.out/results.jsonl").read_text().splitlines()]


def test_plain_lines_a_rerun_and_apply(cli, scripted_model):
    tasks(cli, "job-a", "job-b")
    scripted_model.script(write("a.txt", "a\n"), say("ok"), when="job-a")
    scripted_model.script(fail(401), when="job-b", repeat=True)
    done = cli(*BATCH)
    assert done.returncode == 1 and "\x1b" not in done.stdout + done.stderr
    assert "completed job-a (line 1): 1 file in patches/job-a-" in done.stdout
    assert "failed job-b (line 2)" in done.stdout and "1 finished, 1 failed" in done.stderr
    scripted_model.script(say("ok"), when="job-b")
    again = cli(*BATCH, "--json")
    assert again.returncode == 0 and json.loads(again.stdout) == records(cli)[-1]
    assert not (cli.repo / "a.txt").exists()
    session = next(each["session_id"] for each in records(cli) if each["id"] == "job-a")
    assert cli("apply", session).returncode == 0 and (cli.repo / "a.txt").read_text() == "a\n"


def test_a_bad_line(cli, scripted_model):
    (cli.repo / "tasks.jsonl").write_text('"fine"\n\n{"prompt": "x", "\\u001b[8m": 1}\n')
    done = cli(*BATCH)
    assert done.returncode == 2 and 'line 3: Unknown option "\\x1b[8m"' in done.stderr
    assert not scripted_model.ledger


def test_the_bar_and_ctrl_c(cli, scripted_model):
    tasks(cli, "[red]\x1b[8m", "job-slow", "job-never")
    scripted_model.script(say("ok"))
    scripted_model.script(write("half", "x"), stall(), when="job-slow")
    terminal = cli.on_terminal(*BATCH, "-j", "1")
    terminal.expect("[1/3] completed [red]\\x1b[8m")
    while len(scripted_model.ledger) < 3:
        terminal.expect("1 running")
    terminal.type("\x03")
    assert terminal.wait() == 130 and "1 finished, 2 left" in terminal.text
    assert [(each["status"], each["files"]) for each in records(cli)][1:] == [("cancelled", ["half"])]


def test_a_kill_frees_the_folder_and_its_spending_counts(cli, scripted_model):
    tasks(cli, "job-slow")
    scripted_model.script(write("half", "x"), stall())
    process = cli.start(*BATCH)
    cli.wait_for_file("tasks.out/spent.json")
    while len(scripted_model.ledger) < 2:
        time.sleep(0.02)
    process.send_signal(signal.SIGKILL)
    process.wait()
    done = cli(*BATCH, "--budget-tokens", "1")
    assert done.returncode == 1 and "budget is used up" in done.stderr
    assert len(scripted_model.ledger) == 2
