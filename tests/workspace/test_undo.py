import os
import subprocess

import pytest

from code_agent._workspace import swap
from code_agent._workspace.undo import undo
from code_agent.errors import ConfigError, ConflictError, TaskError

LONG = "".join(f"line {number}\n" for number in range(30))


@pytest.fixture
async def patch(folder):
    folder.write({"edited": LONG, "gone/file": "old\n", "image": b"\0one", "source": LONG.upper()})

    def edit():
        folder.write({"edited": "first\n" + LONG, "new/file": "new\n", "image": b"\0two"}).remove("gone")
        (folder / "source").rename(folder / "target")

    return (await folder.track(edit)).patch


async def test_undo_keeps_unrelated_edits_and_leaves_no_trace(folder, patch):
    folder.write({"later": "mine\n"})
    await undo(folder.path, patch)
    assert sorted(os.listdir(folder.path)) == ["edited", "gone", "image", "later", "source"]
    assert (folder / "edited").read_text() == LONG


@pytest.mark.parametrize(
    ("later", "conflict"),
    [
        ({"edited": "first\n" + LONG + "far from the hunk\n"}, "edited"),
        ({"new/file": "mine\n"}, "new/file"),
        ({"image": b"\0three"}, "image"),
        ({"gone/file": "mine\n"}, "gone/file"),
        ({"gone/file/inside": "mine\n"}, "gone/file"),
        ({"gone": "mine\n"}, "gone/file"),
        ({"source": "mine\n"}, "source"),
    ],
)
async def test_a_later_edit_stops_the_whole_undo(folder, patch, later, conflict):
    before = folder.write(later).tree()
    with pytest.raises(ConflictError, match=conflict) as raised:
        await undo(folder.path, patch)
    assert raised.value.files == [conflict]
    assert folder.tree() == before


async def test_undoing_twice_is_a_conflict(folder, patch):
    await undo(folder.path, patch)
    with pytest.raises(ConflictError):
        await undo(folder.path, patch)


async def test_undo_does_not_write_through_a_later_symlink(folder, home, patch):
    (folder / "gone").symlink_to(home.path)
    with pytest.raises(ConflictError):
        await undo(folder.path, patch)
    assert home.tree() == {}


@pytest.mark.parametrize("failing", range(8))
async def test_a_failure_halfway_puts_everything_back(folder, patch, monkeypatch, failing):
    before, moves, move = folder.tree(), iter(range(100)), swap._move

    def flaky(source, target):
        if next(moves) == failing:
            raise OSError("No space left on device")
        move(source, target)

    monkeypatch.setattr(swap, "_move", flaky)
    with pytest.raises(TaskError, match="No space left"):
        await undo(folder.path, patch)
    assert folder.tree() == before
    assert sorted(os.listdir(folder.path)) == ["edited", "image", "new", "target"]


async def test_files_that_cannot_be_put_back_are_kept_and_named(folder, patch, monkeypatch):
    before, moves, move = folder.tree(), iter(range(100)), swap._move

    def failing(source, target):
        if next(moves) > 5:
            raise OSError("Input/output error")
        move(source, target)

    monkeypatch.setattr(swap, "_move", failing)
    with pytest.raises(TaskError, match=r"Input/output error.*\.code-agent-undo-\w+/backup"):
        await undo(folder.path, patch)
    subprocess.run(["sh", *folder.path.glob(".code-agent-undo-*/put-back.sh")], check=True)
    assert folder.tree() == before


async def test_a_private_file_stays_private(folder):
    key = folder.write({"key": "1\n"}) / "key"
    key.chmod(0o600)
    await folder.round_trip(lambda: (key.write_text("2\n"), key.chmod(0o700)))
    assert key.stat().st_mode & 0o777 == 0o600


async def test_a_symlink_loop_is_undone(folder):
    folder.write({"a/b": "1\n"})
    await folder.round_trip(lambda: (folder.remove("a"), (folder / "a").symlink_to("a")))


async def test_an_empty_patch_does_nothing(folder):
    await undo(folder.path, b"")
    assert folder.tree() == {}


@pytest.mark.parametrize("text", [b"hello\n", b"diff --git a/../x b/../x\ndeleted file mode 100644\n"])
async def test_a_foreign_patch_is_refused(folder, text):
    with pytest.raises(ConfigError, match="Cannot undo this patch"):
        await undo(folder.path, text)
