import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from code_agent import ConfigError, run_batch
from code_agent.cli import main
from code_agent.testing import call, read, say, shell, stall, write

COMMAND = str(Path(sys.executable).with_name("code-agent"))


class Caller:
    """The command line, with no model key, in a folder of its own."""

    def __init__(self, fleet, folder, exits):
        self.fleet, self.folder, self._exits = fleet, folder, exits
        self.flags = ["--temporal", fleet.address, "--task-queue", "shared", "--storage", str(fleet.storage)]
        self.env = {name: value for name, value in fleet.env.items() if name not in fleet.model.env}
        self.repo, self.url = fleet.repo()

    def prompt(self, *replies):
        self.fleet.model.script(*replies, when=(prompt := uuid.uuid4().hex))
        return prompt

    def start(self, *arguments, env=None, **pipes):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | pipes
        command = [COMMAND, *arguments]
        process = subprocess.Popen(command, cwd=self.folder, env=env or self.env, text=True, **pipes)
        self._exits.enter_context(process)
        self._exits.callback(process.kill)
        return process

    def __call__(self, *arguments, code=0):
        return ended(self.start(*arguments), code)

    def requests(self, prompt):
        return sum(prompt in str(each.body) for each in self.fleet.model.ledger)


def ended(process, code=0):
    out, err = process.communicate(timeout=100)
    assert process.returncode == code and "Traceback" not in err, out + err
    return out, err


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def cli(fleet, tmp_path):
    with ExitStack() as exits:
        yield Caller(fleet, tmp_path, exits)


def test_a_worker_of_the_command_line_serves_a_run_and_drains(cli):
    (cli.folder / "own.py").write_text('def ticket() -> str:\n    "Read it."\n    return "It is broken."\n')
    server = {"address": cli.fleet.address, "taskQueue": "own"}
    config = {"temporal": server, "max_turns": 9, "tools": {"deny": ["Write(secret)"]}}
    (cli.folder / "worker.json").write_text(json.dumps(config))
    flags = "--config worker.json --adapter native --tool own:ticket -j 2 --drain 60 --repos"
    worker = cli.start("worker", *flags.split(), cli.url, env=cli.fleet.env)
    assert worker.stderr.readline() == 'Serving "own", 2 at once, with the ceiling "auto".\n'
    run = ["--temporal", cli.fleet.address, "--task-queue", "own", "--repo", cli.url, "--ref", "main"]
    _, err = cli("run", "Go", *run, "--max-turns", "10", code=1)
    assert "max_turns is above this worker's ceiling" in err

    prompt = cli.prompt(
        call("ticket"), write("secret", "x"), write("new.py", "y = 2\n"), [stall(0.3), say("Done.")]
    )
    running = cli.start("run", prompt, *run, "--tool", "ticket", "--patch", "fix.patch")
    until(lambda: cli.requests(prompt))
    worker.send_signal(signal.SIGINT)
    out, _ = ended(running)
    ended(worker)
    assert "Completed after" in out and "It is broken." in str(cli.fleet.model.ledger[-1].body)
    cli.fleet.git(cli.repo, "apply", str(cli.folder / "fix.patch"))
    assert cli.fleet.git(cli.repo, "status", "--porcelain") == "?? new.py"


def test_the_terminal_approves_below_the_ceiling_and_ctrl_c_cancels(cli):
    prompt = cli.prompt(shell("true", escalate=True), write("new.py", "y = 2\n"), stall())
    master, slave = pty.openpty()
    run = ["run", prompt, *cli.flags, "--repo", cli.url, "--mode", "strict"]
    process, shown = cli.start(*run, stdin=slave, stderr=slave), b""
    with open(master, "r+b", buffering=0) as terminal, open(slave, "rb"):
        while b"[a]lways" not in shown:
            assert select.select([terminal], [], [], 60)[0], shown
            shown += terminal.read(65536)
        terminal.write(b"y\n")
        until(lambda: cli.requests(prompt) == 3)
        process.send_signal(signal.SIGINT)
        out = process.communicate(timeout=60)[0]
    assert b"Write needs approval" in shown and b"Bash needs approval" not in shown
    assert process.returncode == 130 and "above the worker's ceiling" in out and "Cancelled after" in out

    # The printed command gives the patch to any process.
    command = out.rpartition("In a clone, run: code-agent ")[2].partition(" | ")[0]
    assert "+y = 2" in (patch := cli(*command.split(), code=130)[0]) and patch.startswith("diff --git")


