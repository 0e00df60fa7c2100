import asyncio
import base64
import gc
import gzip
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from code_agent._mcp import bridge as bridging
from code_agent._mcp.bridge import Bridge
from code_agent._mcp.results import MAX_IMAGES, MAX_TEXT
from code_agent.errors import TaskError
from code_agent.options.mcp import Server
from code_agent.testing.mcp_server import AWKWARD_NAMES, PNG

ODD = str(Path(__file__).parents[1] / "mcp_servers/odd.py")
SHIPPED = {"id": "test", "command": sys.executable, "args": ["-m", "code_agent.testing.mcp_server"]}
ASK = "everything.trigger-elicitation-request"


def odd(*quirks, **fields):
    return {"id": "odd", "command": sys.executable, "args": ["-I", "-S", ODD, *quirks], **fields}


def shell(script, **fields):
    return {"id": "sh", "command": "sh", "args": ["-c", script], **fields}


class Tools(dict):
    async def __call__(self, name, /, **arguments):
        return await self[name].run(arguments, None)

    async def where(self):
        return json.loads((await self("odd.where")).text)


@pytest.fixture
async def bridge():
    yield (bridge := Bridge())
    await bridge.aclose()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "workspace").mkdir()
    return tmp_path.resolve() / "workspace"


@pytest.fixture
def task(bridge, folder):
    @asynccontextmanager
    async def open(*servers, allow=(), keep=False, workspace=folder, ask=None, warn=pytest.fail):
        async with bridge.tools(
            [Server(**each) for each in servers],
            allow,
            keep=[each["id"] for each in servers if keep],
            workspace=workspace,
            on_elicitation=ask,
            warn=warn,
        ) as tools:
            yield Tools({tool.name: tool for tool in tools})

    return open


async def failure(opening):
    with pytest.raises(TaskError) as caught:
        async with opening:
            pass
    assert caught.value.code == "mcp"
    return caught.value.message


def running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.01)


