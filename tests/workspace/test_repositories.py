"""The patch is exact in every kind of repository, and the repository is left alone."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from code_agent._workspace import index
from code_agent.errors import TaskError

pytestmark = pytest.mark.usefixtures("baseline")
FILES = {"a": "one\ntwo\n", "sub/b": "three\n", "sub/deep/c": b"\0four"}


def append(folder, *names):
    def edit():
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(folder / name, "ab") as file:
                file.write(b"more\n")

    return edit


async def check_usual_edit(folder):
    assert await folder.round_trip(append(folder, "a", "sub/deep/c", "new")) == {
        "a": "modified",
        "sub/deep/c": "modified",
        "new": "added",
    }


async def test_no_repository(folder):
    await check_usual_edit(folder.write(FILES))
    assert not (folder / ".git").exists()


async def test_no_repository_and_many_files(folder, monkeypatch):
    monkeypatch.setattr(index, "_BATCH", 150)
    folder.write({f"many/{number}": f"{number % 300}" for number in range(400)})
    await check_usual_edit(folder.write(FILES))


async def test_no_commit(folder):
    await check_usual_edit(folder.init().write(FILES))


async def test_earlier_dirt_is_left_out(folder):
    folder.commit({**FILES, "gone": "x"}).age().write({"a": "staged\n", "promised": "p\n", "loose": "l\n"})
    folder.git("add", "a")
    folder.git("add", "--intent-to-add", "promised")
    folder.write({"sub/b": "dirty\n"}).remove("gone")
    assert await folder.round_trip(append(folder, "a", "promised", "gone")) == {
        "a": "modified",
        "promised": "modified",
        "gone": "added",
    }


async def test_subfolder(folder):
    work = folder.commit({**FILES, ".gitignore": "/sub/skip\n"}).age().sub("sub")
    edit = append(folder, "a", "sub/b", "sub/sub/new", "subway")
    assert await work.round_trip(edit) == {"b": "modified", "sub/new": "added"}
    changes = await work.track(append(work, "skip", "b"))
    assert [file.path for file in changes.files] == ["b"]
    folder.git("apply", "--reverse", "--directory=sub", stdin=changes.patch)
    assert (work / "b").read_text() == FILES["sub/b"]


@pytest.mark.parametrize("rule", ["*", "sub/", "/sub/deep"])
async def test_workspace_that_the_repository_around_it_ignores(folder, rule):
    await check_usual_edit(folder.commit({".gitignore": rule}).sub("sub/deep").write(FILES))


async def test_linked_worktree(folder):
    main = folder.sub('m:a"in').commit(FILES).write({".git/info/exclude": "skip\n"})
    main.git("worktree", "add", "-q", "../linked")
    linked = folder.sub("linked").age()
    await check_usual_edit(linked)
    assert (await linked.track(append(linked, "skip"))).files == []


async def test_split_index(folder):
    folder.commit(FILES).age().git("update-index", "--split-index")
    await check_usual_edit(folder)


async def test_sha256(folder):
    folder.init("--object-format=sha256").commit(FILES).age()
    start = folder.tree()
    changes = await folder.track(append(folder, "a", "sub/deep/c"))
    await folder.check(changes.patch, start, "--object-format=sha256")


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
async def test_files_that_git_was_told_not_to_look_at(folder, flag):
    folder.commit(FILES).age().git("update-index", flag, "a", "sub/deep/c")
    await check_usual_edit(folder.write({"a": "hidden dirt\n"}))


@pytest.mark.parametrize("index", ["--sparse-index", "--no-sparse-index"])
async def test_sparse_checkout(folder, index):
    folder.commit({**FILES, "far/d": "d\n", "far/e": "e\n"}).age()
    folder.git("sparse-checkout", "set", "--cone", index, "sub")
    assert not (folder / "far").exists()
    assert await folder.round_trip(append(folder, "sub/b", "far/d")) == {
        "sub/b": "modified",
        "far/d": "added",
    }


async def test_merge_conflict(folder):
    folder.commit(FILES).git("switch", "-qc", "other")
    folder.commit({"a": "theirs\n"}).git("switch", "-q", "main")
    folder.commit({"a": "ours\n"}).git("merge", "other", check=False)
    assert folder.git("ls-files", "--unmerged")
    await check_usual_edit(folder)


async def test_submodules_and_nested_repositories(folder):
    library = folder.sub("library").commit({"code": "1\n", "kept.log": "1\n"})
    work = folder.sub("work").commit({".gitignore": "*.log\n", "file": "1\n"})
    for name in ("module", "detached"):
        work.git("submodule", "add", "-q", str(library.path), name)
    work.commit().age().remove("detached/.git")
    work.sub("empty").init()
    work.sub("nested").init("--object-format=sha256").commit({"x": "1\n"}).sub("inner").commit({"y": "1\n"})
    old = ["module/code", "module/kept.log", "detached/code", "nested/x", "nested/inner/y"]
    new = ["module/new.log", "empty/z", "cloned/inner/w", "file/v"]

    def edit():
        work.remove("file")
        for name in ("cloned", "cloned/inner", "file"):
            work.sub(name).init()
        append(work, *old, *new)()

    start = work.tree()
    changes = await work.track(edit)
    assert {file.path: file.change for file in changes.files} == {
        **dict.fromkeys(old, "modified"),
        **dict.fromkeys(new, "added"),
        "file": "deleted",
    }
    work.remove("file/.git")
    await work.check(changes.patch, start)


@pytest.mark.parametrize(
    ("attributes", "setting", "content"),
    [
        ("", "core.autocrlf=true", b"one\r\ntwo\r\n"),
        ("a text eol=crlf", "core.safecrlf=false", b"one\r\ntwo\r\n"),
        ("a ident", "core.safecrlf=false", b"$Id: 123 $\ntwo\n"),
        ("a filter=upper", "filter.upper.clean=tr a-z A-Z", b"one\ntwo\n"),
        ("a working-tree-encoding=latin1", "core.safecrlf=false", b"\xe9\ntwo\n"),
    ],
)
async def test_files_that_differ_from_their_blobs(folder, attributes, setting, content):
    folder.init().git("config", *setting.split("="))
    folder.commit({"a": content, ".gitattributes": attributes}).age()
    assert folder.git("show", ":a") != content
    start = folder.tree()
    changes = await folder.track(append(folder, "a"))
    assert [(file.added, file.removed) for file in changes.files] == [(1, 0)]
    await folder.check(changes.patch, start)


async def test_same_size_edits_within_one_second(folder, start):
    time.sleep(1.02 - time.time() % 1)
    folder.commit({"before": "1\n", "during": "1\n"}).write({"before": "2\n"})
    tracker = await start(folder)
    for old, new in ("12", "23", "34"):
        folder.write({"during": f"{new}\n"})
        assert [file.hunks[0].lines for file in await tracker.step()] == [[f"-{old}", f"+{new}"]]


async def test_an_edit_in_the_second_that_the_index_was_written_is_earlier_dirt(folder):
    time.sleep(1.02 - time.time() % 1)
    folder.init().write({"a": "1\n"}).git("add", "a")
    folder.write({"a": "2\n"})
    time.sleep(1.02 - time.time() % 1)
    assert await folder.round_trip(append(folder, "a")) == {"a": "modified"}


async def test_files_folders_and_symlinks_trade_places(folder):
    folder.commit({"file": "f\n", "dir/x": "x\n", "dir2/x": "y\n", "keep/x": "k\n", "text": "t\n"})
    (folder / "link").symlink_to("keep")
    folder.commit().age()

    def edit():
        for name in ("file", "dir", "dir2", "link", "text"):
            folder.remove(name)
        folder.write({"file/x": "f\n", "dir": "x\n", "link/x": "l\n"})
        (folder / "dir2").symlink_to("keep")
        (folder / "text").symlink_to("keep/x")

    assert await folder.round_trip(edit) == {
        **dict.fromkeys(["file", "dir/x", "dir2/x", "link"], "deleted"),
        **dict.fromkeys(["file/x", "dir", "dir2", "link/x"], "added"),
        "text": "modified",
    }


async def test_a_folder_whose_name_ends_in_a_space(folder):
    assert await folder.round_trip(lambda: folder.write({"a /b": b"\0"})) == {"a /b": "added"}


async def test_fifos_and_sockets_are_not_files(folder, monkeypatch):
    folder.commit(FILES).age().remove("sub/b")
    os.mkfifo(folder / "sub/b")
    monkeypatch.chdir(folder.path)

    def edit():
        folder.remove("a")
        os.mkfifo(folder / "a")
        with socket.socket(socket.AF_UNIX) as server:
            server.bind("socket")

    assert [(file.path, file.change) for file in (await folder.track(edit)).files] == [("a", "deleted")]


async def test_the_task_may_commit_and_collect_garbage(folder, start):
    folder.commit(FILES).age()
    before, tracker = folder.tree(), await start(folder)
    folder.write({"a": "new\n"})
    await tracker.step()
    folder.git("commit", "-qa", "--amend", "-m", "rewritten")
    folder.git("reflog", "expire", "--expire=now", "--all")
    folder.git("gc", "-q", "--prune=now")
    await folder.check((await tracker.finish()).patch, before)


async def test_removing_the_history_gives_an_exact_patch_or_an_error(folder, baseline):
    def edit():
        folder.write({"a": "new\n"}).remove(".git")

    folder.commit(FILES).age()
    if baseline == "copied":
        assert await folder.round_trip(edit) == {"a": "modified"}
    else:
        with pytest.raises(TaskError, match="Cannot diff a: git's copy"):
            await folder.track(edit)


async def test_nothing_of_the_repository_runs_or_changes(folder, home, monkeypatch):
    inner = folder.sub("module").commit(FILES)
    folder.commit({**FILES, ".gitattributes": "* filter=x diff=x\n"}).age().write({"twin": FILES["a"]})
    alarm = home / "alarm"
    home.write({"alarm": f"#!/bin/sh\ntouch '{home.path}/rang'\n"})
    alarm.chmod(0o755)
    config = f"""
