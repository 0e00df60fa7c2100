import asyncio
import gc
import json
import shutil
import subprocess

import pytest
from pydantic import BaseModel

from code_agent import CodeAgentError, ConfigError, Task, create_agent, run_batch
from code_agent.testing import fail, read, say, shell, stall, write


@pytest.fixture
def repo(tmp_path):
    (repo := tmp_path.resolve() / "repo").mkdir()
    (repo / "app.py").write_text("old\n")
    return repo


@pytest.fixture
async def agent(scripted_model, repo):
    scripted_model.script(say("Done."), repeat=True)
    async with create_agent("native", model="gpt-5.5", repo_path=repo) as agent:
        yield agent


@pytest.fixture
def out(repo):
    return repo / "out"


def records(out):
    return [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]


async def until(condition):
    async with asyncio.timeout(40):
        while not condition():
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("git", [True, False])
@pytest.mark.parametrize("isolation", [None, "none"])
async def test_each_patch_holds_its_own_change_alone(agent, scripted_model, repo, out, git, isolation):
    if git:
        subprocess.run(["git", "init", "-q"], cwd=repo, check=True)
    ids = ["../../up", "/abs\0", "A" * 999]
    for n in range(3):
        scripted_model.script(write(f"{n}.txt", f"{n}\n"), say("ok"), when=f"job {n}")
    lines = [{"id": id, "prompt": f"job {n}"} for n, id in enumerate(ids)]
    assert (await run_batch(agent, lines, out, isolation=isolation)).ok
    assert (repo / "0.txt").exists() == bool(isolation)
    for record in records(out):
        n = ids.index(record["id"])
        assert (record["files"], record["applied"]) == ([f"{n}.txt"], bool(isolation))
        patch = out / record["patch"]
        assert patch.resolve().parent == out / "patches"
        if not isolation:
            subprocess.run(["git", "apply", patch], cwd=repo, check=True)
    assert [(repo / f"{n}.txt").read_text() for n in range(3)] == ["0\n", "1\n", "2\n"]


async def test_a_rerun_follows_content_and_not_place(agent, scripted_model, out, tmp_path):
    scripted_model.script(fail(400), say("ok"), when="flaky")
    edited = {"id": 1, "prompt": "before"}
    first = await run_batch(agent, ["flaky", "twin", "twin", edited, {"prompt": "same", "max_turns": 3}], out)
    assert (first.finished, first.failed, first.ok) == (4, 1, False)
    scripted_model.ledger.clear()
    lines = [{"max_turns": 3, "prompt": "same"}, {**edited, "prompt": "after"}, *["twin"] * 3, "flaky"]
    second = await run_batch(agent, lines, out)
    assert (second.skipped, second.finished, second.ok) == (3, 3, True)
    assert sorted(each.user_parts[-1] for each in scripted_model.ledger) == ["after", "flaky", "twin"]
    (other := tmp_path / "other").mkdir()
    assert (await run_batch(agent, ["twin"], out, repo_path=other)).skipped == 0


async def test_every_bad_line_is_named_and_nothing_starts(agent, scripted_model, out, tmp_path):
    bad = {
        '{"prompt": "x",}': "Not valid JSON at column",
        '{"promt": "x"}': 'needs a "prompt"',
        '{"prompt": " "}': "is empty",
        '{"prompt": 3}': "must be text",
        '{"prompt": "x", "max_turn": 1}': 'did you mean "max_turns"',
        '{"prompt": "x", "tools": {"deny": ["bsh"]}}': 'did you mean "Bash"',
        '{"prompt": "x", "repo_path": "gone"}': "does not exist",
        '{"prompt": "x", "id": "7"}': "Line 1 has the id",
        '{"prompt": "x", "id": true}': "whole number",
        '{"prompt": "x", "prompt": "y"}': "given twice",
        '{"prompt": "x", "resume": "nope"}': "Unknown session",
        '{"prompt": "x", "session_id": "a"}': "leave session_id out",
        '{"prompt": "x", "model": "ollama/unpriced-1"}': "is unknown",
    }
    (file := tmp_path / "tasks.jsonl").write_text("\n".join(['{"id": 7, "prompt": "x"}', "", *bad]))
    with pytest.raises(ConfigError) as raised:
        await run_batch(agent, file, out, budget_usd=1)
    shown = str(raised.value).splitlines()[1:]
    for number, (line, cause) in enumerate(zip(shown, bad.values(), strict=True), 3):
        assert line.startswith(f"  line {number}: ") and cause in line
    assert not scripted_model.ledger and not out.exists()


async def test_files_as_people_save_them(agent, scripted_model, out, tmp_path):
    file, text = tmp_path / "tasks.jsonl", '{"prompt": "é\u2028one"}\n"two"\n'
    file.write_bytes(("\ufeff \n" + text + "\n").replace("\n", "\r\n").encode())
    assert (await run_batch(agent, file, out)).finished == 2
    assert "é\u2028one" in [each.user_parts[-1] for each in scripted_model.ledger]
    file.write_bytes(text.encode())
    assert (await run_batch(agent, file, out)).skipped == 2
    file.write_bytes(b'"one"\r\n"\xe9"\r\n')
    with pytest.raises(ConfigError, match=r"Line 2 of .* not UTF-8"):
        await run_batch(agent, file, out)


