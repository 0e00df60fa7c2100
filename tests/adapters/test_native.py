"""What is particular to the native loop, against the scripted model."""

import asyncio
import subprocess
import sys
import textwrap

import psutil
import pytest

from code_agent import NativeAgent, create_agent
from code_agent.faults import MAX_RETRIES
from code_agent.testing import call, fail, read, say, shell, stall, think, write
from code_agent.testing.conformance.rigging import until
from code_agent_native import failures
from code_agent_native.prompt import CODING_PROMPT

PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108060000001f15c489"
    "0000000d49444154789c6360000002000001e221bc330000000049454e44ae426082"
)
both_wires = pytest.mark.parametrize("model", ["gpt-5.5", "openai-compat/qwen3"])


@pytest.fixture
def run(scripted_model, tmp_path):
    async def run(**options):
        async with create_agent(NativeAgent()) as agent:
            return await agent.prompt("Go", repo_path=tmp_path, **options)

    return run


def python(program, folder):
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(program)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def sockets(model):
    port = int(model.url.rpartition(":")[2])
    return {
        each.laddr for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port
    }


async def test_responses_stores_nothing_and_replays_encrypted_reasoning(run, scripted_model):
    scripted_model.script([think("Hm"), write("a.txt", "a")], say("Done"))
    await run(reasoning="high")
    request = scripted_model.ledger[1]
    assert (request.api, request.model, request.body["store"]) == ("responses", "gpt-5.5", False)
    assert request.body["include"] == ["reasoning.encrypted_content"]
    assert request.body["reasoning"] == {"effort": "high", "summary": "auto"}
    assert request.body["input"][1]["encrypted_content"]
    assert not any("id" in item for item in request.body["input"])


async def test_an_older_model_hears_nothing_of_reasoning(run, scripted_model):
    scripted_model.script(say("Done"))
    await run(vendor={"native": {"model": "gpt-4.1"}}, reasoning="off")
    [request] = scripted_model.ledger
    assert request.model == "gpt-4.1"
    assert not request.body.keys() & {"include", "reasoning"}


async def test_the_prompt_starts_with_what_never_changes(run, scripted_model, tmp_path):
    scripted_model.script(say("Done"), say("Done"))
    await run(system_prompt="Use tabs.")
    await run(system_prompt={"replace": "Be brief."})
    ours, replaced = (request.system for request in scripted_model.ledger)
    assert ours.startswith(f"{CODING_PROMPT}\n\nWorking directory: {tmp_path}") and "Use tabs." in ours
    assert replaced.startswith(f"Be brief.\n\nWorking directory: {tmp_path}")


