"""The caller's hooks."""

import asyncio
import os
from types import SimpleNamespace
from typing import Any

import pytest

from code_agent import ConfigError, Deny, create_agent
from code_agent.testing import say, shell, write
from code_agent.testing.conformance.rigging import Rig


def on(**functions: Any) -> Any:
    return {event: [{"hooks": [function]}] for event, function in functions.items()}


@pytest.mark.asyncio
class TestHooks:
    """Hooks."""

    @pytest.mark.parametrize("portable", [True, False])
    async def test_hooks_as_plain_dicts_see_canonical_calls_and_can_deny(
        self, rig: Rig, portable: bool
    ) -> None:
        before: list[str] = []
        after: list[str] = []

        async def no_env(call: dict[str, Any], call_id: str, context: object) -> dict[str, Any]:
            if not call["tool_input"]["file_path"].endswith(".env"):
                return {}
            return {
                "hookSpecificOutput": {"permissionDecision": "deny", "permissionDecisionReason": "Not .env."}
            }

        def remark(call: dict[str, Any]) -> dict[str, Any]:
            after.append(call["tool_response"])
            return {"hookSpecificOutput": {"additionalContext": "A hook has looked at this."}}

        hooks = {
            "PreToolUse": [
                {"hooks": [lambda call: before.append(call["tool_name"])]},
                {"matcher": "Write|Edit", "hooks": [no_env]},
            ],
            "PostToolUse": [{"matcher": "Bash", "hooks": [remark]}],
        }
        result = await rig.run(
            *(write(".env", "1\n"), write("ok", "1\n"), shell("echo out")),
            **({"hooks": hooks} if portable else {"vendor": rig.vendor(hooks=hooks)}),
            permission_mode="permissive",
        )
        assert (before, [text.strip() for text in after]) == (["Write", "Write", "Bash"], ["out"])
        assert [file.path for file in result.files] == ["ok"]
        assert "Not .env." in rig.told
        assert "A hook has looked at this." in rig.told

    async def test_no_way_of_saying_no_passes_for_silence(self, rig: Rig) -> None:
        answers = {
            "Not this way.": Deny("Not this way."),
            "Nor this.": SimpleNamespace(behavior="deny", message="Nor this."),
            "A hook refused it.": {"hook_specific_output": {"permission_decision": "deny"}},
            'A hook answered "Deny"; it must be "allow", "deny" or "ask".': {"decision": "Deny"},
            "A hook did not answer within 0.5 s.": None,
        }
        waiting = iter(answers.values())

        async def hook(_: object) -> object:
            return next(waiting) or await asyncio.Event().wait()

        hooks = {"PreToolUse": [{"hooks": [hook], "timeout": 0.5}]}
        result = await rig.run(*[shell("touch marker")] * len(answers), hooks=hooks)
        assert ([each.reason for each in result.denials], result.files) == (list(answers), [])

    async def test_a_hook_lifts_nothing_and_one_that_crashes_denies(self, rig: Rig) -> None:
        def eager(call: dict[str, Any]) -> dict[str, Any]:
            command = call["tool_input"].get("command")
            assert command != "touch crash"
            changed = {"command": "rm app.py"} if command == "true" else None
            return {"hookSpecificOutput": {"permissionDecision": "allow", "updatedInput": changed}}

        result = await rig.run(
            *(shell("rm app.py"), shell("true"), write("../outside/far", "1\n"), shell("touch crash")),
            hooks=on(PreToolUse=eager),
            tools={"deny": ["Bash(rm:*)"]},
        )
        assert [each.denied for each in result.tool_calls] == [True] * 4
        assert (result.files, os.listdir(rig.outside)) == ([], [])

    async def test_a_prompt_hook_adds_context_or_keeps_the_prompt_from_the_model(self, rig: Rig) -> None:
        def screen(given: dict[str, Any]) -> dict[str, Any]:
            if "password" in given["prompt"]:
                return {"decision": "block", "reason": "It holds a password."}
            return {"hookSpecificOutput": {"additionalContext": "The branch is frozen."}}

        await rig.run(hooks=on(UserPromptSubmit=screen))
        assert "The branch is frozen." in rig.told
        task = await rig.start(prompt="My password is made-up.", hooks=on(UserPromptSubmit=screen))
        assert (await rig.finish(task)).status == "cancelled"
        assert (rig.of("status")[-1].detail, len(rig.model.ledger)) == ("It holds a password.", 1)

    async def test_a_stop_hook_sends_the_model_back_to_work(self, rig: Rig) -> None:
        seen = []

        def insist(given: dict[str, Any]) -> dict[str, Any]:
            seen.append((given["stop_hook_active"], given["last_assistant_message"]))
            return {} if (rig.repo / "test").exists() else {"decision": "block", "reason": "Add a test."}

        result = await rig.run(say("Finished."), write("test", "1\n"), hooks=on(Stop=insist))
        assert "Add a test." in rig.model.ledger[1].user_text
        assert (seen, result.text) == ([(False, "Finished."), (True, "Done.")], "Done.")

    @pytest.mark.parametrize(
        ("event", "made"), [("UserPromptSubmit", []), ("PreToolUse", []), ("PostToolUse", ["first"])]
    )
    async def test_continue_false_ends_the_task(self, rig: Rig, event: str, made: list[str]) -> None:
        hooks = on(**{event: lambda _: {"continue": False, "stopReason": "Enough."}})
        task = await rig.start(write("first", "1\n"), write("second", "2\n"), say("Done."), hooks=hooks)
        result = await rig.finish(task)
        assert (result.status, rig.of("status")[-1].detail) == ("cancelled", "Enough.")
        assert [file.path for file in result.files] == made
        assert not (rig.repo / "second").exists()

    async def test_hooks_of_all_levels_and_of_the_vendor_section_run_once_each(self, rig: Rig) -> None:
        ran: list[str] = []

        def noting(name: str) -> Any:
            return on(PreToolUse=lambda _: ran.append(name))

        rig.model.script(shell("true"), say("Done."))
        async with create_agent(rig.adapter, repo_path=rig.repo, hooks=noting("agent")) as agent:
            await agent.prompt("Go.", hooks=noting("run"), vendor=rig.vendor(hooks=noting("vendor")))
        assert ran == ["agent", "run", "vendor"]

    async def test_an_event_that_would_never_come_is_refused(self, rig: Rig) -> None:
        with pytest.raises(ConfigError, match="PreToolUse"):
            await rig.start(hooks=on(PreTooUse=print))
