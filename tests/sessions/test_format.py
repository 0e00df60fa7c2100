"""Stores that format 1 wrote must open for ever. Never write these fixtures again; add new ones."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import get_args

import pytest

from code_agent import FunctionStore, SQLiteStore, create_agent
from code_agent.sessions.records import Role
from code_agent.testing import say

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(params=["db", "json"])
async def store(request, tmp_path, repo):
    """A copy, with its folder `/repo` moved to ours."""
    old, new = '"/repo"', json.dumps(str(repo))
    if request.param == "json":
        data = json.loads((FIXTURES / "sessions-v1.json").read_text().replace(old, new))
        yield FunctionStore(data.get, data.__setitem__, ids=data.keys)
        return
    path = shutil.copy(FIXTURES / "sessions-v1.db", tmp_path)
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
        db.execute("UPDATE sessions SET repo_path = ?", [bytes(repo)])
        db.execute("UPDATE messages SET patched = ? WHERE patched IS NOT NULL", [bytes(repo)])
        db.execute("UPDATE messages SET json = replace(json, ?, ?)", [old, new])
    yield (store := SQLiteStore(path))
    await store.aclose()


async def test_it_opens_whole(store, repo):
    written = json.loads((FIXTURES / "sessions-v1.json").read_text().replace("/repo", str(repo)))
    found = await store.recent(repo, None)
    assert [(it.id, it.label, it.parent_id) for it in found] == [
        ("trunk", None, None),
        ("branch", "Another way", "trunk"),
    ]
    for id, data in written.items():
        session, messages = await store.load(id)
        assert (session.to_json(), [it.to_json() for it in messages]) == (data["session"], data["messages"])
    _, messages = await store.load("trunk")
    assert {message.role for message in messages} == set(get_args(Role))
    assert [image.media_type for image in messages[0].images] == ["image/png"]


async def test_it_resumes_and_its_patch_is_undone(scripted_model, store, repo):
    (repo / "app.py").write_text("x = 2\n")
    scripted_model.script(say("Still here."))
    async with create_agent("native", repo_path=repo, store=store) as agent:
        result = await agent.prompt("What now?", resume="trunk")
        assert (result.status, (await agent.sessions.messages("trunk"))[-1].text) == (
            "completed",
            "Still here.",
        )
        assert await agent.sessions.undo("branch") == []
        assert await agent.sessions.undo(repo_path=repo) == ["app.py"]
        assert await agent.sessions.redo(repo_path=repo) == ["app.py"]
        assert (repo / "app.py").read_text() == "x = 2\n"
        assert await agent.sessions.undo("trunk") == ["app.py"]
    assert (repo / "app.py").read_text() == "x = 1\n"
    told = scripted_model.ledger[0].user_text
    assert [it for it in ("Make x 2", "+x = 2", "It is 2 now.", "the user undid") if it not in told] == []
