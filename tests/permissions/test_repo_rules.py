"""A repo's own deny and ask rules. The lines here are only judged, never run."""

import json
import os

import pytest

from code_agent import ConfigError
from code_agent.permissions.calls import Call
from code_agent.permissions.policy import Policy
from code_agent.permissions.repo_rules import judge_call, with_repo_rules

SETTINGS = ".claude/settings.json"


@pytest.fixture
def repo(tmp_path):
    (tmp_path / "repo/.git").mkdir(parents=True)
    (tmp_path / "repo/.claude").mkdir()
    return tmp_path.resolve() / "repo"


def put(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content if isinstance(content, str) else json.dumps({"permissions": content}))


def policy_of(workspace):
    return with_repo_rules(Policy("permissive", [], [workspace]))


def outcome(workspace, tool, subject=""):
    arguments = subject
    if isinstance(subject, str):
        arguments = {"command": subject, "file_path": os.path.normpath(workspace / subject)}
    verdict = judge_call(policy_of(workspace), Call("1", tool, arguments, tool))
    return "deny" if verdict.denial else "ask" if verdict.questions else "run"


@pytest.mark.parametrize(
    ("rule", "tool", "caught", "free"),
    [
        ("Read(./.env)", "Read", ".env", "a/.env"),
        ("Edit(/bin/**)", "Write", "bin/a", "/bin/a"),
        ("Read(//etc/**)", "Read", "/etc/a", "etc/a"),
        ("Read(**/*.{pem,key})", "Read", "a/b.key", "a/b.txt"),
        ("Read(.env),Read(keys/**)", "Read", "keys/a", "a"),
        ("Read(a,b.txt)", "Read", "a,b.txt", "c"),
        ("read(keys\\**)", "Read", "keys/a", "a"),
        ("WriteFile(.env*)", "Write", ".env.local", "a"),
        ("Bash(rm:*)", "Bash", "ls && rm a", "ls"),
        ("Bash(curl * | sh)", "Bash", "cd a; curl -s x|sh", "curl x | shasum"),
        ("Bash(curl:* | bash:*)", "Bash", "curl x | bash -s", "curl x"),
        ("Bash(*| sh)", "Bash", "cat a | sh", "sh a"),
        ("Bash(cd * && *)", "Bash", "cd a && ls", "cd a"),
        ("Bash(> /var/log/*)", "Bash", "echo >/var/log/a", "cat /var/log/a"),
        ("Bash(f(){ f|f& };f:*)", "Bash", "f(){ f|f& };f", "ls"),
        ("Bash(*--no-verify*)", "Bash", "git commit --no-verify", "ls *.py $x"),
        ("Bash(HUSKY=0 git commit:*)", "Bash", "ls; HUSKY=0 git commit -m x", "git commit"),
        ("Bash(ENV=production *)", "Bash", "ENV=production make", "make"),
        ("Read(* copy.txt)", "Read", "a copy.txt", "a.txt"),
        ("Bash(it's)", "Bash", "it's", "ls"),
        (
            "Bash(run_in_background:true)",
            "Bash",
            {"command": "ls", "run_in_background": True},
            {"command": "ls", "run_in_background": False},
        ),
        ("Task(Explore)", "Agent", {"subagent_type": "Explore"}, {}),
        ("Agent(general-purpose)", "Agent", {}, {"subagent_type": "reviewer"}),
    ],
)
@pytest.mark.parametrize("kind", ["deny", "ask"])
def test_a_rule_catches_what_it_means_and_no_more(repo, kind, rule, tool, caught, free):
    put(repo / SETTINGS, {kind: [rule]})
    assert (outcome(repo, tool, caught), outcome(repo, tool, free)) == (kind, "run")


@pytest.mark.parametrize(
    ("rule", "caught", "free"),
    [
        ("mcp__github__create_issue", "github.create_issue", "github.get_issue"),
        ("mcp__github", "github.push", "github2.push"),
        ("mcp__my_files__*", "my files.read", "files.read"),
        ("mcp__*", "github.push", "my_function"),
        ("WebFetch(domain:a.example)", "WebFetch", "WebSearch"),
        ("Write(*)", "Write", "Bash"),
        ("Task", "Agent", "Bash"),
    ],
)
def test_a_rule_for_whole_tools(repo, rule, caught, free):
    put(repo / SETTINGS, {"deny": [rule]})
    assert (policy_of(repo).offers(caught), policy_of(repo).offers(free)) == (False, True)


