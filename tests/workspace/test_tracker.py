"""Steps, what a change says, and the tracker's life."""

import asyncio
import os
import random
import subprocess
import sys
import time

import psutil
import pytest

from code_agent._workspace.changes import Changes
from code_agent._workspace.tracker import Tracker
from code_agent.errors import TaskError
from code_agent.events import FileChange, Hunk

LONG = "".join(f"line {number}\n" for number in range(30))


def kinds(files):
    return {file.path: file.change for file in files}


async def test_each_step_shows_its_own_change_and_the_end_shows_the_net(folder, baseline, start):
    folder.commit({"a": "one\ntwo\n", "b": "same\n"}).age()
    tracker = await start(folder)
    assert await tracker.step() == []
    folder.write({"a": "one\n2\n", "b": "other\n", "scratch": ""})
    assert kinds(await tracker.step()) == {"a": "modified", "b": "modified", "scratch": "added"}
    folder.write({"a": "1\n2\n", "b": "same\n"}).remove("scratch")
    files = await tracker.step()
    assert kinds(files) == {"a": "modified", "b": "modified", "scratch": "deleted"}
    assert files[0].hunks == [Hunk(1, 2, 1, 2, ["-one", "+1", " 2"])]
    changes = await tracker.finish()
    diff = "diff --git a/a b/a\n--- a/a\n+++ b/a\n@@ -1,2 +1,2 @@\n-one\n-two\n+1\n+2\n"
    hunks = [Hunk(1, 2, 1, 2, ["-one", "-two", "+1", "+2"])]
    assert changes.files == [FileChange("a", "modified", None, diff, 2, 2, hunks, False)]
    assert changes.diff == diff


async def test_no_change_gives_an_empty_patch(folder, baseline):
    assert await folder.commit({"a": "1"}).track(lambda: (folder / "a").touch()) == Changes()


async def test_a_step_of_watched_paths_leaves_the_rest_for_later(folder, baseline, start):
    tracker = await start(folder.commit({"a": "1\n", "b": "1\n"}).age())
    paths = [folder / "a", folder / "new/[c]", folder.path.parent / "outside", folder / ".git/description"]
    await tracker.step(paths)
    folder.write(dict.fromkeys([*paths, "b"], "2\n"))
    assert kinds(await tracker.step(paths)) == {"a": "modified", "new/[c]": "added"}
    assert kinds(await tracker.step()) == {"b": "modified"}


async def test_a_step_finds_a_path_that_was_never_watched(folder, baseline, start):
    tracker = await start(folder.commit({"a": "1\n"}))
    folder.write({"b": "2\n"})
    assert kinds(await tracker.step([folder / "b"])) == {"b": "added"}


async def test_concurrent_steps_report_each_change_once(folder, baseline, start):
    tracker = await start(folder)

    async def write(number):
        folder.write({f"f{number}": ""})
        return await tracker.step()

    steps = await asyncio.gather(*map(write, range(12)))
    assert sorted(file.path for step in steps for file in step) == sorted(folder.tree())


async def test_a_cancelled_step_loses_nothing_from_the_patch(folder, baseline, start):
    tracker = await start(folder.commit({"a": "1\n"}))
    folder.write({"a": "2\n"})
    step = asyncio.create_task(tracker.step())
    await asyncio.sleep(0.002)
    step.cancel()
    await tracker.step()
    assert kinds((await tracker.finish()).files) == {"a": "modified"}


async def test_renames_modes_and_binaries_are_described(folder, baseline):
    folder.commit({"old": LONG, "run": "x\n", "image": b"\0one", "latin": b"caf\xe9\n", "link": "text\n"})

    def edit():
        (folder / "old").rename(folder / "né w")
        (folder / "run").chmod(0o755)
        folder.write({"image": b"\0two", "latin": b"th\xe9\r\n", os.fsdecode(b"\xff"): "x\n"}).remove("link")
        (folder / "link").symlink_to("run")

    files = {file.path: file for file in (await folder.track(edit)).files}
    assert (files["né w"].change, files["né w"].old_path) == ("renamed", "old")
    assert files["run"].diff.endswith("old mode 100644\nnew mode 100755\n")
    assert (files["image"].binary, files["image"].hunks) == (True, [])
    assert files["image"].diff == "diff --git a/image b/image\nBinary file differs\n"
    assert files["latin"].hunks[0].lines == ["-caf\ufffd", "+th\ufffd\r"]
    assert (files["link"].change, files["link"].added, files["link"].removed) == ("modified", 1, 1)
    assert files["\\xff"].change == "added"


