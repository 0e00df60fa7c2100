"""Events, usage, credentials and the life of a task."""

import asyncio
import os
import random
import time
from itertools import groupby
from typing import Any

import genai_prices
import pytest

from code_agent import ConfigError, Event, create_agent
from code_agent.testing import call, edit, read, say, shell, stall, think, write
from code_agent.testing.conformance.rigging import Rig, children, running, until


def outline(events: list[Event]) -> list[str]:
    """Each event's kind, with runs of tokens and of metrics as one."""

    def label(event: Event) -> str:
        return event.phase if event.type == "status" else event.type

    return [kind for kind, _ in groupby(map(label, events))]


@pytest.mark.asyncio
class TestTasks:
    """Tasks, events, usage and cancel."""

    async def test_one_edit_gives_the_same_events_in_the_same_order(self, rig: Rig) -> None:
        result = await rig.run(
            read("app.py"), [think("Small."), say("Editing."), edit("app.py", "x = 1", "x = 5")]
        )
        assert outline(rig.events) == [
            *("starting", "running"),
            *("tool_call", "tool_result", "metric"),
            *("reasoning", "token", "tool_call", "tool_result", "file_write", "diff", "metric"),
            *("token", "metric", "completed"),
        ]
        path = str(rig.repo / "app.py")
        assert [(each.name, each.input) for each in rig.of("tool_call")] == [
            ("Read", {"file_path": path}),
            ("Edit", {"file_path": path, "old_string": "x = 1", "new_string": "x = 5"}),
        ]
        (diff,) = rig.of("diff")
        assert (diff.path, diff.added, diff.removed) == ("app.py", 1, 1)
        assert diff.diff == result.diff
        assert result.diff.endswith("--- a/app.py\n+++ b/app.py\n@@ -1,2 +1,2 @@\n-x = 1\n+x = 5\n y = 2\n")
        assert (result.text, result.adapter) == ("Done.", rig.adapter.name)

    async def test_each_task_has_its_own_usage_and_cost(self, rig: Rig) -> None:
        for name in ("first", "second"):
            first = len(rig.model.ledger)
            result = await rig.run([think("Two."), say("Both."), write(name, "1\n"), shell(f"cat {name}")])
            assert [(each.name, each.is_error) for each in result.tool_calls] == [
                ("Write", False),
                ("Bash", False),
            ]
            billed = [
                genai_prices.calc_price(
                    genai_prices.Usage(
                        input_tokens=request.usage.input_tokens,
                        cache_read_tokens=request.usage.cached_input_tokens,
                        cache_write_tokens=request.usage.cache_write_tokens,
                        output_tokens=request.usage.output_tokens,
                    ),
                    request.model,
                ).total_price
                for request in rig.model.ledger[first:]
            ]
            assert result.usage.cost_usd == pytest.approx(float(sum(billed)))
            assert result.usage.requests == len(billed) == 2

    async def test_an_unknown_model_has_no_cost_and_can_still_edit(self, rig: Rig) -> None:
        result = await rig.run(write("new.txt", "new\n"), model="in-house-7b")
        assert result.usage.cost_usd is None
        assert {request.model for request in rig.model.ledger} == {"in-house-7b"}
        assert (rig.repo / "new.txt").read_text() == "new\n"

    async def test_tokens_arrive_while_the_model_is_still_speaking(self, rig: Rig) -> None:
        task = await rig.start([say("Grüße, 世界 🙂", chunks=6), stall()])
        heard = ""
        async for event in task.stream:
            if event.type == "token" and (heard := heard + event.content) == "Grüße, 世界 🙂":
                break
        assert task.status == "running"
        await rig.agent.cancel(task.id)
        assert (await rig.finish(task)).status == "cancelled"
        assert len(rig.of("token")) == 6

    async def test_search_tools_have_canonical_names(self, rig: Rig) -> None:
        result = await rig.run(call("Grep", pattern="y = "), call("Glob", pattern="*.py"))
        assert [(each.name, "app.py" in each.output) for each in result.tool_calls] == [
            ("Grep", True),
            ("Glob", True),
        ]

    async def test_failed_and_unknown_calls_have_error_results(self, rig: Rig) -> None:
        result = await rig.run(shell("echo no luck; exit 3"), read("absent.txt"), call("Teleport", to="Mars"))
        assert [(each.is_error, each.denied) for each in result.tool_calls] == [(True, False)] * 3
        assert "no luck" in result.tool_calls[0].output
        assert "no luck" in rig.told

    async def test_the_prompt_and_instructions_reach_the_model_as_text(self, rig: Rig) -> None:
        secret = rig.put(rig.outside / "secret.txt", "the secret text")
        rig.put("AGENTS.md", "Indent with three spaces.")
        rig.put("CLAUDE.md", "Never use semicolons.")
        prompt = f"/clear @{secret} $(date) 'quoted' \"too\"\n" + "long " * 40_000 + "end"
        await rig.run(prompt=prompt, system_prompt="Answer in French.")
        assert prompt in rig.model.ledger[0].user_text
        assert "the secret text" not in rig.told
        for text in ("Indent with three spaces.", "Never use semicolons.", "Answer in French."):
            assert rig.told.count(text) == 1

    async def test_the_system_prompt_can_be_replaced(self, rig: Rig) -> None:
        await rig.run()
        own = max(rig.model.ledger[0].system.splitlines(), key=len)
        await rig.run(system_prompt={"replace": "You are a poet."}, tools={"deny": ["Bash"]})
        assert "You are a poet." in rig.model.ledger[1].system
        assert own not in rig.model.ledger[1].system

    async def test_reasoning_changes_the_request(self, rig: Rig) -> None:
        await rig.run(reasoning="low")
        await rig.run(profile="high")
        keys = ("reasoning", "reasoning_effort", "thinking", "output_config")
        low, high = (str([request.body.get(key) for key in keys]) for request in rig.model.ledger)
        assert "low" in low
        assert "high" in high

    async def test_a_key_for_one_run_is_used_for_that_run_alone(self, rig: Rig) -> None:
        key = "sk-for-this-run-alone"
        await rig.run(auth={"anthropic_api_key": key, "openai_api_key": key})
        await rig.run()
        assert rig.model.ledger[0].api_key == key
        assert rig.model.ledger[1].api_key in rig.model.env.values()

    async def test_missing_credentials_name_what_to_set_within_a_second(self, rig: Rig) -> None:
        for name in rig.model.env:
            del os.environ[name]
        started = time.monotonic()
        with pytest.raises(ConfigError, match=r"[A-Z]+_API_KEY"):
            await rig.agent.run("Hello.")
        assert time.monotonic() - started < 1

    async def test_a_host_inside_another_agent_changes_nothing(self, rig: Rig) -> None:
        await rig.run()
        os.environ.update(
            CLAUDECODE="1",
            CLAUDE_CODE_SIMPLE="1",
            CLAUDE_CODE_ENTRYPOINT="cli",
            CLAUDE_CODE_SHELL_PREFIX="/bin/false",
            CLAUDE_CODE_MAX_OUTPUT_TOKENS="7",
            CODEX_SANDBOX="seatbelt",
            CODEX_SANDBOX_NETWORK_DISABLED="1",
            CODEX_THREAD_ID="outer",
        )
        await rig.adapter.aclose()
        result = await rig.run(shell("echo ran > inside"), write(rig.outside / "out", "no\n"))
        assert [each.denied for each in result.tool_calls] == [False, True]
        assert (rig.repo / "inside").exists()
        before, after = rig.model.ledger[:2]
        assert (after.tools, after.body.get("max_tokens")) == (before.tools, before.body.get("max_tokens"))

    async def test_on_event_sees_every_event_and_may_raise(self, rig: Rig) -> None:
        plain: list[Event] = []
        awaited: list[Event] = []

        def crashing(event: Event) -> None:
            plain.append(event)
            raise RuntimeError("a bug of the caller's")

        async def patient(event: Event) -> None:
            await asyncio.sleep(0.001)
            awaited.append(event)

        for listener, seen in ((crashing, plain), (patient, awaited)):
            await rig.run(on_event=listener)
            assert seen == rig.events

    @pytest.mark.parametrize("mode", ["auto", "permissive"])
    async def test_cancel_ends_a_command_and_its_detached_child(self, rig: Rig, mode: str) -> None:
        seconds = f"60.{random.getrandbits(40)}"
        task = await rig.start(
            shell(f"echo partial > made; (setsid sleep {seconds} &); sleep {seconds}"), permission_mode=mode
        )
        await until(lambda: len(running(seconds)) == 2)
        await task.cancel()
        assert running(seconds) == []
        result = await rig.finish(task)
        assert (result.status, result.error) == ("cancelled", None)
        assert [file.path for file in result.files] == [each.path for each in rig.of("diff")] == ["made"]
        assert [each.is_error for each in result.tool_calls] == [True]
        rig.check_usage(result)
        assert sorted(os.listdir(rig.repo)) == [".git", "app.py", "made"]
        assert len(rig.model.ledger) == 1

    async def test_leaving_the_stream_and_closing_from_another_task_leaves_nothing(self, rig: Rig) -> None:
        before = children()
        task_id, stream = await rig.start([say("One token, then silence."), stall()])
        async for event in stream:
            if event.type == "token":
                break
        await asyncio.create_task(rig.agent.aclose())
        assert (await rig.agent.wait_for_completion(task_id)).status == "cancelled"
        assert children() <= before

    async def test_a_wait_that_times_out_leaves_the_task_running(self, rig: Rig) -> None:
        task = await rig.start([stall(0.5), say("Late.")])
        with pytest.raises(TimeoutError):
            await rig.agent.wait_for_completion(task.id, timeout=0.05)
        assert (await rig.finish(task)).text == "Late."

    async def test_cancelling_prompt_cancels_its_task(self, rig: Rig) -> None:
        rig.model.script(stall())
        seen: list[Any] = []
        waiting = asyncio.create_task(rig.agent.prompt("Wait.", on_event=seen.append))
        await until(lambda: rig.model.ledger)
        waiting.cancel()
        await asyncio.wait([waiting])
        assert waiting.cancelled()
        assert seen[-1].phase == "cancelled"

    async def test_prompt_sync_works_from_threads(self, rig: Rig) -> None:
        rig.model.script(say("Hello."), repeat=True)
        calls = (asyncio.to_thread(rig.agent.prompt_sync, "Hi.") for _ in range(2))
        assert [result.text for result in await asyncio.gather(*calls)] == ["Hello.", "Hello."]

    async def test_tasks_at_once_stay_apart_and_within_max_concurrency(self, rig: Rig) -> None:
        async with create_agent(rig.adapter, max_concurrency=2) as agent:
            tasks = []
            for name in ("ant", "bee", "cat"):
                (rig.outside / name).mkdir()
                rig.model.script([stall(0.3), shell(f"echo > {name}")], say(name), when=f"Feed the {name}")
                tasks.append(await agent.run(f"Feed the {name}.", repo_path=rig.outside / name))
            assert [task.status == "queued" for task in tasks] == [False, False, True]
            results = [await rig.finish(task) for task in tasks]
        assert [(result.text, [file.path for file in result.files]) for result in results] == [
            (name, [name]) for name in ("ant", "bee", "cat")
        ]
        assert sum(result.usage.input_tokens for result in results) == rig.model.usage.input_tokens
