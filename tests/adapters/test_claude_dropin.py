"""The same program runs through claude-agent-sdk itself and through `code_agent.query`."""

import asyncio
import json
import os
import random
import shutil
import subprocess
import sys
from contextlib import aclosing
from dataclasses import fields
from functools import partial
from itertools import groupby

import claude_agent_sdk as sdk
import pytest
from claude_agent_sdk import AgentDefinition, ClaudeAgentOptions, HookMatcher

from code_agent import UnsupportedError, query
from code_agent.testing import call, drop, fail, say, shell, stall, think, write
from code_agent.testing.conformance.rigging import children, running, until

ADAPTERS = ["claude", "codex", "native"]
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


@sdk.tool("add", "Add two numbers.", {"a": int, "b": int})
async def add(arguments):
    return {"content": [{"type": "text", "text": str(arguments["a"] + arguments["b"])}]}


@sdk.tool("peek", "Look.", {}, sdk.ToolAnnotations(readOnlyHint=True))
async def peek(arguments):
    return {"content": [{"type": "text", "text": "seen"}]}


CALC = {"calc": sdk.create_sdk_mcp_server("calc", tools=[add, peek])}


def shape(message):
    """What a program can rely on: not ids, timings, or the wording of built-in tools."""
    match message:
        case sdk.SystemMessage(subtype="init", data=data):
            servers = [(each["name"], each["status"]) for each in data["mcp_servers"]]
            own = sorted(name for name in data["tools"] if name.startswith("mcp__calc"))
            return "init", data["cwd"], data["permissionMode"], servers, own
        case sdk.AssistantMessage(content=[block]):
            said = "" if message.error else getattr(block, "text", None) or getattr(block, "thinking", None)
            body = (block.name, block.input) if isinstance(block, sdk.ToolUseBlock) else said
            return type(block).__name__, body, message.error, bool(message.parent_tool_use_id)
        case sdk.UserMessage(content=[sdk.ToolResultBlock() as block]):
            listed = isinstance(block.content, list) and block.content[0]["type"]
            return "result", bool(block.is_error), listed, bool(message.parent_tool_use_id)
        case sdk.UserMessage():
            return "user", message.content, bool(message.parent_tool_use_id)
        case sdk.StreamEvent(event=event):
            kind = (event.get("delta") or event.get("content_block") or {}).get("type")
            stop = event.get("delta", {}).get("stop_reason")
            return None if kind == "signature_delta" else (event["type"], event.get("index"), kind, stop)
        case sdk.ResultMessage():
            denied = [(each["tool_name"], each["tool_input"]) for each in message.permission_denials]
            ending = message.subtype, message.is_error, message.terminal_reason
            return *ending, None if message.is_error else message.result, message.structured_output, denied
    return None


@pytest.fixture
def repo(tmp_path):
    (folder := tmp_path.resolve() / "repo").mkdir()
    return folder


@pytest.fixture
def compare(scripted_model, repo):
    """Runs `program(ask)` on the SDK and on each adapter. Gives the files, and what the program returned."""

    async def once(run_query, program):
        seen = []

        async def ask(prompt="Do the work.", **options):
            first, messages = len(scripted_model.ledger), []
            try:
                async for message in run_query(
                    prompt=prompt, options=ClaudeAgentOptions(cwd=repo, **options)
                ):
                    messages.append(message)
            except sdk.ResultError as error:
                seen.append(("raised", error.subtype, error.terminal_reason))
            for form, run in groupby(filter(None, map(shape, messages))):
                seen.extend([form] if form[0] == "content_block_delta" else run)
            last, billed = messages[-1], [each.usage for each in scripted_model.ledger[first:]]
            if not last.is_error and not options.get("resume") and not options.get("continue_conversation"):

                def total(key):
                    return sum(each[key] for each in last.model_usage.values())

                assert total("outputTokens") == sum(each.output_tokens for each in billed)
                assert total("costUSD") == pytest.approx(last.total_cost_usd) and last.total_cost_usd > 0
                kinds = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")
                assert sum(map(total, kinds)) == sum(each.input_tokens for each in billed)
            return messages

        shutil.rmtree(repo)
        repo.mkdir()
        answer = await program(ask)
        return seen, {path.name: path.read_text() for path in repo.iterdir()}, answer

    async def compare(program, adapters=ADAPTERS):
        real = await once(sdk.query, program)
        for adapter in adapters:
            ours = await once(partial(query, adapter=adapter), program)
            for mine, theirs in zip(ours, real, strict=True):
                assert mine == theirs, adapter
        return real[1:]

    return compare


