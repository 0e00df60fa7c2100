"""The default store's file: who can read it, what harms it, and what it costs."""

import asyncio
import gc
import json
import os
import sqlite3
import threading
from contextlib import closing

import pytest

from code_agent import ConfigError, Image, SQLiteStore, create_agent
from code_agent.testing import say, shell

WRITER = """
import asyncio, sys
from code_agent import SQLiteStore
from code_agent.sessions.catalog import Sessions

async def write(path):
    sessions = Sessions(SQLiteStore(path))
    recorder = await sessions.open(resume=None, fork=False, session_id=sys.argv[1], repo_path=".")
    for step in range(20):
        recorder.assistant(f"{sys.argv[1]} {step}")
        await recorder.flush()
    await recorder.aclose()

print("ready", flush=True)
for line in sys.stdin:
    asyncio.run(write(line.strip()))
    print("written", flush=True)
"""

FULL_DISK = """
import json, resource, sys
from code_agent import SQLiteStore, create_agent

resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
agent = create_agent("native", repo_path=sys.argv[2], store=SQLiteStore(sys.argv[1]))
result = agent.prompt_sync("Go on.", resume="id")
print(json.dumps([result.status, str(result.error), [file.path for file in result.files]]))
"""


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def foreign(path):
    path.unlink()
    sql(path, "CREATE TABLE sessions (theirs)")


async def test_processes_create_and_write_one_store_at_once(python, tmp_path):
    writers = {name: await python(WRITER, name) for name in "abcd"}
    assert [await each.stdout.readline() for each in writers.values()] == [b"ready\n"] * 4
    for attempt in range(5):
        store = SQLiteStore(tmp_path / str(attempt) / "sessions.db")
        for each in writers.values():
            each.stdin.write(f"{store.path}\n".encode())
        assert [await each.stdout.readline() for each in writers.values()] == [b"written\n"] * 4
        for name in writers:
            assert [it.text for it in (await store.load(name))[1]] == [f"{name} {n}" for n in range(20)]
        await store.aclose()
        assert sql(store.path, "PRAGMA integrity_check") == [("ok",)]


async def test_only_the_owner_can_read_it(on_disk, recording, path):
    before = os.umask(0)
    try:
        async with recording(on_disk, "id") as recorder:
            await recorder.journal()
            await recorder.seal()
            modes = {each: each.stat().st_mode & 0o777 for each in [path.parent, *path.parent.rglob("*")]}
    finally:
        os.umask(before)
    assert {"sessions.db", "sessions.db-wal", "claims", "seal"} <= {each.name for each in modes}
    assert modes == {each: 0o700 if each.is_dir() else 0o600 for each in modes}


async def test_reading_makes_no_file(on_disk, path):
    assert (await on_disk.list(), await on_disk.prune(0), path.parent.exists()) == ([], [], False)


async def test_delete_leaves_no_trace(on_disk, recording, path):
    async with recording(on_disk, "id", prompt="private") as recorder:
        recorder.user([Image(b"GIF89a private")])
        folder, _ = await recorder.journal()
        (folder / "vendor").write_text("private")
    await on_disk.delete("id")
    await on_disk.aclose()
    assert [it for it in path.parent.rglob("*") if it.is_file() and b"private" in it.read_bytes()] == []


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: path.write_text("Some notes.\n" * 100), "is damaged"),
        (lambda path: path.write_text("x"), "is not one of ours"),
        (lambda path: os.truncate(path, 6000), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size)), "is damaged"),
        (lambda path: sql(path, "UPDATE messages SET json = '[]'"), "is damaged .message 0"),
        (lambda path: sql(path, "UPDATE messages SET text = x'ff'"), "is damaged .message 0"),
        (lambda path: sql(path, "DELETE FROM messages WHERE position = 0"), "is damaged .message 0"),
        (lambda path: sql(path, "DELETE FROM images"), "is damaged .message 1.*image is missing"),
        (lambda path: sql(path, "PRAGMA user_version = 2"), "is from a newer version"),
        (foreign, "is not one of ours"),
    ],
)
async def test_a_file_that_cannot_be_used_is_left_as_it_was(on_disk, recording, record, path, harm, cause):
    async with recording(on_disk, "id") as recorder:
        recorder.user([Image(b"GIF89a")])
    await on_disk.aclose()
    harm(path)
    before = path.read_bytes()
    attempts = [lambda: record(on_disk, resume="id"), lambda: on_disk.branch("id")]
    if "message" not in cause:
        attempts += [on_disk.list, lambda: record(on_disk), lambda: on_disk.delete("id")]
    for attempt in attempts:
        with pytest.raises(ConfigError, match=f"sessions.db {cause}.*left as it is"):
            await attempt()
    await on_disk.aclose()
    assert path.read_bytes() == before


async def test_a_full_disk_fails_the_task_and_harms_nothing(scripted_model, on_disk, record, python, repo):
    path = on_disk.store.path
    await record(on_disk, "id")
    before = await on_disk.messages("id")
    await on_disk.aclose()
    scripted_model.script(shell("echo 1 > made"), [say("word " * 50_000), shell("sleep 30")])
    output, _ = await (await python(FULL_DISK, path, repo)).communicate(b"")
    status, error, files = json.loads(output)
    assert (status, files) == ("failed", ["made"])
    assert "cannot be saved" in error and "disk has room" in error
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]
    after = await on_disk.messages("id")
    assert after[:1] == before and [it.role for it in after[1:4]] == ["user", "tool_call", "tool_result"]
    await record(on_disk, resume="id", prompt="There is room again.")
    assert (await on_disk.messages("id"))[:-1] == after


async def test_descriptors_and_threads_do_not_grow_with_agents(scripted_model, record, path):
    def held():
        return len(os.listdir("/dev/fd")), threading.active_count()

    agents = [create_agent("native", store=SQLiteStore(path)) for _ in range(100)]
    gc.collect()
    await record(agents[0].sessions)
    descriptors, threads = held()
    await asyncio.gather(*(record(agent.sessions) for agent in agents))
    assert len(await agents[0].sessions.list()) == 101
    assert held()[0] < descriptors + 10 and held()[1] < threads + 10
    await agents[0].sessions.aclose()


async def test_step_1000_is_no_more_work_than_step_10(on_disk, recording, monkeypatch):
    instructions, work, connect, opened = [], [], sqlite3.connect, []

    def counted(*arguments, **options):
        opened.append(db := connect(*arguments, **options))
        db.set_progress_handler(lambda: instructions.append(1), 1)
        return db

    monkeypatch.setattr(sqlite3, "connect", counted)
    async with recording(on_disk) as recorder:
        for _ in range(1000):
            instructions.clear()
            rows = opened[-1].total_changes
            recorder.assistant("One more step.")
            await recorder.flush()
            work.append((opened[-1].total_changes - rows, len(instructions)))
    assert work[999] == work[9] and work[9][0] == 2


async def test_an_image_is_kept_as_its_bytes(on_disk, recording, path):
    async with recording(on_disk, "id") as recorder:
        recorder.user([image := Image(b"GIF89a" + bytes(2**21))])
    await on_disk.aclose()
    assert path.stat().st_size < len(image.data) * 1.1
    assert (await on_disk.messages("id"))[-1].images == (image,)
