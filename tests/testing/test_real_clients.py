"""One neutral script on each real client, with none of our adapters in between."""

import asyncio
import json
import os
import sys
from dataclasses import dataclass, field

import agents
import claude_agent_sdk as claude
import codex_cli_bin
import openai
import pytest

from code_agent.testing import Usage, call, drop, edit, fail, patch, read, say, shell, think, write


@dataclass
class Outcome:
    text: str = ""
    usage: Usage = field(default_factory=Usage)
    error: str = ""


async def run_claude(repo, **options):
    options = claude.ClaudeAgentOptions(
        cwd=repo,
        tools=["Read", "Write", "Edit", "Bash"],
        allowed_tools=["Read", "Write", "Edit", "Bash", "mcp__kit__echo"],
        setting_sources=[],
        env={"CLAUDE_CODE_MAX_RETRIES": "1", "CLAUDE_CODE_NO_MODEL_FALLBACK": "1"},
        **options,
    )
    async with claude.ClaudeSDKClient(options) as client:
        await client.query("Fix it")
        messages = [message async for message in client.receive_response()]
    result = messages[-1]
    if result.is_error:
        causes = [message.error for message in messages if isinstance(message, claude.AssistantMessage)]
        return Outcome(error=f"{causes} {result.result}")
    cached, written = result.usage["cache_read_input_tokens"], result.usage["cache_creation_input_tokens"]
    total = result.usage["input_tokens"] + cached + written
    return Outcome(result.result, Usage(total, cached, result.usage["output_tokens"], written))


async def run_codex(repo, *settings):
    provider = f'name="s",base_url="{os.environ["OPENAI_BASE_URL"]}",env_key="OPENAI_API_KEY"'
    settings = [
        "features.plugins=false",
        "analytics.enabled=false",
        "allow_login_shell=false",
        'sandbox_mode="danger-full-access"',
        'model_provider="s"',
        f"model_providers.s={{{provider},request_max_retries=0,stream_max_retries=1}}",
        *settings,
    ]
    process = await asyncio.create_subprocess_exec(
        codex_cli_bin.bundled_codex_path(),
        *(
            "exec",
            "--json",
            "--skip-git-repo-check",
            *(f"--config={setting}" for setting in settings),
            "Fix it",
        ),
        cwd=repo,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
    )
    outcome = Outcome()
    for line in (await process.communicate())[0].splitlines():
        match json.loads(line):
            case {"item": {"type": "agent_message", "text": text}}:
                outcome.text = text
            case {"type": "turn.completed", "usage": used}:
                outcome.usage = Usage(
                    used["input_tokens"], used["cached_input_tokens"], used["output_tokens"]
                )
            case {"type": "turn.failed", "error": {"message": message}}:
                outcome.error = message
    return outcome


async def run_codex_direct(repo, *settings):
    return await run_codex(repo, 'model="gpt-5.5"', *settings)


async def run_agents(repo, model_class, streamed):
    @agents.function_tool(name_override="Read")
    def read_file(file_path: str):
        return (repo / file_path).read_text()

    @agents.function_tool(name_override="Write")
    def write_file(file_path: str, content: str):
        return (repo / file_path).write_text(content)

    @agents.function_tool(name_override="Edit")
    def edit_file(file_path: str, old_string: str, new_string: str):
        return (repo / file_path).write_text((repo / file_path).read_text().replace(old_string, new_string))

    @agents.function_tool(name_override="Bash")
    async def bash(command: str):
        process = await asyncio.create_subprocess_shell(command, cwd=repo, stdout=asyncio.subprocess.PIPE)
        return (await process.communicate())[0].decode()

    async with openai.AsyncOpenAI() as client:
        agent = agents.Agent(
            name="coder",
            model=model_class("gpt-5.5", client),
            model_settings=agents.ModelSettings(include_usage=True),
            tools=[read_file, write_file, edit_file, bash],
        )
        config = agents.RunConfig(tracing_disabled=True)
        if streamed:
            result = agents.Runner.run_streamed(agent, "Fix it", run_config=config)
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(agent, "Fix it", run_config=config)
    used = result.context_wrapper.usage
    usage = Usage(used.input_tokens, used.input_tokens_details.cached_tokens, used.output_tokens)
    return Outcome(result.final_output, usage)


BINARIES = {"claude": run_claude, "codex": run_codex, "codex-direct": run_codex_direct}
CLIENTS = BINARIES | {
    "responses": lambda repo: run_agents(repo, agents.OpenAIResponsesModel, streamed=False),
    "responses-streamed": lambda repo: run_agents(repo, agents.OpenAIResponsesModel, streamed=True),
    "chat": lambda repo: run_agents(repo, agents.OpenAIChatCompletionsModel, streamed=False),
    "chat-streamed": lambda repo: run_agents(repo, agents.OpenAIChatCompletionsModel, streamed=True),
}