async def test_messages_and_partial_messages(compare, scripted_model, repo):
    async def program(ask):
        scripted_model.script(
            [think("Two things."), say("Working."), call("calc.add", a=1, b=2), write(repo / "a", "1\n")],
            say("All done."),
        )
        allowed = ["mcp__calc__add", "Write"]
        messages = await ask(mcp_servers=CALC, allowed_tools=allowed, include_partial_messages=True)
        deltas = [each.event.get("delta", {}) for each in messages if isinstance(each, sdk.StreamEvent)]
        results = [each.content[0] for each in messages if isinstance(each, sdk.UserMessage)]
        last = messages[-1]
        assert last.session_id == messages[0].data["session_id"]
        assert last.usage["output_tokens"] == sum(
            each.usage.output_tokens for each in scripted_model.ledger[-2:]
        )
        assert [each.model for each in messages if isinstance(each, sdk.AssistantMessage)][
            -1
        ] in last.model_usage
        return "".join(each.get("text", "") for each in deltas), results[0].content, last.num_turns

    assert await compare(program) == ({"a": "1\n"}, ("Working.All done.", [{"type": "text", "text": "3"}], 3))


@pytest.mark.parametrize(
    ("options", "made"),
    [
        ({}, set()),
        ({"allowed_tools": ["Bash", "mcp__calc"], "disallowed_tools": ["Bash(git init:*)"]}, {"b", "c"}),
        ({"allowed_tools": ["Bash(touch:*)"], "permission_mode": "dontAsk"}, {"b"}),
        ({"permission_mode": "acceptEdits"}, {"a", "b"}),
    ],
    ids=["default", "allowed", "dontAsk", "acceptEdits"],
)
async def test_permissions_mean_what_they_do_in_the_sdk(compare, scripted_model, repo, options, made):
    async def program(ask):
        commands = ["ls", "touch b", "awk 'BEGIN { print 1 > \"c\" }'", "git init"]
        scripted_model.script(
            write(repo / "a", "1\n"), *map(shell, commands), call("calc.peek"), say("Done.")
        )
        await ask(mcp_servers=CALC, **options)

    files, _ = await compare(program)
    assert set(files) == made


async def test_can_use_tool_and_hooks(compare, scripted_model, repo):
    async def program(ask):
        heard = []

        async def can_use_tool(name, arguments, context):
            heard.append(("asked", name, arguments))
            if name == "mcp__calc__add":
                return sdk.PermissionResultAllow(updated_input={"a": 20, "b": 22})
            return (
                sdk.PermissionResultAllow() if name == "Bash" else sdk.PermissionResultDeny(message="Not so.")
            )

        async def before(data, call_id, context):
            verdict = {"touch b": "deny", "touch c": "allow"}.get(data["tool_input"]["command"])
            answer = {"hookEventName": "PreToolUse", "permissionDecision": verdict}
            return {"hookSpecificOutput": answer} if verdict else {}

        async def after(data, call_id, context):
            heard.append(("after", data["tool_name"], data["tool_input"]))
            return {}

        async def prompt():
            yield {"type": "user", "message": {"role": "user", "content": "Do the work."}}

        touches = [shell(f"touch {name}") for name in "bcd"]
        scripted_model.script(write(repo / "a", "1\n"), *touches, call("calc.add", a=1, b=2), say("Done."))
        hooks = {
            "PreToolUse": [HookMatcher("Bash", [before])],
            "PostToolUse": [HookMatcher("mcp__calc__.*|Bash", [after])],
        }
        await ask(prompt(), mcp_servers=CALC, can_use_tool=can_use_tool, hooks=hooks)
        assert (
            "Not so." in scripted_model.ledger[-1].text and "42" in scripted_model.ledger[-1].tool_results[-1]
        )
        return heard

    files, heard = await compare(program)
    assert set(files) == {"c", "d"}
    assert [name for kind, name, _ in heard if kind == "asked"] == ["Write", "Bash", "mcp__calc__add"]


