import re
from importlib.metadata import version

import pytest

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
