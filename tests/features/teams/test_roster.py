import os

import pytest

from code_agent import ClaudeCodeAgent, CodexAgent, NativeAgent, create_agent
from code_agent.testing import ScriptedModel, call, read, say, shell, write
from code_agent.testing.conformance.rigging import web_server

LEAD = [call("TeamCreate", name="ann", prompt="Job of ann."), call("TeamWait")]


def denied(result):
    return [each.denied for each in result.team["ann"].tool_calls]


@pytest.mark.parametrize("isolation", ["none", "worktree"])
@pytest.mark.parametrize("own", [True, False])
async def test_a_teammate_has_no_more_than_its_leader(rig, own, isolation):
    rig.put("secret", "hush\n")
    loose = NativeAgent(permission_mode="permissive", network=True, tools={"auto_approve": ["Edit(//**)"]})
    with web_server(rig.outside) as (url, asked):
        steps = [read("secret"), read(rig.repo / "secret"), write(rig.outside / "far", "1\n")]
        steps += [write(rig.repo / "near", "1\n"), call("Glob", pattern="*"), call("WebFetch", url=url)]
        command = f"cat secret; echo 1 > {rig.repo}/near; echo > /dev/tcp/{url[7:].replace(':', '/')}"
        rig.model.script([*steps, shell(command)], say("Over."), when="Job of ann")
        result = await rig.run(
            LEAD,
            team=own or {"adapters": [loose]},
            tools={"deny": ["Read(/secret)", "Glob"]},
            isolation=isolation,
        )
    assert denied(result) == [True] * 6 + [False]
    assert (asked, os.listdir(rig.outside), (rig.repo / "near").exists()) == ([], [], False)
    assert not any("hush" in each.text for each in rig.model.ledger)
    assert len(result.denials) == 6


async def test_a_teammates_adapter_can_take_permissions_away(rig):
    careful = NativeAgent(permission_mode="strict", tools={"deny": ["Read"]})
    rig.model.script([write("a", "1\n"), read("app.py"), call("LS")], say("Over."), when="Job of ann")
    assert denied(await rig.run(LEAD, team={"adapters": [careful]})) == [True, True, False]


async def test_the_guard_hooks_and_mode_of_the_leaders_vendor_bind_another_adapter(rig):
    def guard(name, arguments, context):
        return {"behavior": "deny" if name == "LS" else "allow"}

    def launch():
        """Does nothing."""

    hooks = {"PreToolUse": [{"matcher": "mcp__code_agent__launch", "hooks": [lambda _: False]}]}
    section = {"permission_mode": "dontAsk", "can_use_tool": guard, "hooks": hooks}
    steps = [call("LS"), call("launch"), write("a", "1\n"), read("app.py")]
    rig.model.script(steps, say("Over."), when="Job of ann")
    async with create_agent(ClaudeCodeAgent(vendor={"anthropic": section}), repo_path=rig.repo) as rig.agent:
        result = await rig.run(
            LEAD,
            team={"adapters": ["native"]},
            custom_tools=[launch],
            tools={"auto_approve": ["launch"]},
            on_approval=lambda _: True,
        )
    assert denied(result) == [True, True, True, False]


async def test_a_teammates_vendor_section_cannot_raise_its_mode(rig):
    loose = CodexAgent(vendor={"openai": {"approval_mode": "full-access"}})
    rig.model.script(write(rig.outside / "far", "1\n"), say("Over."), when="Job of ann")
    assert denied(await rig.run(LEAD, team={"adapters": [loose]})) == [True]


async def test_keys_and_addresses_stay_with_their_adapter(rig):
    with ScriptedModel() as leaders:
        leaders.script(LEAD, say("Done."))
        rig.model.script(shell("env"), say("Over."), when="Job of ann")
        result = await rig.agent.prompt(
            "Lead.",
            model="openai/gpt-4o",
            api_key="the-leaders-own-key",
            base_url=f"{leaders.url}/v1",
            permission_mode="permissive",
            team={"adapters": [NativeAgent(model="anthropic/claude-sonnet-4-5")]},
        )
    assert result.team["ann"].text == "Over."
    assert {each.api_key for each in leaders.ledger} == {"the-leaders-own-key"}
    assert {each.api_key for each in rig.model.ledger} == {rig.model.env["ANTHROPIC_API_KEY"]}
    assert "the-leaders-own-key" not in rig.told


async def test_a_permissive_teammate_of_an_isolated_leader_leaves_the_users_folder_alone(rig):
    rig.model.script(write(rig.repo / "near", "1\n"), say("Over."), when="Job of ann")
    result = await rig.run(LEAD, team=True, permission_mode="permissive", isolation="worktree")
    assert (denied(result), "works in a private copy" in result.denials[0].reason) == ([True], True)
