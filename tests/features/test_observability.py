import asyncio
import json
import logging
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from code_agent import create_agent
from code_agent.testing import call, fail, patch, say, shell, stall, write

KEY = "sk-made-up-and-never-shown"
COMPLAINTS = {
    "claude": fail(500, f"absent-{KEY}", retry_after=0),
    "codex": patch(f"*** Begin Patch\n*** Update File: absent-{KEY}\n@@\n-a\n+b\n*** End Patch"),
}
"""A reply that each vendor complains of on its standard error."""
each_adapter = pytest.mark.parametrize("adapter", ["claude", "codex", "native"])


@pytest.fixture
def spans(monkeypatch):
    """Gives our finished spans, by start. A provider can be set only once, so this one is patched in."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return lambda: sorted(
        (
            span
            for span in exporter.get_finished_spans()
            if span.instrumentation_scope.name in ("code_agent", "mine")
        ),
        key=lambda span: span.start_time,
    )


async def run(adapter, folder, prompt="Work.", **options):
    async with create_agent(adapter, repo_path=folder, api_key=KEY) as agent:
        return await agent.prompt(prompt, **options)


def outline(spans, parent=None):
    return [
        (span.name.partition(" ")[0] if span.name.startswith("chat") else span.name, *outline(spans, span))
        for span in spans
        if (span.parent and span.parent.span_id) == (parent and parent.context.span_id)
    ]


@each_adapter
async def test_spans_nest_under_the_callers_and_hold_no_content(adapter, scripted_model, tmp_path, spans):
    tracer = trace.get_tracer("mine")

    def look_up(word: str) -> str:
        with tracer.start_as_current_span("database"):
            return "private output"

    scripted_model.script(
        [stall(0.2), say("private text"), call("look_up", word="private argument")],
        call("Agent", prompt="Child job, private."),
        write(tmp_path.parent / "private", "private\n"),
        say("private answer"),
    )
    scripted_model.script(shell("sleep 0.3"), say("private report"), when="Child job")
    with tracer.start_as_current_span("request"):
        result = await run(adapter, tmp_path, "A private prompt.", custom_tools=[look_up])

    chat, found = ("chat",), spans()
    child = ("invoke_agent general-purpose", chat, ("execute_tool Bash",), chat)
    own = [("execute_tool look_up", ("database",)), ("execute_tool Agent", child), ("execute_tool Write",)]
    steps = [chat, own[0], chat, own[1], chat, own[2], chat]
    assert outline(found) == [("request", (f"invoke_agent {adapter}", *steps))]
    assert "private" not in "".join(span.to_json() for span in found)

    task, chats = found[1].attributes, [span for span in found if span.name.startswith("chat")]
    assert task["gen_ai.provider.name"] == ("anthropic" if adapter == "claude" else "openai")
    assert task["gen_ai.conversation.id"] == result.session_id
    assert task["gen_ai.usage.input_tokens"] == scripted_model.usage.input_tokens
    assert [(span.name, span.kind, span.attributes["gen_ai.usage.output_tokens"]) for span in chats] == [
        (f"chat {each.model}", trace.SpanKind.CLIENT, each.usage.output_tokens)
        for each in scripted_model.ledger
    ]
    assert chats[0].end_time - chats[0].start_time > 0.2e9
    named = {span.name: span for span in found}
    command = named["execute_tool Bash"]
    assert chats[2].end_time <= command.start_time < command.end_time - 0.3e9
    assert chats[3].start_time > command.start_time + 0.3e9
    assert named["execute_tool Write"].attributes["error.type"] == "denied"


@each_adapter
async def test_content_is_traced_on_request_without_the_key(adapter, scripted_model, tmp_path, spans):
    scripted_model.script([say("Looking."), shell(f"echo found {KEY}")], say("Done."))
    await run(adapter, tmp_path, "Look around.", trace_content=True)
    task, step, tool, _ = (span.attributes for span in spans())
    assert json.loads(task["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "Look around."}]}
    ]
    assert json.loads(task["gen_ai.output.messages"])[0]["parts"][0]["content"] == "Done."
    assert json.loads(step["gen_ai.output.messages"]) == [
        {
            "role": "assistant",
            "parts": [{"type": "text", "content": "Looking."}],
            "finish_reason": "tool_call",
        }
    ]
    assert json.loads(tool["gen_ai.tool.call.arguments"])["command"] == "echo found [key]"
    assert "found [key]" in tool["gen_ai.tool.call.result"]


async def test_failed_and_cancelled_tasks_end_their_spans(scripted_model, tmp_path, spans):
    scripted_model.script(fail(401, "private words"), shell("sleep 60"))
    await run("native", tmp_path)
    async with create_agent("native", repo_path=tmp_path) as agent:
        async for event in (await agent.run("Work.")).stream:
            if event.type == "tool_call":
                break
    failed, cancelled, *rest = spans()
    assert (failed.status.description, failed.attributes["error.type"]) == ("auth", "auth")
    assert (cancelled.status.is_ok, cancelled.attributes["code_agent.status"]) == (True, "cancelled")
    assert "execute_tool Bash" in [span.name for span in rest]


def test_prompt_sync_keeps_the_callers_span(scripted_model, tmp_path, spans):
    scripted_model.script(say("Done."))
    agent = create_agent("native", repo_path=tmp_path)
    with trace.get_tracer("mine").start_as_current_span("request"):
        agent.prompt_sync("Work.")
    agent.close()
    assert outline(spans()) == [("request", ("invoke_agent native", ("chat",)))]


def test_without_a_provider_opentelemetry_is_not_imported(scripted_model, tmp_path):
    scripted_model.script(say("Done."))
    code = (
        "import sys, code_agent; print(code_agent.create_agent('codex').prompt_sync('Hi').text,"
        "[name for name in sys.modules if name.startswith('opentelemetry')])"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("Done. []\n", "")


@each_adapter
async def test_the_log_tells_the_story_without_the_key(adapter, scripted_model, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "code_agent")
    scripted_model.script(
        fail(500, f"Bad {KEY}\x1b[2J\nforged", retry_after=0),
        shell(f"echo {KEY}"),
        write("a", "1\n"),
        shell("git push"),
        say("Done."),
    )
    rules = {"deny": ["Bash(git push:*)"]}
    result = await run(adapter, tmp_path, permission_mode="strict", tools=rules, on_approval=lambda _: True)
    records = [record for record in caplog.records if record.name == "code_agent"]
    text = "\n".join(record.getMessage() for record in records)
    for part in (
        f"Task starts on {adapter}",
        "credentials from api_key",
        "Status retrying: unavailable",
        "is allowed in strict mode: no approval needed",
        "approved, since strict mode asks before each write",
        "is denied: Permission denied for Bash. The rule Bash(git push:*)",
        "Task completed after",
    ):
        assert part in text
    assert KEY not in text
    assert all(record.getMessage().isprintable() and record.task_id == result.task_id for record in records)


async def test_debug_shows_only_its_own_task(scripted_model, tmp_path, capsys):
    def broken() -> str:
        raise RuntimeError(f"with {KEY}")

    scripted_model.script(call("broken"), say("Done."), repeat=True)
    (other := tmp_path / "other").mkdir()
    loud, quiet = await asyncio.gather(
        run("native", tmp_path, debug=True, custom_tools=[broken]),
        run("native", other, custom_tools=[broken]),
    )
    shown = capsys.readouterr().err
    assert f"[{loud.task_id[:8]}] Task completed" in shown
    assert "RuntimeError: with [key]" in shown
    assert quiet.task_id[:8] not in shown
    assert not logging.getLogger("code_agent").handlers


def test_the_debug_flag(scripted_model, tmp_path):
    scripted_model.script(say("Done."))
    command = [sys.executable, "-m", "code_agent", "run", "Hi", "--adapter", "codex", "--json", "--debug"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stderr.count("Task completed after") == 1
    assert json.loads(done.stdout.splitlines()[-1])["phase"] == "completed"


@pytest.mark.parametrize("adapter", ["claude", "codex"])
async def test_on_stderr_hears_the_vendor_and_may_raise(adapter, scripted_model, tmp_path):
    lines = []

    def listener(line):
        lines.append(line)
        raise RuntimeError("a bug of the caller's")

    scripted_model.script(COMPLAINTS[adapter], [stall(0.2), say("Done.")])
    result = await run(adapter, tmp_path, on_stderr=listener)
    assert result.status == "completed"
    assert any("absent-[key]" in line for line in lines)
    assert not any(KEY in line or "\n" in line for line in lines)


async def test_codexs_shared_stderr_holds_nothing_of_another_task(scripted_model, tmp_path, caplog):
    caplog.set_level("DEBUG", "code_agent.codex")
    lines = []
    scripted_model.script(stall(), when="Wait here")
    scripted_model.script(COMPLAINTS["codex"], [stall(0.2), say("Done.")], when="Go on")
    async with create_agent("codex", repo_path=tmp_path) as agent:
        waiting = await agent.run("Wait here.", on_stderr=lines.append, permission_mode="strict")
        async for event in waiting.stream:
            if event.type == "status" and event.phase == "running":
                break
        await agent.prompt("Go on.", api_key=KEY)
    assert "absent-[key]" in caplog.text
    assert not any("absent-" in line for line in lines)
