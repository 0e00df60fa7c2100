import json
import re

import pytest

from code_agent import create_agent
from code_agent.testing import edit, say, shell, write


def rows(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


async def stored(cli, model, *ids):
    async with create_agent("native", repo_path=cli.repo) as agent:
        for id in ids:
            model.script(write(f"{id}.txt", "1\n"), say("Made \x1b[2J."))
            await agent.prompt(f"Make {id}.", session_id=id)


def test_resume_by_prefix_keeps_the_sessions_folder_and_adapter(cli, scripted_model, tmp_path):
    (other := tmp_path / "other").mkdir()
    scripted_model.script(say("One."), write("second", "2\n"), say("Two."), write("third", "3\n"), say("3."))
    first = cli.run("--repo", other)
    id = re.search(r"To continue: code-agent run --resume (\S+) PROMPT", first.stdout)[1]
    assert "No session has run in" in cli("run", "x", "--resume", "last").stderr

    second = rows(cli("run", "Again", "--resume", id[:6], "--json"))
    assert {each["session_id"] for each in second if each["type"] == "status"} == {id}
    assert (second[-1]["text"], (other / "second").exists()) == ("Two.", True)
    assert scripted_model.ledger[1].api == "responses" and "One." in scripted_model.ledger[1].text

    fork = rows(cli("run", "Fork", "--resume", id, "--fork", "--repo", ".", "--json"))[-1]["session_id"]
    assert (cli.repo / "third").exists()
    assert [(it["id"], it["parent_id"]) for it in rows(cli("sessions", "--json"))] == [(fork, id), (id, None)]


async def test_last_is_this_folders_latest_and_can_change_adapter(cli, scripted_model):
    await stored(cli, scripted_model, "older", "newer")
    scripted_model.script(say("ok"))
    assert "--resume newer " in cli("run", "Again", "--resume", "last", "--adapter", "claude").stdout
    request = scripted_model.ledger[-1]
    assert (request.api, "Make newer." in request.text) == ("messages", True)


def test_no_store_keeps_nothing(cli, scripted_model):
    scripted_model.script(say("ok"))
    assert rows(cli.run("--no-store", "--json"))[-1]["session_id"] is None
    assert rows(cli("sessions", "--json")) == []


def test_undo_goes_back_a_task_at_a_time_and_refuses_a_conflict(cli, scripted_model):
    scripted_model.script(edit("app.py", "old\n", "new\n"), say("ok"), shell("echo 1 > made"), say("ok"))
    id = rows(cli.run("--json"))[-1]["session_id"]
    cli.run()
    assert (cli("undo").stdout, (cli.repo / "made").exists()) == ("undone made\n", False)
    (app := cli.repo / "app.py").write_text("mine\n")
    done = cli("undo", "--repo", cli.repo)
    assert (done.returncode, "conflict app.py\n" in done.stderr, app.read_text()) == (1, True, "mine\n")
    app.write_text("new\n")
    assert (cli("undo", id[:8]).returncode, app.read_text()) == (0, "old\n")
    done = cli("undo")
    assert (done.returncode, "left to undo" in done.stderr) == (1, True)


async def test_list_show_delete_and_prune(cli, scripted_model):
    await stored(cli, scripted_model, "job", "job-2", "other")
    assert re.fullmatch(
        rf"other +[\d: -]+ native +{cli.repo} +Make other.\n", cli("sessions", "--limit", "1").stdout
    )
    shown = cli("sessions", "show", "job").stdout
    for text in (
        "user\n  | Make job.\n",
        "tool call Write\n",
        "  | +1\n",
        "assistant native\n  | Made \\x1b[2J.",
    ):
        assert text in shown
    assert rows(cli("sessions", "--json", "show", "last"))[0]["text"] == "Make other."
    done = cli("sessions", "delete", "other", "jo")
    assert (done.returncode, "2 sessions start with 'jo'" in done.stderr) == (2, True)
    assert cli("sessions", "delete", "ot").stdout == "deleted other\n"
    assert cli("sessions", "prune", "--older-than", "1h").stdout == ""
    assert rows(cli("sessions", "prune", "--older-than", "0s", "--json")) == [{"id": "job-2"}, {"id": "job"}]
    assert (cli.repo / "job.txt").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run x --resume absent", "Unknown session 'absent'"),
        ("run x --fork", "--fork needs --resume"),
        ("run x --resume last --no-store", "drop --no-store"),
        ("undo absent", "Unknown session"),
        ("sessions prune --older-than 30", "such as 30d"),
        ("sessions --repo . prune --older-than 0s", "only narrow the list"),
    ],
)
def test_bad_input(cli, scripted_model, arguments, cause):
    done = cli(*arguments.split())
    assert (done.returncode, cause in done.stderr, scripted_model.ledger) == (2, True, [])
