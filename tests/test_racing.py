import asyncio
import os
import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest

from code_agent import ConfigError, create_agent, processes, race
from code_agent.cli.ui.scoreboard import reasons
from code_agent.racing import judge
from code_agent.testing import fail, say, shell, stall, write
from code_agent.testing.conformance.rigging import running, tree, until
from code_agent.testing.model import ScriptedModel

CHECK = "grep -q 42 answer"
GOOD = write("answer", "42\n")


@pytest.fixture
def repo(tmp_path, scripted_model):
    (folder := tmp_path.resolve() / "repo").mkdir()
    (folder / "app.py").write_text("x = 1\n")
    yield folder
    assert not list(processes.temp_root().glob("copy-*"))


@pytest.fixture
def entrant(request):
    """An entrant with a model server of its own."""

    def make(name, *replies):
        request.addfinalizer((model := ScriptedModel().__enter__()).close)
        model.script(*replies, say("Done."))
        return {"adapter": "native", "model": f"openai/{name}", "base_url": f"{model.url}/v1"}

    return make


def names(standings):
    return [entry.name.rpartition("/")[2] for entry in standings]


async def test_ranks_by_passing_then_size_and_no_failure_stops_another(repo, entrant):
    field = [
        entrant("broken", GOOD, fail(400)),
        entrant("idle"),
        entrant("wrong", write("answer", "41\n")),
        entrant("large", write("answer", "42\nand\nmore\n")),
        entrant("small", [stall(0.3), GOOD]),
    ]
    standings = await race(field, "Answer.", check=f"touch litter; {CHECK}", repo_path=repo)
    assert names(standings) == ["small", "large", "wrong", "idle", "broken"]
    assert [entry.passed for entry in standings] == [True, True, False, False, False]
    assert standings[2].result.check.output == "Exit code 1"
    await pickle.loads(pickle.dumps(standings.winner.result)).apply()
    assert sorted(os.listdir(repo)) == ["answer", "app.py"]


@pytest.mark.parametrize("required", [True, False])
async def test_changing_nothing_wins_only_if_allowed(repo, entrant, required):
    standings = await race([entrant("idle")], "Look.", check="true", repo_path=repo, require_change=required)
    assert (standings.winner is None) == required


async def test_the_first_to_pass_cancels_models_and_checks(repo, entrant):
    field = [
        entrant("stuck", stall()),
        entrant("checking", write("slow", "")),
        entrant("wrong", write("answer", "41\n")),
        entrant("good", [stall(2), GOOD]),
    ]
    check = f"if [ -e slow ]; then sleep 987.65; fi; {CHECK}"
    standings = await race(field, "Answer.", check=check, first=True, repo_path=repo)
    statuses = dict(zip(names(standings), (entry.result.status for entry in standings), strict=True))
    assert names(standings)[0] == "good"
    assert (statuses["stuck"], statuses["checking"]) == ("cancelled", "cancelled")
    await until(lambda: not running("987.65"))


async def test_cancelling_the_race_cancels_every_entrant(repo, entrant):
    field = [entrant(name, shell("sleep 876.54")) for name in "ab"]
    racing = asyncio.create_task(race(field, "Wait.", repo_path=repo))
    await until(lambda: len(running("876.54")) >= 2)
    racing.cancel()
    with pytest.raises(asyncio.CancelledError):
        await racing
    await until(lambda: not running("876.54"))


async def test_the_check_is_confined_like_a_command_and_has_a_timeout(repo, entrant, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    start = tree(repo)
    check = f'echo "$GIVEN,$MY_TOKEN,$OPENAI_API_KEY,"; touch {repo}/escaped; sleep 60'
    options = {"env": {"GIVEN": "yes"}, "tools": {"deny": ["Bash"]}, "check_timeout": 2}
    (entry,) = await race([entrant("a", GOOD)], "Answer.", check=check, repo_path=repo, **options)
    assert (entry.passed, entry.result.check.timed_out, tree(repo)) == (False, True, start)
    assert entry.result.check.output.startswith("yes,,,\n")
    assert entry.result.check.output.endswith("Killed after 2 s.")


@pytest.mark.parametrize(
    ("field", "options", "message"),
    [
        (["native", "codx"], {}, 'Entrant 2: .*did you mean "codex"'),
        (["native", {"adapter": "native", "tools": {"deny": ["bash"]}}], {}, "Entrant 2"),
        (["native", {"adapter": "native", "check": "false"}], {}, "pass check to the race"),
        ("native", {}, "a list"),
        ([], {}, "a list"),
        (["native"], {"check": " "}, "must be a command"),
        (["native"], {"isolation": "none"}, "always"),
        (["native"], {"session_id": "one"}, "share a session"),
    ],
)
async def test_bad_input_raises_before_any_entrant_starts(repo, scripted_model, field, options, message):
    with pytest.raises(ConfigError, match=message):
        await race(field, "Answer.", repo_path=repo, **options)
    assert scripted_model.ledger == []


async def test_entrants_must_share_a_folder(repo):
    with pytest.raises(ConfigError, match="pass repo_path to the race"):
        await race([create_agent("native", repo_path=each) for each in (repo, repo.parent)], "Answer.")


async def test_a_change_outside_the_patch_is_not_called_nothing(repo, entrant):
    (repo / ".gitignore").write_text("built\n")
    key = "sk-made-up-key-of-this-entrant"
    secret = entrant("secret", write("settings", key)) | {"api_key": key}
    field = [entrant("builder", shell("echo 1 > built")), secret]
    standings = await race(field, "Go.", repo_path=repo)
    assert (names(standings), standings.winner.result.patch) == (["secret", "builder"], b"")
    assert "builder left no change to apply" in str([*reasons(standings)])
    await standings.winner.result.apply()
    assert (repo / "settings").read_text() == key


async def test_an_unknown_change_is_not_taken_for_none(repo, entrant):
    [idle] = await race([entrant("idle")], "Look.", repo_path=repo)
    lost = SimpleNamespace(wait=lambda: asyncio.sleep(0, replace(idle.result, change="unknown")))
    standings = await judge({"lost": lost}, first=False, require_change=False)
    assert [text for text, _ in reasons(standings)] == [
        "What lost changed is unknown.\n",
        "No entrant passed.\n",
    ]
