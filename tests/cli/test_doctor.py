import re
from importlib.metadata import version
from pathlib import Path

import pytest

from code_agent.cli import checkup
from code_agent.cli.ui.screen import Screen
from code_agent_codex import bundled

NO_KEYS = dict.fromkeys(["ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "OPENAI_API_KEY", "OPENAI_BASE_URL"])


def test_a_healthy_machine(cli, scripted_model):
    done = cli("doctor")
    assert (done.returncode, scripted_model.ledger) == (0, [])
    for subject in ("git", "ripgrep", "sandbox", "config", "claude", "codex", "native"):
        assert re.search(rf"^ok +{subject} ", done.stdout, re.M)
    assert f"claude-agent-sdk {version('claude-agent-sdk')}" in done.stdout
    assert f"credentials from ANTHROPIC_API_KEY, for {scripted_model.url}\n" in done.stdout
    assert "sk-" not in done.stdout.replace("sdk-", "")


@pytest.mark.parametrize(
    "url",
    [
        "https://secret:secret@host.invalid/secret?key=secret#secret",
        "https://secret:1/secret@host.invalid",
        "https://host.invalid?key=a@secret",
    ],
)
def test_no_secret_is_shown(cli, url):
    cli.config(f'adapter = "native"\napi_key = "secret"\nbase_url = "{url}"')
    done = cli("doctor", ANTHROPIC_BASE_URL=url)
    assert "credentials from api_key" in done.stdout
    assert "secret" not in done.stdout.replace(str(cli.repo.parent), "") + done.stderr


def test_each_problem_comes_with_its_fix(cli):
    cli.config('tools.deny = ["bash"]')
    done = cli("doctor", CODE_AGENT_BWRAP="/bin/false", **NO_KEYS)
    assert done.returncode == 1
    for fix in ('did you mean "Bash"', "user namespaces", "Set ANTHROPIC_API_KEY", "codex login"):
        assert fix in done.stdout
    assert "No adapter is ready" in done.stdout


def test_the_check_judges_each_binary_that_the_config_names(cli, scripted_model, tmp_path):
    scripts = {
        "claude": '[ "$1" = --version ] && echo 2.0.1',
        # It works, but for its count of tokens.
        "codex": f"""env >>{tmp_path}/seen; {bundled.codex()} "$@" | sed -u 's/"outputTokens":/&1/'""",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    chain = (f'[[adapter]]\nadapter = "{name}"\nbinary = "{tmp_path / name}"\n' for name in scripts)
    cli.config('api_key = "the-users-own"\n'.join([*chain, ""]))
    done = cli("doctor", "--check", DEPLOY_TOKEN="the-users-own")
    rows = {label: re.search(rf"^{label} +(.*)", done.stdout, re.M)[1].split() for label in checkup.CHECKS}
    assert (done.returncode, rows["it starts"]) == (1, ["FAIL", "ok", "ok"]), done.stdout
    assert rows["usage and cost are right"] == ["-", "FAIL", "ok"]
    assert {native for *_, native in rows.values()} == {"ok"}
    assert "is Claude Code 2.0.1" in done.stdout
    seen = (tmp_path / "seen").read_text()
    assert "the-users-own" not in seen and f"HOME={Path.home()}\n" not in seen
    assert scripted_model.ledger == []


@pytest.mark.parametrize("case", ["test_it_starts", "test_that_is_gone"])
def test_the_check_passes_only_cases_that_ran(scripted_model, monkeypatch, case):
    monkeypatch.setattr(checkup, "adapter_names", lambda: ["native"])
    monkeypatch.setattr(checkup, "CHECKS", {"one": case})
    assert checkup.check(None, Screen(None)) == (case == "test_it_starts")
