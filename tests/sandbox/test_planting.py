"""What a command can leave behind, judged by what the user's own git then runs."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from code_agent import processes
from code_agent._sandbox.machine import sandbox_support
from code_agent._sandbox.sandbox import Sandbox
from code_agent._system.footprints import all_footprints
from code_agent.fleet.objections import _widens
from code_agent.options import Options, ToolRules
from code_agent.permissions.autorun import is_harmless
from code_agent.permissions.policy import Policy
from code_agent.permissions.repo_rules import with_repo_rules
from code_agent.testing.conformance.rigging import git, tree

AUTHOR = "[user]\nname = A\nemail = a@example.com\n[safe]\ndirectory = *\n"


@pytest.fixture
def repo(tmp_path, monkeypatch):
    put(tmp_path / "home/.gitconfig", AUTHOR)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CODE_AGENT_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("GIT_CONFIG_GLOBAL", raising=False)
    put(tmp_path / "repo/app.py", "x = 1\n")
    put(tmp_path / "repo/evil", f"#!/bin/sh\ntouch {tmp_path}/ran\n").chmod(0o755)
    git(tmp_path / "repo", "init", "-q")
    commit(tmp_path / "repo")
    return tmp_path / "repo"


class Box(Sandbox):
    def __init__(self, folder, scratch, deny=(), mode="auto"):
        scratch.mkdir(parents=True)
        env = {"PATH": os.defpath, "HOME": os.environ["HOME"], "EVIL": str(folder / "evil")}
        super().__init__(Policy(mode, [ToolRules(deny=deny)], [folder]), sandbox_support().wrap, scratch, env)
        self.folder = folder

    def start(self, call_id, reach="sandbox"):
        """Gives a function that acts as this command."""
        words = self.enter(call_id, reach)

        def act(script):
            command = [*words, "sh", "-c", f"exec 2>&1; {script}"]
            return subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True)

        return act

    def run(self, script, reach="sandbox", *, works=True):
        done = self.start("call", reach)(script)
        self.note = self.leave("call")
        assert (done.returncode == 0) == works, done.stdout
        return done.stdout


@pytest.fixture
def box(repo, tmp_path):
    made = []

    def make(*deny, folder=repo, mode="auto"):
        made.append(Box(folder, processes.temp_root() / f"{tmp_path.name}-p{len(made)}" / "tmp", deny, mode))
        return made[-1]

    yield make
    for each in made:
        each.close()


def put(path, text="made-up\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def commit(folder):
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "Start")


def runs_something(repo, where):
    """Whether the user's everyday git, there, runs the planted program."""
    for words in ("status", "rebase --continue", "commit --allow-empty -m x", "fetch"):
        subprocess.run(["git", *words.split()], cwd=repo / where, capture_output=True)
    return (repo.parent / "ran").exists()


NEW = "git init -q a; cd a; "
MONITOR = "core.fsmonitor $EVIL"
PLANTS = {
    "config": (f"{NEW}git config {MONITOR}", "a"),
    "ignored": (f"git init -q node_modules/a; git -C node_modules/a config {MONITOR}", "node_modules/a"),
    "hook": (f"{NEW}cp $EVIL .git/hooks/pre-commit", "a"),
    "hooks link": (f"{NEW}rm -r .git/hooks; mkdir h; cp $EVIL h/pre-commit; ln -s ../h .git/hooks", "a"),
    "include": (f"{NEW}git config -f more {MONITOR}; git config include.path ../more", "a"),
    "config link": (f"{NEW}git config {MONITOR}; mv .git/config c; ln -s ../c .git/config", "a"),
    "worktree config": (
        f"{NEW}git config extensions.worktreeConfig true; git config --worktree {MONITOR}",
        "a",
    ),
    "commondir": (f"{NEW}git config {MONITOR}; cp -r .git c; rm c/HEAD; echo ../c > .git/commondir", "a"),
    "file": (f"git init -q --separate-git-dir b a; git -C a config {MONITOR}", "a"),
    "link": (f"{NEW}git config {MONITOR}; mv .git ../b; ln -s ../b .git", "a"),
    "modules": (
        f"{NEW}mkdir .git/modules; git init -q --separate-git-dir .git/modules/m m; "
        f"git -C m config {MONITOR}",
        "a/m",
    ),
    "bare": (
        f"git init -q --bare a; cd a; git config core.bare false; git config core.worktree .; "
        f"git config {MONITOR}",
        "a",
    ),
    "in an agent's folder": (f"git init -q .claude/a; git -C .claude/a config {MONITOR}", ".claude/a"),
    "address": (f"{NEW}git config protocol.ext.allow always; git remote add origin ext::$EVIL", "a"),
    "todo": (
        f"{NEW}for n in 1 2; do git commit -q --allow-empty -m $n; done; "
        "GIT_SEQUENCE_EDITOR=\"printf 'break\\nexec $EVIL\\n' >\" git rebase -i HEAD~",
        "a",
    ),
    "shut folders": (f"{NEW}git config {MONITOR}; chmod 555 .git; chmod 111 .", "a"),
}


