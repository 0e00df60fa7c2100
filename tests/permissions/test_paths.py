"""Path rules, and how rules are spelt."""

import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from code_agent import ConfigError
from code_agent._sandbox.finder import Finder
from code_agent.options import ToolRules
from code_agent.permissions.policy import Policy
from code_agent.permissions.rules import parse_rule


def outcome(tool, path, mode="permissive", workspace="/workspace", **rules):
    policy = Policy(mode, [ToolRules(**rules)], [Path(workspace)])
    path = os.path.normpath(os.path.join(workspace, os.path.expanduser(path)))
    verdict = policy.judge(tool, {"file_path": path, "path": path, "notebook_path": path})
    return "deny" if verdict.denial else "ask" if verdict.questions else "run"


@pytest.mark.parametrize(
    ("rule", "tool", "path", "expected"),
    [
        ("Read(.env)", "Read", "a/b/.env", "deny"),
        ("Read(.env)", "Read", "/elsewhere/.env", "deny"),
        ("Read(.env)", "Read", ".envrc", "run"),
        ("Read(.env)", "Grep", ".env", "deny"),
        ("Read(.env)", "Edit", ".env", "deny"),
        ("Read(./.env)", "Read", "a/.env", "run"),
        ("Read(./.env)", "Read", ".env", "deny"),
        ("Edit(migrations/**)", "Write", "migrations/a/1.sql", "deny"),
        ("Write(migrations/**)", "NotebookEdit", "migrations/1.ipynb", "deny"),
        ("Edit(migrations/**)", "Read", "migrations/1.sql", "run"),
        ("Read(/etc/shadow)", "Read", "/etc/shadow", "deny"),
        ("Read(/etc/shadow)", "Read", "etc/shadow", "deny"),
        ("Read(//etc/**)", "Read", "/etc/shadow", "deny"),
        ("Read(//etc/**)", "Read", "etc/shadow", "run"),
        ("Read(~/notes/*)", "Read", "~/notes/a/b", "deny"),
        ("Read(../sibling/)", "Read", "/sibling/a", "deny"),
        ("Read(#draft#)", "Read", "#draft#", "deny"),
        ("Read(a (1).txt)", "Read", "a (1).txt", "deny"),
        ("Read(*.key)", "Read", "line\nbreak/a.key", "deny"),
        ("Edit", "MultiEdit", "a", "deny"),
    ],
)
def test_deny(rule, tool, path, expected):
    assert outcome(tool, path, deny=[rule]) == expected


def test_a_denied_path_is_denied_under_its_real_name_too(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "secrets").symlink_to("real")
    assert outcome("Read", "real/a", workspace=tmp_path, deny=["Read(secrets/**)"]) == "deny"


@pytest.mark.parametrize(
    ("rule", "path", "expected"),
    [
        ("Write", "a", "run"),
        ("Write", "/elsewhere/a", "ask"),
        ("Write(*.md)", "/elsewhere/a.md", "ask"),
        ("Edit(docs/**)", "docs/a", "run"),
        ("Edit(docs/**)", "src/a", "ask"),
        ("Edit(*.json)", ".mcp.json", "ask"),
        ("Edit(.claude/**)", ".claude/settings.json", "run"),
        ("Edit(.git/**)", ".git/config", "deny"),
    ],
)
def test_auto_approve(rule, path, expected):
    assert outcome("Write", path, "strict", auto_approve=[rule]) == expected


def test_the_rule_that_a_question_suggests_settles_it():
    for path in ("/elsewhere/a [1]*.txt", "/workspace/.claude/a", "/workspace/a"):
        (question,) = Policy("strict", [], [Path("/workspace")]).judge("Write", {"file_path": path}).questions
        assert outcome("Write", path, "strict", auto_approve=[question.rule]) == "run"


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("bash", 'Unknown tool "bash" in tools.deny; did you mean "Bash"?'),
        ("Wirte(a)", 'did you mean "Write"?'),
        ("Bash(git push:*", 'did you mean "Bash(git push:*)"?'),
        ("Bash()", 'did you mean "Bash"?'),
        ("Bash(a | b)", "one for each part"),
        ("Bash(echo 'a)", "No closing quotation"),
        ("Bash(git:* push)", "can only end it"),
        ("Read(src:*)", 'did you mean "Read(src/**)"?'),
        ("Read(!a)", "exception"),
        ("WebFetch(domain:a.com)", 'did you mean "WebFetch"?'),
        ("mcp__github__create_issue", 'did you mean "github.create_issue"?'),
        ("gihtub.create_issue", 'did you mean "github.create_issue"?'),
        ("Read, Write", "separate rules"),
        ("", "malformed"),
    ],
)
def test_a_bad_rule_names_the_nearest_valid_one(rule, message):
    with pytest.raises(ConfigError) as raised:
        parse_rule(rule, "deny", [Path("/workspace")], ["github.*"])
    assert message in str(raised.value)


NAMES = st.sampled_from(["a", "b", "ab", ".env", "a.key", "é", "x y"])
PIECES = NAMES | st.sampled_from(["*", "**", "*.key", "a*", "?b", "[ab]"])


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ignoring")
    subprocess.run(["git", "init", "-q", "--template=", folder], check=True)
    return folder


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(
    pieces=st.lists(PIECES, min_size=1, max_size=3),
    end=st.sampled_from(["", "/"]),
    paths=st.lists(st.lists(NAMES, min_size=1, max_size=4).map("/".join), min_size=10, max_size=20),
)
def test_a_path_rule_matches_what_git_would_ignore(repo, pieces, end, paths):
    pattern = "/".join(pieces) + end
    (repo / ".gitignore").write_text(pattern + "\n")
    command = ["git", "-c", "core.excludesFile=/dev/null", "check-ignore", "--stdin", "-z"]
    listed = subprocess.run(command, cwd=repo, input="\0".join(paths), capture_output=True, text=True).stdout
    denied = {path for path in paths if outcome("Read", path, deny=[f"Read({pattern})"]) == "deny"}
    assert denied == set(listed.split("\0")[:-1])


def test_the_finder_sees_files_that_appear_later(tmp_path, monkeypatch):
    monkeypatch.setattr("code_agent._sandbox.finder._SETTLED_NS", -(10**9))
    (tmp_path / "a/b").mkdir(parents=True)
    finder = Finder(lambda path: path.endswith(".key"))
    assert finder.find([tmp_path]) == []
    before = (tmp_path / "a/b").stat().st_ctime_ns
    while (tmp_path / "a/b").stat().st_ctime_ns == before:
        (tmp_path / "a/b/new.key").unlink(missing_ok=True)
        (tmp_path / "a/b/new.key").touch()
    assert finder.find([tmp_path]) == [tmp_path / "a/b/new.key"]