[core]\nfsmonitor = {alarm}\npager = {alarm}\nautocrlf = true
[filter "x"]\nclean = {alarm}\nsmudge = {alarm}
[diff "x"]\ntextconv = {alarm}\ncommand = {alarm}
[diff]\nexternal = {alarm}\nnoprefix = true
"""
    for repository in (folder, inner):
        repository.write({".git/config": (repository / ".git/config").read_text() + config})
        (repository.sub(".git/hooks") / "post-index-change").symlink_to(alarm)
    start = folder.tree()

    def state():
        paths = [*(folder / ".git").rglob("*"), *(inner / ".git").rglob("*")]
        return {path: (path.lstat().st_mtime_ns, path.lstat().st_ctime_ns) for path in paths}

    before = state()
    home.write({".gitconfig": config})
    variables = {
        "GIT_DIR": home / "dir",
        "GIT_WORK_TREE": home.path,
        "GIT_INDEX_FILE": folder / ".git/index",
        "GIT_OBJECT_DIRECTORY": folder / ".git/objects",
        "GIT_EXTERNAL_DIFF": alarm,
        "GIT_CONFIG_PARAMETERS": f"'core.fsmonitor={alarm}'",
        "GIT_DIFF_OPTS": "-u0",
        "GIT_GLOB_PATHSPECS": 1,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    changes = await folder.track(append(folder, "a", "module/a"))
    assert [file.hunks[0].lines for file in changes.files] == [[" one", " two", "+more"]] * 2
    await folder.check(changes.patch, start)
    assert not (home / "rang").exists()
    assert state() == before


AS_A_USER = """
import asyncio, os, pathlib, sys
from code_agent._workspace import snapshot, tracker
root, snapshot.SMALL_FILES = pathlib.Path(sys.argv[1]), int(sys.argv[2])

async def main():
    if os.getuid() == 0:
        os.setuid(65534)
    (root / "closed").mkdir()
    for name in ("closed/x", "secret", "locked"):
        (root / name).write_text("1")
    for name in ("closed", "secret"):
        (root / name).chmod(0)
    changes = tracker.Tracker(root)
    await changes.start()
    for name, mode in {"closed": 0o700, "secret": 0o600, "locked": 0}.items():
        (root / name).chmod(mode)
    (root / "a").write_text("changed")
    await changes.step()
    print([file.path for file in (await changes.finish()).files])
    await changes.aclose()

asyncio.run(main())
"""


def test_unreadable_files_in_a_repository_of_another_user(folder, baseline):
    """Root can read anything, so as root the tracker runs as nobody, and the repository is another user's."""
    with tempfile.TemporaryDirectory() as scratch:
        work = folder.sub(Path(scratch)).commit(FILES)
        work.path.chmod(0o777)
        (work / "a").chmod(0o666)
        command = [sys.executable, "-c", AS_A_USER, scratch, "300" if baseline == "copied" else "-1"]
        done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "HOME": scratch})
    assert (done.stdout, done.stderr) == ("['a']\n", "")
