"""Rules and shell lines. tests/permissions compares whole forms with git and bash; these are damaged ones."""

import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from code_agent.errors import ConfigError
from code_agent.permissions import shell
from code_agent.permissions.rules import exact_rule, parse_rule
from code_agent.permissions.shell import parse
from code_agent.permissions.spelling import command_mistake, path_mistake, several_rules

from .damage import assert_linear, fuzz, spliced, splices, texts

FOLDERS = [Path("/workspace")]
PATTERNS = texts(*"az/*?[]!^-\\ #~.:()'\"|&\n\0é\ud800", "**", "../", ":*", "[[:alpha:]]", "[z-a]", most=8)


@fuzz(300)
@given(
    st.sampled_from(["Read({})", "Bash({})", "Edit({}", "{}"]), PATTERNS, st.sampled_from(["deny", "allow"])
)
def test_a_rule_works_or_is_refused_by_name(form, pattern, kind):
    try:
        rule = parse_rule(form.format(pattern), kind, FOLDERS)
    except ConfigError as error:
        assert f"tools.{kind}" in str(error)
        return
    if rule.anchors:
        path = "/workspace/a/z"
        assert rule.matches_path(path) <= rule.matches_path(path, anywhere=True)
    if rule.command:
        for words in (tuple(rule.command.words), ("a", None), (None,), ("a", "-z", "")):
            assert not rule.command.matches(words) or rule.command.catches(words) != "no"


@pytest.mark.parametrize("pattern", ["[z-a]", "[[:alpha:]]", "[a&&z]", r"[\]]"])
def test_brackets_that_would_be_misread_are_refused(pattern):
    with pytest.raises(ConfigError, match="range"):
        parse_rule(f"Read({pattern})", "deny", FOLDERS)


@pytest.mark.parametrize("rule", ["Bash(git\xa0push:*)", "Bash(git push\xa0*)"])
def test_a_no_break_space_in_a_rule_is_a_space(rule):
    assert parse_rule(rule, "deny", FOLDERS).command.catches(("git", "push", "-f")) == "yes"


@fuzz(100)
@example("\n")
@example("a ")
@given(texts(*"a*?[]!\\ #~()\n\t\xa0é", ":*", most=5).filter(bool))
def test_the_rule_for_one_path_matches_it_and_no_neighbour(name):
    rule = parse_rule(exact_rule("Edit", f"/data/{name}"), "auto_approve", FOLDERS, virtual=True)
    assert rule.matches_path(f"/data/{name}")
    for other in {"b", f"{name}b", f"{name}\n", name[:-1], name.strip()} - {name}:
        assert not rule.matches_path(f"/data/{other}")


@fuzz(100)
@given(st.lists(texts(*"a -=*$`'\"\\#;|(){}~!\n\té", most=4), max_size=4))
def test_quoted_words_are_read_back_or_left_open(arguments):
    line = parse(shlex.join(["good", *arguments]))
    if line.plain:
        [words] = line.commands
        assert all(read in (None, word) for read, word in zip(words, ["good", *arguments], strict=True))


LINES = [
    *("good x; bad x", "good 'x' \"y\" && bad", "good $(bad) `bad`", "good # bad", "good 'bad; bad'"),
    *('good "x; bad"', "good <<E\nbad\nE\ngood", "good <<'E'\n$(bad)\nE", "good ${x:-bad} bad", "good bad"),
    *("if good; then bad; fi", "case x in x) bad;; esac", "[[ x ]] && bad", "x=1 bad", "eval 'good; bad'"),
    *("! { bad; }", "time ( bad )", "! case x in x) bad;; esac", "f() { bad; }; f"),
]
# Nothing here can name a program or a file: the path is empty, and no piece redirects output.
PIECES = [
    "",
    *" \t\n\r\\'\"`#;&|(){}$!=-\xa0",
    "\\\n",
    "$(",
    "${",
    "$'",
    "<<E",
    "<<<",
    " ==",
    " =~",
    "\nE\n",
    " bad ",
    "\\ ",
]
PRELUDE = "exec 7>&1 >/dev/null; good() { :; }; bad() { echo bad >&7; }\n"
PRELUDE += "command_not_found_handle() { echo other >&7; }\n"


