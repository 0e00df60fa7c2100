"""A caller that uses anyio."""

import random

import anyio
import pytest

from code_agent.testing import say, shell, write
from code_agent.testing.conformance.rigging import Rig, running, until


@pytest.mark.asyncio
class TestScopes:
    """An anyio cancel scope or task group ends the task."""

    @pytest.mark.parametrize("way", ["prompt", "task", "conversation"])
    async def test_the_processes_are_gone_when_the_scope_exits(self, rig: Rig, way: str) -> None:
        seconds = f"60.{random.getrandbits(40)}"
        rig.model.script(shell(f"echo partial > made; (setsid sleep {seconds} &); sleep {seconds}"))

        async def work() -> None:
            if way == "prompt":
                await rig.agent.prompt("Wait.")
            elif way == "task":
                async with await rig.agent.run("Wait.") as task:
                    async for _ in task.stream:
                        pass
            else:
                async with rig.agent.conversation() as conversation:
                    await (await conversation.run("Wait.")).wait()

        async with anyio.create_task_group() as group:
            group.start_soon(work)
            await until(lambda: len(running(seconds)) == 2)
            group.cancel_scope.cancel()
        assert running(seconds) == []
        assert await rig.agent.sessions.undo(repo_path=rig.repo) == ["made"]

    async def test_a_change_is_applied_whole_or_not_at_all_when_the_scope_exits(self, rig: Rig) -> None:
        rig.model.script(write("made", "1\n"), say("Done."))
        result = await rig.agent.prompt("Go.", isolation="worktree")
        with anyio.move_on_after(0.003):
            await result.apply()
        then = result.applied, (rig.repo / "made").exists()
        await anyio.sleep(0.2)
        assert then == (result.applied, result.applied)
