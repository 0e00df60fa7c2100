import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from code_agent import Backend, ConfigError, PersistentBackend, StateBackend

FIXTURE = Path(__file__).parents[2] / "fixtures/backend-v1.db"


def test_format_1_opens(tmp_path):
    backend = PersistentBackend(shutil.copy(FIXTURE, tmp_path))
    assert backend.files == {
        "empty": b"",
        "latest": b"notes/todo.md",
        "naïve name.bin": b"\0\xff",
        "notes/todo.md": b"Ship it.\n",
        "run.sh": b"true\n",
    }
    assert [backend.entries("/")[name] for name in ("notes", "run.sh")] == ["folder", "executable"]
    assert backend.stat("latest").target == "notes/todo.md"
    backend.write("run.sh", "false\n")
    assert (backend.read("run.sh"), backend.stat("run.sh").kind) == (b"false\n", "executable")


def test_the_file_is_the_owners_and_can_be_shared(tmp_path):
    path = tmp_path / "new" / "odd?#name.db"
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: PersistentBackend(path).write(f"{n}", "x"), range(8)))
    assert len(PersistentBackend(path).files) == 8
    assert [each.stat().st_mode & 0o777 for each in (path, path.parent)] == [0o600, 0o700]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("PRAGMA user_version = 2", "format 2"),
        ("PRAGMA application_id = 7", "another"),
        ("", "not a database"),
    ],
)
async def test_a_file_that_is_not_ours_fails_the_task_and_is_left_alone(
    agent, scripted_model, tmp_path, change, message
):
    path = Path(shutil.copy(FIXTURE, tmp_path))
    with closing(sqlite3.connect(path)) as db:
        db.execute(change) if change else path.write_text("Some notes. " * 100)
    before = path.read_bytes()
    result = await agent.prompt("Go.", backend=PersistentBackend(path))
    assert message in result.error.message
    assert (path.read_bytes(), len(scripted_model.ledger)) == (before, 0)


def test_folders_are_told_from_names_that_start_alike():
    backend = StateBackend({"a/b": "", "/a.txt": b"", "a0": "", "a%/c": ""})
    assert isinstance(backend, Backend)
    assert [info.path for info in backend.walk("/a")] == ["/a/b"]
    with pytest.raises(IsADirectoryError):
        backend.write("a", "")
    backend.delete("a/b")
    assert backend.stat("a") is None


@pytest.mark.parametrize(
    "files", [{"../a": ""}, {"a": 1}, {"a": "", "a/b": ""}, {"": ""}, {"x" * 256: ""}, "a"]
)
def test_a_bad_seed_raises(files):
    with pytest.raises(ConfigError, match="StateBackend"):
        StateBackend(files)
