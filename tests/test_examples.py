"""Runs each file of examples/ as it stands, on the scripted model."""

import json
import random
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import httpx2
import pytest

from code_agent.testing import call, fail, say, shell, write
from code_agent.testing.conformance.rigging import git, running

EXAMPLES = Path(__file__).parent.parent / "examples"
SLUG = "def slug(text):\n    return text.lower().replace(' ', '-')\n"


@pytest.fixture
def repo(scripted_model, tmp_path):
    (folder := tmp_path / "repo").mkdir()
    git(folder, "init", "-q")
    git(folder, "commit", "-qm", "Start", "--allow-empty")
    return folder


@pytest.fixture
def run(scripted_model, repo):
    def run(name, *replies, typed="", arguments=()):
        scripted_model.script(*replies)
        command = [sys.executable, EXAMPLES / name, *arguments]
        done = subprocess.run(command, cwd=repo, input=typed, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), done.stdout
        return done.stdout

    return run


def test_each_example_is_tested_and_listed():
    for path in EXAMPLES.glob("*.py"):
        assert f'"{path.name}"' in Path(__file__).read_text()
        assert f"({path.name})" in (EXAMPLES / "README.md").read_text()


@pytest.mark.parametrize("name", ["quick_start.py", "chat_adapter.py"])
def test_one_task(run, repo, name):
    output = run(name, write("health.py", "OK = True\n"), say("Added it."))
    assert "Added it." in output and "+OK = True\n" in output
    assert (repo / "health.py").read_text() == "OK = True\n"


def test_swapping_by_config(run, tmp_path):
    replies = shell("git push"), say("It is empty.")
    assert run("swap_by_config.py", *replies) == "codex: It is empty.\nDenied: ['Bash']\n"
    (other := tmp_path / "other.toml").write_text(
        (EXAMPLES / "agent.toml").read_text().replace("codex", "claude")
    )
    assert run("swap_by_config.py", *replies, arguments=[other]) == "claude: It is empty.\nDenied: ['Bash']\n"


def test_approvals(run):
    replies = write("NOTES.md", "Notes\n"), write("TODO.md", "Todo\n"), say("Done.")
    output = run("approvals.py", *replies, typed="y\nNot now\n")
    assert "+Notes\n" in output
    assert output.endswith("Changed: ['NOTES.md']\nDenied: ['Not now']\n")


def test_vendor_hooks(run):
    output = run(
        "vendor_hooks.py", write(".env", "PORT=8000\n"), write(".env.example", "PORT=8000\n"), say("Done.")
    )
    assert output == "Ran Write\nChanged: ['.env.example']\nDenied: ['Not the .env file']\n"


def test_mcp(run, scripted_model):
    output = run("mcp_tools.py", call("tracker.get_ticket", number=7), say("Install notes."))
    assert output == "tracker.get_ticket -> Ticket 7: the README needs an install section.\nInstall notes.\n"
    assert "close_ticket" not in str(scripted_model.ledger[0].tools)


def test_a_python_tool(run):
    output = run("python_tool.py", call("installed_version", package="pydantic"), say("That one."))
    assert output == f"installed_version {{'package': 'pydantic'}} -> {version('pydantic')}\nThat one.\n"


def test_structured_output(run):
    findings = [{"path": "app.py", "severity": "high", "problem": "No tests."}]
    output = run("structured_output.py", call("StructuredOutput", findings=findings), say("Done."))
    assert output == "high: app.py: No tests.\n"


def test_failover(run):
    replies = write("NOTES.md", "1\n"), fail(429, code="quota"), write("TODO.md", "2\n"), say("Done.")
    assert run("failover.py", *replies) == (
        "Error: quota\nSwitching to codex\nFinished on codex: ['NOTES.md', 'TODO.md']\n"
    )


def test_a_race(run, scripted_model, repo):
    scripted_model.script(write("slug.py", SLUG), say("Done."), repeat=True, when="Write slug.py")
    *entries, last = run("race.py").splitlines()
    assert sorted(entries) == ["claude passed with 2 lines", "codex passed with 2 lines"]
    assert last == f"Applied the change of {entries[0].split()[0]}"
    assert (repo / "slug.py").read_text() == SLUG


def test_the_service_streams_and_cancels_when_its_client_leaves(scripted_model, repo):
    seconds = f"60.{random.getrandbits(40)}"
    scripted_model.script(say("Hello."), shell(f"sleep {seconds}"))
    command = [sys.executable, EXAMPLES / "sse_service.py", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=repo, **pipes) as service:
        try:
            url = next(found[0] for line in service.stdout if (found := re.search(r"http://[\d.:]+", line)))
            with httpx2.Client(base_url=url, timeout=60) as client:
                assert client.post("/tasks", json={"prompt": " "}).status_code == 400
                with client.stream("POST", "/tasks", json={"prompt": "Greet."}) as response:
                    events = [json.loads(each.data) for each in httpx2.EventSource(response)]
                assert "".join(each["content"] for each in events if each["type"] == "token") == "Hello."
                assert events[-1]["phase"] == "completed"
                with client.stream("POST", "/tasks", json={"prompt": "Wait."}) as response:
                    reader = iter(httpx2.EventSource(response))
                    task_id = json.loads(next(reader).data)["task_id"]
                    while not running(seconds):
                        time.sleep(0.05)
            assert next(line for line in service.stdout if task_id in line) == f"{task_id} cancelled\n"
            assert running(seconds) == []
        finally:
            service.kill()


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("test_integration.py", ""),
        ("test_chat_adapter.py", "TestTasks or TestFaults or TestHooks or TestSessions or TestTools"),
    ],
)
@pytest.mark.timeout(600)
def test_the_examples_that_are_tests(name, chosen, tmp_path):
    """Of the conformance suite, what leans on the adapter most. `pytest examples` runs it all."""
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", EXAMPLES / name, "-k", chosen]
    done = subprocess.run([*command, "--basetemp", tmp_path / "inner"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
