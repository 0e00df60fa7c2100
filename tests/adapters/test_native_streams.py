"""The native loop against servers that bend the wire format, which the scripted model never does."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from code_agent import NativeAgent, create_agent
from code_agent.events import event_json
from code_agent_native import failures

A = '{"file_path": "a.txt", "content": "{a}"}'
B = '{"file_path": "b.txt", "content": "b"}'
DONE = "[DONE]"


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def fragment(arguments=None, name=None, **fields):
    return delta(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


def sse(*events):
    return "".join(f"data: {each if each == DONE else json.dumps(each)}\n\n" for each in events)


def calling(*events):
    return sse(*events, delta("tool_calls"), DONE)


LAST = sse(delta(content="done"), delta("stop"), DONE)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        reply = self.server.replies.pop(0)
        kind, text = reply if isinstance(reply, tuple) else ("text/event-stream", reply)
        self.send_response(kind if isinstance(kind, int) else 200)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def server(scripted_model, monkeypatch):
    monkeypatch.setattr(failures, "FIRST_PAUSE", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(server, tmp_path):
    async def run(*replies, model="local", **options):
        server.replies = list(replies)
        adapter = NativeAgent(model=model, base_url=f"http://127.0.0.1:{server.server_port}/v1")
        events = []
        async with create_agent(adapter) as agent:
            result = await agent.prompt("Go", repo_path=tmp_path, on_event=events.append, **options)
        return result, events

    return run


def files(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def of(kind, events):
    return [event for event in events if event.type == kind]


STRICT = [
    fragment("", "Write", index=0, id="1"),
    fragment(A[:34], index=0),
    fragment(A[34:], index=0),
    fragment(B, "Write", index=1, id="2"),
]
WHOLE = [{"id": str(n), "function": {"name": "Write", "arguments": text}} for n, text in enumerate((A, B))]
WRITTEN = [json.dumps({"name": "Write", "arguments": json.loads(text)}) for text in (A, B)]


def saying(text, finish="stop"):
    return sse(*(delta(content=text[n : n + 3]) for n in range(0, len(text), 3)), delta(finish), DONE)


BENDS = {
    "strict": calling(*STRICT),
    "no index": calling(fragment(A[:9], "Write", id="1"), fragment(A[9:]), fragment(B, "Write", id="2")),
    "no id": calling(fragment(A, "Write", index=0), fragment(B, "Write", index=1)),
    "neither": calling(fragment(A, "Write"), fragment("", "Write", id=""), fragment(B, "Write")),
    "one index": calling(fragment(A, "Write", index=0, id="1"), fragment(B, "Write", index=0, id="2")),
    "one id": calling(fragment(A, "Write", index=0, id="1"), fragment(B, "Write", index=1, id="1")),
    "one id, one index": calling(
        fragment(A, "Write", index=0, id="1"), fragment(B, "Write", index=0, id="1")
    ),
    "objects": calling(fragment(json.loads(A), "Write", index=0), fragment(json.loads(B), "Write", index=1)),
    "repeated names": calling(
        fragment(A[:35], "Write", index=0), fragment(A[35:], "Write", index=0), STRICT[-1]
    ),
    "a new id in each fragment": calling(
        fragment(A[:9], "Write", index=0, id="x"), fragment(A[9:], "Write", index=0, id="y"), STRICT[-1]
    ),
    "a new index in each fragment": calling(
        fragment(A[:9], "Write", index=7, id="1"), fragment(A[9:], index=8), STRICT[-1]
    ),
    "interleaved": calling(STRICT[0], STRICT[1], STRICT[3], STRICT[2]),
    "placeholder": calling(fragment("{}", "Write", index=0, id="1"), *STRICT[1:]),
    "sent again in full": calling(*STRICT, STRICT[-1]),
    "finishes with stop": sse(*STRICT, delta("stop"), DONE),
    "no done": sse(*STRICT, delta("tool_calls")).rstrip(),
    "no finish reason": sse(*STRICT, DONE),
    "comments, CRLF, no space": ": hello\r\n\r\n"
    + calling(*STRICT).replace("\n", "\r\n").replace("a: ", "a:"),
    "nulls": calling({"choices": None, "usage": None}, {"choices": [{"delta": None}]}, *STRICT),
    "the name comes last": calling(fragment(A, index=0, id="1"), fragment("", "Write", index=0), STRICT[-1]),
    "the name in pieces": calling(
        fragment(None, "Wr", index=0, id="1"), fragment("", "ite", index=0), *STRICT[1:]
    ),
    "marks in the name": calling(
        fragment(A, "Write<|channel|>commentary", index=0), fragment(B, "functions.Write", index=1)
    ),
    "empty ids after the first": calling(STRICT[0], fragment(A, index=0, id=""), STRICT[-1]),
    "all the arguments so far": calling(
        *(fragment(A[:n], "Write", index=0, id="1") for n in (5, 20, 99)), STRICT[-1]
    ),
    "again with other spacing": calling(
        *STRICT[:3], fragment(B.replace(", ", ","), "Write", index=1), fragment(B, index=1)
    ),
    "placeholder last": calling(*STRICT, fragment("{}", index=1)),
    "encoded twice": calling(fragment(json.dumps(A), "Write", index=0), STRICT[-1]),
    "run together": calling(fragment(A + B, "Write", index=0, id="1")),
    "run together, in two": calling(fragment(A, "Write", index=0, id="1"), fragment(B, index=0)),
    "run together, in pieces": calling(fragment(A, "Write", index=0), *(fragment(c, index=0) for c in B)),
    "an empty call": calling(*STRICT, fragment(index=2, id="3"), delta(tool_calls=[])),
    "the old form": calling(*(delta(function_call=call["function"]) for call in WHOLE)),
    "finishes with the last fragment": sse(*STRICT[:3], delta("tool_calls", tool_calls=[WHOLE[1]]), DONE),
    "finishes after each call": sse(*STRICT[:3], delta("tool_calls"), STRICT[3], delta("STOP"), DONE),
    "blank text and reasons": calling(delta("", content="\n\n"), *STRICT, delta("", content="")),
    "empty frames": "data:\n\nevent: ping\n\n" + calling(*STRICT),
    "bare lines": ("application/x-ndjson", calling(*STRICT).replace("data: ", "")),
    "in the text, tagged": saying("\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in WRITTEN)),
    "in the text, as a list": saying(f"[TOOL_CALLS][{', '.join(WRITTEN)}]"),
    "in the text, bare": saying("\n".join(WRITTEN).replace('"arguments"', '"parameters"')),
    "in the text, after thinking": saying(f"<think>Hm.</think>\n<tool_call>{''.join(WRITTEN)}"),
    "mislabelled": ("application/json", calling(*STRICT)),
    "not streamed": ("application/json", json.dumps({"choices": [{"message": {"tool_calls": WHOLE}}]})),
}


@pytest.mark.parametrize("bend", BENDS)
async def test_a_bent_stream_gives_the_same_calls(bend, run, server, tmp_path):
    result, _ = await run(BENDS[bend], LAST)
    assert (result.status, result.text) == ("completed", "done")
    assert files(tmp_path) == {"a.txt": "{a}", "b.txt": "b"}
    *_, reply, first, second = server.bodies[1]["messages"]
    assert [call["function"] for call in reply["tool_calls"]] == [call["function"] for call in WHOLE]
    assert [call["id"] for call in reply["tool_calls"]] == [first["tool_call_id"], second["tool_call_id"]]
    assert first["tool_call_id"] != second["tool_call_id"]


async def test_an_id_from_an_earlier_reply_is_still_a_new_call(run, tmp_path):
    await run(*(calling(fragment(text, "Write", index=0, id="call_0")) for text in (A, B)), LAST)
    assert files(tmp_path).keys() == {"a.txt", "b.txt"}


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("Write", A[:-5], "not a JSON object"),
        ("Write", "[1]", "not a JSON object"),
        ("Write", '{"content": NaN}', "not a JSON object"),
        ("functions.write", A, 'Unknown tool "functions.write"'),
        ("", A, 'Unknown tool ""'),
    ],
)
async def test_a_bad_call_goes_back_to_the_model_in_its_turn(
    name, arguments, told, run, server, tmp_path, capfd
):
    result, events = await run(calling(fragment(arguments, name, index=0, id="1"), STRICT[-1]), LAST)
    assert result.status == "completed"
    assert files(tmp_path) == {"b.txt": "b"}
    assert [(each.call_id, each.is_error) for each in of("tool_result", events)] == [
        ("1", True),
        ("2", False),
    ]
    *_, reply, first, second = server.bodies[1]["messages"]
    assert told in first["content"] and second["tool_call_id"] == "2"
    replayed = reply["tool_calls"][0]["function"]
    assert replayed["name"].isidentifier() and isinstance(json.loads(replayed["arguments"]), dict)
    assert capfd.readouterr() == ("", "")


async def test_empty_arguments_are_an_empty_object(run, server, tmp_path):
    (tmp_path / "here.txt").touch()
    await run(calling(fragment("", "LS", index=0, id="1")), LAST)
    *_, reply, answer = server.bodies[1]["messages"]
    assert "here.txt" in answer["content"]
    assert reply["tool_calls"][0]["function"]["arguments"] == "{}"


@pytest.mark.parametrize("arguments", ["", B[:20], B])
async def test_a_call_at_the_length_limit_never_runs(arguments, run, server, tmp_path):
    await run(sse(*STRICT[:3], fragment(arguments, "Write", index=1, id="2"), delta("length"), DONE), LAST)
    assert files(tmp_path) == {"a.txt": "{a}"}
    assert "cut off" in server.bodies[1]["messages"][-1]["content"]


@pytest.mark.parametrize(
    "ending", ["", 'data: {"choi', sse(DONE), sse({"error": {"message": "Engine died"}})]
)
async def test_a_dropped_call_runs_once_after_the_retry(ending, run, server, tmp_path):
    dropped = sse(delta(content="Well"), fragment(B, "Write", index=5, id="0"), *STRICT[:2]) + ending
    _, events = await run(dropped, calling(*STRICT[:3]), LAST)
    assert files(tmp_path) == {"a.txt": "{a}"}
    assert len(of("tool_call", events)) == 1
    assert server.bodies[0] == server.bodies[1]
    [retry] = [event for event in of("status", events) if event.phase == "retrying"]
    assert retry.message_id == of("token", events)[0].message_id != of("token", events)[1].message_id


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (sse(delta(content="Half"), delta("length"), DONE), "limit"),
        (sse(delta("content_filter"), DONE), "bad_request"),
        (sse({"error": {"message": "No such adapter", "code": 400}}), "bad_request"),
        (sse({"error": "exceeds the available context size"}), "context_overflow"),
        ('error: {"code": 400, "message": "exceeds the context size"}\n\n' + sse(DONE), "context_overflow"),
        (("text/html", "<html>"), "bad_request"),
    ],
)
async def test_an_unfinished_answer_is_a_failure(reply, code, run, server):
    result, _ = await run(reply)
    assert (result.status, result.error.code, len(server.bodies)) == ("failed", code, 1)


@pytest.mark.parametrize(
    ("model", "field", "replayed"),
    [
        ("deepseek-reasoner", "reasoning_content", True),
        ("qwen3", "reasoning_content", False),
        ("qwen3", "reasoning", True),
    ],
)
async def test_reasoning_is_reported_and_replayed(model, field, replayed, run, server):
    _, events = await run(calling(delta(**{field: "Hm"}), delta(**{field: "m."}), *STRICT), LAST, model=model)
    assert [event.content for event in of("reasoning", events)] == ["Hm", "m."]
    assert server.bodies[1]["messages"][2].get(field) == ("Hmm." if replayed else None)


async def test_a_thought_signature_is_replayed(run, server):
    extra = {"google": {"thought_signature": "c2ln"}}
    await run(
        calling(fragment(A, "Write", id="1", extra_content=extra)), LAST, model="openai-compat/gemini-3-pro"
    )
    assert server.bodies[1]["messages"][2]["tool_calls"][0]["extra_content"] == extra


@pytest.mark.parametrize(
    "text",
    [
        f"Write it like this: <tool_call>{WRITTEN[0]}</tool_call>",
        f"{WRITTEN[0]} is how it looks.",
        '{"name": "Ada", "arguments": {}}',
        '{"name": "Write", "age": 36}',
        "<b>Use the <think> tag.</b>",
        "<thin",
    ],
)
async def test_text_that_only_resembles_a_call_stays_text(text, run, tmp_path):
    result, events = await run(saying(text))
    assert (result.text, of("tool_call", events), files(tmp_path)) == (text, [], {})


async def test_a_call_in_the_text_that_is_cut_off_never_runs(run, tmp_path):
    await run(saying(f"<tool_call>{WRITTEN[0]}", "length"), LAST)
    assert files(tmp_path) == {}


async def test_think_tags_become_reasoning(run):
    result, events = await run(saying("\n<think>Is a </b < c?</think>\n\nYes, </think> it is."))
    assert "".join(event.content for event in of("reasoning", events)) == "Is a </b < c?"
    assert result.text == "Yes, </think> it is."


@pytest.mark.parametrize(
    "reply",
    [
        (400, json.dumps({"error": {"code": "tool_use_failed", "failed_generation": WRITTEN[0]}})),
        (500, json.dumps({"error": {"message": "error parsing tool call: raw='Write {'"}})),
        saying(f"<tool_call>{WRITTEN[0][:-4]}</tool_call>"),
    ],
)
async def test_a_call_that_the_server_cannot_read_goes_back_to_the_model(reply, run, server, tmp_path):
    result, _ = await run(reply, LAST)
    assert (result.status, files(tmp_path)) == ("completed", {})
    assert "not a JSON object" in server.bodies[1]["messages"][-1]["content"]


def counted(read, written, **fields):
    return {"prompt_tokens": read, "completion_tokens": written, **fields}


@pytest.mark.parametrize(
    "events",
    [
        [{"usage": counted(9, n)} for n in (1, 2, 4)],
        [{"usage": counted(9, 4)}, {"usage": counted(0, 0)}],
        [{"usage": counted(9, 1, total_tokens=13)}],
        [{"x_groq": {"usage": counted(9, 4)}}],
        [{"choices": [{"usage": counted(9, 4)}]}],
        [{"timings": {"prompt_n": 7, "cache_n": 2, "predicted_n": 4}}],
    ],
)
async def test_usage_is_counted_once_wherever_it_comes(events, run):
    result, _ = await run(sse(delta("stop", content="Hi"), *events, DONE))
    assert (result.usage.input_tokens, result.usage.output_tokens) == (9, 4)


async def test_a_reply_with_no_usage_has_no_cost(run):
    result, _ = await run(LAST, model="deepseek/deepseek-chat")
    assert (result.status, result.usage.cost_usd) == ("completed", None)


async def test_a_server_that_refuses_stream_options_is_asked_without(run, server):
    refusal = (422, json.dumps({"detail": [{"type": "extra_forbidden", "loc": ["body", "stream_options"]}]}))
    result, _ = await run(refusal, LAST)
    assert result.text == "done"
    assert ["stream_options" in body for body in server.bodies] == [True, False]


async def test_mistrals_thinking_ids_and_order_of_roles(run, server, tmp_path):
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    reads = fragment('{"file_path": "a.png"}', "Read", id="call_0")
    _, events = await run(
        calling(delta(content=[thinking]), reads), LAST, model="mistral/mistral-medium-latest"
    )
    assert [event.content for event in of("reasoning", events)] == ["Hm."]
    reply, answer, *rest = server.bodies[1]["messages"][2:]
    assert reply["content"] == [thinking] and [each["role"] for each in rest] == ["assistant", "user"]
    call_id = reply["tool_calls"][0]["id"]
    assert call_id == answer["tool_call_id"] and call_id.isalnum() and len(call_id) == 9


async def test_a_long_event_keeps_its_characters(run):
    text = "é\u2028界" * 100_000
    result, _ = await run(f"data: {json.dumps(delta('stop', content=text), ensure_ascii=False)}\n\n")
    assert result.text == text


def response(*output, status="completed", **fields):
    return {"type": f"response.{status}", "response": {"status": status, "output": output, **fields}}


def message(text, **fields):
    return {"type": "message", "content": [{"type": "output_text", "text": text}], **fields}


async def test_responses_a_cut_call_never_runs_and_the_rest_is_replayed(run, server, tmp_path):
    thought = {"type": "reasoning", "id": "rs_1", "summary": []}
    call = {"type": "function_call", "call_id": "1", "name": "Write", "arguments": A}
    cut = response(thought, message("Writing", phase="commentary"), call, status="incomplete")
    result, _ = await run(sse(cut), sse(response(message("done"))), model="gpt-5.5")
    assert (result.text, files(tmp_path)) == ("done", {})
    _, said, _, answer = server.bodies[1]["input"]
    assert said["phase"] == "commentary"
    assert "cut off" in answer["output"]


async def test_responses_a_failed_reply_is_still_billed(run):
    usage = {"input_tokens": 7, "output_tokens": 3}
    failed = response(status="failed", error={"code": "server_error", "message": "Oops"}, usage=usage)
    result, _ = await run(sse(failed), sse(response(message("done"), usage=usage)), model="gpt-5.5")
    assert (result.status, result.usage.input_tokens, result.usage.output_tokens) == ("completed", 14, 6)


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        (response(status="failed", error={"code": "bio_policy", "message": "No"}), "bad_request: "),
        (response(status="failed", error={"code": "invalid_image", "message": "No"}), "bad_request: "),
        (response(status="incomplete", incomplete_details={"reason": "max_messages"}), "max_messages"),
    ],
)
async def test_responses_a_lasting_failure_is_not_retried(ending, said, run, server):
    result, _ = await run(sse(ending), model="gpt-5.5")
    assert said in str(result.error) and len(server.bodies) == 1


@pytest.mark.parametrize("depth", [60, 300, 950])
async def test_deeply_nested_arguments_end_no_task(depth, run, tmp_path):
    nested = '{"file_path": "a.txt", "content": ' + "[" * depth + "]" * depth + "}"
    result, events = await run(calling(fragment(nested, "Write", index=0, id="1"), STRICT[-1]), LAST)
    assert (result.status, files(tmp_path)) == ("completed", {"b.txt": "b"})
    assert all(event_json().dump_json(event) for event in events)