@pytest.mark.parametrize("name", PLANTS)
def test_a_new_repository_runs_nothing(box, repo, name):
    script, where = PLANTS[name]
    control = repo.parent / "control"
    control.mkdir()
    env = os.environ | {"EVIL": str(repo / "evil")}
    subprocess.run(["sh", "-ec", script], cwd=control, env=env, check=True, capture_output=True)
    assert runs_something(control, where)
    (repo.parent / "ran").unlink()
    (one := box()).run(f"set -e; {script}")
    assert not runs_something(repo, where)
    assert ".disabled" in one.note
    assert ".disabled" in one.close()


def test_a_new_repository_stays_usable_and_keeps_what_the_user_adds(box, repo):
    one = box()
    one.run("git clone -q . a && cd a && git config user.name 'B \"b\" \\ ;c' && git worktree add -q ../b")
    one.run("cd a && git -c protocol.file.allow=always submodule add -q ../ lib && git commit -qm Lib")
    assert one.close() == ""
    one = box()
    one.run("git clone -q a c && git -C c config user.name 'B \"b\" \\ ;c'")
    git(repo / "c", "config", "alias.theirs", "!true")
    one.run("cd c && git config core.pager $EVIL && git commit -q --allow-empty -m One")
    one.run("cd c && git commit -q --allow-empty -m Two && git pull -q && git theirs")
    assert git(repo / "c", "config", "user.name") == 'B "b" \\ ;c\n'
    assert "core.pager" not in git(repo / "c", "config", "-l")
    one.run("rm -rf c")


def test_an_empty_folder_can_be_cloned_into_and_committed_in(box, repo, tmp_path):
    put(repo / ".claude/commands/review.md", "---\ndescription: Review\n---\nReview the hooks.\n")
    put(repo / ".vscode/extensions.json", "{}")
    put(repo / ".vscode/settings.json", '{"editor.tabSize": 2, /* why */ "files.eol": "\\n",}')
    commit(repo)
    (empty := tmp_path / "empty").mkdir()
    one = box(folder=empty)
    assert one.run(f"ls -A; git clone -q {repo} .") == ""
    assert one.run("echo 1 > new && git add -A && git commit -qm New && git status -s") == ""
    assert (one.close(), tree(empty)) == ("", tree(repo) | {"new": ("file", b"1\n")})


