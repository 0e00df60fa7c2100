import dataclasses

import pytest
from claude_agent_sdk import ClaudeAgentOptions, HookMatcher, PermissionResultAllow, PermissionResultDeny

from code_agent.errors import ConfigError
from code_agent.permissions.calls import Allow, Call, Deny
from code_agent.permissions.hooks import Hook
from code_agent_claude import ClaudeCodeAgent

overrides = ClaudeCodeAgent().overrides
CALL = Call("id", "Bash", {"command": "ls"}, "Bash")


@pytest.mark.parametrize(
    ("theirs", "mode", "asks"),
    [
        ("default", "strict", "guard"),
        ("acceptEdits", "auto", "guard"),
        ("bypassPermissions", "permissive", "approver"),
        ("plan", "strict", "deny"),
        ("dontAsk", "strict", "deny"),
    ],
)
def test_modes(theirs, mode, asks):
    found = overrides({"permissionMode": theirs})
    assert (found.permission_mode, found.asks) == (mode, asks)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"behavior": "allow"}, Allow()),
        ({"behavior": "allow", "updatedInput": {"command": "ls"}}, Allow()),
        ({"behavior": "allow", "updatedInput": {"command": "pwd"}}, Allow({"command": "pwd"})),
        ({"behavior": "allow", "updated_input": {"command": "pwd"}}, Allow({"command": "pwd"})),
        (PermissionResultAllow(updated_input={"command": "pwd"}), Allow({"command": "pwd"})),
        ({"behavior": "deny", "message": "no"}, Deny("no")),
        (PermissionResultDeny(message="no"), Deny("no")),
    ],
)
async def test_guard_answers(answer, expected):
    async def later(name, arguments, context):
        assert (name, arguments, context.tool_use_id) == ("Bash", {"command": "ls"}, "id")
        return answer

    for function in (later, lambda *_: answer):
        assert await overrides({"can_use_tool": function}).guard(CALL) == expected


@pytest.mark.parametrize("answer", [None, True, "allow", {}, {"behavior": "allow", "updatedInput": "ls"}])
async def test_any_other_answer_denies(answer):
    assert isinstance(await overrides({"can_use_tool": lambda *_: answer}).guard(CALL), Deny)


def test_hooks_as_dicts_and_matchers():
    hooks = overrides(
        {"hooks": {"PreToolUse": [HookMatcher("Bash", [print])], "Stop": [{"hooks": [print]}]}}
    ).hooks
    assert (hooks["PreToolUse"][0].matcher, hooks["Stop"][0].function) == ("Bash", print)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"allowedTools": ["Bash"]}, "tools.auto_approve"),
        ({"cwd": "/"}, "repo_path"),
        ({"fallback_modle": "x"}, 'did you mean "fallback_model"'),
        ({"permission_mode": "acceptedits"}, 'did you mean "acceptEdits"'),
        ({"can_use_tool": "yes"}, "can_use_tool is not valid"),
        ({"thinking": {"type": "enabled"}}, "budget_tokens"),
        ({"hooks": {"PermissionRequest": [{"hooks": [print]}]}}, "Unknown hook event"),
    ],
)
def test_mistakes_are_explained(section, message):
    with pytest.raises(ConfigError, match=message):
        overrides(section)


def test_every_sdk_field_is_taken_or_explained():
    for field in dataclasses.fields(ClaudeAgentOptions):
        try:
            assert overrides({field.name: None}).own == {}
        except ConfigError as error:
            assert "code_agent controls it" in str(error)


@pytest.mark.parametrize(
    ("matcher", "matched"),
    [("Edit|Task", ["Edit", "Agent"]), ("^mcp__", ["mcp__a__b"]), ("Edit.*", ["Edit", "NotebookEdit"])],
)
def test_a_matcher_means_what_it_does_in_claude_code(matcher, matched):
    names = ("Edit", "NotebookEdit", "Agent", "mcp__a__b")
    assert list(filter(Hook(print, matcher).matches, names)) == matched