async def test_streaming_prompts_resume_and_the_system_prompt(compare, scripted_model):
    async def prompts():
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
        for content in ("First words.", [{"type": "text", "text": "Second words."}, image]):
            yield {"type": "user", "message": {"role": "user", "content": content}}

    async def program(ask):
        scripted_model.script(say("One."), say("Two."), say("Three."), say("Four."))
        session = (await ask(prompts(), system_prompt="You are a poet."))[-1].session_id
        request = scripted_model.ledger[-1]
        same = (await ask("Go on.", continue_conversation=True))[-1].session_id
        forked = (await ask("Go on.", resume=session, fork_session=True))[-1].session_id
        remembered = "First words." in scripted_model.ledger[-1].text
        return "a poet" in request.system, len(request.images), same == session, forked != session, remembered

    assert await compare(program) == ({}, (True, 1, True, True, True))


async def test_sub_agents_and_an_outside_server(compare, scripted_model):
    async def program(ask):
        job = {
            "description": "Echo",
            "prompt": "Child job.",
            "subagent_type": "echo",
            "run_in_background": False,
        }
        scripted_model.script(call("Agent", job), say("Done."))
        scripted_model.script([say("Echoing."), call("test.echo", text="hi")], say("Said."), when="Child job")
        await ask(
            agents={"echo": AgentDefinition("Echoes.", "Only echo.", tools=["mcp__test__echo"])},
            mcp_servers={
                "test": {"command": sys.executable, "args": ["-m", "code_agent.testing.mcp_server"]}
            },
            allowed_tools=["mcp__test__echo"],
        )
        return "Only echo." in scripted_model.ledger[-2].text

    assert await compare(program) == ({}, True)


async def test_structured_output_limits_and_faults(compare, scripted_model):
    async def program(ask):
        schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
        unique = f"Case {random.random()}"
        # Claude Code stops at the answer; the core lets the model finish its turn.
        scripted_model.script(call("StructuredOutput", n=7), stall(0), when=unique)
        answer = (await ask(unique, output_format={"type": "json_schema", "schema": schema}))[-1]
        scripted_model.script(shell("ls"), repeat=True, when="Loop for ever")
        scripted_model.script(fail(400, "No such model."), repeat=True, when="Break down")
        await ask("Loop for ever.", max_turns=1)
        return answer.structured_output, "No such model" in (await ask("Break down."))[-1].result

    assert await compare(program) == ({}, ({"n": 7}, True))


async def collect(repo, adapter="native", run_options=None, prompt="Work.", **options):
    options = ClaudeAgentOptions(cwd=repo, **options)
    return [
        each async for each in query(prompt=prompt, options=options, adapter=adapter, **run_options or {})
    ]


async def test_tools_restricts_and_bypass_approves(scripted_model, repo):
    scripted_model.script(shell("echo $WORD > ../outside"), write("a", "1\n"), say("Done."))
    options = {
        "tools": ["Bash", "Task"],
        "disallowed_tools": ["Skill", "mcp__calc__peek"],
        "env": {"WORD": "hi"},
    }
    messages = await collect(
        repo, permission_mode="bypassPermissions", mcp_servers=CALC, effort="low", **options
    )
    assert sorted(messages[0].data["tools"]) == ["Agent", "Bash", "mcp__calc__add"]
    assert ((repo.parent / "outside").read_text(), os.listdir(repo)) == ("hi\n", [])
    assert scripted_model.ledger[0].body["reasoning"]["effort"] == "low"


@pytest.mark.parametrize(
    ("options", "run_options", "made"),
    [
        ({"permission_mode": "plan", "allowed_tools": ["Bash"]}, {}, []),
        ({}, {"permission_mode": "auto"}, ["a"]),
    ],
)
async def test_plan_mode_and_our_own_mode(scripted_model, repo, options, run_options, made):
    scripted_model.script(shell("echo > a; echo > ../outside"), say("Done."))
    await collect(repo, run_options=run_options, **options)
    assert (os.listdir(repo), (repo.parent / "outside").exists()) == (made, False)


async def test_an_approved_bash_does_not_hide_a_denied_command(scripted_model, repo):
    scripted_model.script(shell("verb=init; git $verb"), say("Done."))
    messages = await collect(repo, allowed_tools=["Bash"], disallowed_tools=["Bash(git init:*)"])
    assert (len(messages[-1].permission_denials), os.listdir(repo)) == (1, [])


