"""The advice knows the library's errors and denials by their words, so neither may change alone."""

import ast
from functools import cache
from pathlib import Path

import pytest

from code_agent import ConfigError, UnsupportedError, create_agent
from code_agent._sandbox.machine import Support
from code_agent.cli import advice
from code_agent.options import ToolRules
from code_agent.testing import read, say, shell, write

ROOT = Path(__file__).parents[2]
ASSEMBLED = {
    "(repo_path)": {"repo_path": "missing"},
    "(additional_directories)": {"additional_directories": ["missing"]},
    "Unknown permission_mode ": {"permission_mode": "atuo"},
    "so max_cost_usd cannot hold; use max_total_tokens": {"model": "ollama/x", "max_cost_usd": 1},
    **{f" in tools.{kind}": {"tools": {kind: ["bash"]}} for kind in ("allow", "deny", "ask", "auto_approve")},
}


@cache
def literals():
    files = {*ROOT.glob("code_agent/**/*.py"), *ROOT.glob("adapters/**/*.py")}
    sources = (file.read_text() for file in files if file.name != "advice.py" and "testing" not in file.parts)
    nodes = (node for text in sources if "Error" in text for node in ast.walk(ast.parse(text)))
    return "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))


@pytest.fixture
async def agent(scripted_model, tmp_path):
    async with create_agent("native", repo_path=tmp_path) as agent:
        yield agent


@pytest.fixture
def no_sandbox(monkeypatch):
    monkeypatch.setattr("code_agent._runtime.preflight.sandbox_support", lambda: Support(None, "None here."))


def test_each_phrase_is_in_a_message():
    assert [each for each in advice._WORDING if each not in ASSEMBLED and each not in literals()] == []


@pytest.mark.parametrize("phrase", ASSEMBLED)
async def test_each_assembled_phrase_is_in_its_error(phrase, agent):
    with pytest.raises((ConfigError, UnsupportedError)) as caught:
        await agent.run("Go", **ASSEMBLED[phrase])
    assert phrase in str(caught.value)
    assert advice._WORDING[phrase] in advice.in_flags(str(caught.value))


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
    assert advice.in_flags('Or pass sandbox="external" if') == "Or pass --sandbox external if"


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