async def test_another_server_gets_nothing_of_the_openai_account(run, scripted_model, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: Bearer private\nX-Token: private")
    scripted_model.script(say("Done"), say("Done"))
    await run(model="qwen3", base_url=f"{scripted_model.url}/v1")
    await run(model="qwen3", base_url=f"{scripted_model.url}/v1", api_key="sk-its-own")
    assert [request.api_key for request in scripted_model.ledger] == [None, "sk-its-own"]
    assert "private" not in str([request.headers for request in scripted_model.ledger])


async def test_a_quoted_key_is_kept_out_of_the_error(run, scripted_model):
    scripted_model.script(fail(401, "Wrong key: sk-made-up-key"))
    assert "Wrong key: [key]" in (await run(api_key="sk-made-up-key")).error.message


@both_wires
async def test_retries_are_bounded(model, run, scripted_model, monkeypatch):
    monkeypatch.setattr(failures, "FIRST_PAUSE", 0.001)
    scripted_model.script(fail(503), repeat=True)
    assert (await run(model=model)).error.code == "unavailable"
    assert len(scripted_model.ledger) == MAX_RETRIES + 1


async def test_a_long_retry_after_is_not_waited_for(run, scripted_model):
    scripted_model.script(fail(429, retry_after=3600))
    assert (await run()).error.code == "rate_limit"
    assert len(scripted_model.ledger) == 1


@both_wires
@pytest.mark.parametrize("steps", [23, 24])
async def test_a_long_turn_has_no_limit_and_only_adds_to_its_history(model, steps, run, scripted_model):
    replies = [[think("Hm"), say("Next"), read(f"{n}") if n % 3 else call("Nope")] for n in range(steps)]
    scripted_model.script(*replies, say("Done"))
    assert (await run(model=model)).text == "Done"
    assert [len(request.tool_results) for request in scripted_model.ledger] == list(range(steps + 1))
    *histories, last = (each.body.get("input") or each.body["messages"] for each in scripted_model.ledger)
    assert all(history == last[: len(history)] for history in histories)
    assert scripted_model.ledger[-1].text.count("Next") == steps


async def test_reads_run_together_and_report_in_order_between_writes(run, scripted_model, tmp_path):
    second_is_judged, events = asyncio.Event(), []

    async def hold_the_first(call):
        if call["tool_input"]["file_path"].endswith("a.txt"):
            await second_is_judged.wait()
            await asyncio.sleep(0.1)
        second_is_judged.set()

    (tmp_path / "b.txt").write_text("bee")
    scripted_model.script(
        [write("a.txt", "one"), read("a.txt"), read("b.txt"), write("a.txt", "two")], say("Done")
    )
    hooks = {"PreToolUse": [{"matcher": "Read", "hooks": [hold_the_first], "timeout": 60}]}
    await run(vendor={"native": {"hooks": hooks}}, on_event=events.append)
    _, first, second, _ = scripted_model.ledger[1].tool_results
    assert "one" in first and "bee" in second
    calls = [event for event in events if event.type in ("tool_call", "tool_result")]
    ids = list(dict.fromkeys(event.call_id for event in calls))
    assert [ids.index(event.call_id) for event in calls] == [0, 0, 1, 2, 1, 2, 3, 3]


async def test_cancelling_ends_the_command_and_the_calls_after_it(scripted_model, tmp_path):
    scripted_model.script([shell("touch started; sleep 60"), write("late.txt", "late")], say("Done"))
    async with create_agent(NativeAgent()) as agent:
        task = await agent.run("Go", repo_path=tmp_path, permission_mode="permissive")
        while not (tmp_path / "started").exists():
            await asyncio.sleep(0.01)
        await task.cancel()
        await until(lambda: "sleep" not in [it.name() for it in psutil.Process().children(recursive=True)])
        result = await task.wait()
    assert (result.status, result.usage.input_tokens) == ("cancelled", scripted_model.usage.input_tokens)
    assert len(scripted_model.ledger) == 1 and not (tmp_path / "late.txt").exists()


@both_wires
async def test_an_image_follows_the_results_of_its_reply(model, run, scripted_model, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    scripted_model.script([read("a.png"), call("Glob", pattern="*")], say("Done"))
    await run(model=model, vendor={"native": {"vision": True}})
    request = scripted_model.ledger[1]
    assert [url[:22] for url in request.images] == ["data:image/png;base64,"]
    if request.api == "chat":
        assert [each["role"] for each in request.body["messages"][2:]] == [
            "assistant",
            "tool",
            "tool",
            "user",
        ]


async def test_tasks_share_a_connection_until_the_agent_closes(scripted_model, tmp_path):
    scripted_model.script(say("Done"), repeat=True)
    async with create_agent(NativeAgent(), repo_path=tmp_path) as agent:
        await agent.prompt("One")
        first = sockets(scripted_model)
        await agent.prompt("Two")
        assert len(first) == 1 and sockets(scripted_model) == first
    await until(lambda: not sockets(scripted_model))


async def test_closing_one_agent_spares_another_on_the_same_adapter(scripted_model, tmp_path):
    scripted_model.script([say("Still"), stall(0.3), say(" here")])
    adapter = NativeAgent()
    async with create_agent(adapter) as agent:
        task = await agent.run("Go", repo_path=tmp_path)
        while not scripted_model.ledger:
            await asyncio.sleep(0.01)
        await adapter.aclose()
        assert (await task.wait()).text == "Still here"
        await until(lambda: not sockets(scripted_model))


def test_no_trace_is_made_and_the_host_programs_tracing_goes_on(scripted_model, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING")
    scripted_model.script(write("a.txt", "a"), say("Done"), repeat=True)
    program = """
        import asyncio
        from unittest.mock import Mock
        import agents
        from code_agent import NativeAgent, create_agent

        agents.set_trace_processors([processor := Mock(agents.TracingProcessor)])

        async def main():
            agent = create_agent(NativeAgent())
            (await agent.prompt("Go")).raise_for_status()
            with agents.trace("the host's"):
                (await agent.prompt("Go")).raise_for_status()

        asyncio.run(main())
        print(*(name for name, *_ in processor.method_calls))
    """
    assert python(program, tmp_path) == "on_trace_start on_trace_end\n"


def test_the_libraries_are_imported_late_and_off_the_event_loop(scripted_model, tmp_path):
    scripted_model.script(fail(500, retry_after=0), [think("Hm"), write("a.txt", "a")], say("Done"))
    program = """
        import asyncio, sys, threading
        from code_agent import NativeAgent, create_agent

        class Spy:
            def find_spec(self, name, *rest):
                heavy = name.startswith(("agents.", "openai", "httpx2", "httpcore2", "h11"))
                if heavy and threading.current_thread() is threading.main_thread():
                    print(name)

        sys.meta_path.insert(0, Spy())
        asyncio.run(create_agent(NativeAgent()).prompt("Go")).raise_for_status()
    """
    assert python(program, tmp_path) == ""
