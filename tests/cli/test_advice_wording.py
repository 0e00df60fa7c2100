"""Errors and denials carry data, from which the command line words its advice."""

import pickle
from pathlib import Path

import pytest

from code_agent import Cause, ConfigError, TaskError, UnsupportedError, create_agent
from code_agent._sandbox.machine import Support
from code_agent.cli import advice
from code_agent.errors import Setting
from code_agent.options import ToolRules
from code_agent.testing import fail, read, say, shell, write


@pytest.fixture
async def agent(scripted_model, tmp_path):
    async with create_agent("native", repo_path=tmp_path) as agent:
        yield agent


@pytest.fixture
def no_sandbox(monkeypatch):
    monkeypatch.setattr("code_agent._runtime.preflight.sandbox_support", lambda: Support(None, "None here."))


@pytest.mark.parametrize(
    ("options", "in_python", "in_flags"),
    [
        ({"repo_path": "missing"}, "(repo_path)", "(--repo)"),
        ({"additional_directories": ["missing"]}, "(additional_directories)", "(--add-dir)"),
        ({"permission_mode": "atuo"}, "Unknown permission_mode", "Unknown --mode"),
        ({"model": "ollama/x", "max_cost_usd": 1}, "use max_total_tokens", "use --max-tokens"),
        ({"tools": {"auto_approve": ["bash"]}}, "in tools.auto_approve", "in --auto-approve or tools.auto"),
        ({}, 'or pass tools={"deny": ["Bash"]}', "or pass --deny Bash"),
        ({}, "Or pass on_approval", "Or run on a terminal"),
        ({}, 'sandbox="external"', "--sandbox external"),
    ],
)
async def test_an_error_names_the_option_or_its_flag(options, in_python, in_flags, agent, no_sandbox):
    with pytest.raises((ConfigError, UnsupportedError)) as caught:
        await agent.run("Go", **options, **({"sandbox": "external"} if options else {}))
    assert in_python in str(caught.value)
    assert in_flags in advice.in_flags(caught.value)


async def test_the_users_own_words_are_not_reworded(agent):
    with pytest.raises(ConfigError) as caught:
        await agent.run("Go", repo_path="network=True (repo_path)")
    assert caught.value.options == ("repo_path",)
    assert "network=True (repo_path) (--repo)" in advice.in_flags(caught.value)


async def test_a_failure_says_which_limit_or_status(agent, scripted_model):
    scripted_model.script(write("a", ""), fail(401))
    limit, refusal = (await agent.prompt("Go", max_turns=1)).error, (await agent.prompt("Go")).error
    assert (limit.options, refusal.options, refusal.status) == (("max_turns",), (), 401)


def test_an_error_keeps_its_data_between_processes():
    error = pickle.loads(pickle.dumps(TaskError("limit", "Raise ", Setting("timeout"), status=400)))
    assert (str(error), error.options, error.status) == ("limit: Raise timeout", ("timeout",), 400)


async def test_a_denial_and_a_question_carry_their_causes(agent, scripted_model):
    scripted_model.script(shell("rm x"), shell("make"), say("Done"))
    asked = []
    rules = {"deny": ["Bash(rm:*)"], "ask": ["Bash(make:*)"]}
    denied, refused = (await agent.prompt("Go", tools=rules, on_approval=asked.append)).denials
    assert denied.causes == (Cause("rule", "Bash(rm:*)", "tools.deny"),)
    assert asked[0].causes == (Cause("rule", "Bash(make:*)", "tools.ask"),)
    assert refused.causes == (*asked[0].causes, Cause("refused"))
    assert advice.remedies(refused, ToolRules(**rules), ToolRules()) == []


@pytest.mark.parametrize(
    ("step", "options", "remedy"),
    [
        (shell("$verb x"), {"tools": {"deny": ["Bash(rm:*)"]}}, "drop --deny 'Bash(rm:*)'"),
        (write(".git/config", "x"), {}, "add --mode permissive"),
        (shell("a; b", escalate=True), {}, "run on a terminal to be asked, or add --mode permissive"),
    ],
)
async def test_each_denial_has_its_remedy(step, options, remedy, agent, scripted_model):
    scripted_model.script(step, say("Done"))
    [denial] = (await agent.prompt("Go", **options)).denials
    assert advice.remedies(denial, ToolRules(**options.get("tools", {})), ToolRules()) == [remedy]


async def test_the_remedy_for_having_no_sandbox(no_sandbox, agent, scripted_model):
    scripted_model.script(shell("a; b"), say("Done"))
    [denial] = (await agent.prompt("Go", tools={"auto_approve": ["Bash(ls:*)"]})).denials
    assert "--sandbox external" in advice.remedies(denial, ToolRules(), ToolRules())[0]


async def test_the_remedy_for_a_closed_file_opens_it(agent, scripted_model):
    (file := Path.home().resolve() / ".tool.conf").write_text("made-up setting")
    scripted_model.script(read(file), say("Done"), read(file), say("Done"))
    [denial] = (await agent.prompt("Go")).denials
    assert advice.remedies(denial, ToolRules(), ToolRules()) == [f"add --auto-approve 'Read(/{file})'"]
    result = await agent.prompt("Go", tools={"auto_approve": [f"Read(/{file})"]})
    assert "made-up setting" in result.tool_calls[0].output


async def test_no_mode_is_advised_against_a_repos_rule(agent, scripted_model, tmp_path):
    (file := tmp_path / ".claude/settings.json").parent.mkdir()
    file.write_text('{"permissions": {"ask": ["Bash(make:*)"], "deny": ["Bash(rm:*)"]}}')
    scripted_model.script(shell("make"), shell("rm x"), shell("$verb x"), say("Done"))
    assert [
        advice.remedies(each, ToolRules(), ToolRules()) for each in (await agent.prompt("Go")).denials
    ] == [
        [f"take 'Bash(make:*)' out of {file}"],
        [f"take 'Bash(rm:*)' out of {file}"],
        ["run on a terminal to be asked"],
    ]
