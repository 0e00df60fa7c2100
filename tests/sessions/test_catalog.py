"""`agent.sessions`, on every kind of store."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest

from code_agent import ConfigError, ConflictError, FunctionStore, Image, Message, Session, create_agent
from code_agent.sessions.catalog import Sessions
from code_agent.testing import edit, say, shell

ODD = "a\0b \udcff \ud83d é 😀\r\n"


async def ids(sessions, *arguments, **options):
    return [session.id for session in await sessions.list(*arguments, **options)]


async def test_every_field_comes_back_exactly(sessions):
    folder = Path("/not-utf8-\udcff")
    images = Image(b"GIF89a" + bytes(range(256)) * 7000), Image(b"\xff\xd8\xff")
    session = Session("id", "label", "parent", "title", "codex", folder, 1.5, 2.5)
    messages = [
        Message("user", ODD, "task", "codex", 1.5, images=images),
        Message("tool_call", call_id=ODD, name="Bash", input={ODD: [ODD, None]}, parent_call_id="outer"),
        Message("tool_call", input={}),
        Message("tool_result", ODD, is_error=True),
        Message("diff", "+x", path=ODD),
        Message("patch", patch=b"\0\xff", repo_path=folder),
        Message("undo", "app.py", repo_path=folder),
    ]
    await sessions.store.save(session, messages[:2])
    await sessions.store.save(session, messages)
    assert await sessions.store.load("id") == (session, messages)
    assert await sessions.store.patched(folder) == [session]


async def test_surrogates_and_nuls_stay_in_the_transcript_but_not_in_titles(sessions, record):
    await record(sessions, "id", prompt=ODD)
    branch = await sessions.branch("id", label="\0\udcff")
    assert await sessions.get(branch.id) == branch
    assert (branch.title, branch.label) == ("a?b ? ? é 😀", "??")
    assert [message.text for message in await sessions.messages(branch.id)] == [ODD]


async def test_list_is_by_last_use_and_by_folder(sessions, record, repo, tmp_path):
    assert await ids(sessions) == []
    await record(sessions, "a")
    await record(sessions, "b", folder=tmp_path)
    await record(sessions, "c")
    await record(sessions, resume="a", prompt="More.")
    (link := tmp_path / "link").symlink_to(repo)
    assert await ids(sessions) == await ids(sessions, limit=10**30) == ["a", "c", "b"]
    assert (await ids(sessions, link), await ids(sessions, limit=1)) == (["a", "c"], ["a"])
    found = await sessions.get("a")
    assert (found.title, found.adapter, found.repo_path) == ("The goal.", "native", repo)
    assert found.created < found.updated


async def test_a_branch_goes_its_own_way_and_outlives_its_parent(sessions, record):
    await record(sessions, "parent")
    branch = await sessions.branch("parent", label="Try B", new_id="branch")
    assert (branch.id, branch.label, branch.parent_id) == ("branch", "Try B", "parent")
    await record(sessions, resume="parent", prompt="A.")
    await record(sessions, resume="branch", prompt="B.")
    assert [message.text for message in await sessions.messages("parent")] == ["The goal.", "A."]
    await sessions.delete("parent")
    assert [message.text for message in await sessions.messages("branch")] == ["The goal.", "B."]
    assert [(each.id, each.label) for each in await sessions.list()] == [("branch", "Try B")]


async def test_prune_spares_the_recent_and_those_in_use(sessions, record):
    for id in ("old", "held", "new"):
        await record(sessions, id)
    for id in ("old", "held"):
        session, messages = await sessions.store.load(id)
        await sessions.store.save(replace(session, updated=1.0), messages)
    held = await sessions.open(resume="held", fork=False, session_id=None, repo_path=Path())
    assert await sessions.prune(timedelta(days=1)) == ["old"]
    await held.aclose()
    assert await ids(sessions) == ["new", "held"]
    assert await sessions.prune(older_than=3600) == ["held"]


async def test_a_chosen_id_is_only_text(sessions, record, tmp_path):
    chosen = ["007", "7", "7.0", "a", "A", "%", "../../out", "'; DROP TABLE sessions; --", "é 😀", "x" * 200]
    for id in chosen:
        await record(sessions, id, prompt=f"For {id}")
    assert await ids(sessions) == chosen[::-1]
    for id in chosen:
        with pytest.raises(ConfigError, match="exists already"):
            await record(sessions, id)
        assert [message.text for message in await sessions.messages(id)] == [f"For {id}"]
        await sessions.delete(id)
    assert {each.name for each in tmp_path.iterdir()} <= {"repo", "state"}


@pytest.mark.parametrize("id", ["", " ", "a\nb", "a\0", "\udcff", "x" * 201, 7])
async def test_an_unusable_id_is_refused(on_disk, record, id):
    with pytest.raises(ConfigError, match="is no session id"):
        await record(on_disk, id)
    with pytest.raises(ConfigError, match="Unknown session"):
        await on_disk.get(id)


async def test_bad_arguments_change_nothing(sessions, record):
    await record(sessions, "id")
    for method in (sessions.get, sessions.messages, sessions.branch, sessions.delete, sessions.undo):
        with pytest.raises(ConfigError, match="Unknown session 'nope'"):
            await method("nope")
    for age in (-1, True, "30d", float("nan")):
        with pytest.raises(ConfigError, match="older_than"):
            await sessions.prune(age)
    with pytest.raises(ConfigError, match="limit"):
        await sessions.list(limit=-1)
    with pytest.raises(ConfigError, match="exists already"):
        await sessions.branch("id", new_id="id")
    assert await ids(sessions) == ["id"]


async def test_a_history_cut_off_in_mid_call_gives_every_call_a_result(sessions, record, repo):
    def call(role, task, id):
        return Message(role, task_id=task, call_id=id, name="Bash")

    cut = [call("tool_call", "t", "1"), call("tool_call", "t", "2"), call("tool_result", "t", "2")]
    cut += [call("tool_call", "u", "1"), call("tool_result", "u", "1")]
    await sessions.store.save(Session("id", None, None, "", "native", repo, 1, 1), cut)
    *_, made = whole = await sessions.messages("id")
    assert whole[:-1] == cut and "interrupted" in made.text
    assert (made.role, made.task_id, made.call_id, made.is_error) == ("tool_result", "t", "1", True)
    assert await sessions.messages((await sessions.branch("id")).id) == whole
    await record(sessions, resume="id")
    assert (await sessions.store.load("id"))[1][:-1] == whole


async def test_undo_goes_further_back_each_time(scripted_model, sessions, repo):
    app = repo / "app.py"
    scripted_model.script(edit("app.py", "1", "2"), say("Two."), shell("echo 1 > made"), say("Made."))
    scripted_model.script(edit("app.py", "2", "3"), say("Three."))
    async with create_agent("native", repo_path=repo, store=sessions.store) as agent:
        await agent.prompt("One.", session_id="a")
        await agent.prompt("Two.", session_id="b")
        await agent.prompt("Three.", resume="a")
    assert await sessions.undo((await sessions.branch("a")).id) == []
    app.write_text("mine\n")
    with pytest.raises(ConflictError):
        await sessions.undo("a")
    assert app.read_text() == "mine\n"
    app.write_text("x = 3\n")
    assert (await sessions.undo(repo_path=repo), app.read_text()) == (["app.py"], "x = 2\n")
    assert (await sessions.undo(repo_path=repo), (repo / "made").exists()) == (["made"], False)
    assert (await sessions.undo("a"), app.read_text()) == (["app.py"], "x = 1\n")
    assert await sessions.undo("a") == await sessions.undo(repo_path=repo) == []


@pytest.mark.parametrize(
    ("load", "cause"),
    [
        (lambda id: "{}", "is damaged"),
        (lambda id: {"version": 1, "session": {}, "messages": []}, "is damaged"),
        (lambda id: {"version": 2}, "newer version"),
        (lambda id: 1 / 0, "load function failed: ZeroDivisionError"),
        (lambda id: next(iter(())), "load function failed"),
    ],
)
async def test_a_callers_bad_data_is_named_and_not_overwritten(record, load, cause):
    saves = []
    with pytest.raises(ConfigError, match=cause):
        await record(Sessions(FunctionStore(load, lambda *saved: saves.append(saved))), resume="id")
    assert saves == []


async def test_without_a_store_nothing_is_kept(record):
    await record(sessions := Sessions(None), "id")
    assert await sessions.list() == []
    with pytest.raises(ConfigError, match="store=None"):
        await record(sessions, resume="id")