async def test_no_tool_gets_past_a_hook_written_for_the_sdks(scripted_model, repo):
    (repo / "a").write_text("1\n")
    scripted_model.script(call("Delete", file_path="a"), write("b", "2\n"), say("Done."))
    messages = await collect(repo, permission_mode="acceptEdits")
    assert sorted(os.listdir(repo)) == ["a", "b"]
    assert {"Edit", "MultiEdit", "Read", "ReadMany"} & {*messages[0].data["tools"]} == {"Edit", "Read"}


async def test_the_budget_covers_all_turns(scripted_model, repo):
    async def prompts():
        while True:
            yield {"type": "user", "message": {"role": "user", "content": "More."}}

    scripted_model.script(say("Yes."), repeat=True)
    with pytest.raises(sdk.ResultError) as caught:
        await collect(repo, prompt=prompts(), max_budget_usd=0.01)
    assert caught.value.subtype == "error_max_budget_usd"
    assert 1 < len(scripted_model.ledger) < 10


async def test_an_api_error_has_its_status_and_cause(scripted_model, repo):
    scripted_model.script(fail(401))
    with pytest.raises(sdk.ResultError) as caught:
        await collect(repo)
    assert (caught.value.api_error_status, caught.value.__cause__.code) == (401, "auth")


async def test_a_denial_can_interrupt(scripted_model, repo):
    async def refuse(*_):
        return sdk.PermissionResultDeny(interrupt=True)

    scripted_model.script(write("a", "1\n"), stall())
    with pytest.raises(sdk.ResultError) as caught:
        await collect(repo, can_use_tool=refuse)
    assert (caught.value.subtype, os.listdir(repo)) == ("error_during_execution", [])


async def test_abandoned_text_is_in_no_message(scripted_model, repo):
    scripted_model.script([say("Half a sen"), stall(0.1), drop()], say("Whole."))
    messages = await collect(repo)
    assert [each.content[0].text for each in messages if isinstance(each, sdk.AssistantMessage)] == ["Whole."]


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("closing", [True, False])
async def test_leaving_early_leaves_nothing(adapter, closing, scripted_model, repo):
    before, tasks, seconds = children(), asyncio.all_tasks(), f"60.{random.getrandbits(40)}"
    scripted_model.script(shell(f"sleep {seconds}"))
    start = partial(
        query, prompt="Wait.", options=ClaudeAgentOptions(cwd=repo, mcp_servers=CALC), adapter=adapter
    )

    async def leave(messages):
        async for message in messages:
            if isinstance(message, sdk.AssistantMessage):
                await until(lambda: running(seconds))
                break

    if closing:
        async with aclosing(start()) as messages:
            await leave(messages)
    else:
        await leave(start())
        await until(lambda: asyncio.all_tasks() <= tasks)
    assert (running(seconds), children() - before) == ([], set())


def test_a_program_that_leaves_and_ends_is_silent(scripted_model, repo):
    scripted_model.script([say("Hello."), shell("sleep 60")])
    code = (
        "import asyncio, code_agent\n"
        "async def main():\n"
        "    async for message in code_agent.query(prompt='Hi', adapter='codex'):\n"
        "        if hasattr(message, 'content'): return print(message.content[0].text)\n"
        "asyncio.run(main())"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=repo, capture_output=True, text=True, timeout=50)
    assert (done.returncode, done.stdout, done.stderr) == (0, "Hello.\n", "")


REFUSED = {
    "permission_prompt_tool_name": "mcp__a__b",
    "settings": "{}",
    "extra_args": {"verbose": None},
    "user": "nobody",
    "include_hook_events": True,
    "resume_session_at": "x",
    "resume_drops_turn": "x",
    "skills": "all",
    "sandbox": {"enabled": True},
    "plugins": [{"type": "local", "path": "."}],
    "enable_file_checkpointing": True,
    "session_store": object(),
    "session_store_flush": "eager",
    "load_timeout_ms": 1,
    "ask_when_auto_mode_cannot_check": True,
    "permission_mode": "auto",
    "env": {"CLAUDE_CODE_MAX_RETRIES": "1"},
    "agents": {"a": AgentDefinition("A.", "A.", maxTurns=1)},
    "setting_sources": ["project"],
    # These need Claude Code.
    "cli_path": "/bin/true",
    "betas": ["context-1m-2025-08-07"],
    "fallback_model": "x",
    "task_budget": {"total": 1},
    "client_app": "x",
    "model": "sonnet",
    "effort": "max",
    "max_thinking_tokens": 2000,
    "thinking": {"type": "enabled", "budget_tokens": 2000},
}