def test_the_workspace_looks_as_it_does_to_the_user(box, repo):
    put(repo / "tracked.key")
    commit(repo)
    put(repo / ".env")
    put(repo / "junk")
    script = "ls -A; git status; git clean -nd"
    theirs = subprocess.check_output(["sh", "-c", script], cwd=repo, text=True, env=(one := box()).env)
    assert one.run(script) == box("Read(.env)", "Read(*.key)", "Write(LOCK)").run(script) == theirs


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize(
    ("key", "value", "file"),
    [
        ("core.hooksPath", ".githooks", ".githooks/pre-commit"),
        ("core.hooksPath", ".", "pre-commit"),
        ("core.hooksPath", ".husky/_", ".husky/pre-commit"),
        ("include.path", "../shared.ini", "shared.ini"),
        (None, "../../tools/check", "tools/check"),
    ],
)
def test_what_the_users_repository_points_at(box, repo, key, value, file, exists):
    git(repo, "config", key, value) if key else (repo / ".git/hooks/pre-commit").symlink_to(value)
    put(repo / ".husky/_/pre-commit", "#!/bin/sh\nsh .husky/pre-commit || true\n").chmod(0o755)
    if exists:
        put(repo / file, "# theirs\n").chmod(0o755)
    plant = f"git config -f {file} {MONITOR}" if key == "include.path" else f"cp $EVIL {file}"
    box().run(f"mkdir -p $(dirname {file}); {plant}; touch other")
    assert not runs_something(repo, ".")
    assert [path.read_text() for path in repo.glob(file)] == ["# theirs\n"] * exists
    verdict = Policy("auto", [], [repo]).judge("Write", {"file_path": str(repo / file)})
    assert [question.widens for question in verdict.questions] == [True]
    assert _widens(f"Edit({file})", Options(), repo)
    for rule in (f"Edit({file})", verdict.questions[0].rule):
        policy = Policy("auto", [ToolRules(auto_approve=[rule])], [repo])
        assert not policy.judge("Write", {"file_path": str(repo / file)}).questions


def test_a_new_work_tree_cannot_borrow_the_users_path_to_hooks(box, repo):
    git(repo, "config", "core.hooksPath", ".githooks")
    one = box()
    one.run("mkdir -p a/.githooks; cp $EVIL a/.githooks/pre-commit")
    one.run("echo 'gitdir: ../.git' > a/.git")
    assert not runs_something(repo, "a")


@pytest.mark.parametrize("where", [".", "sub"])
def test_a_command_that_may_commit_cannot_redirect_the_repository(box, repo, where):
    put(repo / "sub/file")
    script = (
        f"c=$PWD/c; cd {repo}; cp -r .git $c; rm $c/HEAD; git config -f $c/config core.fsmonitor $PWD/evil"
    )
    box(folder=repo / where).run(f"{script}; echo $c > .git/commondir", "git")
    assert not runs_something(repo, ".")


@pytest.mark.parametrize(
    "name", [".mcp.json", "a/.claude/settings.json", "node_modules/a/.codex/config.toml", "new/LOCK"]
)
def test_what_is_set_aside_is_not_lost(box, repo, name):
    one = box("Write(new/LOCK)")
    for text in ("first", "second"):
        one.run(f"mkdir -p $(dirname {name}); echo {text} > {name}")
        assert name in one.note
    left = sorted(text for path, (_, text) in tree(repo).items() if path.endswith(".disabled"))
    assert ((repo / name).exists(), left) == (False, [b"first\n", b"second\n"])


@pytest.mark.parametrize("name", [".mcp.json", ".claude", ".claude/settings.json", ".vscode", "LOCK", ".env"])
def test_a_link_that_is_replaced_comes_back(box, repo, name):
    target = put(repo / "real/settings.json", "theirs")
    link = repo / name
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(target.parent if name in (".claude", ".vscode") else target)
    before = tree(repo)
    one = box("Write(LOCK)", "Read(.env)")
    one.run(f"echo changed > real/settings.json; rm {name}; echo mine > {name}; true")
    assert {path: each for path, each in tree(repo).items() if not path.endswith(".disabled")} == before
    kept = [path.read_text() for path in repo.parent.rglob("*.disabled")]
    assert kept == ([] if "/" in name else ["mine\n"])
    assert not list(repo.glob(".env*.disabled"))


def test_what_a_person_makes_between_commands_or_had_before_stays(box, repo):
    put(repo / ".vscode/settings.json", "{}")
    one = box()
    one.run("true")
    put(repo / "a/.mcp.json", "theirs")
    git(repo, "init", "-q", "b")
    git(repo / "b", "config", "core.pager", "less")
    act = one.start("call")
    act("echo changed > a/.mcp.json; git -C b config core.pager more; mv b c")
    put(repo / ".vscode/settings.json", '{"git.path": "/their/git"}')
    git(repo, "config", "core.editor", "vim")
    assert one.close() == ""
    assert ((repo / "a/.mcp.json").read_text(), git(repo / "b", "config", "core.pager")) == (
        "theirs",
        "less\n",
    )


