import asyncio
import json
import sys
from contextlib import aclosing, asynccontextmanager, suppress

import pytest

from code_agent import FunctionStore, MemoryStore, SQLiteStore
from code_agent.sessions.catalog import Sessions


def in_functions(kind):
    texts = {}

    def load(id):
        return json.loads(texts.get(id, "null"))

    def save(id, data):
        if data is None:
            del texts[id]
        else:
            texts[id] = json.dumps(data)

    def asynchronous(function):
        async def call(*arguments):
            await asyncio.sleep(0)
            return function(*arguments)

        return call

    functions = [load, save, lambda: list(texts)]
    load_it, save_it, ids = functions if kind == "sync" else map(asynchronous, functions)
    return FunctionStore(load_it, save_it, ids=ids)


@pytest.fixture
def repo(tmp_path):
    (folder := tmp_path.resolve() / "repo").mkdir()
    (folder / "app.py").write_text("x = 1\n")
    return folder


@pytest.fixture
def path(tmp_path):
    return tmp_path.resolve() / "state" / "sessions.db"


@pytest.fixture
async def on_disk(path):
    async with aclosing(Sessions(SQLiteStore(path))) as sessions:
        yield sessions


@pytest.fixture(params=["sqlite", "memory", "sync", "async"])
def sessions(request, on_disk):
    """On each kind of store."""
    if request.param == "sqlite":
        return on_disk
    return Sessions(MemoryStore() if request.param == "memory" else in_functions(request.param))


@pytest.fixture
def recording(repo):
    """`async with recording(sessions, "id") as recorder`: a session as a task holds it."""

    @asynccontextmanager
    async def record(sessions, id=None, *, resume=None, folder=repo, prompt="The goal."):
        opened = await sessions.open(resume=resume, fork=False, session_id=id, repo_path=folder)
        async with aclosing(opened) as recorder:
            recorder.begin("task", "native")
            recorder.user([prompt])
            await recorder.flush()
            yield recorder

    return record


@pytest.fixture
def record(recording):
    async def record(*arguments, **options):
        async with recording(*arguments, **options):
            pass

    return record


@pytest.fixture
async def python():
    """Starts a program in a process of its own, which ends with the test."""
    started = []

    async def start(code, *arguments):
        pipe = asyncio.subprocess.PIPE
        argv = [sys.executable, "-c", code, *map(str, arguments)]
        started.append(await asyncio.create_subprocess_exec(*argv, stdin=pipe, stdout=pipe))
        return started[-1]

    yield start
    for process in started:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate(b"")