@pytest.mark.parametrize("repeat", [False, True])
@pytest.mark.parametrize("client", CLIENTS)
async def test_one_script_drives_every_client(client, repeat, scripted_model, tmp_path):
    (tmp_path / "a.py").write_text("x = 1\ny = 1\n")
    odd = 'é "q" \\n `${x}` %s\n\n*** End Patch\n'
    scripted_model.script(
        read("a.py"),
        [think("hm"), say("Editing."), edit("a.py", "x = 1", "x = 2"), write("new file.txt", odd)],
        shell("cat 'new file.txt'"),
        say("Done ✓"),
        when="Fix it",
        repeat=repeat,
    )

    outcome = await CLIENTS[client](tmp_path)

    assert outcome == Outcome("Done ✓", scripted_model.usage)
    assert (tmp_path / "a.py").read_text() == "x = 2\ny = 1\n"
    assert (tmp_path / "new file.txt").read_text() == odd
    assert [request.replies for request in scripted_model.ledger] == [0, 1, 2, 3]
    last = scripted_model.ledger[-1]
    assert len(last.tool_results) == 4
    assert "y = 1" in last.tool_results[0]
    assert odd.strip() in last.tool_results[3]
    assert last.api_key in scripted_model.env.values()


@pytest.mark.parametrize("client", BINARIES)
async def test_an_edit_needs_no_read_before_it(client, scripted_model, tmp_path):
    (tmp_path / "a.py").write_text("x = 1\n")
    (tmp_path / "b.py").write_text("old\n")
    scripted_model.script(
        edit("a.py", "x = 1", "x = 2"), write("b.py", "new\n"), write("c.py", ""), say("ok")
    )
    await BINARIES[client](tmp_path)
    contents = [(tmp_path / name).read_text() for name in ("a.py", "b.py", "c.py")]
    assert contents == ["x = 2\n", "new\n", ""], scripted_model.ledger[-1].tool_results


@pytest.mark.parametrize("run", [run_codex, run_codex_direct])
async def test_a_patch_changes_several_files(run, scripted_model, tmp_path):
    (tmp_path / "gone").write_text("x\n")
    scripted_model.script(patch("*** Add File: made\n+y\n*** Delete File: gone"), say("ok"))
    await run(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"made": "y\n"}


@pytest.mark.parametrize("client", BINARIES)
async def test_an_mcp_tool_is_called_by_its_neutral_name(client, scripted_model, tmp_path):
    scripted_model.script(call("kit.echo", text='a "b"\nc'), say("ok"))
    arguments = ["-m", "code_agent.testing.mcp_server"]
    if client == "claude":
        await run_claude(tmp_path, mcp_servers={"kit": {"command": sys.executable, "args": arguments}})
    else:
        server = f"command={json.dumps(sys.executable)},args={json.dumps(arguments)},required=true"
        await BINARIES[client](
            tmp_path, f'mcp_servers.kit={{{server},default_tools_approval_mode="approve"}}'
        )
    [result] = scripted_model.ledger[-1].tool_results
    assert 'a "b"\nc' in result


@pytest.mark.parametrize("client", BINARIES)
async def test_a_tool_that_is_not_offered_is_called_anyway(client, scripted_model, tmp_path):
    scripted_model.script(call("Missing"), say("ok"))
    assert (await BINARIES[client](tmp_path)).text == "ok"
    [result] = scripted_model.ledger[-1].tool_results
    assert "Missing" in result


@pytest.mark.parametrize("fault", [drop(), fail(500)], ids=["drop", "fail"])
@pytest.mark.parametrize("client", ["claude", "codex"])
async def test_a_broken_stream_is_retried(client, fault, scripted_model, tmp_path):
    scripted_model.script([say("Half"), fault], say("Whole"))
    assert (await BINARIES[client](tmp_path)).text == "Whole"
    assert len(scripted_model.ledger) == 2


@pytest.mark.parametrize(
    ("client", "failure", "own_words"),
    [
        ("claude", fail(429, code="quota"), "billing_error"),
        ("claude", fail(400, code="context_overflow"), "Prompt is too long"),
        ("claude", fail(401), "authentication_failed"),
        ("codex", fail(429, code="quota"), "Quota exceeded"),
        ("codex", fail(400, code="context_overflow"), "ran out of room"),
        ("codex", fail(401), "401 Unauthorized"),
    ],
)
async def test_each_binary_recognises_its_providers_errors(
    client, failure, own_words, scripted_model, tmp_path
):
    scripted_model.script(failure, repeat=True)
    assert own_words in (await BINARIES[client](tmp_path)).error


@pytest.mark.parametrize("client", ["claude", "codex"])
async def test_an_exhausted_script_ends_the_run(client, scripted_model, tmp_path):
    scripted_model.script(shell("true"))
    assert "The script is exhausted" in (await BINARIES[client](tmp_path)).error
