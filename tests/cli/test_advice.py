import re
import subprocess

import pytest

from code_agent.testing import call, say, shell, write


def advised(stderr, verb):
    """The flag that the advice names, as a shell would pass it on."""
    [words] = re.findall(rf"^To allow the denied \w+ call, {verb} (--.*)$", stderr, re.M)
    return subprocess.check_output(["bash", "-c", f"printf '%s\\0' {words}"], text=True).split("\0")[:-1]


@pytest.mark.parametrize(
    ("flags", "step", "made"),
    [
        ([], shell("touch made", escalate=True), "made"),
        ([], write("../it's $x \x1b.txt", "x"), "../it's $x \x1b.txt"),
        (["--mode", "strict"], write("made", "x"), "made"),
        (["--allow", "Read"], shell("touch made"), "made"),
        (["--allow", "Write(src/**)"], write("[id].js", "x"), "[id].js"),
    ],
)
def test_the_advised_flag_allows_the_call(cli, scripted_model, flags, step, made):
    scripted_model.script(step, say("ok"), repeat=True)
    flag = advised(cli.run(*flags).stderr, "add")
    assert not (cli.repo / made).exists()
    assert cli.run(*flags, *flag).stderr == ""
    assert (cli.repo / made).exists()


@pytest.mark.parametrize("flag", ["--deny", "--ask"])
def test_it_names_the_rule_to_drop(cli, scripted_model, flag):
    scripted_model.script(shell("touch made"), say("ok"))
    done = cli.run(flag, "Bash(rm:*)", flag, "Bash(touch:*)", "--json")
    assert advised(done.stderr, "drop") == [flag, "Bash(touch:*)"]
    assert not (cli.repo / "made").exists()


def test_a_web_tool_needs_the_network_flag(cli, scripted_model):
    scripted_model.script(call("WebFetch", url=scripted_model.url, prompt="Read it"), say("ok"))
    assert advised(cli.run().stderr, "add") == ["--network"]