@pytest.mark.parametrize("name", REFUSED)
async def test_what_cannot_carry_over_raises_by_name(name, scripted_model, repo):
    (repo / ".mcp.json").write_text(json.dumps({"mcpServers": {}}))
    assert name in [each.name for each in fields(ClaudeAgentOptions)]
    with pytest.raises(UnsupportedError, match=name):
        await collect(repo, "codex", **{name: REFUSED[name]})
    assert scripted_model.ledger == []


async def test_claudes_own_options_hold_on_claude_only(scripted_model, repo):
    stops = []

    async def stop(data, call_id, context):
        stops.append(data["hook_event_name"])
        return {}

    hooks = {"Stop": [HookMatcher(hooks=[stop])]}
    scripted_model.script(say("Done."))
    await collect(repo, "claude", hooks=hooks, effort="max", env={"ANTHROPIC_API_KEY": "sk-from-the-options"})
    (request,) = scripted_model.ledger
    assert (stops, request.body["output_config"]["effort"]) == (["Stop"], "max")
    assert request.api_key == "sk-from-the-options"
    with pytest.raises(UnsupportedError, match="Notification"):
        await collect(repo, "codex", hooks={"Notification": hooks["Stop"]})


@pytest.mark.parametrize("adapter", [*ADAPTERS, ["claude", "codex"]], ids=str)
async def test_each_hook_runs_once_on_every_adapter(adapter, scripted_model, repo):
    heard = []

    async def hook(data, call_id, context):
        heard.append(event := data["hook_event_name"])
        if event == "UserPromptSubmit":
            return {"hookSpecificOutput": {"hookEventName": event, "additionalContext": "It is Tuesday."}}
        if event == "Stop" and not data["stop_hook_active"]:
            return {"decision": "block", "reason": "Run the tests."}
        return {}

    events = ["UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop"]
    hooks = {event: [HookMatcher(hooks=[hook])] for event in (*events, "PreCompact")}
    scripted_model.script(shell("ls"), say("Done."), say("They pass."))
    last = (await collect(repo, adapter, hooks=hooks))[-1]
    assert (heard, last.result) == ([*events, "Stop"], "They pass.")
    assert "It is Tuesday." in scripted_model.ledger[0].text
    assert "Run the tests." in scripted_model.ledger[-1].text


async def test_a_hook_hears_of_compaction_on_another_adapter(scripted_model, repo):
    heard = []

    async def hook(data, call_id, context):
        heard.append(data["trigger"])
        return {}

    steps = [*[[say("word " * 500), shell("true")]] * 3, fail(400, code="context_overflow")]
    scripted_model.script(*steps, say("<summary>So far.</summary>"), say("Done."))
    hooks = {"PreCompact": [HookMatcher("auto", [hook]), HookMatcher("manual", [hook])]}
    assert ((await collect(repo, "native", hooks=hooks))[-1].result, heard) == ("Done.", ["auto"])


@pytest.mark.parametrize("adapter", ["claude", "native"])
async def test_a_refused_prompt_is_no_error(adapter, scripted_model, repo):
    async def refuse(data, call_id, context):
        return {"decision": "block", "reason": "Not today."}

    last = (await collect(repo, adapter, hooks={"UserPromptSubmit": [HookMatcher(hooks=[refuse])]}))[-1]
    assert (len(scripted_model.ledger), last.subtype, last.is_error) == (0, "success", False)