def test_a_detached_task_outlives_those_who_follow_it_until_it_is_cancelled(cli):
    out, _ = cli("run", cli.prompt([say("Working."), stall()]), *cli.flags, "--repo", cli.url, "--detach")
    follower = cli.start("attach", out.strip(), *cli.flags, "--json")
    while "token" not in (line := follower.stdout.readline()):
        assert line
    follower.send_signal(signal.SIGINT)
    assert "The task goes on" in ended(follower, 130)[1]
    lines = cli("attach", out.strip(), *cli.flags, "--json", "--cancel", code=130)[0].splitlines()
    assert (json.loads(lines[-1])["phase"], json.loads(lines[-1])["task_id"]) == ("cancelled", out.strip())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run Go FLEET", "pass --repo URL"),
        ("run Go FLEET --repo .", "needs a git URL"),
        ("run Go FLEET --repo URL --mcp servers.json", "--mcp-server"),
        ("run Go FLEET --repo URL --resume last", "resume cannot cross"),
        ("run Go FLEET --repo URL --patch gone/fix.patch", "Cannot write the patch"),
        ("run Go FLEET --repo URL --patch - --json", "standard output to itself"),
        ("run Go --ref main", "--ref is for a task on a fleet"),
        ("batch tasks.jsonl --task-queue a", "--task-queue is for a task on a fleet"),
        ("attach nothing FLEET", 'has no task "nothing"'),
        ("worker FLEET --tool json", "MODULE:FUNCTION"),
        ("worker FLEET --tool json:nothing", "Cannot import the tool json:nothing"),
        ("worker FLEET --ceiling permisive", 'did you mean "permissive"'),
        ("worker FLEET --repos github.com/team", "start of a git URL"),
        ("worker FLEET --share UNSET", "UNSET cannot be shared with tasks: it is not set"),
        ("worker FLEET --hide gone", "does not exist"),
        ("worker FLEET --adapter native", "has no credentials"),
    ],
)
def test_bad_input_is_explained(
    scripted_model, temporal_address, monkeypatch, tmp_path, capfd, words, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("code_agent.cli.choice.show_log", lambda: None)
    for name in scripted_model.env:
        del os.environ[name]
    words = words.replace("FLEET", f"--temporal {temporal_address}").replace("URL", tmp_path.as_uri())
    assert main(words.split()) == 2
    assert message in capfd.readouterr().err


def records(out):
    return {each["id"]: each for each in map(json.loads, (out / "results.jsonl").read_text().splitlines())}


async def test_a_batch_takes_urls_and_refs_and_skips_what_is_finished(cli):
    cli.fleet.git(cli.repo, "tag", "v1")
    (cli.repo / "later.py").touch()
    cli.fleet.commit(cli.repo)
    lines = [
        {
            "id": "old",
            "prompt": cli.prompt(write("a", "1\n"), say("Done.")),
            "ref": "v1",
            "check": "! ls later.py",
        },
        {"id": "new", "prompt": cli.prompt(write("b", "2\n"), say("Done."))},
        {"id": "gone", "prompt": "Go", "repo_url": f"{cli.url}-gone"},
    ]
    async with cli.fleet.agent() as agent:
        with pytest.raises(
            ConfigError, match=r"(?s)line 1: .* pass repo_url.*line 2: .*api_key cannot cross"
        ):
            await run_batch(agent, ["Go", {"prompt": "Go", "api_key": "made-up"}], cli.folder / "out")
        first = await run_batch(agent, lines, out := cli.folder / "out", repo_url=cli.url)
        again = await run_batch(agent, lines, out, repo_url=cli.url)

    assert (first.finished, first.failed, again.skipped, again.failed) == (2, 1, 2, 1)
    assert again.tokens == first.tokens > 0
    old, new, gone = map(records(out).get, ("old", "new", "gone"))
    assert (old["repo_path"], old["ref"], old["check"]["passed"]) == (cli.url, "v1", True)
    assert [old["commit"], new["commit"]] == cli.fleet.git(cli.repo, "rev-parse", "v1", "main").split()
    assert "+2" in (out / new["patch"]).read_text() and "Cannot clone" in gone["error"]["message"]


async def test_a_task_makes_no_request_beyond_the_batchs_budget(cli):
    async with cli.fleet.agent(repo_url=cli.url) as agent:
        for name, budget in (("tokens", {"budget_tokens": 1}), ("usd", {"budget_usd": 1e-9})):
            prompt = cli.prompt(*[read("app.py")] * 9, say("Done."))
            summary = await run_batch(agent, [prompt], cli.folder / name, **budget)
            [record] = records(cli.folder / name).values()
            assert summary.over_budget and record["error"]["code"] == "limit" and cli.requests(prompt) == 1


async def test_a_killed_batchs_task_is_taken_up_again_and_the_budget_stops_it(cli):
    prompts = [cli.prompt(write("a", "1\n"), stall()), cli.prompt(say("Done."))]
    (tasks := cli.folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    batch, spent = (
        cli.start("batch", "tasks.jsonl", *cli.flags, "--repo", cli.url, "-j1"),
        cli.folder / "tasks.out/spent.json",
    )
    until(
        lambda: spent.exists() and json.loads(spent.read_text())["tokens"] and cli.requests(prompts[0]) == 2
    )
    batch.kill()
    batch.wait()
    before = json.loads(spent.read_text())

    async with cli.fleet.agent(repo_url=cli.url) as agent:
        summary = await run_batch(agent, tasks, spent.parent, budget_tokens=before["tokens"])

    [record] = records(spent.parent).values()
    assert (summary.over_budget, summary.failed, summary.left, summary.tokens) == (
        True,
        1,
        1,
        before["tokens"],
    )
    assert record["task_id"] == before["running"][record["key"]][0] and record["files"] == ["a"]
    assert record["error"]["code"] == "limit" and [*map(cli.requests, prompts)] == [2, 0]
    assert "running" not in json.loads(spent.read_text())
