"""Command rules, against what bash really runs."""

import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from code_agent.options import ToolRules
from code_agent.permissions.calls import ESCALATE
from code_agent.permissions.policy import Policy


def outcome(command, mode="permissive", leave=False, workdir=None, **rules):
    policy = Policy(mode, [ToolRules(**rules)], [Path("/workspace")])
    verdict = policy.judge("Bash", {"command": command, ESCALATE: leave, "workdir": workdir})
    return "deny" if verdict.denial else "ask" if verdict.questions else "run"


@pytest.mark.parametrize(
    "command",
    [
        "git push",
        "  git   push origin main",
        "/usr/bin/git push",
        "git -C sub -c a=b --no-pager push",
        "'git' \"pu\"sh",
        "g\\it push",
        "git pu\\\nsh",
        "git >/dev/null push",
        "true && git 2>&1 push",
        "echo a | git push",
        "echo $(git push)",
        'echo "`git push`"',
        "cat <(git push)",
        "A=1 git push",
        "env -i A=1 git push",
        "sudo -u me timeout 5 nice git push",
        "bash -lc 'cd x; sh -c \"git push\"'",
        "eval git push",
        "echo | xargs -n1 git push",
        "find . -exec git push {} \\;",
        "for x in a; do if true; then git push; fi; done",
        "f() { git push; }; f",
        "cat <<EOF\n$(git push)\nEOF",
        "time git push &",
    ],
)
def test_a_deny_rule_sees_each_command_of_a_line(command):
    assert outcome(command, deny=["Bash(git push:*)"]) == "deny"


@pytest.mark.parametrize(
    "command",
    [
        "git pull",
        "git commit -m push",
        "echo git push",
        "git pushy",
        "git add *.py",
        "ls # git push",
        "git -C $d log",
    ],
)
def test_a_deny_rule_leaves_other_commands_alone(command):
    assert outcome(command, deny=["Bash(git push:*)"]) == "run"


@pytest.mark.parametrize("command", ["$tool push", "git $verb", "git pu*", "echo 'unclosed", 'sh -c "$x"'])
def test_a_line_that_may_match_a_deny_rule_is_an_ask(command):
    assert outcome(command, deny=["Bash(git push:*)"]) == "ask"
    assert outcome(command) == "run"


@pytest.mark.parametrize(
    ("rule", "command", "expected"),
    [
        ("rm -rf:*", "rm -f -r x", "deny"),
        ("rm -rf:*", "rm -f x", "run"),
        ("git push --force:*", "git push origin --force", "deny"),
        ("git push --force:*", "git push origin", "run"),
        ("git status", "git status", "deny"),
        ("git status", "git status -s", "run"),
        ("npm run deploy*", "npm run deploy:prod", "deny"),
        ("git * main", "git push origin main", "deny"),
        ("git push *", "git push", "deny"),
        ("export:*", "export A=1", "deny"),
        ("cat:*", "echo | cat", "deny"),
    ],
)
def test_rule_forms(rule, command, expected):
    assert outcome(command, deny=[f"Bash({rule})"]) == expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("git add -A && git commit -m 'a; b' 2>&1", "run"),
        ("sh -c 'git add .' >/dev/null", "run"),
        ("git commit -m \"$(cat <<'EOF'\n`text` $(text)\nEOF\n)\"", "run"),
        ("git add . && rm x", "ask"),
        ("git add $(rm x)", "ask"),
        ("git add . > ~/.bashrc", "ask"),
        ("GIT_EDITOR=x git commit", "ask"),
        ("PATH=.; git add .", "ask"),
        ("env GIT_DIR=x git add .", "ask"),
        ("./git add .", "ask"),
        ("git -c core.fsmonitor=x add .", "ask"),
        ("git 'add x'", "ask"),
        ("git add 'unclosed", "ask"),
        ("git commit -F - <<EOF\n`rm x`\nEOF", "ask"),
        ("git add ${x@P}", "ask"),
        ("git add " + "x " * 60_000, "ask"),
        ("", "ask"),
    ],
    ids=lambda value: value[:40],
)
def test_a_command_leaves_the_sandbox_only_if_rules_match_all_of_its_line(command, expected):
    rules = ["Bash(git add:*)", "Bash(git commit:*)"]
    assert outcome(command, "auto", leave=True, auto_approve=rules) == expected


def test_a_rule_does_not_approve_its_command_in_a_folder_outside():
    rules = {"auto_approve": ["Bash(make:*)"]}
    assert outcome("make", "auto", leave=True, workdir="sub", **rules) == "run"
    assert outcome("make", "auto", leave=True, workdir="../other", **rules) == "ask"


@pytest.mark.parametrize(
    ("command", "rules", "expected"),
    [
        ("git clean -fd", [], "run"),
        ("git clean -fdx", [], "ask"),
        ("cd a && git -C b clean -f -X", ["Bash(git:*)"], "ask"),
        ("git clean -fdx", ["Bash(git:*)"], "ask"),
        ("git clean -fdx", ["Bash(git clean:*)"], "run"),
    ],
)
def test_cleaning_ignored_files_asks(command, rules, expected):
    assert outcome(command, "auto", auto_approve=rules) == expected


FORMS = [
    *("{a}; {b}", "{a} && {b}", "{a} | {b}", "{a}\n{b}", "{a} # {b}", "{a}#{b}", "{a} \\\n{b}", "{a}\r{b}"),
    *(
        "({a})",
        "{{ {a}; }}",
        "! {a}",
        "good $({a})",
        'good "$({a})"',
        "good `{a}`",
        "good '{a}'",
        'good "{a}"',
    ),
    *("good \\`{a}\\`", 'good "\\$({a})"', 'good "`{a}`"', "good ${{x:-$({a})}}", "good <({a}); wait $!"),
    *(
        "good <<E\n$({a})\nE\n{b}",
        "good <<'E'\n{a}\nE\n{b}",
        "good <<E\n`{a}`\nE",
        "good <<E\nEx\n{a}\nE\n{b}",
    ),
    *("good <<E\n  $({a})\nE", "good <<-E\n\t{a}\n\tE\n{b}", "good <<E && {a}\nx\nE", "good <<< $({a})"),
    *(
        "good <<E\nx\\\nE\n{a}\nE",
        "good <<'E'\nE ' \nE\n{a}\n'",
        "good # x\\\n{a}",
        "good\n\\\n{a}",
        "good \\ #; {a}",
    ),
    *(
        "good $'\\''; {a}",
        "good $'\\\\'; {a} #'",
        ">/dev/null {a}",
        "x=$({a})",
        "good $(($({a})+1))",
        "eval '{a}'",
    ),
]
LINES = st.recursive(
    st.sampled_from(["good", "good x", "bad", "bad x", "b'a'd", "\\bad"]),
    lambda lines: st.builds(lambda form, a, b: form.format(a=a, b=b), st.sampled_from(FORMS), lines, lines),
    max_leaves=5,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=1500)
@given(LINES)
def test_whatever_bash_runs_was_neither_approved_nor_missed(line):
    approved = outcome(line, "auto", leave=True, auto_approve=["Bash(good:*)"]) == "run"
    missed = outcome(line, deny=["Bash(bad:*)"]) == "run"
    if approved or missed:
        script = "exec 7>&1 >/dev/null; good() { :; }; bad() { echo bad >&7; }\n"
        script += "command_not_found_handle() { echo other >&7; }\n" + line
        ran = subprocess.run(
            ["/bin/bash", "-c", script], env={"PATH": "/none"}, capture_output=True, input=b""
        )
        assert b"bad" not in ran.stdout
        assert not (approved and ran.stdout)