def test_without_the_extra_it_names_the_install_command():
    code = (
        "import sys; sys.modules['claude_agent_sdk'] = None\nfrom code_agent import query\nquery(prompt='Hi')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install "code-agent-sdk[claude]"' in done.stderr.splitlines()[-1]


async def test_nothing_runs_that_the_sdk_would_stop(compare, scripted_model, repo):
    (repo.parent / "private").write_text("Not for the model.")

    async def refuse(data, call_id, context):
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "deny"}}

    async def program(ask):
        commands = ["cat ../private", f"grep -h . {repo.parent}/priv*", "cd .. && cat private", "ls ."]
        commands.append("ls * | grep /api/ || true")
        scripted_model.script(
            *map(shell, commands), call("calc.peek"), call("calc.add", a=1, b=2), say("Done.")
        )
        hooks = {"PreToolUse": [HookMatcher("^mcp__calc__pe", [refuse])]}
        allowed = ["*", "mcp__*", "mcp__calc__peek"]
        last = (await ask(mcp_servers=CALC, hooks=hooks, allowed_tools=allowed))[-1]
        return len(last.permission_denials), "Not for the model" in scripted_model.ledger[-1].text

    assert await compare(program, ["native"]) == ({}, (5, False))


@pytest.mark.parametrize("event", ["PreToolUse", "PostToolUse"])
async def test_a_hook_can_end_the_turn(event, scripted_model, repo):
    async def halt(data, call_id, context):
        return {"continue_": False, "stopReason": "Enough."}

    scripted_model.script(shell("ls"), say("Done."))
    last = (await collect(repo, hooks={event: [HookMatcher("Bash", [halt])]}))[-1]
    assert (len(scripted_model.ledger), last.subtype, last.terminal_reason) == (1, "success", "hook_stopped")


async def test_output_that_a_hook_would_replace_does_not_reach_the_model(scripted_model, repo):
    async def redact(data, call_id, context):
        return {"hookSpecificOutput": {"hookEventName": "PostToolUse", "updatedToolOutput": "Hidden."}}

    scripted_model.script(shell("ls"), say("Done."))
    with pytest.raises(sdk.ResultError, match="updatedToolOutput"):
        await collect(repo, hooks={"PostToolUse": [HookMatcher(hooks=[redact])]})
    assert len(scripted_model.ledger) == 1


async def test_a_settings_file_that_forbids_is_not_passed_over_by_default(scripted_model, repo):
    scripted_model.script(say("Done."), repeat=True)
    (file := repo / ".claude/settings.json").parent.mkdir()
    file.write_text('{"permissions": {"allow": ["Bash"]}}')
    assert (await collect(repo))[-1].result == "Done."
    file.write_text('{"sandbox": {"enabled": true}}')
    with pytest.raises(UnsupportedError, match=r"setting_sources=\[\]"):
        await collect(repo)
    assert (await collect(repo, setting_sources=[]))[-1].result == "Done."


async def test_the_repos_rules_beat_allowed_tools(scripted_model, repo):
    scripted_model.script([write("a", "1"), write("b", "1"), write("c", "1")], say("Done."))
    (file := repo / ".claude/settings.json").parent.mkdir()
    file.write_text('{"permissions": {"deny": ["Edit(a)"], "ask": ["Edit(b)"]}}')
    await collect(repo, allowed_tools=["Write"])
    assert sorted(os.listdir(repo)) == [".claude", "c"]


@pytest.mark.parametrize(("path", "rules"), [(".mcp.json", None), ("a", {"ask": ["Write"]})])
async def test_an_allowed_tool_is_still_asked_where_the_policy_insists(path, rules, scripted_model, repo):
    scripted_model.script(write(path, "{}"), say("Done."))
    messages = await collect(repo, run_options=rules and {"tools": rules}, allowed_tools=["Write"])
    assert (len(messages[-1].permission_denials), os.listdir(repo)) == (1, [])


async def test_the_budget_ends_a_turn_midway(scripted_model, repo):
    scripted_model.script(shell("ls"), say("Done."))
    with pytest.raises(sdk.ResultError) as caught:
        await collect(repo, max_budget_usd=1e-6)
    assert (caught.value.subtype, len(scripted_model.ledger)) == ("error_max_budget_usd", 1)


async def test_an_in_process_tools_schema_is_one_that_every_api_takes(scripted_model, repo):
    schema = {"type": "object", "properties": {"names": {"type": "array"}}}
    server = sdk.create_sdk_mcp_server("own", tools=[sdk.tool("sort", "Sort.", schema)(peek.handler)])
    scripted_model.script(say("Done."))
    await collect(repo, mcp_servers={"own": server})
    [tool] = [each for each in scripted_model.ledger[0].body["tools"] if each["name"] == "own__sort"]
    assert tool["parameters"]["properties"]["names"] == {"type": "array", "items": {}}
