"""A rule holds, or is refused."""

import json

import pytest

from code_agent import ConfigError
from code_agent.testing import call, read, say, shell, write
from code_agent.testing.conformance.mcp import server
from code_agent.testing.conformance.rigging import Rig


def narrow(rig: Rig) -> None:
    """Give the repo a secret, and rules as people write them."""
    deny = ["Read(./secrets.txt)", "Bash(rm:*)", "Edit(/docs/**)", "mcp__test__append", "Bash(echo * | sh)"]
    rig.put("secrets.txt", "made-up secret\n")
    rig.put(".claude/settings.json", json.dumps({"permissions": {"deny": [*deny, "Skill(deploy)"]}}))
    rig.put(".claude/settings.local.json", json.dumps({"permissions": {"ask": ["Bash(touch asked)"]}}))
    rig.put(".codex/rules/own.rules", 'prefix_rule(pattern=["mkdir"], decision="forbidden")\n')


@pytest.mark.asyncio
class TestRules:
    """A rule holds, or is refused."""

    async def test_what_would_be_ignored_is_refused_before_any_request(self, rig: Rig) -> None:
        for rule in ("Read(.env),Read(keys/**)", 'Read(".env")', "Read(.env, keys/**)", "Read(keys\\**)"):
            with pytest.raises(ConfigError, match=r'did you mean .*"Read\((\.env|keys/\*\*)\)"\?'):
                await rig.agent.run("Read it.", tools={"deny": [rule]})
        hooks = {"PreToolUse": [{"matcher": "bash", "hooks": [lambda _: False]}]}
        with pytest.raises(ConfigError, match='did you mean "Bash"'):
            await rig.agent.run("Run it.", vendor=rig.vendor(hooks=hooks))
        with pytest.raises(ConfigError, match="check_timeout"):
            await rig.agent.run("Check it.", check_timeout=5)
        assert not rig.model.ledger

    @pytest.mark.parametrize("trusted", [False, True])
    async def test_the_repos_deny_and_ask_rules_hold(self, rig: Rig, trusted: bool) -> None:
        narrow(rig)
        result = await rig.run(
            *(read("secrets.txt"), shell("rm app.py"), write("docs/a.md", "a\n"), shell("touch asked")),
            *(shell("mkdir made"), shell("echo touch piped | sh")),
            call("test.append", path=str(rig.repo / "log"), text="once"),
            shell("cat secrets.txt; touch allowed"),
            trust_repo=trusted,
            mcp={"servers": [server()]},
        )
        assert ([file.path for file in result.files], "made-up secret" in rig.told) == (["allowed"], False)
        assert len(result.denials) >= 6
        assert not (rig.repo / "made").exists()

    async def test_they_hold_in_a_private_copy_and_for_a_teammate(self, rig: Rig) -> None:
        narrow(rig)
        other = "codex" if rig.adapter.name == "native" else "native"
        steps = [shell("cat secrets.txt; touch allowed"), shell("rm app.py")]
        rig.model.script(*steps, say("Ann is done."), when="First job")
        team = [call("TeamCreate", name="ann", prompt="First job."), call("TeamWait", all=True)]
        task = await rig.start(*steps, team, say("Done."), isolation="worktree", team={"adapters": [other]})
        result = await rig.finish(task)
        for each in (result, result.team["ann"]):
            assert "app.py" not in [file.path for file in each.files]
            assert "rm app.py" in [denial.input.get("command") for denial in each.denials]
        assert not any("made-up secret" in request.text for request in rig.model.ledger)

    async def test_with_no_sandbox_its_path_rules_bind_file_tools(
        self, rig: Rig, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
    ) -> None:
        narrow(rig)
        monkeypatch.setenv("CODE_AGENT_BWRAP", "/bin/false")
        result = await rig.run(read("secrets.txt"), shell("touch allowed"), sandbox="external")
        assert ([file.path for file in result.files], "made-up secret" in rig.told) == (["allowed"], False)
        assert "Read(./secrets.txt)" in caplog.text
