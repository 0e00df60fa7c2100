"""A rule or a hook's matcher that could never match is refused, with the spelling that would."""

import re
from pathlib import Path

import pytest

from code_agent import ConfigError
from code_agent.permissions.hooks import Hook, parse_hooks
from code_agent.permissions.rules import exact_rule, parse_rule

FOLDERS = [Path("/workspace")]
BOTH = ["Read(.env)", "Read(keys/**)"]


@pytest.mark.parametrize(
    ("rule", "meant"),
    [
        ("Read(.env),Read(keys/**)", BOTH),
        ("Read(.env) Read(keys/**)", BOTH),
        ("Read(.env, keys/**)", BOTH),
        ("Read(.env keys/**)", BOTH),
        ("Read(.env|keys/**)", BOTH),
        ("Read('.env', 'keys\\**')", BOTH),
        ("Read,Write", ["Read", "Write"]),
        ('Read(".env")', ["Read(.env)"]),
        ("Read(\u201c.env\u201d)", ["Read(.env)"]),
        ("Read(\u200b.env)", ["Read(.env)"]),
        ("Read(.env # secrets)", ["Read(.env)"]),
        ("Read(.env:*)", ["Read(.env)"]),
        ("Read(file_path:.env)", ["Read(.env)"]),
        (r"Read(keys\**)", ["Read(keys/**)"]),
        (r"Read(.\keys\\a.pem)", ["Read(./keys/a.pem)"]),
        ("Read(keys//a)", ["Read(keys/a)"]),
        ("Read(a/../keys)", ["Read(keys)"]),
        ("Read(.)", ["Read(./**)"]),
        ("Read($HOME/notes/**)", ["Read(~/notes/**)"]),
        (r"Read(%USERPROFILE%\notes)", ["Read(~/notes)"]),
        ("Edit(${workspaceFolder}/a)", ["Edit(./a)"]),
        ("Read(*.{pem,key})", ["Read(*.pem)", "Read(*.key)"]),
        (r"Read(C:\keys\**)", []),
        ("Read($SECRETS/a)", []),
        ("Read(~root/a)", []),
        ("Read(^secret.*$)", []),
        ("Bash(rm:*),Bash(curl:*)", ["Bash(rm:*)", "Bash(curl:*)"]),
        ("Bash(rm *, curl *)", ["Bash(rm *)", "Bash(curl *)"]),
        ("Bash(rm,curl)", ["Bash(rm)", "Bash(curl)"]),
        ('Bash("git push":*)', ["Bash(git push:*)"]),
        ("Bash(\u201cgit push:*\u201d)", ["Bash(git push:*)"]),
        ("Bash(`rm`)", ["Bash(rm)"]),
        ("Bash(rm \u2013rf:*)", ["Bash(rm -rf:*)"]),
        ("Bash(git push \u2014force)", ["Bash(git push --force)"]),
        ("Bash(git push # never)", ["Bash(git push)"]),
        ("Bash(command:rm *)", ["Bash(rm *)"]),
        ("Bash(rm: *)", ["Bash(rm:*)"]),
        ("Bash(CI=1 make:*)", ["Bash(make:*)"]),
        ("WebFetch(https://a.example/*)", ["WebFetch"]),
    ],
)
def test_a_slip_is_refused_with_rules_that_are_accepted(rule, meant):
    with pytest.raises(ConfigError) as raised:
        parse_rule(rule, "deny", FOLDERS)
    assert rule in str(raised.value)
    assert re.findall('"([^"]+)"', str(raised.value).partition("did you mean")[2]) == meant
    for each in meant:
        parse_rule(each, "deny", FOLDERS)


@pytest.mark.parametrize(
    "name",
    ["My Documents/a b.txt", "app/(auth)/(x)/a", "{{name}}/a", "routes/$id.tsx", "~$a.docx", "it's", "a#1"],
)
def test_an_odd_name_is_no_slip(name):
    assert parse_rule(f"Read({name})", "deny", FOLDERS).matches_path(f"/workspace/{name}")


@pytest.mark.parametrize("name", ["a, b", "'a'", "{a,b}", "$HOME", "a #1", "a),Read(b", "a:*", "a\u200b, "])
def test_a_name_that_looks_like_a_slip_can_be_written(name):
    assert parse_rule(exact_rule("Read", f"/x/{name}"), "deny", FOLDERS).matches_path(f"/x/{name}")


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("Bash(dd if=:*)", ("dd", "if=/dev/zero")),
        ("Bash(curl https://a.example/:*)", ("curl", "https://a.example/b")),
        ("Bash(cut -d, -f1:*)", ("cut", "-d,", "-f1")),
        ("Bash('/opt/my tools/run':*)", ("/opt/my tools/run", "x")),
    ],
)
def test_a_command_is_denied_as_meant(rule, words):
    assert parse_rule(rule, "deny", FOLDERS).command.catches(words) == "yes"


@pytest.mark.parametrize(
    ("matcher", "meant"),
    [
        ("bash", "Bash"),
        ("Write|Edti", "Edit"),
        ("Write Edit", "Write|Edit"),
        ("Bash(git push:*)", "Bash"),
        ("Read(.env)", "Read"),
        ('"Bash"', "Bash"),
        ("github", "github.*"),
        ("mcp__github", "mcp__github__.*"),
        ("Bash | Web.*", "Bash"),
    ],
)
def test_a_matcher_that_matches_no_tool(matcher, meant):
    with pytest.raises(ConfigError, match=re.escape(f'did you mean "{meant}"')):
        Hook(print, matcher).check_matcher(["github.*"])


@pytest.mark.parametrize(
    "matcher",
    [None, "*", "Write, Edit", "Web(Fetch|Search)", "deploy", "apply_patch|shell", "mcp__.*", "read"],
)
def test_a_matcher_that_may_match(matcher):
    Hook(print, matcher).check_matcher(["read"])


def test_claude_codes_name_for_an_mcp_tool_matches():
    assert Hook(print, "mcp__github__push").matches("github.push", "github__push")
    assert not Hook(print, "mcp__github__.*").matches("gitlab.push", "gitlab__push")


def test_a_matcher_is_text():
    with pytest.raises(ConfigError, match="must be text"):
        parse_hooks({"PreToolUse": [{"matcher": ["Bash"], "hooks": [print]}]}, "hooks")


@pytest.mark.parametrize("rule", ["Bash", "Bash(*)", "Bash*"])
def test_a_bare_bash_cannot_approve(rule):
    with pytest.raises(ConfigError, match=r'approve nothing; name the commands, as in "Bash\(git commit'):
        parse_rule(rule, "auto_approve", FOLDERS)
    assert all(parse_rule(rule, kind, FOLDERS).covers("Bash") for kind in ("allow", "deny", "ask"))
