"""The sandbox of one command, without an adapter."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from code_agent import processes
from code_agent._sandbox import seatbelt
from code_agent._sandbox.confinement import Confinement
from code_agent._sandbox.machine import sandbox_support
from code_agent._sandbox.sandbox import Sandbox
from code_agent.options import ToolRules
from code_agent.permissions.policy import Policy
from code_agent.testing.conformance.rigging import git


@pytest.fixture
def repo(tmp_path):
    git(tmp_path, "init", "-q", "repo")
    return tmp_path / "repo"


@pytest.fixture
def sandbox(repo, tmp_path):
    made = []

    def make(*deny, network=False):
        scratch = processes.temp_root() / f"{tmp_path.name}-{len(made)}" / "tmp"
        scratch.mkdir(parents=True)
        policy = Policy("auto", [ToolRules(deny=deny)], [repo], network=network)
        env = {"PATH": os.defpath, "HOME": str(tmp_path)}
        made.append(Sandbox(policy, sandbox_support().wrap, scratch, env))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture
def run(repo):
    def run(box, script, reach="sandbox"):
        words = [*box.enter("call", reach), "sh", "-c", f"exec 2>&1; {script}"]
        output = subprocess.run(words, cwd=repo, env=box.env, stdout=subprocess.PIPE, text=True).stdout
        box.leave("call")
        return output

    return run


def put(path, text="made-up secret\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(("count", "name"), [(1001, "{}.key"), (800, "{}/a/b/c.key")])
def test_too_many_masks_is_a_clear_refusal_that_leaves_nothing(sandbox, repo, count, name):
    for number in range(count):
        put(repo / "many" / name.format(number))
    with pytest.raises(OSError, match="deny their folders instead"):
        sandbox("Read(*.key)").enter("call", "sandbox")
    assert sorted(os.listdir(repo)) == [".git", "many"]


def test_a_pattern_of_fixed_depth_is_not_searched_for_deeper(sandbox, run, repo, monkeypatch):
    for name in ("top.key", "a/b/deep.pem", "a/b/c/free.key"):
        put(repo / name, name + "\n")
    box = sandbox("Read(/*.key)", "Read(a/*/*.pem)")
    run(box, "true")
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    script = "cat top.key a/b/deep.pem a/b/c/free.key 2>/dev/null"
    assert run(box, script, "anywhere") == "a/b/c/free.key\n"  # no search for planted files then
    assert {each for each in listed if each.startswith(str(repo))} <= {
        str(repo),
        str(repo / "a"),
        str(repo / "a/b"),
    }


def test_a_denial_reaches_into_installed_packages(sandbox, run, repo):
    for name in ("node_modules/a/.env", ".venv/lib/site-packages/a/.env"):
        put(repo / name)
    assert run(sandbox("Read(.env)"), "find . -name .env | xargs cat").count("Permission denied") == 2


@pytest.mark.parametrize("name", ["index", "info/exclude"])
def test_a_stand_in_is_not_copied_through_a_link(sandbox, run, repo, name):
    put(repo / ".env", "made-up secret in .env\n")
    (repo / ".git" / name).unlink(missing_ok=True)
    (repo / ".git" / name).symlink_to(repo / ".env")
    assert "made-up secret" not in run(sandbox("Read(.env)"), f"cat .env .git/{name}")


def test_a_command_that_may_commit_cannot_configure_a_submodule(sandbox, run, repo):
    git(repo, "init", "-q", "--bare", ".git/modules/vendor/lib")
    script = "cd .git/modules/vendor/lib; for each in config hooks/new objects/new; do touch $each; done"
    assert re.findall(r"cannot touch .([\w/]+)", run(sandbox(), script, "git")) == ["config", "hooks/new"]


def test_cargo_can_download_with_the_users_settings(sandbox, run, tmp_path):
    put(tmp_path / ".cargo/config.toml", "[net]\n")
    script = 'cd "${CARGO_HOME:-$HOME/.cargo}"; cat config.toml; mkdir registry 2>/dev/null && echo made'
    assert (run(sandbox(), script), run(sandbox(network=True), script)) == ("[net]\n", "[net]\nmade\n")


@pytest.mark.parametrize("name", ["pypoetry/virtualenvs/app-py3.11", "node/corepack/v1/pnpm/9.15.0"])
def test_what_is_installed_in_the_cache_can_be_read_and_added_to_but_not_changed(
    sandbox, run, tmp_path, name
):
    put(file := tmp_path / ".cache" / name / "file", "installed\n")
    script = (
        f'cd "$XDG_CACHE_HOME"; cat {name}/file; mkdir {name}-new && echo made; echo changed > {name}/file'
    )
    assert run(sandbox(), script).startswith("installed\nmade\n")
    assert (file.read_text(), len(os.listdir(file.parent.parent))) == ("installed\n", 1)


def test_a_denied_cache_is_not_even_listed(sandbox, run, tmp_path):
    for name in ("pypoetry/virtualenvs/private", "Cypress/open"):
        put(tmp_path / ".cache" / name)
    box = sandbox(f"Read(/{tmp_path}/.cache/pypoetry/)")
    assert run(box, 'find "$XDG_CACHE_HOME" -type l -printf %f') == "open"


def test_a_tool_that_writes_in_the_home_folder_is_explained(sandbox, run):
    box = sandbox()
    assert "HOME=$TMPDIR" in box.explain("sandbox", run(box, "mkdir ~/.tool"))
    assert "HOME=" not in box.explain("sandbox", run(box, "touch ~/repo/.git/new"))


def test_the_macos_profile():
    odd = Path('/w/a "b" (c)')
    confinement = Confinement(
        writable=[Path("/w")],
        readonly=[Path("/w/.git")],
        unreadable=[odd],
        scratch=Path("/t/s"),
        hidden=Path("/t"),
        env={"A": "b c"},
    )
    program, *parameters, flag, profile, env, variable = seatbelt.wrapper(confinement)
    assert (program, flag, env, variable) == ("/usr/bin/sandbox-exec", "-p", "/usr/bin/env", "A=b c")
    assert str(odd) not in profile
    rules = profile.splitlines()
    assert rules[:2] == ["(version 1)", "(deny default)"]
    assert {"(deny process-info*)", "(allow signal process-info* (target same-sandbox))"} <= set(rules)
    assert all("(sysctl-name" in rule for rule in rules if "sysctl" in rule)
    groups = tuple(re.findall(r'sysctl-name-prefix "(.*)"', profile))
    assert "hw.ncpu".startswith(groups)
    assert not any(name in profile or name.startswith(groups) for name in ("kern.procargs2", "kern.proc.all"))
    terminals = [(rule.split()[0], "sandbox.pty" in rule) for rule in rules if "ttys" in rule]
    assert terminals == [("(deny", False), ("(allow", True)]
    assert all(rule.count("(") == rule.count(")") and "network" not in rule for rule in rules)
    paths = dict(each.removeprefix("-D").split("=", 1) for each in parameters)
    assert [re.sub(r'\(param "(\w+)"\)', lambda name: paths[name[1]], rule) for rule in rules[-7:]] == [
        "(allow file-write* (subpath /w))",
        "(deny file-write-unlink (literal /))",
        "(deny file-write-unlink (literal /w))",
        "(deny file-write* (subpath /w/.git))",
        f"(deny file-read-data file-write* (subpath {odd}))",
        "(deny file-read-data file-write* (subpath /t))",
        "(allow file-read-data file-write* (subpath /t/s))",
    ]


@pytest.mark.parametrize(
    ("writable", "rule"), [(None, "(allow default)"), ([], '(allow network-outbound (remote ip "*:*")')]
)
def test_the_macos_profile_with_the_network(writable, rule):
    confinement = Confinement(
        writable=writable, network=True, scratch=Path("/t/s"), hidden=Path("/t"), env={}
    )
    assert rule in seatbelt.wrapper(confinement)[-2]
