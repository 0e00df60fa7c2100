"""The native loop's wires, from a server's bytes to the request that carries the reply back."""

import asyncio
import json
from types import SimpleNamespace

import httpx2
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from code_agent_native import items
from code_agent_native.accounts import Account, Given
from code_agent_native.chat import ChatModel
from code_agent_native.dispatch import ToolDispatcher
from code_agent_native.failures import Failure
from code_agent_native.gemini import GeminiModel
from code_agent_native.messages import MessagesModel
from code_agent_native.model import ModelRequest
from code_agent_native.providers import route
from code_agent_native.reply import Reply
from code_agent_native.responses import ResponsesModel
from code_agent_native.tuning import Tuning

from .damage import CUTS, DEEP, SWAPS, assert_linear, cut, fuzz, spliced, splices, swapped, texts


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def fragment(arguments, name=None, **fields):
    return delta(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


STOP = {"choices": [{"delta": {}, "finish_reason": "stop"}]}


def chat(thought, text, arguments):
    usage = {"prompt_tokens": 9, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 2}}
    return [
        *(delta(reasoning_content=each) for each in thought),
        *(delta(content=each) for each in text),
        fragment("", "Write", index=0, id="c1", extra_content={"google": {"thought_signature": "s"}}),
        *(fragment(each, index=0) for each in arguments),
        STOP | {"usage": usage},
    ]


def responses(thought, text, arguments):
    output = [
        {"type": "reasoning", "summary": [{"text": "".join(thought)}], "encrypted_content": "s"},
        {"type": "message", "content": [{"text": "".join(text)}], "phase": "commentary"},
        {"type": "function_call", "call_id": "c1", "name": "Write", "arguments": "".join(arguments)},
    ]
    done = [{"type": "response.output_item.done", "item": item} for item in output]
    usage = {"input_tokens": 9, "output_tokens": 4, "input_tokens_details": {"cached_tokens": 2}}
    return [
        *({"type": "response.reasoning_summary_text.delta", "delta": each} for each in thought),
        done[0],
        *({"type": "response.output_text.delta", "delta": each} for each in text),
        *done[1:],
        {"type": "response.completed", "response": {"output": output, "usage": usage}},
    ]


def messages(thought, text, arguments):
    def block(index, start, deltas):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": each} for each in deltas)

    usage = {"input_tokens": 6, "cache_read_input_tokens": 2, "cache_creation_input_tokens": 1}
    call = {"type": "tool_use", "id": "c1", "name": "Write"}
    return [
        {"type": "message_start", "message": {"usage": usage}},
        *block(0, {"type": "thinking"}, [*({"thinking": each} for each in thought), {"signature": "s"}]),
        *block(1, {"type": "text"}, ({"text": each} for each in text)),
        *block(2, call, ({"partial_json": each} for each in arguments)),
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 4}},
        {"type": "message_stop"},
    ]


