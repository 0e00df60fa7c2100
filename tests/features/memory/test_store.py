import asyncio
import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from code_agent import ConfigError, Memory, Note, create_agent
from code_agent._features.memory.notes import best, duplicates
from code_agent._system.programs import state_folder
from code_agent.testing.conformance.rigging import git

FIXTURES = Path(__file__).parents[3] / "fixtures"


def texts(notes):
    return [note.text for note in notes]


def install_fixture(memory):
    memory.path.parent.mkdir(parents=True)
    shutil.copyfile(FIXTURES / "memory-v1.db", memory.path)


async def test_format_1_opens(memory):
    install_fixture(memory)
    expected = json.loads((FIXTURES / "memory-v1.json").read_text())
    assert [asdict(note) for note in await memory.list()] == expected["notes"]
    assert [asdict(note) for note in await memory.list(stale=True)] == expected["stale"]
    assert texts(await memory.search("実行")) == ["テストは pytest で実行する"]
    assert (await memory.add("One more.")).id == expected["next_id"]


def test_a_repo_keeps_its_files_name(scripted_model):
    assert Memory("/").path == state_folder().resolve() / "memory/b8b6a5d3af0283a6c13cc172675bdf22.db"


async def test_a_newer_format_is_refused_before_any_work(memory, repo, scripted_model):
    install_fixture(memory)
    with closing(sqlite3.connect(memory.path)) as db:
        db.execute("PRAGMA user_version = 2")
    before = memory.path.read_bytes()
    async with create_agent("native", repo_path=repo, memory=True) as agent:
        for attempt in (memory.list(), memory.add("x"), memory.organise(), agent.run("Hi")):
            with pytest.raises(ConfigError, match=r"memory file .* newer version .*format 2"):
                await attempt
    assert (memory.path.read_bytes(), scripted_model.ledger) == (before, [])


