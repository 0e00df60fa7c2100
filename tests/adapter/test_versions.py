import re
import tomllib
from pathlib import Path

import pytest
from claude_agent_sdk._cli_version import __cli_version__ as CLAUDE
from packaging.requirements import Requirement

from code_agent import ClaudeCodeAgent, create_agent
from code_agent.adapter.versions import ALLOW_NEWER
from code_agent.testing import say
from code_agent_claude.connection import VERSIONS as CLAUDE_VERSIONS
from code_agent_codex import bundled
from code_agent_codex.server import VERSIONS as CODEX_VERSIONS

ROOT = Path(__file__).parents[2]
PINS = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.M))
REAL = {
    "claude": (ClaudeCodeAgent()._program(), CLAUDE),
    "codex": (bundled.codex(), PINS["openai-codex-cli-bin"]),
}


def test_the_page_agrees_with_the_package_and_the_pins():
    page = (ROOT / "docs/versions.md").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    required = [*project["dependencies"], *extras["claude"], *extras["codex"]]
    rows = re.findall(r"^\| `([a-z-]+)` \| `(\S+)` \| (\S+) \| (\S+) \|$", page, re.M)
    assert [row[0] for row in rows] == ["claude-agent-sdk", "openai-codex-cli-bin", "openai-agents"]
    for name, accepted, oldest, newest in rows:
        assert name + accepted in required
        assert (accepted.split(",")[0], newest) == (f">={oldest}", PINS[name])
    for each in map(Requirement, required):
        assert PINS[each.name] in each.specifier
    for versions, tested in ((CLAUDE_VERSIONS, CLAUDE), (CODEX_VERSIONS, REAL["codex"][1])):
        accepted = f"`>={versions.oldest},<{versions.below}`"
        assert f"| {versions.program} | {accepted} | {versions.oldest} | {tested} |" in page
    assert CODEX_VERSIONS.oldest == rows[1][2]


@pytest.fixture
def prompt(scripted_model, tmp_path):
    async def prompt(name, script):
        (binary := tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        binary.chmod(0o755)
        scripted_model.script(say("ok"))
        async with create_agent({"adapter": name, "binary": binary}, repo_path=tmp_path) as agent:
            return await (await agent.run("Go.")).wait()

    return prompt


def posing(name, version):
    binary, real = REAL[name]
    return f'exec {binary} "$@" > >(sed -u "s/{re.escape(real)}/{version}/g")'


@pytest.mark.parametrize("name", REAL)
async def test_an_old_binary_never_gets_the_prompt(prompt, scripted_model, monkeypatch, name):
    monkeypatch.setenv(ALLOW_NEWER, "1")
    error = (await prompt(name, posing(name, "0.99.1"))).error
    assert re.search(r"is .* 0\.99\.1; code_agent runs .* Leave out `binary`", error.message)
    assert scripted_model.ledger == []


@pytest.mark.parametrize("name", REAL)
async def test_one_that_is_too_old_to_start_is_named_too(prompt, name):
    script = '[ "$1" = --version ] && echo "program 0.9.0" || { echo unknown option >&2; exit 1; }'
    assert " 0.9.0; code_agent runs" in (await prompt(name, script)).error.message


async def test_a_newer_one_runs_only_when_allowed(prompt, scripted_model, monkeypatch):
    error = (await prompt("codex", posing("codex", "1.0.0"))).error
    assert ("doctor --check" in error.message, scripted_model.ledger) == (True, [])
    monkeypatch.setenv(ALLOW_NEWER, "1")
    assert (await prompt("codex", posing("codex", "1.0.0"))).text == "ok"
