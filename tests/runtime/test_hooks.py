"""The corners of hooks. Compaction is here, not in the conformance suite: each vendor has its own trigger."""

import pytest

from code_agent import ConfigError, Deny, create_agent
from code_agent.testing import fail, say, shell, write

OVERFLOW = [*[[say("word " * 500), shell("true")]] * 3, fail(400, code="context_overflow")]
SMALL_WINDOW = {"model": "gpt-5.5", "vendor": {"openai": {"config": {"model_auto_compact_token_limit": 500}}}}


@pytest.mark.parametrize(
    ("adapter", "steps", "options"),
    [("claude", OVERFLOW, {}), ("codex", [shell("true")], SMALL_WINDOW), ("native", OVERFLOW, {})],
)
async def test_a_hook_hears_of_compaction(adapter, steps, options, scripted_model, tmp_path):
    heard = []
    scripted_model.script(*steps, say("<summary>So far.</summary>"), say("Done."))
    async with create_agent(adapter, repo_path=tmp_path, **options) as agent:
        result = await agent.prompt("Go.", hooks={"PreCompact": [{"hooks": [heard.append]}]})
    assert (result.text, [each["hook_event_name"] for each in heard]) == ("Done.", ["PreCompact"])


@pytest.fixture
async def agent(scripted_model, tmp_path):
    async with create_agent("native", repo_path=tmp_path) as agent:
        yield agent


def on(event, *functions, **entry):
    return {event: [{"hooks": list(functions), **entry}]}


def once(payload):
    return None if payload["stop_hook_active"] else Deny("Run the tests.")


def broken(payload):
    raise ValueError("broken")


@pytest.mark.parametrize("answer", [{"continue": False}, {"decision": "Block"}, {"updatedInput": {"a": 1}}])
async def test_a_stopped_prompt_never_reaches_the_model(answer, agent, scripted_model):
    scripted_model.script(say("Done."))
    hooks = on("UserPromptSubmit", lambda given: answer if "private" in given["prompt"] else None)
    async with agent.conversation(hooks=hooks) as conversation:
        assert (await conversation.prompt("This is private.")).status != "completed"
        assert (await conversation.prompt("Hello.")).status == "completed"
    assert "This is private." not in scripted_model.ledger[0].text


async def test_what_a_stop_hook_formats_is_the_tasks_change(agent, scripted_model, tmp_path):
    scripted_model.script(write("a.txt", "plain\n"), say("Done."))
    result = await agent.prompt("Go.", hooks=on("Stop", lambda _: (tmp_path / "a.txt").write_text("neat\n")))
    assert "+neat" in result.diff
    await result.undo()
    assert not (tmp_path / "a.txt").exists()


@pytest.mark.parametrize("functions", [(once, broken), (broken, once)])
async def test_a_failing_stop_hook_silences_no_other(functions, agent, scripted_model):
    scripted_model.script(say("Done."), say("They pass."))
    assert (await agent.prompt("Go.", hooks=on("Stop", *functions))).text == "They pass."


async def test_a_failing_stop_hook_can_block(agent, scripted_model):
    scripted_model.script(say("Done."), say("Again."))
    hooks = on("Stop", lambda given: given["stop_hook_active"] or broken(given), on_failure="block")
    assert (await agent.prompt("Go.", hooks=hooks)).text == "Again."


async def test_text_sent_during_a_stop_hook_goes_with_its_reason(agent, scripted_model):
    async def hook(given):
        if not given["stop_hook_active"]:
            await task.send("And the docs.")
        return once(given)

    scripted_model.script(say("Done."), say("Both done."))
    await (task := await agent.run("Go.", hooks=on("Stop", hook))).wait()
    assert all(each in scripted_model.ledger[1].user_text for each in ("Run the tests.", "And the docs."))


async def test_added_context_survives_a_failover(scripted_model, tmp_path):
    scripted_model.script(fail(401), say("Done."))
    hooks = on("UserPromptSubmit", lambda given: {"additionalContext": f"About {given['prompt']}"})
    async with create_agent(["native", "native"], repo_path=tmp_path, hooks=hooks) as agent:
        await (task := await agent.run("one")).send("two")
        await task.wait()
    assert all(each in scripted_model.ledger[1].user_text for each in ("About one", "About two"))


async def test_context_from_before_a_call_comes_with_its_result(agent, scripted_model):
    scripted_model.script(shell("true"), say("Done."))
    await agent.prompt("Go.", hooks=on("PreToolUse", lambda _: {"additionalContext": "Mind the freeze."}))
    assert "Mind the freeze." in scripted_model.ledger[1].tool_results[0]


@pytest.mark.parametrize("entry", [{"matcher": "Bash"}, {"timeout": "5"}, {"on_failure": "stop"}])
async def test_a_setting_that_would_do_nothing_is_refused(entry, agent):
    with pytest.raises(ConfigError, match=next(iter(entry))):
        await agent.run("Go.", hooks=on("Stop", once, **entry))