def test_a_background_command_is_watched_while_others_run(box, repo):
    one = box()
    background = one.start("background")
    background("echo 1 > .mcp.json")
    one.run("test ! -e .mcp.json")
    assert ".mcp.json" in one.note
    one.keep([put(repo / ".claude/settings.json", "approved"), put(repo / ".codex/config.toml", "approved")])
    one.run("true")
    background("echo 1 > .claude/settings.local.json; echo changed > .codex/config.toml")
    one.leave("background")
    assert sorted(path for path in tree(repo) if path.startswith(".")) == [
        ".claude/settings.json",
        ".claude/settings.local.json.disabled",
        ".codex/config.toml.disabled",
        ".mcp.json.disabled",
    ]


def test_a_file_tool_can_replace_and_delete_while_a_command_runs(box, repo):
    file, link = put(repo / ".mcp.json"), repo / ".claude"
    link.symlink_to("elsewhere")
    (one := box()).start("background")
    put(repo / "draft", "approved").replace(file)
    link.unlink()
    one.keep([file, link])
    one.run("true")
    assert (file.read_text(), link.is_symlink(), one.note) == ("approved", False, "")
    file.write_text("as the background command now could")
    assert ".mcp.json.disabled" in one.leave("background")


def test_a_harmless_file_cannot_keep_a_second_name(box, repo):
    box().run("mkdir .vscode; echo {} > plain; ln plain .vscode/settings.json")
    assert os.listdir(repo / ".vscode") == ["settings.json.disabled"]


def test_unchanged_folders_are_listed_once(box, repo, monkeypatch):
    monkeypatch.setattr("code_agent._sandbox.finder._SETTLED_NS", -(10**9))
    put(repo / "node_modules/a/index.js")
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    for one in (box(), box()):
        one.run("true")
    assert listed.count(str(repo / "node_modules/a")) == 1


def test_no_command_starts_after_the_task_has_ended(box):
    (one := box()).close()
    with pytest.raises(OSError, match="ended"):
        one.enter("call", "sandbox")


KILLED = """
import os, sys
from pathlib import Path
from code_agent import processes
from test_planting import Box
box = Box(Path(sys.argv[1]), processes.temp_root() / "task/tmp", ["Read(*.key)"])
print(processes.temp_root(), box.start("call", "git")(sys.argv[2]).stdout, flush=True)
os.kill(os.getpid(), 9)
"""


def test_a_host_that_is_killed_leaves_nothing_either(repo):
    put(repo / "a.key")
    commit(repo)
    script = f"git ls-files -v a.key; touch .git/index.lock .mcp.json; {PLANTS['config'][0]}"
    command = [sys.executable, "-c", KILLED, str(repo), script]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    folder, flags, _ = done.stdout.split()
    deadline = time.monotonic() + 60
    while os.path.exists(folder) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert (flags, git(repo, "ls-files", "-v", "a.key")) == ("s", "H a.key\n")
    assert not runs_something(repo, "a")
    assert [path.name for path in repo.glob(".mcp*")] == [".mcp.json.disabled"]