def gemini(thought, text, arguments):
    call = {"id": "c1", "name": "Write", "args": json.loads("".join(arguments))}
    parts = [
        *({"text": each, "thought": True} for each in thought),
        *({"text": each} for each in text),
        {"functionCall": call, "thoughtSignature": "s"},
    ]
    usage = {"promptTokenCount": 9, "cachedContentTokenCount": 2, "candidatesTokenCount": 4}
    return [
        *({"candidates": [{"content": {"parts": [part]}}]} for part in parts),
        {"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage},
    ]


WIRES = {chat: ChatModel, responses: ResponsesModel, messages: MessagesModel, gemini: GeminiModel}
SAMPLE = (["Hm"], ["Hi"], ['{"a":', "1}"])
ERROR = {"error": {"message": "No", "code": "429", "type": "x", "details": [{"retryDelay": "1s"}]}}
BAD_CALL = {"error": {"message": "No", "code": "tool_use_failed", "failed_generation": "Write("}}


def sse(events, field="data: ", end="\n\n"):
    return "".join(field + json.dumps(each, ensure_ascii=False) + end for each in events).encode(
        errors="backslashreplace"
    )


@pytest.fixture(scope="module")
def read():
    """Gives a wire the chunks of a body, and checks all that the rest of the loop relies on."""
    address = "http://127.0.0.1:9/v1"  # never contacted: `send` is replaced
    account = Account("test", "key", address, route=route("local", address), given=Given("auto", {}))
    http = httpx2.AsyncClient(transport=httpx2.MockTransport(None))
    models = {wire: kind(account, Tuning(), None, http) for wire, kind in WIRES.items()}
    calls = ToolDispatcher({"Write": SimpleNamespace(name="Write")}, None, None)

    def read(wire, chunks):
        async def content():
            for chunk in chunks:
                yield chunk

        async def send(body):
            return httpx2.Response(200, content=content())

        model, events = models[wire], []
        model.send, reply = send, Reply(events.append, ["Write"])
        try:
            runner.run(model.fill(ModelRequest("", []), reply))
        except Failure as failure:
            assert 0 <= (failure.pause(0) or 0) <= 60
            return failure.error(None).code
        finally:
            assert all(type(event.content) is str for event in events)
            counts = (*(reply.usage or ()), reply.cache_write_tokens)
            assert all(type(count) is int and 0 <= count < 2**63 for count in counts)
        reply.settle(set())
        history = [item.model_dump(exclude_unset=True, warnings=False) for item in reply.items()]
        history = [calls.parse(item).item if "call_id" in item else item for item in history]
        assert all(type(items.text_of(item)) is str for item in history)
        for each in models.values():  # a session may go on with any other provider
            json.loads(each._body(ModelRequest("", history)).content, parse_constant=pytest.fail)
        said = {kind: "".join(e.content for e in events if e.type == kind) for kind in ("reasoning", "token")}
        assert said["token"] == "".join(part.text for part in reply.parts if part.kind == "message")
        return *said.values(), [(call.name, call.text) for call in reply.calls], reply.usage

    with asyncio.Runner() as runner:
        yield read


TEXTS = texts("a", " ", "\n", "\r", "é", "😀", "\u2028", "\x85", "data:", "[DONE]", "{", "}", '"', "\\")
KEYS = st.sampled_from(["a", "name", "{}"])
OBJECTS = st.dictionaries(KEYS, st.recursive(TEXTS, lambda inner: st.dictionaries(KEYS, inner), max_leaves=3))
FRAMINGS = st.tuples(
    st.sampled_from([b"", b": hello\n\n", b"\xef\xbb\xbf"]),
    st.sampled_from(["data: ", "data:", "event: x\ndata: ", "id: 1\r\ndata: "]),
    st.sampled_from(["\n\n", "\r\n\r\n", "\r\r", "\n"]),
)


@fuzz(120)
@given(st.sampled_from(list(WIRES)), TEXTS, TEXTS, OBJECTS, CUTS, FRAMINGS, CUTS)
@example(chat, "Hm", "", {}, [], (b"\xef\xbb\xbf", "data: ", "\n\n"), [1])
def test_any_cut_of_a_reply_gives_that_reply(read, wire, thought, text, arguments, deltas, framing, packets):
    text, arguments = f"I{text}", json.dumps(arguments)
    events = wire(*(cut(each, deltas) for each in (thought, text, arguments)))
    body = framing[0] + sse(events, *framing[1:])
    assert read(wire, cut(body, packets)) == (thought, text, [("Write", arguments)], (9, 2, 4))


@fuzz(300)
@given(st.sampled_from(list(WIRES)), st.sampled_from([[], [], [], [ERROR], [BAD_CALL]]), SWAPS)
def test_junk_in_any_field_gives_a_sound_reply_or_a_failure(read, wire, error, swaps):
    assert read(wire, [sse(swapped(error or wire(*SAMPLE), swaps))])


@pytest.mark.parametrize(
    ("wire", "events"),
    [
        (chat, [fragment("{}", ["Write"]), STOP]),
        (chat, [delta(content=[{"text": 1}]), STOP]),
        (chat, [{"error": {"code": "7" * 5000}}]),
        (chat, [{"error": {"code": "tool_use_failed", "failed_generation": 1}}]),
        (chat, [STOP | {"usage": {"prompt_tokens": 1, "cached_tokens": "x"}}]),
        (chat, [fragment('{"a": 1e999}', "Write"), STOP]),
        (chat, [fragment('\xa0{"a": 1}', "Write"), STOP]),
        (chat, [fragment("{}", "Write", id="\ud800"), STOP]),
        (messages, messages([], [1], [])),
        (messages, messages([], [], [1])),
        (gemini, [{"candidates": [{"content": {"parts": [{"text": 1}]}, "finishReason": "STOP"}]}]),
    ],
)
def test_junk_that_the_fuzzer_found(read, wire, events):
    assert read(wire, [sse(events)])


@fuzz(100)
@given(
    st.sampled_from(list(WIRES)),
    splices(b"", b"\n", b"\r", b"\xff", b'"', b"}", b"\ndata: [DONE]\n", b"\nerror: ", DEEP.encode()),
    CUTS,
)
@example(chat, [(6, 0, DEEP.encode())], [])
@example(chat, [(0, 0, b"error: " + DEEP.encode())], [])
def test_damaged_bytes_give_the_same_however_they_are_cut(read, wire, edits, packets):
    body = spliced(sse(wire(*SAMPLE)), edits)
    assert read(wire, cut(body, packets)) == read(wire, [body])


CALL = '{"name": "Write", "arguments": {}}'


@fuzz(150)
@given(texts("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", CALL, *"<[{ \na"), CUTS)
def test_marks_in_the_text_are_read_the_same_however_it_is_cut(read, text, cuts):
    def reply(pieces):
        return read(chat, [sse([*(delta(content=each) for each in pieces), STOP])])

    assert reply(cut(text, cuts)) == reply([text]) == reply(text)


LONG = {
    "blank start": lambda n: [delta(content="\n" * 64)] * n,
    "objects": lambda n: [fragment("[", "Write", index=0), *[fragment('{"a":1},' * 8, index=0)] * n],
    "calls without an index": lambda n: [fragment('{"a":1}', "Write", id=str(each)) for each in range(n)],
    "error": lambda n: [{"error": "input token count invalid " * n}],
}


@pytest.mark.parametrize("shape", LONG)
def test_time_grows_with_the_reply(read, shape):
    assert_linear(lambda n: read(chat, [sse([*LONG[shape](n), STOP])]), 4000)
