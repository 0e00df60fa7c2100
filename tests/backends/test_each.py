"""What holds on every backend."""

import asyncio
import json
from pathlib import Path

import pytest

from code_agent import CompositeBackend, ConflictError, FilesystemBackend, PersistentBackend, StateBackend
from code_agent.testing import call, edit, read, say, write
from code_agent.testing.conformance.rigging import replay, tree

NOTEBOOK = json.dumps({"cells": [{"cell_type": "code", "id": "a", "source": "1"}], "nbformat_minor": 5})
SEED = {
    "AGENTS.md": b"Prefer tabs.\n",
    ".gitignore": b"build/\n",
    ".env": b"needle=hunter2\n",
    "build/out.py": b"needle\n",
    "src/app.py": b"x = 1\nneedle = 2\n",
    "src/old.py": b"old\n",
    "blob.bin": b"\0needle\xff",
    "n.ipynb": NOTEBOOK.encode(),
}


@pytest.fixture(params=["state", "persistent", "folder", "composite", "sandbox"])
async def backend(request, tmp_path, sandbox):
    if request.param == "sandbox":
        return await sandbox(SEED)
    (tmp_path / "root").mkdir()
    made = {
        "state": StateBackend,
        "persistent": lambda: PersistentBackend(tmp_path / "files.db"),
        "folder": lambda: FilesystemBackend(tmp_path / "root"),
        "composite": lambda: CompositeBackend(
            StateBackend(), {"/src/": PersistentBackend(tmp_path / "s.db")}
        ),
    }[request.param]()
    for path, data in SEED.items():
        made.write(f"/{path}", data)
    return made


async def held(backend):
    def look():
        found = {}
        for info in backend.walk("/"):
            with backend.open(info.path) as file:
                found[info.path[1:]] = file.read()
        return found

    return await asyncio.to_thread(look)


def as_tree(files):
    return {path: ("file", data) for path, data in files.items()}


async def test_edits_are_reported_replayed_and_undone(run, backend, repo):
    start = tree(repo)
    result = await run(
        [
            write("new/deep.txt", "héllo\n"),
            edit("src/app.py", "x = 1", "x = 3"),
            call("MultiEdit", file_path="src/app.py", edits=[{"old_string": "= 2", "new_string": "= 4"}]),
            call("NotebookEdit", notebook_path="n.ipynb", cell_id="a", new_source="2"),
            call("Move", file_path="src/old.py", destination="moved.py"),
            call("Copy", file_path="blob.bin", destination="src/blob.bin"),
            call("Delete", file_path="build/out.py"),
        ],
        backend=backend,
    )
    assert [each.output for each in result.tool_calls if each.is_error] == []
    assert {file.path: file.change for file in result.files} == {
        "new/deep.txt": "added",
        "src/app.py": "modified",
        "n.ipynb": "modified",
        "moved.py": "renamed",
        "src/blob.bin": "added",
        "build/out.py": "deleted",
    }
    assert len([event for event in run.events if event.type == "file_write"]) == 7
    assert "-x = 1\n+x = 3\n" in [event.diff for event in run.events if event.type == "diff"][1]
    after = await held(backend)
    assert after["src/app.py"] == b"x = 3\nneedle = 4\n"
    assert replay(as_tree(SEED), result.patch) == as_tree(after)

    await asyncio.to_thread(backend.write, "/new/deep.txt", b"later\n")
    with pytest.raises(ConflictError, match="new/deep"):
        await result.undo()
    await asyncio.to_thread(backend.write, "/new/deep.txt", "héllo\n".encode())
    assert await held(backend) == after
    await result.undo()
    assert (await held(backend), result.applied, tree(repo)) == (SEED, False, start)