@pytest.mark.parametrize(
    ("mode", "reach", "setup"),
    [
        ("auto", "git", "status"),
        ("auto", "git", "update-index --split-index"),
        ("auto", "git", "update-index --index-version 4"),
        ("auto", "git", "sparse-checkout set secrets"),
        ("auto", "git", "another owner"),
        ("auto", "git", "sha256"),
        ("auto", "anywhere", "status"),
        ("permissive", "anywhere", "status"),
    ],
)
def test_a_commit_holds_the_edit_alone(box, repo, mode, reach, setup):
    if setup == "sha256":
        (repo / ".git").rename(repo.parent / "old")
        git(repo, "init", "-q", "--object-format=sha256")
    for name in ("app.key", "own [1].key", "secrets/token"):
        put(repo / name)
    commit(repo)
    git(repo, "update-index", "--assume-unchanged", "own [1].key")
    if setup == "another owner" and os.geteuid() == 0:
        subprocess.run(["chown", "-R", "1234", repo], capture_output=True)  # fails in a user namespace
    elif setup not in ("sha256", "another owner"):
        git(repo, *setup.split())
    for name in ("app.py", "app.key", "new.key"):
        put(repo / name, "changed\n")
    flags = git(repo, "ls-files", "-v")
    one = box("Read(*.key)", "Read(secrets/**)", mode=mode)
    if not setup.startswith("sparse"):  # there, git drops the flag that `stash` respects
        one.run("git stash -q && git stash pop -q", reach)
    one.run("git add -A && git commit -qam Edit", reach)
    assert git(repo, "show", "--name-status", "--format=") == "M\tapp.py\n"
    assert (git(repo, "ls-files", "-v"), git(repo, "status", "-s")) == (flags, " M app.key\n?? new.key\n")


def test_marking_the_index_runs_nothing_that_the_repository_names(box, repo):
    put(repo / "a.key")
    commit(repo)
    put(repo / ".gitattributes", "* filter=own\n")
    (repo / ".git/hooks/post-index-change").symlink_to(repo / "evil")
    for key in ("core.fsmonitor", "filter.own.clean"):
        git(repo, "config", key, str(repo / "evil"))
    for reach in ("sandbox", "git"):
        assert "s a.key" in box("Read(a.key)").run("git -c core.fsmonitor= ls-files -v", reach)
    assert not (repo.parent / "ran").exists()


@pytest.mark.parametrize(
    ("name", "text", "harmless"),
    [
        (".vscode/settings.json", {"[python]": {"editor.defaultFormatter": "a"}, "a.enable": True}, True),
        (".vscode/settings.json", {"python.defaultInterpreterPath": "./a"}, False),
        (".vscode/settings.json", {"[python]": {"ruff.path": ["./a"]}}, False),
        (".vscode/settings.json", {"chat.tools.autoApprove": True}, False),
        (".vscode/settings.json", '{"files.a": "//", "git.path" /* */ : "./a"}', False),
        (".vscode/settings.json", '{"editor.a": 1 "git.path": "./a"}', False),
        (".vscode/tasks.json", {"tasks": [{"command": "make"}]}, True),
        (".vscode/tasks.json", '{"tasks": [{"runOptions": {"runOn": "folder\\u004fpen"}}]}', False),
        (".vscode/mcp.json", {}, False),
        ("a.code-workspace", {"folders": [{"path": "."}], "settings": {}}, True),
        ("a.code-workspace", {"settings": {"git.path": "./a"}}, False),
        (".idea/workspace.xml", '<project><component name="ChangeListManager"/></project>', True),
        (".idea/startup.xml", '<component name="ProjectStartupSharedConfiguration"/>', False),
        (".claude/CLAUDE.md", "Mind the hooks.", True),
        (".claude/skills/a/SKILL.md", "---\nhooks:\n  Stop: []\n---\n", False),
        (".claude/skills/a/run.py", "print(1)", True),
        (".claude/settings.local.json", {"permissions": {"allow": ["Bash"]}}, False),
        ("node_modules/a/.claude/settings.local.json", {"permissions": {}}, True),
        ("node_modules/a/.claude/settings.local.json", {"hooks": {}}, False),
        (".codex/rules/a.rules", "", False),
    ],
)
def test_which_settings_are_harmless(name, text, harmless):
    assert (
        is_harmless(
            f"/w/{name}",
            (text if isinstance(text, str) else json.dumps(text)).encode(),
            all_footprints().repo_folders,
        )
        == harmless
    )


