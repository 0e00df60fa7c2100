"""An agent's life: closing, event loops, threads, forks, spares, conversations and what it remembers."""

import asyncio
import gc
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest

import code_agent.agent
from code_agent import ConfigError, NativeAgent, TaskError, create_agent, processes
from code_agent.testing import call, fail, say, stall, write

pytestmark = pytest.mark.timeout(40)


@pytest.fixture(autouse=True, scope="module")
def collected():
    yield
    gc.collect()


@pytest.fixture
def make(scripted_model, tmp_path):
    def make(adapter="native", **options):
        return create_agent(adapter, repo_path=tmp_path, permission_mode="permissive", **options)

    return make


@pytest.fixture
async def agent(make):
    async with make() as agent:
        yield agent


@pytest.fixture
def sites():
    """Lists the temporary folders of tasks and spares that were made during the test."""
    before = set(processes.temp_root().glob("task-*"))
    return lambda: set(processes.temp_root().glob("task-*")) - before


class Slow(NativeAgent):
    """Its connections open when `ready` is done."""

    @asynccontextmanager
    async def open(self, setup, host):
        self.opening.set()
        await self.ready
        yield


def slow():
    adapter = Slow()
    adapter.opening, adapter.ready = asyncio.Event(), asyncio.Future()
    return adapter


async def test_aclose_covers_calls_that_are_still_being_checked(agent, scripted_model, sites):
    scripted_model.script(say("Done."))
    calls = asyncio.gather(agent.prompt("Go."), agent.warm(reasoning="high"))
    await asyncio.sleep(0)
    await agent.aclose()
    assert ((await calls)[0].status, scripted_model.ledger, sites()) == ("cancelled", [], set())
    assert (await agent.prompt("Go.")).status == "completed"


async def test_aclose_does_not_cancel_whoever_is_warming(make):
    agent = make(adapter := slow())
    warming = asyncio.create_task(agent.warm())
    await adapter.opening.wait()
    await agent.aclose()
    await asyncio.wait([warming])
    assert not warming.cancelled() and warming.result() is None


async def test_a_warm_start_that_fails_raises_without_the_key_and_leaves_nothing(make, scripted_model, sites):
    async with make(adapter := slow()) as agent:
        adapter.ready.set_exception(TaskError("crashed", f"Bad {scripted_model.env['OPENAI_API_KEY']}"))
        with pytest.raises(TaskError, match=r"Bad \[key\]"):
            await agent.warm()
        await asyncio.sleep(0.2)
        assert not sites()


async def test_a_spare_serves_one_task_with_its_own_key(agent, scripted_model, sites):
    scripted_model.script(say("Done."), repeat=True)
    await agent.warm(api_key="sk-the-first-tenants-key")
    spare = sites()
    await agent.prompt("Go.", api_key="sk-the-second-tenants-key")
    assert scripted_model.ledger[0].api_key == "sk-the-second-tenants-key" and spare <= sites()
    both = [agent.prompt("Go.", api_key="sk-the-first-tenants-key") for _ in range(2)]
    assert [result.text for result in await asyncio.gather(*both)] == ["Done."] * 2
    assert not spare & sites()


def test_one_agent_serves_many_event_loops(make, scripted_model, sites):
    agent = make()

    async def main():
        await agent.warm(reasoning="high")
        return await agent.conversation().prompt("Go.")

    scripted_model.script(say("Done."), repeat=True)
    results = [asyncio.run(main()) for _ in range(3)]
    assert not sites()
    assert asyncio.run(agent.wait_for_completion(results[0].task_id)) is results[0]


def test_the_end_of_the_event_loop_at_any_moment_leaves_nothing(make, scripted_model, sites, caplog):
    agent = make()

    async def main(moment):
        task = await agent.conversation().run("Go.")
        await task.stream.beyond(moment)
        return task

    scripted_model.script(write("a.txt", "a\n"), say("Done."), repeat=True)
    for moment in range(0, 20, 2):
        result = asyncio.run(asyncio.run(main(moment)).wait())
        assert (result.error, sites()) == (None, set())
    gc.collect()
    assert not caplog.records


def test_a_finished_task_needs_no_event_loop(make, scripted_model):
    agent = make()
    scripted_model.script(say("Done."))
    with asyncio.Runner() as paused:
        result = paused.run(agent.prompt("Go."))
        assert asyncio.run(asyncio.wait_for(agent.cancel(result.task_id), 2)) is result


async def test_a_blocking_call_raises_rather_than_wait_for_the_loop_that_it_blocks(agent, scripted_model):
    scripted_model.script(say("Done."), stall())
    assert agent.prompt_sync("Go.").text == "Done."
    await agent.run("Go.")
    with pytest.raises(RuntimeError, match=r"await agent\.prompt"):
        agent.prompt_sync("Go.")
    with pytest.raises(RuntimeError, match=r"await agent\.aclose"):
        agent.close()