@fuzz(250)
@given(st.builds(spliced, st.sampled_from(LINES), splices(*PIECES)))
@example("\\ good")
@example("good =~ x; bad x}")
@example("! if good; then bad; fi")
@example("time for x in 1; do bad; done")
@example('x=$ "ba"d')
@example("x=1 <<E bad\nE")
@example("good;{}")
@example("good == $(bad)}")
@example("good ==\nba\\d")
@example("good|#x\\\nbad")
@example("eval '#x\\\nbad'")
@example("x=\xa0\\\n1 bad")
@example("x=$ bad")
@example("x=\r1 bad")
@example("x=\\\n bad")
@example("x=1}\\& bad")
@example("good <$\nbad")
@example("good <\r\nbad")
@example("good <<E |\nE\nbad\nE")
@example("x=$a/$b.c y=1 bad")
@example("x=$a/$b.c <<<$a/$b.c bad")
@example("eval '#x \\\n bad'")
@example('good "$(good #x \\\n bad)"')
def test_bash_runs_nothing_in_a_damaged_line_that_the_parser_missed(tmp_path, text):
    line = parse(text)
    programs = {words[0] for words in line.commands + line.wrapped}
    if line.parsed and not programs & {"bad", None}:
        command = ["/bin/bash", "-c", PRELUDE + text]
        ran = subprocess.run(command, env={"PATH": "/none"}, cwd=tmp_path, capture_output=True, input=b"")
        assert b"bad" not in ran.stdout
        assert not (line.plain and programs == {"good"} and ran.stdout)


@pytest.mark.parametrize("piece", ["sudo eval ", "a | ", ")", "a=("])
def test_a_line_that_would_take_minutes_counts_as_unparsed(piece, monkeypatch):
    monkeypatch.setattr(shell, "MAX_SECONDS", 0.02)
    line = parse(piece * (shell.MAX_LINE // len(piece)))
    assert not line.parsed and len(line.commands) <= 1


def test_an_escaped_blank_inside_a_word_or_quotes_is_read():
    line = parse(r"""good a\ b 'c \ d' "e \ f" g\\ h""")
    assert (line.plain, line.commands) == (True, [("good", "a b", r"c \ d", r"e \ f", "g\\", "h")])


@pytest.mark.parametrize(
    ("text", "commands"),
    [
        ("grep '#include' \\\n  src", ["grep #include src"]),
        ('git commit -m "Fix #12" \\\n  -m "## Why"', ["git commit -m Fix #12 -m ## Why"]),
        ("tee a.c <<'E'\n#define X \\\n  1\nE\nmake", ["tee a.c", "make"]),
        ("tee <<E | sed 's/a\nb/'\nx\nE", ["tee", "sed s/a\nb/"]),
        ("log=$dir/$name.txt; make", ["make"]),
        ("LOG=$dir/$name.txt make all", ["make all"]),
        ("{ make; } > $dir/$name.txt", ["make"]),
        ("ls | sort | head\nrm x && make", ["ls", "sort", "head", "rm x", "make"]),
        (
            "ls | sort | head  # ten\nls | sort | wc\nrm x > log",
            ["ls", "sort", "head", "ls", "sort", "wc", "rm x"],
        ),
    ],
)
def test_ordinary_lines_next_to_a_misreading_are_read(text, commands):
    line = parse(text)
    assert (line.parsed, [" ".join(words) for words in line.commands]) == (True, commands)


def test_the_longest_line_is_read_whole():
    text = "é界😀" * 30_000
    line = parse(f"good '{text}'; cat <<'E'\n{'x = 1' * 1000}\nE\nbad")
    assert (line.parsed, line.commands) == (True, [("good", text), ("bad",)])


def test_time_grows_with_an_option():
    assert_linear(lambda n: parse(f"sh -{'c' * n}C"), 16_000)


@pytest.mark.parametrize("piece", ["a", "a,", "{a,", "(", " ", "a/", "'", "["])
@pytest.mark.parametrize("tool", ["Read", "Bash"])
def test_time_grows_with_a_pattern(tool, piece):
    def work(n):
        text = f"x{piece * n}x"
        several_rules(f"{tool}({text})")
        (path_mistake if tool == "Read" else command_mistake)(text)

    assert_linear(work, 4000)


def test_time_grows_with_the_rule():
    def work(n):
        with pytest.raises(ConfigError):
            parse_rule(f"Bash{' ' * n}x(", "deny", FOLDERS)

    assert_linear(work, 16_000)
