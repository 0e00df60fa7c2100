"""One task's life, on the native loop: what is checked here is the core's work, whatever the adapter."""

import asyncio
import gc
import pickle
import traceback
import weakref

import pytest

from code_agent import CodeAgentError, create_agent
from code_agent.testing import call, fail, say, stall, write

pytestmark = pytest.mark.timeout(40)


@pytest.fixture(autouse=True, scope="module")
def collected():
    yield
    gc.collect()


@pytest.fixture
async def agent(scripted_model, tmp_path):
    async with create_agent("native", repo_path=tmp_path, permission_mode="permissive") as agent:
        yield agent


async def until(task, kind):
    async for event in task.stream:
        if event.type == kind:
            return


def phases(task):
    return [event.phase for event in task.stream.events if event.type == "status"]


@pytest.mark.parametrize("place", ["tool", "plain tool", "on_approval", "on_event", "prompt"])
@pytest.mark.parametrize("verb", ["cancel", "aclose"])
async def test_a_task_can_be_stopped_from_its_own_callbacks(agent, scripted_model, place, verb):
    loop, started = asyncio.get_running_loop(), asyncio.Future()

    async def stop(*_):
        task = await started
        await (task.cancel() if verb == "cancel" else agent.aclose())

    async def halt() -> None:
        await (stop() if place == "tool" else asyncio.sleep(60))

    def plain() -> None:
        asyncio.run_coroutine_threadsafe(stop(), loop).result()

    async def turns():
        await stop()
        yield "Go."

    await agent.warm(reasoning="high")
    scripted_model.script(call("plain" if place == "plain tool" else "halt"), stall())
    options = {place: stop} if place.startswith("on_") else {}
    rules = {"ask": ["halt"] if place == "on_approval" else []}
    prompt = turns() if place == "prompt" else "Go."
    started.set_result(task := await agent.run(prompt, custom_tools=[halt, plain], tools=rules, **options))
    assert (await task.wait(10)).status == "cancelled"
    if verb == "aclose":
        async with asyncio.timeout(3):
            while len(asyncio.all_tasks()) > 1:  # the spare goes too
                await asyncio.sleep(0.01)


async def test_a_tool_that_waits_for_its_own_task_is_told_so(agent, scripted_model):
    async def finish() -> None:
        await task.wait()

    scripted_model.script(call("finish"), say("Done."))
    task = await agent.run("Go.", custom_tools=[finish])
    assert "its own" in (await task.wait(5)).tool_calls[0].output


async def test_a_prompt_that_starts_a_task_in_its_folder_fails_instead_of_hanging(agent):
    async def turns():
        yield (await agent.prompt("What next?")).text

    assert "folder of its own" in (await (await agent.run(turns())).wait(5)).error.message


async def test_a_turn_of_none_does_not_end_the_prompt_quietly(agent, scripted_model):
    async def turns():
        for turn in ("One.", None, "Two."):
            yield turn

    scripted_model.script(say("Done."))
    result = await agent.prompt(turns())
    assert result.error and result.error.code == "bad_request"


async def test_cancel_at_any_moment_ends_the_stream_and_tells_the_truth(agent, scripted_model, tmp_path):
    scripted_model.script([say("Hm."), write("a.txt", "a\n")], say("Done."), repeat=True)
    await agent.prompt("Go.")
    for moment in range(16):
        (tmp_path / "a.txt").unlink(missing_ok=True)
        task = await agent.run("Go.")
        await task.stream.beyond(moment)
        first, second = await asyncio.gather(task.cancel(), task.cancel())
        kinds = [event.type async for event in task.stream]
        assert first is second and first.status in ("cancelled", "completed")
        assert task.stream.events[-1].phase == task.status == first.status
        assert kinds.count("tool_call") == kinds.count("tool_result")
        assert len(first.files) == kinds.count("diff") == (tmp_path / "a.txt").exists()
        metrics = [event for event in task.stream.events if event.type == "metric"]
        assert first.usage.input_tokens == sum(each.value for each in metrics if each.name == "input_tokens")


async def test_what_is_sent_before_the_first_request_is_in_it(agent, scripted_model):
    scripted_model.script(say("Done."), say("Again."))
    first = await agent.run(forever())
    task = await agent.run("Go.")
    await task.send("Use tabs.")
    await first.cancel()
    await task.wait()
    assert ["Use tabs." in request.user_text for request in scripted_model.ledger] == [True]
    messages = await agent.sessions.messages(task.session_id)
    assert [each.text for each in messages] == ["Go.", "Use tabs.", "Done."]


async def forever():
    yield await asyncio.Future()


async def test_a_tool_can_steer_its_own_task(agent, scripted_model):
    async def nudge() -> None:
        await task.send("Use tabs.")

    scripted_model.script(call("nudge"), say("Done."))
    task = await agent.run("Go.", custom_tools=[nudge], max_turns=2)
    assert (await task.wait(10)).status == "completed"
    assert "Use tabs." in scripted_model.ledger[1].user_text


async def test_steering_buys_no_request_beyond_a_limit(agent, scripted_model):
    scripted_model.script(say("Nearly done.", delay=0.1), say("Again."))
    task = await agent.run("Go.", max_turns=1)
    await until(task, "token")
    await task.send("One more thing.")
    result = await task.wait()
    assert (result.error and result.error.code, len(scripted_model.ledger)) == ("limit", 1)


async def test_the_status_is_running_again_after_a_retry(agent, scripted_model):
    scripted_model.script(fail(429, retry_after=0), say("Done."))
    task = await agent.run("Go.")
    await task.wait()
    assert phases(task) == ["starting", "running", "retrying", "running", "completed"]


async def test_on_event_goes_on_after_a_cancelled_await_of_its_own(agent, scripted_model):
    seen = []

    async def listen(event):
        seen.append(event)
        raise asyncio.CancelledError

    scripted_model.script(say("Done."))
    task = await agent.run("Go.", on_event=listen)
    await task.wait()
    assert seen == task.stream.events


async def test_the_stream_can_be_read_on_another_event_loop(agent, scripted_model):
    async def read():
        async with asyncio.timeout(5):
            return [event async for event in task.stream]

    scripted_model.script(say("Done.", delay=0.05))
    task = await agent.run("Go.")
    assert await asyncio.to_thread(asyncio.run, read()) == task.stream.events


@pytest.mark.parametrize("fault", ["model", "prompt"])
def test_a_failed_result_travels_and_keeps_no_key_and_no_run(scripted_model, tmp_path, fault):
    agent = create_agent("native", repo_path=tmp_path, permission_mode="permissive")
    key = scripted_model.env["OPENAI_API_KEY"]

    async def turns():
        yield "Go."
        raise LookupError("No more turns.") from ValueError(key)

    def unused() -> None: ...

    scripted_model.script(fail(401, f"Bad key {key}") if fault == "model" else say("Done."))
    # On a loop that then ends, since a loop keeps its cancelled timers, and their contexts, for a while.
    result = asyncio.run(agent.prompt(turns(), custom_tools=[unused]))
    held, unused = weakref.ref(unused), None
    gc.collect()
    assert held() is None
    copy = pickle.loads(pickle.dumps(result))
    assert (copy.error.code, copy.usage) == ("auth" if fault == "model" else "internal", result.usage)
    with pytest.raises(CodeAgentError) as raised:
        result.raise_for_status()
    printed = "".join(traceback.format_exception(raised.value))
    assert key not in printed + repr(result)
    assert fault == "model" or "in turns" in printed