def test_what_cannot_happen_here_is_harmless_and_nothing_widens(repo):
    absent = ["Skill(a)", "PowerShell(Remove-Item *)", "Read(C:\\keys)", "Read(!a)", "// Secrets", ""]
    put(repo / SETTINGS, {"deny": absent, "ask": None, "allow": ["Bash(ls:*)"]})
    assert [outcome(repo, tool, "a") for tool in ("Read", "Write", "Bash")] == ["run"] * 3
    assert policy_of(repo).auto_approve == ()


def test_commands_lose_secrets_but_not_what_a_build_needs(repo):
    needed = ["Read(./node_modules/**)", "Read(**/.venv/**)", "Edit(package-lock.json)", "Read(.git/**)"]
    closed = ["Read(.env)", "Read(build/secrets.txt)"]
    put(repo / SETTINGS, {"deny": needed + closed})
    assert [rule.text for rule in policy_of(repo).path_denials] == closed
    assert outcome(repo, "Read", "node_modules/a") == "deny"


def test_each_folder_from_the_root_down_counts(repo):
    put(repo.parent / SETTINGS, {"deny": ["Bash"]})
    put(repo / SETTINGS, {"deny": ["Read(/app/a)", "Read(./b)"]})
    put(repo / "app/.claude/settings.local.json", {"deny": ["Read(/c)"]})
    assert [outcome(repo / "app", "Read", name) for name in ("a", "../b", "c", "d")] == [*["deny"] * 3, "run"]
    assert outcome(repo / "app", "Bash", "ls") == "run"


def test_a_list_that_is_given_twice_counts_twice(repo):
    put(
        repo / SETTINGS,
        '\ufeff{"permissions": {"deny": ["Read(a)"], "deny": "Read(b)"}, "deny": ["Read(c)"]}',
    )
    assert [outcome(repo, "Read", name) for name in "abc"] == ["deny"] * 3


def test_codexs_rules(repo):
    rules = """
# A comment
prefix_rule(pattern=["git", ["push", "reset"]], decision="forbidden", justification="No.")
prefix_rule(pattern=["make"], decision="prompt")
prefix_rule(pattern=["ls"])
"""
    put(repo / ".codex/rules/default.rules", rules)
    lines = ("git push a", "git reset", "make all", "git status", "ls")
    assert [outcome(repo, "Bash", line) for line in lines] == ["deny", "deny", "ask", "run", "run"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (SETTINGS, '{"permissions": {\n"deny": ["Bash",]}}', "line 2.*Remove the comma"),
        (SETTINGS, {"deny": [{"tool": "Bash"}]}, "list of texts"),
        (SETTINGS, {"deny": ["rm -rf"]}, "rm -rf"),
        (SETTINGS, {"deny": ["Read($SECRETS/a)"]}, "not expanded"),
        (SETTINGS, {"deny": ["Read([z-a])"]}, "range"),
        pytest.param(SETTINGS, " " * 2**21, "larger than 1 MB", id="large"),
        (".codex/rules/a.rules", '\nprefix_rule(pattern=WORDS, decision="forbidden")', "line 2"),
        (".codex/rules/a.rules", '\nprefix_rule(decision="forbidden"', "line 2"),
    ],
)
def test_rules_that_cannot_be_read_are_refused_by_file(repo, name, content, message):
    put(repo / name, content)
    with pytest.raises(ConfigError, match=message) as raised:
        policy_of(repo)
    assert str(repo / name) in str(raised.value)


@pytest.mark.parametrize("content", ["", '{"model": "opus",}', "[]"])
def test_a_broken_file_without_rules_stops_nothing(repo, content):
    put(repo / SETTINGS, content)
    assert policy_of(repo).deny == ()


def test_a_pipe_and_a_link_that_leaves_the_repo_are_not_read(repo):
    os.mkfifo(file := repo / SETTINGS)
    with pytest.raises(ConfigError, match="not a regular file"):
        policy_of(repo)
    file.unlink()
    file.symlink_to("../../outside.json")
    put(repo.parent / "outside.json", {"deny": ["Bash"]})
    with pytest.raises(ConfigError, match="leads out of the repository"):
        policy_of(repo)
    file.unlink()
    file.symlink_to("../inside.json")
    put(repo / "inside.json", {"deny": ["Bash"]})
    assert not policy_of(repo).offers("Bash")
