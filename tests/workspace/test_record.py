"""Undo from a record: at the limits for ignored files, and from the stored format."""

import shutil
from pathlib import Path

import pytest

from code_agent._workspace import sizes
from code_agent._workspace.delivery import replay
from code_agent._workspace.record import ChangeLog, key
from code_agent._workspace.scopes import Scopes
from code_agent._workspace.tracker import Tracker
from code_agent.errors import ConfigError, ConflictError

FIXTURE = Path(__file__).parents[2] / "fixtures/changes-v1"
LINES = "".join(f"line {number}\n" for number in range(9))


@pytest.fixture
def work(folder, tmp_path):
    async def work(*edits):
        """The edits are by the task and by a person, in turn. Gives the net change, and the record."""
        record = ChangeLog(tmp_path / "log").new(folder.path, "session", "task")
        tracker = Tracker(folder.path, record=record)
        await tracker.start()
        for number, edit in enumerate(edits):
            edit()
            await tracker.step(None, Scopes() if number % 2 else None, thorough=True)
            await tracker.save(busy=False)
        changes = await tracker.finish()
        record.close(changes, isolated=False)
        await tracker.aclose()
        return changes, record

    return work


async def test_a_crowded_folder_moves_back_and_leaves_room_for_small_ones(
    folder, baseline, work, monkeypatch
):
    monkeypatch.setattr(sizes, "MAX_IGNORED_FILES", 5)
    folder.write({".gitignore": "/one/\n/two/\n.env\n", ".env": "1\n"})
    folder.write({f"{name}/{n}": f"{name} {n}" for name in ("one", "two") for n in range(12)})
    start = folder.commit().age().tree()

    def edit():
        (folder / "one").rename(folder / "moved")
        folder.write({"two/3": "in place"}).remove(".env")

    changes, record = await work(edit)
    assert (changes.ignored, changes.unrestorable) == ([".env", "one/", "two/3"], ["two/3"])
    await replay(folder.path, record, "undo")
    assert folder.tree() == {**start, "two/3": ("file", b"in place")}


async def test_a_folder_that_was_never_entered_is_named_and_not_destroyed(folder, work, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_IGNORED_SEEN", 0)
    folder.write({".gitignore": "/data/\n", "data/in/rows": "1\n"}).sub("lib").commit({"code": "2\n"})

    def edit():
        (folder / "data").rename(folder / "storage")
        (folder / "lib").rename(folder / "other")

    changes, record = await work(edit)
    assert changes.unrestorable == ["data/", "lib/.git/"]
    await replay(folder.path, record, "undo")
    assert ((folder / "storage/in/rows").read_text(), (folder / "lib/code").read_text()) == ("1\n", "2\n")
    assert folder.sub("other").git("log", "--format=%s") == b"c\n"


async def test_later_work_in_ignored_files_and_a_new_repository_stays(folder, work):
    folder.write({".gitignore": "out\n.env\n", "out": "old\n", ".env": "1\n"})
    _, record = await work(lambda: folder.write({"out": "task\n", "a": ""}).sub("src").commit())
    folder.write({"out": "built later\n"}).sub("src").commit()
    assert await replay(folder.path, record, "undo") == ["a"]
    assert ((folder / "out").read_text(), folder.sub("src").git("log", "--format=%s")) == (
        "built later\n",
        b"c\nc\n",
    )


async def test_a_moved_ignored_file_whose_place_is_taken_is_a_conflict(folder, work):
    folder.write({".gitignore": ".env\n", ".env": "1\n"})
    _, record = await work(lambda: (folder / ".env").rename(folder / "saved"))
    later = folder.write({".env": "2\n"}).tree()
    with pytest.raises(ConflictError):
        await replay(folder.path, record, "undo")
    assert folder.tree() == later


@pytest.mark.parametrize(
    ("theirs", "left", "named"),
    [
        (("line 7", "mine"), LINES.replace("line 7", "mine"), []),
        (("line 2", "mine"), LINES.replace("line 2", "mine"), []),
        (("task one", "mine"), LINES.replace("line 1", "mine"), ["a"]),
    ],
)
async def test_of_one_file_each_keeps_their_own_lines(folder, baseline, work, theirs, left, named):
    def swap(old, new):
        return lambda: folder.write({"a": (folder / "a").read_text().replace(old, new)})

    folder.commit({"a": LINES}).age()
    changes, record = await work(swap("line 1", "task one"), swap(*theirs), swap("line 5", "task two"))
    assert (changes.unrestorable, "+mine" in changes.diff) == (named, False)
    await replay(folder.path, record, "undo")
    assert (folder / "a").read_text() == left


async def test_a_damaged_or_newer_record_is_refused(folder, work):
    _, record = await work(lambda: folder.write({"a": "1\n"}))
    text = (record.path / "log").read_text()
    for old, new, cause in (
        ('"version": 1', '"version": 2', "newer"),
        ('["a"', '["../a"', "damaged"),
        ("{", "", "damaged"),
    ):
        (record.path / "log").write_text(text.replace(old, new))
        with pytest.raises(ConfigError, match=cause):
            await replay(folder.path, record, "undo")
    assert (folder / "a").exists()


async def test_format_1_opens(folder, tmp_path):
    """Never write this fixture again; add a new one."""
    shutil.copytree(FIXTURE, tmp_path / "log" / key(folder.path))
    folder.write({"app.py": "x = 2\n", "new": "1\n"})
    (record,) = ChangeLog(tmp_path / "log").records(folder.path)
    assert await replay(folder.path, record, "undo") == [".env", "app.py", "new"]
    assert folder.tree() == {".env": ("file", b"MODE=dev\n"), "app.py": ("file", b"x = 1\n")}
    assert (folder / ".env").stat().st_mode & 0o777 == 0o600


async def test_a_file_that_was_moved_over_one_with_no_copy_moves_back(folder, work, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_IGNORED_FILE_BYTES", 0)
    folder.write({".gitignore": "*.db\n", "new.db": "new\n", "old.db": "old\n"})
    changes, record = await work(lambda: (folder / "new.db").rename(folder / "old.db"))
    assert changes.unrestorable == ["old.db"]
    for verb, name in (("undo", "new.db"), ("redo", "old.db"), ("undo", "new.db")):
        await replay(folder.path, record, verb)
        assert {path.name: path.read_text() for path in folder.path.glob("*.db")} == {name: "new\n"}


async def test_a_record_in_a_repository_is_not_committed(folder, work):
    folder.write({".gitignore": ".env\n", ".env": "1\n"})
    _, record = await work(lambda: folder.remove(".env"))
    around = folder.sub("..").commit()
    assert record.path.is_relative_to(around.path.resolve())
    assert around.git("ls-files") == b"work/.gitignore\n"
