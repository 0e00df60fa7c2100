"""The scripted model as a plain HTTP client sees it."""

import gzip
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection, IncompleteRead, RemoteDisconnected

import pytest

from code_agent.testing import ScriptedModel, Usage, call, drop, fail, say, shell, stall

ROUTES = ["/messages", "/responses", "/chat/completions"]


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


def conversation(*texts, **more):
    turns = [
        {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts or ["hi"])
    ]
    return {"model": "m", "messages": turns, "input": turns, **more}


@contextmanager
def send(url, route, body, headers=None, method="POST"):
    with closing(HTTPConnection(url.removeprefix("http://"), timeout=10)) as connection:
        connection.request(method, route, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        with connection.getresponse() as response:
            yield response


def post(url, route, body, headers=None):
    with send(url, route, body, headers) as response:
        return response.status, json.load(response)


def ask(url, *texts):
    status, body = post(url, "/v1/messages", conversation(*texts))
    return body["content"][0]["text"] if status == 200 else body["error"]["message"]


def test_replies_come_in_order_and_then_an_error(model):
    assert "No script matches" in ask(model.url)
    model.script(say("one"))
    model.script(say("two"))
    assert [ask(model.url), ask(model.url)] == ["one", "two"]
    assert "exhausted" in ask(model.url)
    assert [request.usage == Usage() for request in model.ledger] == [True, False, False, True]


def test_the_script_mentioned_last_wins(model):
    for when in ("task 1", "task 10", None):
        model.script(say(str(when)), when=when, repeat=True)
    assert ask(model.url, "task 10") == "task 10"
    assert ask(model.url, "task 10", "ok", "task 1") == "task 1"
    assert ask(model.url, "other", "task 1", "again") == "None"


def test_a_spent_script_takes_no_reply_from_another(model):
    model.script(say("mine"), when="child")
    model.script(say("the parent's"))
    ask(model.url, "child")
    assert "'child' is exhausted" in ask(model.url, "child")


def test_concurrent_conversations_keep_their_own_scripts(model):
    names = [f"<{n}>" for n in range(100)]
    for name in names:
        model.script([stall(0.05), say(name)], when=name)
    with ThreadPoolExecutor(50) as pool:
        assert list(pool.map(lambda name: ask(model.url, name), names)) == names
    for figure in ("input_tokens", "cached_input_tokens", "cache_write_tokens", "output_tokens"):
        figures = {getattr(request.usage, figure) for request in model.ledger}
        assert (len(figures), sum(figures)) == (100, getattr(model.usage, figure))


def test_repeat_follows_the_conversation_and_wraps(model):
    model.script(say("a"), say("b"), repeat=True)
    assert [ask(model.url, *["x"] * turns) for turns in (3, 1, 1, 5)] == ["b", "a", "a", "a"]


@pytest.mark.parametrize("route", ROUTES)
def test_text_comes_in_as_many_deltas_as_asked(model, route):
    model.script(say("Ω" * 20_000, chunks=20_000))
    with send(model.url, route, conversation(stream=True)) as response:
        assert sum(line.count(b"\\u03a9") == 1 for line in response.read().splitlines()) == 20_000


@pytest.mark.parametrize("route", ROUTES)
def test_a_drop_cuts_the_stream_after_the_text(model, route):
    model.script([say("before", chunks=1), drop(), say("unseen")], drop())
    with send(model.url, route, conversation(stream=True)) as response, pytest.raises(IncompleteRead) as cut:
        response.read()
    assert b"before" in cut.value.partial
    assert b"unseen" not in cut.value.partial
    # Anthropic reports input, and one token of output, as a message starts.
    assert model.usage.output_tokens == (route == "/messages")
    with pytest.raises(RemoteDisconnected):
        post(model.url, route, conversation(stream=True))


def test_a_stall_ends_when_the_client_leaves_or_the_model_closes():
    before = set(threading.enumerate())
    with ScriptedModel() as model:
        model.script([say("x"), stall()], repeat=True)
        with send(model.url, "/responses", conversation(stream=True)) as response:
            response.readline()
        deadline = time.monotonic() + 10
        while len(set(threading.enumerate()) - before) > 1:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        with send(model.url, "/responses", conversation(stream=True)) as response:
            model.close()
            with pytest.raises(IncompleteRead):
                response.read()
    assert set(threading.enumerate()) <= before
    assert model.usage == Usage()


def test_a_delay_spaces_the_deltas(model):
    model.script(say("abc", chunks=3, delay=0.05))
    started = time.monotonic()
    assert ask(model.url) == "abc"
    assert time.monotonic() - started >= 0.1


@pytest.mark.parametrize(("route", "kind"), [("/messages", "rate_limit_error"), ("/responses", "requests")])
def test_a_failure_has_its_providers_shape(model, route, kind):
    model.script(fail(429, "Slow down", retry_after=2))
    with send(model.url, route, conversation(stream=True)) as response:
        error = json.load(response)["error"]
    assert (response.status, response.headers["retry-after"]) == (429, "2")
    assert (error["type"], error["message"]) == (kind, "Slow down")


@pytest.mark.parametrize(
    ("offered", "step", "name", "arguments"),
    [
        (
            "mcp__x__Bash",
            shell("ls", escalate=True, timeout=1.5),
            "mcp__x__Bash",
            {"command": "ls", "dangerouslyDisableSandbox": True, "timeout": 1500},
        ),
        (
            "exec_command",
            shell("ls", escalate=True, timeout=2),
            "exec_command",
            {"cmd": "ls", "sandbox_permissions": "require_escalated", "timeout_ms": 2000},
        ),
        (
            "mcp__x__git__log",
            call("git.log", {"a-b": 1}, name="n"),
            "mcp__x__git__log",
            {"a-b": 1, "name": "n"},
        ),
        ("NotBash", shell("ls"), "Bash", {"command": "ls"}),
    ],
)
def test_a_step_uses_the_offered_tool(model, offered, step, name, arguments):
    model.script(step)
    _, body = post(model.url, "/responses", conversation(tools=[{"type": "function", "name": offered}]))
    [item] = body["output"]
    assert item["name"] == name
    assert json.loads(item["arguments"]).items() >= arguments.items()


@pytest.mark.parametrize(
    ("route", "image"),
    [
        ("/messages", {"type": "image", "source": {"media_type": "image/png", "data": "AA"}}),
        ("/responses", {"type": "input_image", "image_url": "data:image/png;base64,AA"}),
        ("/chat/completions", {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}),
    ],
)
def test_the_ledger_reads_a_compressed_request_sent_in_chunks(model, route, image):
    turns = [
        {"role": "system", "content": "Rules"},
        {"role": "user", "content": [{"text": "Look\nhere"}, image]},
    ]
    data = gzip.compress(json.dumps({"model": "m", "messages": turns, "input": turns}).encode())
    post(
        model.url,
        route,
        iter([data[:9], data[9:]]),
        {"Content-Encoding": "gzip", "Authorization": "Bearer k"},
    )
    [seen] = model.ledger
    assert (seen.model, seen.api_key, seen.system, seen.user_text) == ("m", "k", "Rules", "Look\nhere")
    assert seen.images == ["data:image/png;base64,AA"]
    assert "Rules" in seen.text and "Look\nhere" in seen.text


def test_other_requests_use_no_reply(model):
    model.script(say("kept"))
    assert post(model.url, "/v1/messages/count_tokens", conversation())[1]["input_tokens"] > 0
    assert post(model.url, "/v1/embeddings", {})[0] == 404
    for body, encoding in [(b"{", "identity"), (b"[]", "identity"), (b"{}", "gzip"), (b"{}", "zstd")]:
        assert post(model.url, "/v1/messages", body, {"Content-Encoding": encoding})[0] == 400
    with send(model.url, "/v1/responses", None, {"Upgrade": "websocket"}, "GET") as response:
        assert response.status == 426
    assert model.ledger == []
    assert ask(model.url) == "kept"


def test_mistakes_in_a_script_are_named(model):
    with pytest.raises(TypeError, match="got 'Done'"):
        model.script("Done")
    with pytest.raises(ValueError, match="chunks"):
        say("x", chunks=0)
    with pytest.raises(RuntimeError, match="has not started"):
        _ = ScriptedModel().url


def test_the_model_serves_from_a_process_of_its_own(tmp_path):
    scripts = [
        {"replies": [{"say": "plain"}, {"fail": [400, "refused"]}]},
        {"when": "b", "repeat": True, "replies": [[{"say": {"text": "B", "chunks": 1}}, {"shell": "ls"}]]},
    ]
    (path := tmp_path / "script.json").write_text(json.dumps(scripts))
    argv = [sys.executable, "-m", "code_agent.testing", path]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert [ask(url, text) for text in "abba"] == ["plain", "B", "B", "refused"]
        finally:
            process.terminate()
    assert process.returncode == 0

    path.write_text('[{"sing": "la"}]')
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 2
    assert "sing" in done.stderr and "Traceback" not in done.stderr


def test_importing_loads_only_the_standard_library():
    code = "import sys; old = set(sys.modules); import code_agent.testing; print(*set(sys.modules) - old)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"code_agent"}
