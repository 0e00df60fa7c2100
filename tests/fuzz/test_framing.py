"""The three readers of one JSON message a line. No noise between messages may cost a message."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from code_agent._mcp.stdio import Stdio
from code_agent_claude.process import Process
from code_agent_codex.rpc import Rpc

from .damage import CUTS, DEEP, SWAPS, assert_linear, cut, fuzz, swapped, texts


async def codex(process, take):
    rpc = Rpc()
    rpc.inboxes["t"] = take
    await rpc.read(process.stdout)


async def claude(process, take):
    async def receive(frame):
        take(frame)

    failures = []
    reader = Process(
        None,
        {},
        SimpleNamespace(credentials=SimpleNamespace(source="api_key")),
        receive,
        None,
        failures.append,
        None,
    )
    reader._process, reader._listener = process, asyncio.create_task(asyncio.sleep(0))
    async for frame in reader.read_messages():
        take(frame)
    assert ["ended with exit code 0" in str(each) for each in failures] == [True], failures


async def mcp(process, take):
    async def send(arrival):
        take(arrival.message.model_dump())

    endings = []
    errors = asyncio.create_task(asyncio.sleep(0))
    await Stdio(None, endings.append)._read(process, SimpleNamespace(send=send), errors)
    assert endings == ["it exited with code 0"]


READERS = [codex, claude, mcp]


def message(text):
    """One that all three protocols pass on."""
    return {"jsonrpc": "2.0", "type": "x", "method": "x", "params": {"threadId": "t", "text": text}}


def line(value):
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


async def read(reader, chunks):
    stdout, taken = asyncio.StreamReader(limit=2**25), []
    process = SimpleNamespace(stdout=stdout, returncode=0, wait=lambda: asyncio.sleep(0))
    reading = asyncio.create_task(reader(process, taken.append))
    for chunk in chunks:
        stdout.feed_data(chunk)
        await asyncio.sleep(0)
        await asyncio.sleep(0)
    stdout.feed_eof()
    await reading
    params = (each.get("params") for each in taken)
    return [each["text"] for each in params if isinstance(each, dict) and "threadId" in each]


OTHERS = [
    {"jsonrpc": "2.0", "id": 1, "result": {}},
    {"type": "x", "id": 1, "method": "x", "params": {"a": 1}},
]
NOISE = st.lists(
    st.sampled_from([b"{", b"[]", b"1", b'"', b"null", b"\xff", b"\r", b"\0", b"log"]), max_size=3
).map(b"".join) | st.builds(swapped, st.sampled_from(OTHERS), SWAPS).map(line)
TEXTS = texts(*'a\n\r"\\é😀\u2028\x85\0', most=5)


@pytest.mark.parametrize("reader", READERS)
@fuzz(50)
@given(st.lists(st.tuples(NOISE, TEXTS), max_size=3), st.sampled_from([b"\n", b"\r\n"]), CUTS)
@example([(DEEP.encode(), "a")], b"\n", [])
def test_every_message_arrives_whatever_the_cuts_and_the_noise(reader, pairs, end, cuts):
    output = b"".join(noise + end + line(message(text)) + end for noise, text in pairs)
    assert asyncio.run(read(reader, cut(output, cuts))) == [text for _, text in pairs]


@pytest.mark.parametrize("reader", READERS)
def test_time_grows_with_a_message(reader):
    def work(n):
        output = line(message("x" * n)) + b"\n"
        assert asyncio.run(read(reader, cut(output, range(0, n, 4096)))) == ["x" * n]

    assert_linear(work, 2**22)
