"""Memory, and a model as approver."""

import json
from contextlib import aclosing
from typing import Any

import pytest

from code_agent import Memory, ModelApprover
from code_agent._system.programs import state_folder
from code_agent.testing import call, say, shell, write
from code_agent.testing.conformance.rigging import Rig


@pytest.mark.asyncio
class TestMemory:
    """Memory."""

    async def test_notes_reach_a_warm_task_and_its_tools_but_not_its_commands(self, rig: Rig) -> None:
        memory = Memory(rig.repo)
        await rig.agent.warm(memory=True)
        old = await memory.add("Deploy on Fridays.")
        result = await rig.run(
            call("MemorySave", type="feedback", text="テストは pytest で実行する"),
            call("MemorySearch", query="実行"),
            call("MemoryForget", id=old.id),
            shell(f"grep -rlas Fridays '{state_folder()}' || echo hidden"),
            memory=True,
        )
        assert "Deploy on Fridays." in rig.model.ledger[0].user_text
        assert [each.is_error for each in result.tool_calls] == [False] * 4
        assert "テストは pytest で実行する" in result.tool_calls[1].output
        assert (result.tool_calls[3].output.split()[0], result.files) == ("hidden", [])
        assert [(note.type, note.text) for note in await memory.list()] == [
            ("feedback", "テストは pytest で実行する")
        ]


@pytest.mark.asyncio
class TestModelApprover:
    """A model as approver."""

    async def test_it_judges_its_own_adapters_task_with_no_tools_and_on_its_account(self, rig: Rig) -> None:
        allow = say(json.dumps({"verdict": "allow", "reason": "Asked for."}))
        rig.model.script(allow, write(str(rig.repo / "by-the-judge"), "1\n"), allow, when="user_messages")
        async with aclosing(ModelApprover(rig.agent)) as approver:
            options: dict[str, Any] = {"permission_mode": "strict", "on_approval": approver}
            task = await rig.start(write("made", "1\n"), write("not", "1\n"), say("Done."), **options)
            result = await rig.finish(task)
        assert (result.status, [file.path for file in result.files]) == ("completed", ["made"])
        assert "tried to use a tool" in result.denials[0].reason
        judge = rig.model.ledger[1]
        assert '["Do the work."]' in judge.user_text
        assert not any(name.endswith(("Read", "Edit", "Bash", "shell", "Agent")) for name in judge.tools)
        paid = [
            each.value for each in rig.of("metric") if each.name == "input_tokens" and each.parent_call_id
        ]
        assert paid[0] == judge.usage.input_tokens
