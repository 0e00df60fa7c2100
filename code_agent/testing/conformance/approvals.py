"""Asking the caller."""

import asyncio
import os
import threading
from typing import Any

import pytest

from code_agent import Allow, ApprovalRequest, Deny, UnsupportedError, create_agent
from code_agent.testing import edit, read, shell, write
from code_agent.testing.conformance.rigging import Rig


@pytest.mark.asyncio
class TestApprovals:
    """Approvals."""

    async def test_the_request_shows_the_call_the_reason_and_the_diff(self, rig: Rig) -> None:
        asked: list[tuple[ApprovalRequest, str]] = []

        def approver(request: ApprovalRequest) -> bool:
            asked.append((request, (rig.repo / "app.py").read_text()))
            return True

        steps = read("app.py"), edit("app.py", "x = 1", "x = 5")
        await rig.run(*steps, permission_mode="strict", on_approval=approver)
        ((request, meanwhile),) = asked
        assert (request.name, request.input["file_path"]) == ("Edit", str(rig.repo / "app.py"))
        assert "strict" in request.reason
        assert "-x = 1\n+x = 5\n" in str(request.diff)
        assert (meanwhile, (rig.repo / "app.py").read_text()) == ("x = 1\ny = 2\n", "x = 5\ny = 2\n")
        phases = [event.phase for event in rig.of("status")]
        assert phases == ["starting", "running", "awaiting_approval", "running", "completed"]

    async def test_the_model_sees_why_it_was_denied(self, rig: Rig) -> None:
        reasons = {"Write": "No new files today.", "Bash": "Stay in the box."}
        result = await rig.run(
            write("new", "1\n"),
            shell("touch marker", escalate=True),
            permission_mode="strict",
            on_approval=lambda request: Deny(reasons[request.name]),
        )
        assert result.files == []
        assert {each.name: each.reason for each in result.denials} == reasons
        assert all(reason in rig.told for reason in reasons.values())

    async def test_changed_input_runs_and_is_judged_again(self, rig: Rig) -> None:
        def approver(request: ApprovalRequest) -> Allow:
            if request.name == "Bash":
                return Allow(input={**request.input, "command": "touch instead"})
            name = "secret.key" if request.input["content"] == "2\n" else "moved.txt"
            return Allow(input={"file_path": name, "content": "changed\n"})

        result = await rig.run(
            write("one", "1\n"),
            write("two", "2\n"),
            shell("touch wanted", escalate=True),
            permission_mode="strict",
            on_approval=approver,
            tools={"deny": ["Edit(*.key)"]},
        )
        assert [file.path for file in result.files] == ["instead", "moved.txt"]
        assert (rig.repo / "moved.txt").read_text() == "changed\n"
        assert [each.denied for each in result.tool_calls] == [False, True, False]

    async def test_always_lasts_for_one_task_and_one_question(self, rig: Rig) -> None:
        asked: list[str] = []

        async def approver(request: ApprovalRequest) -> Allow:
            asked.append(os.path.basename(request.input["file_path"]))
            return Allow(always=True)

        options: dict[str, Any] = {"permission_mode": "strict", "on_approval": approver}
        await rig.run(write("a", "1\n"), write("b", "1\n"), write(rig.outside / "c", "1\n"), **options)
        await rig.run(write("d", "1\n"), **options)
        assert asked == ["a", "c", "d"]
        assert (rig.repo / "b").exists()

    async def test_always_does_not_approve_a_call_that_was_corrected(self, rig: Rig) -> None:
        step = shell("touch ../outside/marker", escalate=True)
        await rig.run(step, step, on_approval=lambda _: Allow(input={"command": "echo >> safe"}, always=True))
        assert (os.listdir(rig.outside), (rig.repo / "safe").read_text()) == ([], "\n\n")

    @pytest.mark.parametrize("kind", ["absent", "raises", "hangs", "blocks", "answers nonsense"])
    async def test_without_a_yes_the_call_is_denied(self, rig: Rig, kind: str) -> None:
        release = threading.Event()

        async def hangs(_: ApprovalRequest) -> None:
            await asyncio.Event().wait()

        approvers = {
            "raises": lambda _: 1 / 0,
            "hangs": hangs,
            "blocks": lambda _: release.wait(),
            "answers nonsense": lambda _: "no",
        }
        step = shell("touch ../outside/marker", escalate=True)
        result = await rig.run(step, on_approval=approvers.get(kind), approval_timeout=0.2)
        release.set()
        assert os.listdir(rig.outside) == []
        assert result.denials[0].reason in rig.told

    async def test_cancel_while_a_person_is_being_asked(self, rig: Rig) -> None:
        asked = asyncio.Event()

        async def approver(_: ApprovalRequest) -> None:
            asked.set()
            await asyncio.Event().wait()

        task = await rig.start(write("new", "1\n"), permission_mode="strict", on_approval=approver)
        await asked.wait()
        await task.cancel()
        result = await rig.finish(task)
        assert (result.status, result.files) == ("cancelled", [])

    async def test_rules_merge_over_the_levels(self, rig: Rig) -> None:
        rules = {"allow": ["Bash", "Read"], "deny": ["Bash(touch:*)"]}
        async with create_agent(rig.adapter, repo_path=rig.repo, tools=rules) as rig.agent:
            result = await rig.run(
                *(shell("touch a"), shell("mkdir b"), shell("echo > c"), write("d", "1\n"), read("app.py")),
                tools={"allow": ["Bash", "Write"], "deny": ["Bash(mkdir:*)"]},
                permission_mode="permissive",
            )
        assert [each.denied for each in result.tool_calls] == [True, True, False, True, True]
        assert sorted(os.listdir(rig.repo)) == [".git", "app.py", "c"]

    async def test_without_a_sandbox_each_command_is_an_ask(self, rig: Rig) -> None:
        os.environ["CODE_AGENT_BWRAP"] = "/bin/false"
        with pytest.raises(UnsupportedError, match=r"no sandbox.*on_approval.*external"):
            await rig.agent.run("Work.")
        with pytest.raises(UnsupportedError, match=r"Read\(\.env\) cannot bind"):
            await rig.agent.run("Work.", permission_mode="permissive", tools={"deny": ["Read(.env)"]})
        assert rig.model.ledger == []
        steps = shell("touch yes"), shell("touch no")
        await rig.run(*steps, on_approval=lambda request: request.input["command"] == "touch yes")
        await rig.run(shell("touch external"), sandbox="external")
        await rig.run(write("written", "1\n"), tools={"deny": ["Bash"]})
        assert sorted(os.listdir(rig.repo)) == [".git", "app.py", "external", "written", "yes"]
