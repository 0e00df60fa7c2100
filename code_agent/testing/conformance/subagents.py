"""Sub-agents."""

import asyncio
import os
import random

import pytest

from code_agent import tool
from code_agent.testing import call, fail, read, say, shell, write
from code_agent.testing.conformance.rigging import Rig, running, until


@pytest.mark.asyncio
class TestSubAgents:
    """Sub-agents."""

    async def test_a_sub_agent_has_a_fresh_context_and_counts_in_its_parent(self, rig: Rig) -> None:
        steps = (
            write("made", "1\n"),
            shell("touch denied"),
            write("../outside/far", "1\n"),
            call("Agent", prompt="Go."),
        )
        rig.model.script(*steps, say("The child's report."), when="Child job")
        result = await rig.run(
            call("Agent", prompt="Child job."),
            prompt="The parent's secret.",
            tools={"deny": ["Bash(touch:*)"]},
        )
        *inner, outer = result.tool_calls
        assert (outer.name, outer.output, result.text) == ("Agent", "The child's report.", "Done.")
        assert [(each.is_error, each.denied) for each in inner] == [
            (False, False),
            *[(True, True)] * 2,
            (True, False),
        ]
        assert {each.parent_call_id for each in (*inner, *rig.of("diff"))} == {outer.call_id}
        said = "".join(each.content for each in rig.of("token") if each.parent_call_id == outer.call_id)
        assert said == "The child's report."
        assert ([file.path for file in result.files], os.listdir(rig.outside)) == (["made"], [])
        child = rig.model.ledger[1]
        assert ("The parent's secret." in child.text, "Agent" in child.tools) == (False, False)
        assert child.model == rig.model.ledger[0].model

    async def test_a_named_one_has_its_own_prompt_tools_and_model(self, rig: Rig) -> None:
        reviewer = {
            "description": "Reviews.",
            "prompt": "Be picky.",
            "tools": ["Read"],
            "model": "in-house-7b",
        }
        writer = {"description": "Reads.", "prompt": "Read.", "tools": ["Read"]}
        rig.model.script(read("app.py"), shell("touch no"), say("Fine."), when="Review job")
        rig.model.script(write("no", "1\n"), say("Could not."), when="Read job")
        result = await rig.run(
            call("Agent", prompt="Review job.", subagent_type="reviewer"),
            call("Agent", prompt="Read job.", subagent_type="reader"),
            agents={"reviewer": reviewer, "reader": writer},
        )
        assert (rig.model.ledger[1].model, "Be picky." in rig.model.ledger[1].text) == ("in-house-7b", True)
        assert [each.is_error for each in result.tool_calls] == [False, True, False, True, False]
        assert result.files == []

    async def test_sub_agents_of_one_reply_run_at_the_same_time(self, rig: Rig) -> None:
        barrier = asyncio.Barrier(2)

        @tool
        async def meet() -> str:
            await asyncio.wait_for(barrier.wait(), 20)
            return "met"

        for name in ("Left job", "Right job"):
            rig.model.script(call("meet"), say(name), when=name)
        both = [call("Agent", prompt="Left job."), call("Agent", prompt="Right job.")]
        result = await rig.run(both, custom_tools=[meet])
        # Calls that a script makes at the same time have no order, but the model gets each one's own result.
        assert sorted(each.output for each in result.tool_calls) == ["Left job", "Right job", "met", "met"]
        left, right = rig.model.ledger[-1].tool_results
        assert "Left job" in left and "Right job" in right

    async def test_its_failure_is_an_error_result(self, rig: Rig) -> None:
        rig.model.script(fail(403, "Not for you."), when="Child job", repeat=True)
        result = await rig.run(call("Agent", prompt="Child job."))
        assert (result.tool_calls[0].is_error, "Not for you." in rig.told) == (True, True)

    async def test_cancel_ends_it(self, rig: Rig) -> None:
        seconds = f"60.{random.getrandbits(40)}"
        rig.model.script(shell(f"sleep {seconds}"), when="Child job")
        task = await rig.start(call("Agent", prompt="Child job."))
        await until(lambda: running(seconds))
        await task.cancel()
        assert running(seconds) == []
        assert [each.name for each in (await rig.finish(task)).tool_calls] == ["Bash", "Agent"]