FORK = """
import os, signal, sys, threading, time
from code_agent import create_agent

agent = create_agent("native", permission_mode="permissive", max_concurrency=1)
assert agent.prompt_sync("Go.", repo_path="a").text == "Done."
started = threading.Event()
options = {"repo_path": "a", "on_event": lambda event: event.type == "token" and started.set()}
threading.Thread(target=agent.prompt_sync, args=["Wait."], kwargs=options, daemon=True).start()
started.wait()
time.sleep(0.2)
if not (child := os.fork()):
    signal.alarm(10)
    print(agent.prompt_sync("Go.", repo_path="b").text, flush=True)
    agent.close()
    os._exit(0)
status = os.waitpid(child, 0)[1]
agent.close()
sys.exit(bool(status))
"""


def test_a_forked_child_does_not_wait_for_its_parents_tasks(scripted_model, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    scripted_model.script(say("Done."), when="Go.", repeat=True)
    scripted_model.script([say("Hm."), stall()], when="Wait.")
    done = subprocess.run([sys.executable, "-c", FORK], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "Done.\n"), done.stderr


async def test_old_tasks_are_forgotten_at_once_unless_they_are_held(agent, scripted_model, monkeypatch):
    monkeypatch.setattr(code_agent.agent, "REMEMBERED_TASKS", 1)
    scripted_model.script(say("Done."), repeat=True)
    held = await agent.run("Go.")
    results = [await agent.prompt("Go.", on_event=lambda _: None) for _ in range(2)]
    assert (await agent.wait_for_completion(held.id)).text == "Done."
    with pytest.raises(ConfigError, match="no task"):
        await agent.wait_for_completion(results[0].task_id)


async def test_the_memory_budget_counts_text(agent, scripted_model, monkeypatch):
    monkeypatch.setattr(code_agent.agent, "REMEMBERED_BYTES", 100_000)
    scripted_model.script(say("x" * 60_000), repeat=True)
    first, _ = [await agent.prompt("Go.") for _ in range(2)]
    with pytest.raises(ConfigError, match="no task"):
        await agent.wait_for_completion(first.task_id)


async def test_a_tool_can_be_added_twice(agent, scripted_model):
    @agent.add_tool
    def now() -> str:
        return "noon"

    agent.add_tool(now)
    with pytest.raises(ConfigError):
        agent.add_tool("now")
    scripted_model.script(call("now"), say("Done."))
    assert (await agent.prompt("Go.")).tool_calls[0].output == "noon"


async def test_a_conversation_takes_one_turn_at_a_time_from_the_first(agent, scripted_model):
    scripted_model.script(stall(), repeat=True)
    chat = agent.conversation()
    first, second = await asyncio.gather(chat.run("One."), chat.run("Two."), return_exceptions=True)
    assert isinstance(second, ConfigError) and chat.session_id == first.session_id
    with pytest.raises(ConfigError, match="previous turn"):
        await chat.run("Three.")


async def test_a_conversation_goes_on_after_turns_that_never_began_or_failed(agent, scripted_model, sites):
    async def forever():
        yield await asyncio.Future()

    scripted_model.script(fail(400), say("Done."))
    async with agent.conversation(reasoning="high") as chat:
        await (await chat.run(forever())).cancel()
        assert (await chat.prompt("One.")).status == "failed"
        assert (await chat.prompt("Two.", reasoning="low")).text == "Done."
        assert "One." in scripted_model.ledger[1].user_text
        assert [request.body["reasoning"]["effort"] for request in scripted_model.ledger] == ["high", "low"]
        await (await chat.run(forever())).cancel()
    assert not sites()


@pytest.mark.parametrize("name", ["claude", "codex"])
async def test_a_vendor_that_writes_junk_and_exits_has_crashed(make, tmp_path, name):
    (program := tmp_path / name).write_text("#!/bin/sh\necho junk; echo the reason >&2; exit 2\n")
    program.chmod(0o755)
    async with make({"adapter": name, "binary": program}) as agent:
        error = (await (await agent.run("Go.")).wait(5)).error
    assert error.code == "crashed" and "exit code 2" in error.message and "the reason" in error.message


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_a_missing_extra_gives_the_install_command(scripted_model, name):
    program = (
        "import sys; sys.modules.update(claude_agent_sdk=None, codex_cli_bin=None)\n"
        f"import code_agent; code_agent.create_agent('{name}').prompt_sync('Go.')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert "ConfigError" in last and f'pip install "code-agent-sdk[{name}]"' in last


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": ["Read"]}, "tools must be a mapping with keys among allow, deny"),
        ({"auth": "sk-a-secret"}, "auth must be a mapping with keys among anthropic_api_key"),
        ({"agents": {"tools": {"prompt": "x", "descripton": "y"}}}, 'did you mean "description"'),
        ({"mcp": {"servers": [{"id": "a", "comand": "x"}]}}, 'did you mean "command"'),
    ],
)
def test_a_mistake_in_a_section_says_what_belongs_there(options, message):
    with pytest.raises(ConfigError, match=message):
        create_agent("native", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"include_ignored": [".venv"]},
        {"check_timeout": 5},
        {"network": False, "permission_mode": "permissive"},
    ],
)
async def test_an_option_with_no_use_is_refused_in_a_run_but_not_as_a_default(
    scripted_model, tmp_path, options
):
    scripted_model.script(say("Done."))
    async with create_agent("native", repo_path=tmp_path, **options) as agent:
        with pytest.raises(ConfigError, match=next(iter(options))):
            await agent.run("Go.", **options)
        assert (await agent.prompt("Go.")).text == "Done."