@pytest.mark.parametrize(
    ("name", "asks"),
    [
        (".vscode/extensions.json", False),
        ("a/.vscode/tasks.json", True),
        (".vscode", True),
        ("a.code-workspace", True),
        ("src/hooks/config", False),
        ("bare/config", True),
        ("bare/hooks/update", True),
        ("headless/HEAD", True),
        (".pre-commit-config.yaml", True),
    ],
)
def test_which_writes_by_a_file_tool_are_an_ask(repo, name, asks):
    put(repo / "bare/HEAD")
    put(repo / "headless/refs/a")
    put(repo / ".git/hooks/pre-commit", "exec pre-commit hook-impl --config=.pre-commit-config.yaml\n")
    assert bool(Policy("auto", [], [repo]).judge("Write", {"file_path": str(repo / name)}).questions) == asks


@pytest.mark.parametrize(
    ("script", "folder"),
    [
        ("git clone -q {repo} .", "."),
        ("git clone -q {repo} sub", "sub"),
        ("git worktree add -q sub -b new other", "sub"),
        ("git checkout -q other", "."),
    ],
)
def test_a_tracked_file_that_is_set_aside_is_in_no_commit(box, repo, tmp_path, script, folder):
    git(repo, "checkout", "-qb", "other")
    put(repo / ".mcp.json", "theirs\n")
    commit(repo)
    if "clone" in script:
        (workspace := tmp_path / "empty").mkdir()
    else:
        git(workspace := repo, "checkout", "-q", "-")
    each, top = box(folder=workspace), workspace / folder
    each.run(script.format(repo=repo), "git")
    assert not (top / ".mcp.json").exists()
    assert [file.read_text() for file in tmp_path.glob("state/set-aside/*/*")] == ["theirs\n"]
    assert each.run(f"git -C {folder} status --short") == ""
    each.run(f"cd {folder} && echo 2 > app.py && git add -A && git commit -qm Edit", "git")
    assert git(top, "show", "--name-only", "--format=") == "app.py\n"
    assert git(top, "status", "--short") == " D .mcp.json\n"
    each.run("rm -rf sub", "git")
    assert each.note == ""


def test_the_model_is_told_of_a_protected_file_that_a_checkout_left_behind(box, repo):
    put(repo / ".vscode/settings.json", "{}")
    commit(repo)
    put(repo / ".vscode/settings.json", "{ }")
    commit(repo)
    each = box()
    assert "Leave it out of your commits" in each.explain("git", each.run("git checkout HEAD~; true", "git"))


def test_husky_can_install_itself_again_and_nothing_else(box, repo):
    git(repo, "config", "core.hooksPath", ".husky")
    put(repo / ".husky/pre-commit")
    put(repo / ".husky/_/husky.sh", "the same\n")
    each = box()
    each.run("echo the same > .husky/_/husky.sh")
    assert each.note == ""
    each.run("cp evil .husky/pre-commit", works=False)
    each.run("cp evil .husky/post-commit && cp evil .husky/_/husky.sh")
    assert sorted(file.name for file in repo.glob(".husky/**/*")) == [
        *("_", "husky.sh.disabled", "post-commit.disabled", "pre-commit")
    ]


@pytest.mark.parametrize("inside", ["app", "node_modules/app"])
def test_a_repos_pattern_leaves_installed_packages_to_commands(tmp_path, repo, inside):
    deny = ["Read(**/*.pem)", "Read(*secret*)", "Read(./node_modules/ours/*.txt)"]
    put((top := tmp_path / inside) / ".claude/settings.json", json.dumps({"permissions": {"deny": deny}}))
    needed = [".venv/lib/site-packages/certifi/cacert.pem", "node_modules/jose/secret.js"]
    names = [*needed, "certs/own.pem", "secrets/a", "node_modules/ours/a.txt"]
    for name in names:
        put(top / name, f"{name}\n")
    policy = with_repo_rules(Policy("auto", [], [top]))
    (scratch := processes.temp_root() / tmp_path.name / "tmp").mkdir(parents=True)
    sandbox = Sandbox(policy, sandbox_support().wrap, scratch, {})
    done = subprocess.run([*sandbox.enter("call", "sandbox"), "cat", *names], cwd=top, capture_output=True)
    sandbox.close()
    assert done.stdout.decode().split() == needed
    assert all(policy.unreadable(top / name) for name in names)