async def test_reads_and_searches_obey_the_rules(run, backend, repo, scripted_model):
    (repo / "AGENTS.md").write_text("The host's own instructions.")
    result = await run(
        [
            read("src/app.py"),
            call("LS"),
            call("Glob", pattern="*.py"),
            call("Grep", pattern="need+le", output_mode="content", **{"-B": 1}),
            call("Grep", pattern="needle", path="build"),
            call("Grep", pattern="=", path="src/app.py", output_mode="count"),
            call("Tree", path="src"),
            call("NotebookRead", notebook_path="n.ipynb"),
        ],
        [
            read(".env"),
            call("Copy", file_path=".env", destination="open.txt"),
            write("src/new.py", ""),
            write(".git/config", ""),
        ],
        [
            read("../repo/host.txt"),
            write("~/notes.txt", ""),
        ],
        [
            read(repo / "host.txt"),
            read("src"),
            write("AGENTS.md/inner", ""),
        ],
        backend=backend,
        tools={"deny": ["Read(.env)", "Edit(src/**)", "Bash"]},
    )
    page, listed, globbed, lines, ignored, count, drawn, cells, *refused = result.tool_calls
    assert page.output == "     1\tx = 1\n     2\tneedle = 2"
    assert listed.output.split() == [".gitignore", "AGENTS.md", "blob.bin", "build/", "n.ipynb", "src/"]
    assert sorted(globbed.output.split()) == ["src/app.py", "src/old.py"]
    assert lines.output == "src/app.py-1-x = 1\nsrc/app.py:2:needle = 2"
    assert (ignored.output, count.output, drawn.output) == ("build/out.py", "src/app.py:2", "app.py\nold.py")
    assert "--- a (code) ---" in cells.output
    assert [(each.is_error, each.denied) for each in refused] == [(True, True)] * 4 + [(True, False)] * 5
    assert all("outside the backend's root" in each.output for each in refused[4:6])
    told = scripted_model.ledger[-1].text
    assert "Prefer tabs." in told
    assert not any(secret in told for secret in ("hunter2", "on the host", "The host's own"))
    assert (await held(backend), result.files) == (SEED, [])


@pytest.mark.parametrize("backend", ["composite"], indirect=True)
async def test_a_python_tools_edits_are_in_the_diff(run, backend):
    def tidy() -> str:
        backend.write("/src/app.py", b"tidy\n")
        backend.delete("/n.ipynb")
        return "Done."

    result = await run(call("tidy"), backend=backend, custom_tools=[tidy])
    assert [event.path for event in run.events if event.type == "diff"] == ["n.ipynb", "src/app.py"]
    await result.undo()
    assert await held(backend) == SEED


async def test_a_search_sees_what_has_changed_since_the_last(run, tmp_path):
    (backend := FilesystemBackend(tmp_path / "repo")).write("/.gitignore", b"a/\n")
    for name in ("a/x", "b", "z.py"):
        backend.write(f"/{name}", b"needle\n")
    search = call("Grep", pattern="needle", output_mode="content")
    result = await run(
        *[call("Grep", pattern="needle", glob="*.py"), search, search],
        *[write(".gitignore", ""), write("b", "hay\n"), search],
        backend=backend,
    )
    assert [
        each.output.replace(":1:needle", "").split() for each in result.tool_calls if each.name == "Grep"
    ] == [
        ["z.py"],
        ["b", "z.py"],
        ["b", "z.py"],
        ["a/x", "z.py"],
    ]


@pytest.mark.parametrize("backend", ["state"], indirect=True)
async def test_strict_mode_asks_with_the_diff(run, backend):
    asked = []
    result = await run(
        [edit("src/app.py", "x = 1", "x = 2"), write("no.txt", "")],
        backend=backend,
        permission_mode="strict",
        on_approval=lambda request: asked.append(request) or request.name == "Edit",
    )
    assert "-x = 1\n+x = 2\n" in asked[0].diff
    assert [file.path for file in result.files] == ["src/app.py"]
    assert "no.txt" not in await held(backend)


@pytest.mark.parametrize("backend", ["state", "persistent"], indirect=True)
async def test_two_tasks_take_turns(agent, scripted_model, backend, tmp_path):
    started, may_go = asyncio.Event(), asyncio.Event()

    async def pause() -> str:
        started.set()
        await may_go.wait()
        return "Go on."

    scripted_model.script(write("a.txt", "1\n"), call("pause"), say("A."), write("a.txt", "2\n"), say("B."))
    first = await agent.run("One.", backend=backend, custom_tools=[pause])
    await started.wait()
    Path(other := tmp_path / "other").mkdir()
    second = await agent.run("Two.", backend=backend, repo_path=other)
    assert second.status == "queued"
    may_go.set()
    results = [await first.wait(30), await second.wait(30)]
    assert [each.files[0].hunks[0].lines for each in results] == [["+1"], ["-1", "+2"]]