async def test_the_file_is_the_owners_alone_and_made_only_by_a_save(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("CODE_AGENT_HOME", str(tmp_path / "state"))
    memory = Memory(repo)
    assert (await memory.list(), await memory.search("x"), (await memory.organise()).merged) == ([], [], [])
    assert not state_folder().exists()
    await memory.add("x")
    modes = [path.stat().st_mode & 0o777 for path in (state_folder(), memory.path.parent, memory.path)]
    assert modes == [0o700, 0o700, 0o600]


async def test_a_repos_folders_and_worktrees_share_notes_and_no_other_does(memory, repo, tmp_path):
    await memory.add("Ours.")
    git(repo, "worktree", "add", "-q", str(tmp_path / "tree"))
    git(tmp_path, "clone", "-q", str(repo), "clone")
    (tmp_path / "link").symlink_to(repo)
    for name in ("repo/sub", "tree/sub", "repo/inner", "plain", "names-repo", "names-tree", "links"):
        (tmp_path / name).mkdir()
    git(repo / "inner", "init", "-q")
    (tmp_path / "names-repo/.git").write_text(f"gitdir: {repo}/.git\n")
    shutil.copy(tmp_path / "tree/.git", tmp_path / "names-tree")
    (tmp_path / "links/.git").symlink_to(repo / ".git")
    for name in ("repo/sub", "tree", "tree/sub", "link"):
        assert texts(await Memory(tmp_path / name).list()) == ["Ours."], name
    for name in ("clone", "repo/inner", "plain", "names-repo", "names-tree", "links"):
        assert await Memory(tmp_path / name).list() == [], name


async def test_several_processes_write_at_once(memory, repo):
    program = (
        "import asyncio, sys, code_agent\n"
        "async def main():\n"
        "    memory = code_agent.Memory()\n"
        "    for n in range(30): await memory.add(f'{sys.argv[1]} {n}'); await memory.organise()\n"
        "asyncio.run(main())"
    )
    writers = [
        await asyncio.create_subprocess_exec(sys.executable, "-c", program, x, cwd=repo) for x in "abc"
    ]
    assert [await each.wait() for each in writers] == [0] * 3
    assert sorted(texts(await memory.list())) == sorted(f"{x} {n}" for x in "abc" for n in range(30))


async def test_bad_input_is_named_and_changes_nothing(memory, tmp_path):
    note = await memory.add("x" * 2000)
    for attempt, complaint in (
        (memory.add("x" * 2001), "2,001 characters, and the limit is 2,000"),
        (memory.add(" \n"), "not empty"),
        (memory.add("x", "projekt"), 'did you mean "project"'),
        (memory.add("x", None), "Unknown note type"),
        (memory.list("usr"), 'did you mean "user"'),
        (memory.search("x", limit=0), "limit from 1"),
        (memory.forget(note.id, 10**30), "no note 1000.*nothing was forgotten"),
        (memory.forget("1"), "whole number"),
        (memory.organise(float("nan")), "seconds"),
    ):
        with pytest.raises(ConfigError, match=complaint):
            await attempt
    with pytest.raises(ConfigError, match="no folder"):
        Memory(tmp_path / "absent")
    assert await memory.list() == await memory.forget(note.id, note.id) == [note]
    assert (await memory.add("An id is not used again.")).id == note.id + 1


async def test_keys_and_broken_text_are_not_stored(memory):
    await memory.add(f"Use {os.environ['ANTHROPIC_API_KEY']} \ud800\0.")
    assert texts(await memory.list()) == ["Use [key] ??."]


async def test_search_takes_any_text(memory):
    notes = {
        "数据库 端口": "测试数据库运行在端口5433",
        "库": "测试数据库运行在端口5433",
        "数据库在哪里？": "测试数据库运行在端口5433",  # noqa: RUF001
        "배포는": "배포 전에 검사",
        "ＰＹＴＥＳＴ": "Run the tests with pytest.",  # noqa: RUF001
        "STRASSE": "Die Straße",
        "how are the tests run?": "Run the tests with pytest.",
        "issue 42": "See issue 42",
        "429": "See issue 4299",
        "c++": "The core is C++",
        "%": "Cover 90%",
        '"unclosed AND NEAR(': 'Say "unclosed',
        "🎉": "Ship it 🎉",
    }
    for text in dict.fromkeys(notes.values()):
        await memory.add(text)
    for query, text in notes.items():
        assert texts(await memory.search(query, limit=1)) == [text], query
    for query in ("_", "*", "'; DROP TABLE notes; --", "\0\ud800", "zz " * 100_000):
        assert await memory.search(query) == []
    assert await memory.search("") == await memory.list()
    assert await memory.search("pytest", "user") == []


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.text('aİß \n%_\\[("端口한é\u0301🎉').filter(str.strip))
def test_a_note_is_found_by_its_own_text(text):
    assert best([note := Note(1, "user", text, 0)], text, 1) == [note]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Run pytest -x", "Run pytest -X"),
        ("Use Python 3", "Use Python 3.11"),
        ("Use tabs", "Use tabs only in Makefiles"),
        ("Push to main.", "Never do this. Push to main."),
        ("Run git add", "Run git add ."),
        ("if x:\n  a\n  b", "if x:\n  a\nb"),
        ("A needs B", "B needs A"),
        ("Session is deprecated", "session is deprecated"),
        ('Indent with "  "', 'Indent with "    "'),
        ("Run cp -r src/. out/.", "Run cp -r src/. out/"),
        ("if x:\n  # One.\n  b", "if x:\n  # One.\nb"),
    ],
)
def test_notes_that_differ_in_meaning_are_no_duplicates(one, other):
    notes = [Note(1, "user", one, 0), Note(2, "user", other, 0)]
    assert [*duplicates(notes), *duplicates(notes[::-1])] == []


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.lists(st.sampled_from(["a", "A", ".", ". ", " ", "。"]), min_size=1, max_size=4)))
def test_a_merged_note_is_the_start_of_a_newer_one_that_stays(pieces):
    notes = [Note(-at, "user", "".join(each), -at) for at, each in enumerate(pieces)]
    merged = dict(duplicates(notes))
    for gone, kept in merged.items():
        assert kept.text.startswith(gone.text.removesuffix(".").removesuffix("。"))
        assert (kept.saved > gone.saved, kept in merged) == (True, False)
    assert len(left := texts(note for note in notes if note not in merged)) == len(set(left))


async def test_organising_merges_and_sets_aside_and_says_so(memory):
    install_fixture(memory)
    with closing(sqlite3.connect(memory.path)) as db, db:
        db.execute("DELETE FROM notes")
        old = [("project", "Uses port 80."), ("project", "Freeze in May."), ("user", "Is called Ada.")]
        db.executemany("INSERT INTO notes (type, text, saved) VALUES (?, ?, 1)", old)
    for text in ("Uses port 80", "Lint first.", "Lint first. Then test.", "Lint first. Then ship."):
        await memory.add(text)
    await memory.add("Lint first.", "feedback")
    assert len(await memory.list()) == 8
    done = await memory.organise()
    assert sorted((gone.text, kept.text) for gone, kept in done.merged) == [
        ("Lint first.", "Lint first. Then ship."),
        ("Uses port 80.", "Uses port 80"),
    ]
    assert texts(done.stale) == texts(await memory.list(stale=True)) == ["Freeze in May."]
    assert (len(left := await memory.list()), await memory.search("freeze")) == (5, [])
    assert all(kept in left for _, kept in done.merged)
    assert asdict(await memory.organise()) == {"merged": [], "stale": []}


async def test_a_sentence_said_again_alone_is_not_merged_into_what_it_may_correct(memory):
    for text in ("Deploy on Fridays. That rule is over.", "Deploy on Fridays."):
        await memory.add(text)
    assert (await memory.organise()).merged == []