async def test_a_secret_is_in_the_patch_but_not_in_the_text(folder, baseline):
    folder.write({"a.key": "hunter2\n", "b.key": "hunter3\n" + LONG, "plain": "1\n"})

    def edit():
        folder.write({"a.key": "hunter4\n", "moved": LONG, "plain": "2\n"}).remove("b.key")

    before = folder.tree()
    changes = await folder.track(edit, unreadable=lambda path: path in (folder / "a.key", folder / "b.key"))
    assert kinds(changes.files) == {"a.key": "modified", "moved": "renamed", "plain": "modified"}
    assert "hunter" not in repr(changes)
    assert "+2\n" in changes.diff
    await folder.check(changes.patch, before)


async def test_many_files_and_a_large_one_do_not_stall_the_loop(folder, start):
    tracker = await start(folder.commit({"a": "1\n"}))
    folder.write({f"flat/{number}": f"{number}\n" for number in range(2000)})
    folder.write({"big": random.Random(0).randbytes(5 << 20).hex("\n", 40)})

    async def net_change():
        await tracker.step()
        return await tracker.finish()

    finish, began, gap = asyncio.create_task(net_change()), time.monotonic(), 0
    while not finish.done():
        tick = time.monotonic()
        await asyncio.sleep(0.001)
        gap = max(gap, time.monotonic() - tick)
    assert gap < (time.monotonic() - began) / 3
    changes = finish.result()
    assert (len(changes.files), changes.files[0].path, changes.files[0].binary) == (2001, "big", True)
    await folder.check(changes.patch, {"a": ("file", b"1\n")})


async def test_a_small_workspace_starts_few_processes(folder, start, monkeypatch):
    folder.commit({"a": "1\n"})
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda args, **kw: started.append(args) or popen(args, **kw))
    tracker = await start(folder)
    await tracker.step([folder / "a"])
    assert len(started) == 2
    folder.write({"a": "2\n"})
    await tracker.step([folder / "a"])
    assert len(started) == 3
    await tracker.finish()
    assert len(started) == 4


async def test_cancelling_the_baseline_ends_its_git_and_leaves_nothing(folder, tmp_path):
    os.mkfifo(folder / ".gitignore")  # Git waits on this for ever.
    tracker = Tracker(folder.path, storage=tmp_path / "snapshots")
    task = asyncio.create_task(tracker.start())
    async with asyncio.timeout(20):
        while not (gits := [child for child in psutil.Process().children() if is_status(child)]):
            await asyncio.sleep(0.01)
        while gits[0].nice() != min(os.nice(0) + 10, 19):
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        await tracker.aclose()
    assert task.cancelled()
    assert not gits[0].is_running()
    assert os.listdir(tmp_path / "snapshots") == []


def is_status(process):
    try:
        return "--porcelain=v2" in process.cmdline()
    except psutil.Error:
        return False


async def test_closing_is_safe_in_any_state(folder, tmp_path):
    await Tracker(folder.path).aclose()
    tracker = Tracker(folder.path, storage=tmp_path / "snapshots")
    with pytest.raises(TaskError, match="no baseline"):
        await tracker.step()
    await tracker.start()
    [snapshot] = (tmp_path / "snapshots").iterdir()
    assert snapshot.stat().st_mode & 0o077 == 0
    await asyncio.gather(tracker.aclose(), tracker.aclose())
    assert not snapshot.exists()
    with pytest.raises(TaskError, match="closed"):
        await tracker.finish()


async def test_a_snapshot_inside_the_workspace_is_not_a_change(folder, baseline):
    changes = await folder.track(lambda: folder.write({"a": "1"}), storage=folder / "tmp")
    assert kinds(changes.files) == {"a": "added"}


def test_a_tracker_left_open_is_deleted_quietly_at_exit(folder, tmp_path):
    program = """
import asyncio, pathlib, sys
from code_agent._workspace.tracker import Tracker
tracker = Tracker(pathlib.Path(sys.argv[1]), storage=pathlib.Path(sys.argv[2]))
asyncio.run(tracker.start())
"""
    command = [sys.executable, "-Werror", "-c", program, folder.path, tmp_path / "snapshots"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    assert os.listdir(tmp_path / "snapshots") == []


async def test_a_missing_git_is_named(folder, start, monkeypatch):
    monkeypatch.setenv("PATH", str(folder.path))
    monkeypatch.setattr("code_agent._workspace.git.find_program", lambda name: None)
    with pytest.raises(TaskError, match="Install git"):
        await start(folder)


async def test_a_failure_of_git_comes_in_its_own_words(folder, start):
    folder.commit({"a": "1"}).write({".git/index": "x" * 100})
    with pytest.raises(TaskError, match="index file corrupt") as raised:
        await start(folder)
    assert raised.value.code == "internal"
