"""The Claude and Codex translators. The vendors check shapes, but pass on a model's and a server's text."""

import asyncio
import json
from types import SimpleNamespace
from typing import Any

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from code_agent import create_agent, testing
from code_agent._runtime.calls import Scheduler
from code_agent.errors import TaskError
from code_agent.faults import server_words
from code_agent_claude import stream as claude
from code_agent_codex import failures
from code_agent_codex import stream as codex
from code_agent_codex.call_queue import CallQueue
from code_agent_codex.tool_bridge import ToolBridge

from .damage import CUTS, DEEP, SWAPS, assert_linear, cut, fuzz, spliced, splices, swapped, texts


class Record:
    """Stands for the host, the queue and the journal, and keeps the first argument of each call."""

    held = ()

    def __init__(self):
        self.seen = {}
        self.scheduler = Scheduler()

    def line_up(self, name):
        return self.scheduler.line_up(overlaps=False)

    def __getattr__(self, name):
        return lambda first=None, *_: self.seen.setdefault(name, []).append(first)


TEXTS = texts(*'a \n"\\é😀{}')
ARGUMENTS = st.builds(spliced, st.just('{"a": [1, "é"]}'), splices("", '"', "}", "[", "\\", "7" * 5000, DEEP))


@fuzz(60)
@given(TEXTS, ARGUMENTS, CUTS)
@example("", DEEP, [])
def test_claude_gives_the_text_and_the_call_however_they_are_cut(text, arguments, cuts):
    def run(cuts):
        record = Record()
        stream = claude.Stream(record, record, record)
        message = {"id": "m", "model": "x", "usage": {"input_tokens": 9}}
        call = {"type": "tool_use", "id": "c", "name": "Write", "input": {}}
        stream.event({"type": "message_start", "message": message})
        for start, field, whole in (({}, "text", text), (call, "partial_json", arguments)):
            stream.event({"type": "content_block_start", "content_block": start})
            for piece in cut(whole, cuts):
                stream.event({"type": "content_block_delta", "delta": {field: piece}})
        stream.assistant(message | {"content": [{"type": "text", "text": text}, call]}, None)
        stream.event({"type": "message_delta", "delta": {"stop_reason": "tool_use"}})
        assert "".join(event.content for event in record.seen.get("emit", ())) == text
        [call], [step] = record.seen["hold"], record.seen["spent"]
        return call.input, step.input_tokens

    assert run(cuts) == run([])


async def codex_call(name, field, payload, output):
    """The calls that the host hears of when Codex refuses one."""
    host = Record()
    tools = {"Read": SimpleNamespace(name="Read", overlaps=True)}
    gate = ToolBridge(SimpleNamespace(trust_repo=False, tools=tools), host, None, patches=True)
    stream = codex.Stream(host, gate, CallQueue(gate, lambda work: work.close(), ahead=True), "x")
    call = {"type": "function_call", "call_id": "c", "name": name, field: payload}
    await stream.notified("rawResponseItem/completed", {"item": call})
    await stream.notified("rawResponse/completed", {})
    await stream.notified("rawResponseItem/completed", {"item": {"call_id": "c", "output": output}})
    assert len(host.seen["spent"]) == 1
    return host.seen["rejected"]


REFUSED = "Script error:\nTypeError: tools.x is not a function"


@fuzz(80)
@given(
    st.sampled_from(["Read", "exec", "exec_command", "apply_patch", "x"]),
    st.sampled_from(["arguments", "input"]),
    ARGUMENTS | ARGUMENTS.map("tools.x({})".format),
)
@example("Read", "arguments", DEEP)
@example("exec", "input", DEEP)
def test_a_call_that_codex_refuses_is_reported_once(name, field, payload):
    [call] = asyncio.run(codex_call(name, field, payload, REFUSED))
    assert (call.id, type(call.input)) == ("c", dict)


@pytest.mark.parametrize("piece", ["tools[", "tools.x", "tools  "])
def test_time_grows_with_a_script(piece):
    assert_linear(lambda n: asyncio.run(codex_call("exec", "input", piece * n, REFUSED)), 8000)


BODY = {"error": {"message": "No", "type": "x"}}


@fuzz(60)
@given(st.builds(swapped, st.just(BODY), SWAPS).map(json.dumps) | ARGUMENTS)
@example(DEEP)
def test_whatever_a_server_says_becomes_our_error(body):
    errors = [
        failures.fault({"message": body}),
        failures.long_wait(body),
        claude.failure({"api_error_status": 400}, server_words(body)),
    ]
    assert all(isinstance(error, TaskError) and "request failed" in error.message for error in errors)


@pytest.mark.parametrize(("adapter", "model"), [("claude", None), ("codex", "gpt-5.5")])
async def test_deeply_nested_arguments_go_back_to_the_model(adapter, model, scripted_model, tmp_path):
    async def keep(value: Any) -> str:
        return "kept"

    scripted_model.script(testing.call("keep", value=json.loads("[" * 100 + "]" * 100)), testing.say("ok"))
    async with create_agent(adapter, model=model, custom_tools=[keep]) as agent:
        result = await agent.prompt("Go", repo_path=tmp_path, permission_mode="permissive")
    assert (result.text, [each.is_error for each in result.tool_calls]) == ("ok", [True])
    assert "nested over" in scripted_model.ledger[-1].tool_results[0]
