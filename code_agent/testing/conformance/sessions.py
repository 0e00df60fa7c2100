"""Resuming, forking, conversations, steering and spares."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from unittest.mock import Mock

import pytest

from code_agent import CodeAgentError, ConfigError, create_agent
from code_agent.testing import call, read, say, shell, stall, think, write
from code_agent.testing.conformance.rigging import Rig, until


@pytest.mark.asyncio
class TestSessions:
    """Sessions and conversations."""

    async def test_resume_after_a_restart_under_the_new_policy(self, rig: Rig) -> None:
        first = await rig.run(
            [think("Hm."), say("Looking."), shell("echo the first output")],
            prompt="The first prompt.",
            session_id="a/b",
        )
        await rig.agent.aclose()
        async with create_agent(rig.adapter, repo_path=rig.repo) as rig.agent:
            second = await rig.run(
                shell("touch marker"),
                prompt="Again.",
                resume="a/b",
                tools={"deny": ["Bash"]},
                system_prompt="Be new.",
            )
            messages = await rig.agent.sessions.messages("a/b")
        assert (first.session_id, second.session_id, second.files) == ("a/b", "a/b", [])
        resumed = rig.model.ledger[2]
        assert all(text in resumed.text for text in ("The first prompt.", "Looking.", "Be new."))
        if rig.adapter.capabilities.resumes:
            assert ["the first output" in text for text in resumed.tool_results] == [True]
        assert [each.role for each in messages] == [
            *("user", "assistant", "tool_call", "tool_result", "assistant"),
            *("user", "tool_call", "tool_result", "assistant"),
        ]

    async def test_a_fork_and_a_branch_go_their_own_ways(self, rig: Rig) -> None:
        trunk = (await rig.run(prompt="The trunk.")).session_id
        branch = await rig.agent.sessions.branch(trunk, label="Plan B")
        fork = await rig.run(prompt="The fork.", resume=trunk, fork=True)
        assert fork.session_id != trunk
        texts = ("The trunk.", "The fork.", "Trunk again.")
        await rig.run(prompt="Trunk again.", resume=trunk)
        assert [text in rig.told for text in texts] == [True, False, True]
        await rig.run(prompt="The branch.", resume=branch.id)
        assert [text in rig.told for text in texts] == [True, False, False]

    @pytest.mark.parametrize("damage", ["gone", "garbled"])
    async def test_without_the_vendors_files_it_continues_from_the_transcript(
        self, rig: Rig, damage: str
    ) -> None:
        first = await rig.run(shell("echo the first output; echo 1 > made"), prompt="The first prompt.")
        state = Path(os.environ["CODE_AGENT_HOME"])
        for path in list(state.rglob("*.jsonl")):
            shutil.rmtree(path.parent, ignore_errors=True) if damage == "gone" else path.write_text(
                "{not json\n"
            )
        await rig.run(prompt="The second prompt.", resume=first.session_id)
        told = rig.model.ledger[-1].user_text
        assert [told.count(text) for text in ("The first prompt.", "The second prompt.")] == [1, 1]
        assert "the first output" in told and "made" in told

    async def test_a_cancelled_task_can_be_resumed_as_soon_as_its_last_event_is_seen(self, rig: Rig) -> None:
        task = await rig.start(shell("touch started; sleep 60"), prompt="The first prompt.")
        await until((rig.repo / "started").exists)
        with pytest.raises(ConfigError, match="in use"):
            await rig.agent.run("Me too.", resume=task.session_id)
        cancelling = asyncio.create_task(task.cancel())
        async for _ in task.stream:
            pass
        await rig.run(prompt="Go on.", resume=task.session_id)
        await cancelling
        assert "The first prompt." in rig.told
        assert len(rig.model.ledger[-1].tool_results) == rig.adapter.capabilities.resumes

    @pytest.mark.parametrize("store", [{}, {"store": None}], ids=["stored", "unstored"])
    async def test_a_conversation_keeps_its_connection_until_it_is_cleared(
        self, rig: Rig, store: dict[str, None], monkeypatch: pytest.MonkeyPatch
    ) -> None:
        rig.model.script(shell("echo > one"), say("One."), shell("echo > two"), say("Two."), say("Three."))
        monkeypatch.setattr(rig.adapter, "open", opening := Mock(wraps=rig.adapter.open))
        agent = create_agent(rig.adapter, repo_path=rig.repo, permission_mode="permissive", **store)
        async with agent, agent.conversation() as chat:
            one = await rig.finish(await chat.run("The first prompt."))
            two = await rig.finish(await chat.run("The second prompt."))
            rig.check_usage(two, first=2)
            assert opening.call_count == 1
            assert [[file.path for file in result.files] for result in (one, two)] == [["one"], ["two"]]
            assert (rig.told.count("The first prompt."), len(rig.model.ledger[-1].tool_results)) == (1, 2)
            await chat.clear()
            three = await chat.prompt("The third prompt.")
        assert (three.text, "The first prompt." in rig.told) == ("Three.", False)
        assert one.session_id == two.session_id != three.session_id
        assert bool(list(Path(os.environ["CODE_AGENT_HOME"]).glob("*sessions*"))) == (not store)

    async def test_an_async_iterable_gives_a_turn_each(self, rig: Rig) -> None:
        async def turns() -> AsyncIterator[str]:
            yield "The first prompt."
            yield "The second prompt."

        result = await rig.run(write("one", "1\n"), say("One."), write("two", "2\n"), prompt=turns())
        assert ["The second prompt." in request.text for request in rig.model.ledger] == [
            False,
            False,
            True,
            True,
        ]
        assert [file.path for file in result.files] == ["one", "two"]

    async def test_send_steers_a_running_task(self, rig: Rig) -> None:
        task = await rig.start(
            shell("touch started; until [ -e go ]; do sleep 0.01; done"), say("Changed course.")
        )
        await until((rig.repo / "started").exists)
        await task.send("Use tabs instead.")
        await asyncio.sleep(0.1)
        rig.put("go", "")
        result = await rig.finish(task)
        assert (result.status, result.text, rig.told.count("Use tabs instead.")) == (
            "completed",
            "Changed course.",
            1,
        )
        assert "Use tabs instead." in [
            each.text for each in await rig.agent.sessions.messages(task.session_id)
        ]
        with pytest.raises(CodeAgentError, match="has ended"):
            await task.send("Too late.")

    async def test_what_is_sent_during_the_last_reply_is_not_lost(self, rig: Rig) -> None:
        task = await rig.start([say("Nearly done."), stall(0.5)], say("And that too."))
        await until(lambda: rig.model.ledger)
        await task.send("One more thing.")
        result = await rig.finish(task)
        assert (result.status, result.text, rig.told.count("One more thing.")) == (
            "completed",
            "And that too.",
            1,
        )

    async def test_a_spare_is_used_once_and_is_never_stale(self, rig: Rig) -> None:
        rig.put("AGENTS.md", "The old rule.")
        await rig.agent.warm()
        assert rig.model.ledger == []
        rig.put("AGENTS.md", "The new rule.")
        for number in range(4):
            rig.put("app.py", f"x = {number}\n")
            await rig.run(read("app.py"), call("TodoRead"), prompt=f"Prompt {number}.")
            assert [f"Prompt {each}." in rig.told for each in range(4)] == [
                each == number for each in range(4)
            ]
            assert ("The new rule." in rig.told, "The old rule." in rig.told) == (True, False)
        key = "sk-another-tenants-key"
        await rig.run(auth={"anthropic_api_key": key, "openai_api_key": key})
        assert rig.model.ledger[-1].api_key == key