@contextmanager
def answering(status, **headers):
    """A loopback server that gives every request one answer. Its URL, and the headers that it received."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            received.append(self.headers)
            self.send_response(status)
            for name, value in {"Content-Length": "0", **headers}.items():
                self.send_header(name, value)
            self.end_headers()

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/mcp", received
        finally:
            server.shutdown()


async def test_an_endless_answer_over_http_is_cut_off(task):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n")
            with suppress(ConnectionError):
                for _ in range(200):
                    self.wfile.write(b" " * 2**20)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            opening = task({"id": "web", "url": f"http://127.0.0.1:{server.server_port}/mcp"})
            assert "more than 32 MB" in await failure(opening)
        finally:
            server.shutdown()


async def test_every_kind_of_result_on_every_transport(task, everything):
    async with task(everything) as tools:
        assert tools["everything.echo"].read_only and not tools[ASK].read_only
        assert (await tools("everything.echo", message="é\n☃")).text == "Echo: é\n☃"
        assert len((await tools("everything.echo", message="x" * 60_000)).text) < MAX_TEXT + 100
        assert (await tools("everything.get-tiny-image")).images[0].media_type == "image/png"
        weather = await tools("everything.get-structured-content", location="Chicago")
        assert weather.metadata["structured"] == json.loads(weather.text)
        assert (await tools("everything.get-sum", a="one")).is_error
        assert "[Resource demo://" in (await tools("everything.get-resource-reference")).text
        assert "[Resource link demo://" in (await tools("everything.get-resource-links")).text
        assert (await tools("everything.echo", message="\ud800")).is_error
        listed = [json.loads(line) for line in (await tools("ListMcpResources")).text.splitlines()]
        assert any("uri_template" in each for each in listed)
        assert (await tools("ReadMcpResource", server="everything", uri=listed[0]["uri"])).text.startswith(
            "#"
        )
        assert (await tools("ReadMcpResource", server="everything", uri="demo://none")).is_error
        assert "everything" in (await tools("ReadMcpResource", server="other", uri="x")).text


async def test_a_question_reaches_the_task_whose_call_caused_it(task, everything):
    async def ask_as(name):
        async def answer(request):
            assert request.server == "everything" and "name" in request.schema["properties"]
            await asyncio.sleep(0.1)
            return {"name": name}

        async with task(everything, keep=True, ask=name and answer) as tools:
            return [each.text for each in await asyncio.gather(tools(ASK), tools(ASK))]

    ada, nobody, bob = await asyncio.gather(ask_as("Ada"), ask_as(None), ask_as("Bob"))
    assert all("Name: Ada" in text for text in ada) and all("Name: Bob" in text for text in bob)
    assert all("declined" in text for text in nobody)


async def test_the_clock_stops_while_a_person_answers(task, everything):
    def slowly(request):
        time.sleep(0.8)
        return {"name": "Ada"}

    async with task({**everything, "timeout": 0.6}, ask=slowly) as tools:
        assert "Name: Ada" in (await tools(ASK)).text
        late = await tools("everything.trigger-long-running-operation", duration=5, steps=1)
        assert late.is_error and "no result in 0.6 s" in late.text
        assert (await tools("everything.echo", message="on")).text == "Echo: on"


async def test_what_is_no_answer_declines_and_a_page_can_be_accepted(task, everything_http):
    for callback in (lambda _: None, lambda _: False, lambda _: 1 / 0, lambda _: "yes", lambda _: {"a": {}}):
        async with task(everything_http, keep=True, ask=callback) as tools:
            assert "declined" in (await tools(ASK)).text
    asked = []
    async with task(everything_http, keep=True, ask=lambda request: asked.append(request) or {}) as tools:
        result = await tools("everything.trigger-url-elicitation", url="http://127.0.0.1/page")
    assert (asked[0].url, asked[0].schema) == ("http://127.0.0.1/page", None) and "accept" in result.text


async def test_cancelling_a_call_withdraws_its_question(task, everything):
    asked, withdrawn = asyncio.Event(), asyncio.Event()

    async def never(request):
        asked.set()
        try:
            await asyncio.Future()
        finally:
            withdrawn.set()

    async with task(everything, keep=True, ask=never) as tools:
        call = asyncio.create_task(tools(ASK))
        await asked.wait()
        call.cancel()
        await until(withdrawn.is_set)
        assert (await tools("everything.echo", message="on")).text == "Echo: on"


async def test_the_filesystem_server_works_in_the_workspace(task, filesystem_server, folder):
    async with task(filesystem_server) as tools:
        assert "ListMcpResources" not in tools and tools["files.read_text_file"].read_only
        await tools("files.write_file", path=str(folder / "a.txt"), content="one")
        assert (await tools("files.write_file", path=str(folder.parent / "b.txt"), content="")).is_error
    assert (folder / "a.txt").read_text() == "one"


async def test_the_shipped_server(task, folder):
    log = folder / "log"
    async with task(SHIPPED, ask=lambda request: {"answer": request.message}) as tools:
        await tools("test.append", path=str(log), text="one")
        assert (await tools("test.peek", path=str(log))).text == "one\n"
        assert tools["test.peek"].read_only and not tools["test.append"].read_only
        assert (await tools("test.image")).images[0].data == PNG
        assert (await tools("test.structured", a=1, b=2)).metadata == {"structured": {"total": 3}}
        assert (await tools("test.error")).is_error
        assert (await tools("test.elicit", message="Hm?")).text == "accept: Hm?"
        assert "Hello" in (await tools("ReadMcpResource", server="test", uri="test://greeting")).text
        assert tuple([(await tools(f"test.{name}")).text for name in AWKWARD_NAMES]) == AWKWARD_NAMES

        call = asyncio.create_task(tools("test.slow", seconds=60, path=str(log)))
        await until(lambda: "started" in log.read_text())
        call.cancel()
        await until(lambda: "cancelled" in log.read_text())

        before = (await tools("test.pid")).text
        crash = await tools("test.crash", path=str(log))
        assert crash.is_error and "code 3" in crash.text and "crashing on purpose" in crash.text
        assert int((await tools("test.pid")).text) != int(before)
        assert log.read_text().count("crashed") == 1


@pytest.mark.parametrize(("padding", "cause"), [(0, "Unpacked"), (33 * 2**20, "more than 32 MB")])
async def test_a_compressed_answer_counts_at_its_full_size(task, padding, cause):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            answer = {"jsonrpc": "2.0", "id": request["id"], "error": {"code": 1, "message": "Unpacked"}}
            head = b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\nContent-Encoding: gzip\r\n\r\n"
            with suppress(ConnectionError):
                self.wfile.write(head + gzip.compress(json.dumps(answer).encode() + b" " * padding, 1))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            opening = task({"id": "web", "url": f"http://127.0.0.1:{server.server_port}/mcp"})
            assert cause in await failure(opening)
        finally:
            server.shutdown()


async def test_results_are_bounded_and_say_what_is_left_out(task):
    picture = {"type": "image", "mimeType": "image/png", "data": base64.b64encode(PNG).decode()}
    async with task(odd()) as tools:
        many = await tools("odd.raw", content=[picture] * (MAX_IMAGES + 2))
        assert len(many.images) == MAX_IMAGES and "2 more images" in many.text
        bad = await tools("odd.raw", content=[{**picture, "data": "AAAA"}, {**picture, "data": "A"}])
        assert not bad.images and bad.text.count("Left out") == 2
        assert (await tools("odd.raw", content=[], structuredContent={"a": 1})).text == '{"a": 1}'
        assert (await tools("odd.raw", content=[])).text == "(no output)"
        assert (await tools("odd.raw", content="not a list")).is_error
        assert "1,950,000 more characters" in (await tools("odd.huge", size=2_000_000)).text
        assert "more than 32 MB" in (await tools("odd.huge", size=33 * 2**20)).text
        assert (await tools("odd.echo", text="on")).text == "on"


@pytest.mark.parametrize("quirks", [("blank",), ("modern", "blank")])
async def test_pages_are_joined_and_a_changed_list_shows_in_the_next_task(task, quirks):
    async with task(odd(*quirks), keep=True) as tools:
        assert len(tools) == 8
        await tools("odd.grow")
    async with task(odd(*quirks), keep=True) as tools:
        assert "odd.grown" in tools


async def test_a_text_that_is_cut_within_a_character_arrives(task):
    async with task(odd(timeout=5)) as tools:
        assert (await tools("odd.echo", text="half")).text == "cut ?"


async def test_a_listing_that_fails_spares_another_tasks_call(task, bridge, everything_http, monkeypatch):
    async def refused():
        raise ConnectionError("too many requests")

    async with task(everything_http, keep=True) as first:
        slow = asyncio.create_task(first("everything.trigger-long-running-operation", duration=0.5, steps=1))
        old = bridge._kept[asyncio.get_running_loop()][0]._connection
        await until(lambda: old.calls._open)
        monkeypatch.setattr(old, "relist", refused)
        async with task(everything_http, keep=True) as second:
            assert not (await second("everything.echo", message="on")).is_error
        assert not (await slow).is_error
        await until(old.owner.done)


async def test_a_schema_with_no_type_does_not_cost_the_server(task):
    async with task(odd("shapeless")) as tools:
        assert tools["odd.echo"].schema == {"type": "object", "properties": {}}


async def test_allow_lists_intersect(task, everything_http):
    async def offered(*allow):
        async with task(odd(), everything_http, allow=allow, keep=True) as tools:
            return set(tools)

    assert await offered(["odd.*", "*.echo"], ["*.echo", "odd.raw"]) == {
        "odd.echo",
        "odd.raw",
        "everything.echo",
    }
    assert await offered([]) == set()
    assert await offered(["ReadMcpResource"]) == {"ReadMcpResource"}
    assert {"ListMcpResources", "ReadMcpResource"} < await offered(["everything.*"])
    message = await failure(task(odd(), allow=[["odd.*"], ["echo"]], keep=True))
    assert 'did you mean "odd.echo"' in message and "odd.echo, odd.grow, odd.where" in message
    assert "No server offers any" in await failure(task(allow=[["a.b"]]))


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        (shell("echo no $TOKEN >&2; exit 2", env={"TOKEN": "s3cret"}), ["code 2", "no [hidden]"]),
        (shell("sleep 60 & echo gone >&2; exit 4"), ["code 4", "gone"]),
        (shell("yes | head -c 1000000 >&2; echo last >&2"), ["y\nlast"]),
        (shell("echo stuck >&2; sleep 60", startup_timeout=0.3), ["not ready in 0.3 s", "stuck"]),
        ({"id": "sh", "command": "no-such program"}, ["cannot run", "go in args"]),
        (shell("true", cwd="/no/such/folder"), ["is not a folder"]),
        (odd("endless", id="sh"), ["no last page"]),
    ],
)
async def test_a_server_that_cannot_start_is_named_without_waiting_for_others(task, server, expected):
    async with asyncio.timeout(10):
        message = await failure(task(shell("sleep 60", id="slow"), server))
    assert all(part in message for part in ['"sh" did not start', *expected]) and len(message) < 2200


async def test_an_optional_server_only_warns(task):
    warnings, dead = [], shell("exit 1", optional=True)
    async with task(dead, odd(), allow=[["sh.tool", "s*", "odd.echo"]], warn=warnings.append) as tools:
        assert list(tools) == ["odd.echo"]
    assert [each.code for each in warnings] == ["mcp"] and '"sh"' in warnings[0].message
    assert "matches no tool" in await failure(task(dead, odd(), allow=[["odd.no"]], warn=warnings.append))


async def test_servers_start_together(task, folder):
    def waiting(name, other):
        start = " ".join([sys.executable, ODD])
        return shell(f"touch {name}; until [ -e {other} ]; do sleep 0.01; done; {start}", id=name, cwd=folder)

    async with asyncio.timeout(10), task(waiting("a", "b"), waiting("b", "a")) as tools:
        assert {"a.echo", "b.echo"} < set(tools)


@pytest.mark.parametrize("transport", ["http", "sse"])
async def test_headers_reach_their_own_origin_only(task, transport, caplog):
    caplog.set_level(logging.DEBUG)
    server = {"id": "web", "transport": transport, "headers": {"X-Key": "s3cret"}}
    with answering(401) as (other, elsewhere), answering(307, Location=other) as (url, received):
        moved = await failure(task({**server, "url": url}))
        assert received[0]["X-Key"] == "s3cret" and not elsewhere
        refused = await failure(task({**server, "url": f"{other}?key=in-query"}))
    assert "redirect to another origin" in moved and "HTTP 401. Check its headers" in refused
    assert "s3cret" not in moved + refused + caplog.text and "in-query" not in refused
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert f"running at {url}" in await failure(task({**server, "url": url}))


@pytest.mark.parametrize("transport", ["http", "sse"])
async def test_a_restarted_server_is_reconnected(task, serve_everything, transport):
    with serve_everything(transport) as server:
        port = urlsplit(server["url"]).port
        async with task(server, keep=True):
            pass
    with serve_everything(transport, port):
        await asyncio.sleep(0.05)
        tools = await (opened := task(server, keep=True)).__aenter__()
        assert (await tools("everything.echo", message="1")).text == "Echo: 1"
    with serve_everything(transport, port):
        await asyncio.sleep(0.05)
        assert (await tools("everything.echo", message="2")).text == "Echo: 2"
        call = asyncio.create_task(tools("everything.trigger-long-running-operation", duration=60))
        await asyncio.sleep(0.2)
    assert "may have run" in (await call).text
    await opened.__aexit__(None, None, None)


async def test_a_server_gets_a_small_environment_and_its_own(task, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-model-key")
    monkeypatch.setenv("UNRELATED", "1")
    async with task(odd(env={"TOKEN": "s3cret"})) as tools:
        env = (await tools.where())["env"]
        assert "bad token [hidden]" in (await tools("odd.refuse")).text
    assert env["TOKEN"] == "s3cret" and "PATH" in env and not env.keys() & {"OPENAI_API_KEY", "UNRELATED"}


async def test_a_kept_server_is_shared_unless_it_names_the_workspace(task, bridge, folder):
    async def where(server, workspace):
        async with task(server, keep=True, workspace=workspace) as tools:
            return await tools.where()

    one, two = await asyncio.gather(where(odd(), folder), where(odd(), folder.parent))
    assert one == two == await where(odd(), folder) and one["cwd"] == os.getcwd()
    placed = [await where(odd(cwd="${workspaceFolder}"), each) for each in (folder, folder.parent)]
    assert [each["cwd"] for each in placed] == [str(folder), str(folder.parent)]
    os.kill(one["pid"], signal.SIGKILL)
    await until(lambda: not psutil.pid_exists(one["pid"]))
    await asyncio.sleep(0.05)
    again = await where(odd(), folder)
    await bridge.aclose()
    assert not any(psutil.pid_exists(each["pid"]) for each in (again, *placed))
    assert running((await where(odd(), folder))["pid"])


async def test_what_is_kept_is_bounded(task, monkeypatch):
    async def pid(name):
        async with task(odd(name), keep=True) as tools:
            return (await tools.where())["pid"]

    monkeypatch.setattr(bridging, "MAX_IDLE", 2)
    assert [running(each) for each in [await pid(name) for name in "abac"]] == [True, False, True, True]
    monkeypatch.setattr(bridging, "IDLE_SECONDS", 0.05)
    idle = await pid("a")
    await until(lambda: not running(idle))
    assert running(await pid("a"))


async def test_a_dropped_bridge_ends_its_servers(folder):
    options = {"keep": ["odd"], "workspace": folder, "on_elicitation": None, "warn": print}
    async with Bridge().tools([Server(**odd())], [], **options) as tools:
        pid = (await Tools({tool.name: tool for tool in tools}).where())["pid"]
    gc.collect()
    await until(lambda: not psutil.pid_exists(pid))


async def test_a_cancelled_task_reaps_a_stubborn_server_and_its_detached_child(task):
    pids, held = [], []

    async def work():
        async with task(odd("stubborn")) as tools:
            held.append(tools)
            pids.extend([(await tools.where())["pid"], (await tools("odd.detach")).text])
            await tools("odd.deafen")

    worker = asyncio.create_task(work())
    await until(lambda: pids)
    started = time.monotonic()
    while not worker.done():  # again and again, which must not cut the cleaning up short
        worker.cancel()
        await asyncio.sleep(0.02)
    assert worker.cancelled() and time.monotonic() - started < 2
    assert not psutil.pid_exists(pids[0])
    await until(lambda: not running(pids[1]))
    assert "has ended" in (await held[0]("odd.echo")).text


async def test_a_cancellation_at_any_moment_leaves_nothing(task, everything):
    async def work():
        async with task(everything, shell("sleep 60; true", optional=True)):
            pass

    async with task(odd()):
        before, tasks = set(psutil.Process().children(recursive=True)), asyncio.all_tasks()
        for step in range(14):
            worker = asyncio.create_task(work())
            await asyncio.sleep(step**2 / 3000)
            worker.cancel()
            await asyncio.wait([worker], timeout=5)
            assert worker.cancelled()
        assert set(psutil.Process().children(recursive=True)) == before
        await until(lambda: asyncio.all_tasks() == tasks)


@pytest.mark.parametrize("transport", ["http", "sse"])
async def test_a_frozen_server_does_not_hold_up_the_end(task, serve_everything, transport):
    before = set(psutil.Process().children())
    with serve_everything(transport) as server:
        (process,) = set(psutil.Process().children()) - before
        async with task({**server, "timeout": 0.2}) as tools:
            process.suspend()
            started = time.monotonic()
            assert "timed out" in (await tools("everything.echo", message="")).text
        assert time.monotonic() - started < 2


@pytest.mark.parametrize("ending", ["return", "thread", "os.kill(os.getpid(), 9)"])
async def test_without_aclose_nothing_is_left_or_printed(everything_http, everything_sse, ending):
    program = f"""
import asyncio, os
from code_agent._system.loops import block_on
from code_agent._mcp.bridge import Bridge
from code_agent.options.mcp import Server
bridge, thread = Bridge(), None
servers = [Server(**each) for each in {[odd("stubborn"), everything_http, {**everything_sse, "id": "s"}]}]
async def main():
    options = dict(keep=["odd", "everything", "s"], workspace=".", on_elicitation=None, warn=print)
    async with bridge.tools(servers, [["odd.where", "odd.detach"]], **options) as tools:
        for tool in tools:
            print((await tool.run({{}}, None)).text, flush=True)
    {ending}
{"block_on" if ending == "thread" else "asyncio.run"}(main())
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True)
    assert done.stderr == ""
    where, child = done.stdout.splitlines()
    await until(lambda: not running(json.loads(where)["pid"]) and not running(child))
