"""A session has one writer at a time."""

import asyncio

import pytest

from code_agent import ConfigError, SQLiteStore, ToolCallEvent
from code_agent.sessions.catalog import Sessions

HOLDER = """
import asyncio, sys
from code_agent import SQLiteStore, ToolCallEvent
from code_agent.sessions.catalog import Sessions

async def main():
    sessions = Sessions(SQLiteStore(sys.argv[1]))
    recorder = await sessions.open(resume="id", fork=False, session_id=None, repo_path=".")
    recorder.event(ToolCallEvent(call_id="1", name="Bash", vendor_name="Bash", input={}))
    await recorder.flush()
    print("held", flush=True)
    sys.stdin.read()

asyncio.run(main())
"""


async def test_in_use_on_this_loop_and_on_another_threads(sessions, recording, record, path):
    other = Sessions(SQLiteStore(path) if isinstance(sessions.store, SQLiteStore) else sessions.store)

    def elsewhere(work):
        return asyncio.to_thread(asyncio.run, work)

    async with recording(sessions, "id") as recorder:
        recorder.event(ToolCallEvent(call_id="1", name="Bash", vendor_name="Bash", input={}))
        await recorder.flush()
        for attempt in (lambda: record(other, resume="id"), lambda: other.delete("id")):
            with pytest.raises(ConfigError, match="in use"):
                await attempt()
            with pytest.raises(ConfigError, match="in use"):
                await elsewhere(attempt())
        assert (await other.messages("id"))[-1].role == "tool_call"
        assert (await other.messages((await other.branch("id")).id))[-1].role == "tool_result"
    await elsewhere(record(other, resume="id", prompt="Free."))
    assert (await sessions.messages("id"))[-1].text == "Free."


async def test_one_of_many_threads_gets_a_chosen_id(sessions, record):
    attempts = [asyncio.to_thread(asyncio.run, record(sessions, "id", prompt=str(n))) for n in range(6)]
    outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    assert sum("exists already" in str(outcome) for outcome in outcomes) == 5
    assert [message.text for message in await sessions.messages("id")] == [str(outcomes.index(None))]


async def test_another_process_holds_it_until_it_is_killed(on_disk, record, python, path):
    await record(on_disk, "id")
    holder = await python(HOLDER, path)
    assert await holder.stdout.readline() == b"held\n"
    with pytest.raises(ConfigError, match="in use"):
        await record(on_disk, resume="id")
    await record(on_disk, "another")
    assert await on_disk.prune(0) == ["another"]
    holder.kill()
    await holder.wait()
    await record(on_disk, resume="id")
    roles = [message.role for message in await on_disk.messages("id")]
    assert roles == ["user", "tool_call", "tool_result", "user"]


async def test_letting_go_of_one_session_keeps_the_others_held(on_disk, recording, record, python, path):
    async with recording(on_disk, "id"):
        await record(on_disk, "another")
        await on_disk.aclose()
        holder = await python(f"import sys; sys.stderr = sys.stdout\n{HOLDER}", path)
        assert b"is in use" in (await holder.communicate(b""))[0]