async def test_the_budget_stops_running_tasks_and_outlives_the_run(agent, scripted_model, out):
    await run_batch(agent, ["first"], out)
    step = scripted_model.usage.input_tokens + scripted_model.usage.output_tokens
    scripted_model.script(*[read("app.py")] * 2, shell("true"), when="loop", repeat=True)
    lines = [f"loop {n}" for n in range(5)]
    summary = await run_batch(agent, lines, out, concurrency=2, budget_tokens=4 * step)
    assert (summary.failed, summary.left, summary.over_budget) == (2, 3, True)
    assert summary.tokens == scripted_model.usage.input_tokens + scripted_model.usage.output_tokens
    assert (asked := len(scripted_model.ledger)) <= 6
    assert "budget" in records(out)[-1]["error"]["message"]
    again = await run_batch(agent, lines, out, budget_usd=summary.cost_usd)
    assert (again.left, len(scripted_model.ledger)) == (5, asked)


async def test_concurrency_the_lock_and_cancelling(agent, scripted_model, out):
    for n in range(3):
        scripted_model.script(write("made", "x"), stall(), when=f"slow {n}")
    lines = [f"slow {n}" for n in range(3)]
    running = asyncio.create_task(run_batch(agent, lines, out, concurrency=2))
    await until(lambda: len(scripted_model.ledger) == 4)
    with pytest.raises(ConfigError, match="Another batch"):
        await run_batch(agent, ["other"], out)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert [(each["status"], each["files"]) for each in records(out)] == [("cancelled", ["made"])] * 2
    assert len(scripted_model.ledger) == 4
    assert (await run_batch(agent, ["other"], out)).ok


async def test_a_line_that_cannot_start_stops_no_other(agent, out, tmp_path):
    (doomed := tmp_path / "doomed").mkdir()
    lines = ["one", {"prompt": "two", "repo_path": doomed}, {"prompt": "three", "check": "false"}, "four"]
    # The callback raises from its second call on.
    await run_batch(agent, lines, out, concurrency=1, on_result=lambda _: doomed.rmdir())
    assert [each["finished"] for each in records(out)] == [True, False, False, True]
    assert "does not exist" in records(out)[1]["error"]["message"]
    assert len({tuple(each) for each in records(out)}) == 1


@pytest.mark.parametrize(("cut", "skipped"), [(1, 2), (30, 1)])
async def test_a_half_written_result(agent, out, cut, skipped):
    results = (await run_batch(agent, ["one", "two"], out)).results
    results.write_bytes(results.read_bytes()[:-cut])
    assert (await run_batch(agent, ["one", "two", "three"], out)).skipped == skipped
    assert len(records(out)) == 3


async def test_a_result_that_cannot_be_saved_stops_the_spending(agent, scripted_model, out):
    with pytest.raises(CodeAgentError, match="Cannot write"):
        await run_batch(
            agent, [*"abcd"], out, concurrency=1, on_result=lambda _: shutil.rmtree(out / "patches")
        )
    assert len(scripted_model.ledger) == 2


async def test_a_folder_of_other_files_is_left_alone(agent, repo):
    with pytest.raises(ConfigError, match="folder of its own"):
        await run_batch(agent, ["one"], repo)
    assert [each.name for each in repo.iterdir()] == ["app.py"]


class Answer(BaseModel):
    count: int


async def test_python_options_and_no_task_is_kept(agent, scripted_model, out):
    scripted_model.script(say('{"count": 2}'), repeat=True)

    def lines():
        return ({"prompt": f"n {n}", "output_schema": Answer, "on_event": lambda _: None} for n in range(3))

    await run_batch(agent, lines(), out)
    assert [each["output"] for each in records(out)] == [{"count": 2}] * 3
    assert (await run_batch(agent, lines(), out)).skipped == 3
    gc.collect()
    ids = {each["task_id"] for each in records(out)}
    assert not [each for each in gc.get_objects() if type(each) is Task and each.id in ids]


@pytest.mark.parametrize(("name", "header"), [("tasks.jsonl", '\ufeff"Prompt"'), ("tasks.CSV", '"chore"')])
async def test_a_quoted_column_is_refused(agent, scripted_model, tmp_path, out, name, header):
    (tasks := tmp_path / name).write_text(f'{header}\r\n"Fix the build"\r\n')
    with pytest.raises(ConfigError, match="looks like CSV"):
        await run_batch(agent, tasks, out)
    assert not scripted_model.ledger


async def test_a_line_names_what_its_patch_lacks(agent, scripted_model, repo, out):
    (repo / ".gitignore").write_text("big\n")
    (repo / "big").write_bytes(bytes(11 * 2**20))
    scripted_model.script(shell("echo 1 > big"), say("ok"), when="job")
    await run_batch(agent, ["job"], out, isolation="none")
    [record] = records(out)
    assert [record[key] for key in ("change", "outside_patch", "unrestorable")] == ["known", ["big"], ["big"]]


async def test_a_line_cannot_have_a_picture_downloaded(agent, scripted_model, out):
    with pytest.raises(ConfigError, match="The prompt must be text"):
        await run_batch(agent, [{"prompt": ["Look", {"url": f"{scripted_model.url}/a.png"}]}], out)
