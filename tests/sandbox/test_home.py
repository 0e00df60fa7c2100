"""What is closed with no rule: the home folder's hidden entries, and our own stores."""

import asyncio
import os
import re
import sys
import time
from pathlib import Path

import pytest

from code_agent import SQLiteStore
from code_agent._sandbox import hiding, seatbelt
from code_agent.sessions.catalog import Sessions
from code_agent.sessions.records import Session
from code_agent.testing.conformance.rigging import git

CLOSED = """
.bash_history .bashrc .claude.json.backup .unknown/token .config/unknown/token .config/gh/hosts.yml
.local/share/unknown/token .local/state/unknown/token .local/unknown .cache/unknown/token
.cargo/credentials .cargo/credentials.toml .m2/settings-security.xml .gem/credentials .dotnet/corefx/key
.local/share/uv/credentials/token .cache/huggingface/token
""".split()  # noqa: SIM905
OPEN = """
notes visible/.hidden .cargo/bin/tool .rustup/settings.toml .m2/repository/a.jar .local/bin/tool
.cache/huggingface/hub/model .config/git/ignore .config/pip/pip.conf .dotnet/dotnet
""".split()  # noqa: SIM905


def put(path, text="made-up\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


@pytest.mark.parametrize("workspace", ["project", ".", "..", ".config/editor", ".unknown/project"])
@pytest.mark.parametrize("mode", ["auto", "strict"])
def test_only_toolchains_are_open(box, home, workspace, mode):
    closed, opened = ([put(home / name) for name in names] for names in (CLOSED, OPEN))
    own = put((home / workspace).resolve() / ".editorconfig")
    made = box(own.parent, mode=mode)
    assert made.readable(*closed, *opened, own) == [*opened, own]
    made.run("touch made ~/.cargo/bin/made ~/visible/made")
    assert (own.parent / "made").exists() == (mode == "auto")
    assert (home / "visible/made").exists() == (mode == "auto" and workspace in (".", ".."))


def test_a_command_in_the_home_folder_leaves_nothing_for_the_next_login(box, home):
    profile = put(home / ".profile")
    box(home).run("mkdir .ssh; touch .ssh/config .zshrc; echo changed > .profile")
    assert [(home / name).exists() for name in (".ssh", ".zshrc", ".zshrc.disabled")] == [False, False, True]
    assert profile.read_text() == "made-up\n"


def test_a_crowded_home_is_closed_too(box, home, monkeypatch):
    monkeypatch.setattr(hiding, "_MAX_SHOWN", 1)
    closed, opened = ([put(home / name) for name in names] for names in (CLOSED, OPEN))
    assert box().readable(*closed, *opened) == opened


def test_what_appears_or_is_replaced_during_a_command_is_closed(box, home):
    for name in (".claude.json", *OPEN):
        put(home / name, "")
    late = [home / name for name in (".new", ".config/new/token", ".cargo/credentials.toml", ".claude.json")]

    def meanwhile():
        for path in (*late, home / "visible/new"):
            put(home / "draft", f"text of {path.name}\n").replace(put(path))

    made = box()
    output = made.run(f"cat {' '.join(map(str, late))} ~/visible/new 2>/dev/null", meanwhile)
    assert (output, made.readable(*late)) == ("text of new\n", [])


def test_moved_folders_are_closed_too(box, home):
    moved = home.parent / "moved"
    os.environ.update(XDG_CONFIG_HOME=str(moved), CARGO_HOME=str(home / "cargo"))
    os.environ["XDG_CACHE_HOME"] = str(home / "project/cache")
    closed = [put(moved / "unknown/token"), put(home / "cargo/credentials"), put(home / ".config/old")]
    opened = [put(home / "cargo/bin/tool"), put(home / "project/cache/own")]
    put(moved / "pip/pip.conf", "[global]\nindex-url = https://me:made-up@pypi.example/\n")
    assert box().readable(*closed, *opened) == opened
    assert box().run("tail -1 $XDG_CONFIG_HOME/pip/pip.conf") == "index-url = https://pypi.example/\n"


def test_dotfiles_that_are_links_are_closed_under_both_names(box, home):
    names = {".zshrc": "zshrc", ".config/tool": "tool", ".aws/config": "aws", ".gitconfig": "gitconfig"}
    targets = [put(home / "dotfiles" / name, "") for name in names.values()]
    links = [link(home / name, target) for name, target in zip(names, targets, strict=True)]
    link(home / ".bash_history", os.devnull)
    link(home / ".cargo", put(home / "big/cargo/bin/tool").parents[1])
    others = [home / ".cargo/bin/tool", put(home / "dotfiles/README"), Path(os.devnull)]
    closed = put(home / ".cargo/unknown")
    assert box().readable(*links, *targets, closed, *others) == [links[3], targets[3], *others]
    assert box(home / "dotfiles").readable(*targets) == [targets[0], targets[1], targets[3]]


def test_a_home_behind_a_link_is_closed(box, home):
    os.environ["HOME"] = str(link(home.parent / "linked", home))
    files = put(home.parent / "linked/.token"), put(home.parent / "linked/.local/bin/tool")
    assert box().readable(*files) == [files[1]]


def test_a_link_in_the_workspace_opens_nothing(box, home):
    secret = put(home / ".unknown/token")
    os.environ["PATH"] += f":{link(home / 'project/.venv/bin', secret.parent)}"
    link(home / ".gitconfig", put(home / "project/gitconfig", f"[core]\nexcludesFile = {secret}\n"))
    assert box().readable(secret) == []
    link(home / ".nvm", secret.parent)
    assert box(home).readable(secret) == []


def test_programs_in_an_unknown_hidden_folder_run(box, home, monkeypatch):
    put(home / ".odd/bin/odd", '#!/bin/sh\ncat "${0%/*}/../lib/text"\n').chmod(0o755)
    put(home / ".odd/lib/text", "ran\n")
    os.environ["PATH"] += f":{home}/.odd/bin"
    python = put(home / ".envs/one/lib/module.py")
    monkeypatch.setattr(sys, "prefix", str(home / ".envs/one"))
    put(home / ".linked/bin/tool", "#!/bin/sh\necho linked\n").chmod(0o755)
    link(home / ".local/bin/tool", "../../.linked/bin/tool")
    assert box().run("odd; ~/.local/bin/tool") == "ran\nlinked\n"
    assert box().readable(put(home / ".odd/login.yml"), put(home / ".envs/other"), python) == [python]


def test_git_has_the_users_name_ignores_and_addresses(box, home):
    put(
        home / ".gitconfig",
        "[include]\npath = .work\n[core]\nexcludesFile = ~/.ignores\n[user]\nname = Ada\n",
    )
    put(
        home / ".work",
        '[user]\nemail = ada@work.example\n[url "https://made-up@git.example/"]\ninsteadOf = w:\n',
    )
    put(home / ".ignores", "*.log\n")
    git(home, "init", "-q", put(home / "project/a.log").parent.name)
    output = box().run("git var GIT_AUTHOR_IDENT; git status -s; git ls-remote --get-url w:app")
    assert re.fullmatch(r"Ada <ada@work.example> .*\nhttps://git.example/app\n", output)


def test_only_the_workspaces_own_hidden_repository_is_open(box, home):
    git(home, "init", "-q", ".main")
    git(
        home / ".main", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "-qm", "Words", "--allow-empty"
    )
    git(home / ".main", "worktree", "add", "-q", "../project")
    put(home / "download/.git", f"gitdir: {home}/.main/.git\n")
    seen = [box(home / name).run("git log --format=%s") for name in ("project", ".main/sub", "download")]
    assert [each == "Words\n" for each in seen] == [True, True, False]


@pytest.mark.parametrize(
    ("rule", "count"),
    [
        ("~/.tool/**", 2),
        ("~/.tool/*.json", 1),
        ("~/.tool/a.json", 1),
        ("~/**", 0),
        ("//**", 0),
        ("*.json", 0),
    ],
)
def test_a_rule_opens_what_it_spells(box, home, rule, count):
    files = [put(home / name) for name in (".tool/a.json", ".tool/b", ".other")]
    assert box(auto_approve=[f"Read({rule})"]).readable(*files) == files[:count]


def test_cargo_finds_the_credentials_that_a_rule_opens(box, home):
    put(home / ".cargo/credentials.toml")
    boxes = [box(network=True, auto_approve=rules) for rules in ([], ["Read(~/.cargo/credentials.toml)"])]
    assert [each.run("cat $CARGO_HOME/credentials.toml 2>/dev/null") for each in boxes] == ["", "made-up\n"]


def test_a_denial_holds_in_what_is_open_or_cleaned(box, home):
    files = put(home / ".npmrc", "a=b\n_auth=c\n"), put(home / ".cargo/bin/tool"), put(home / ".ssh/key")
    assert box(deny=["Read(~/.npmrc)", "Read(~/.cargo/)", "Read(~/.ssh/**)"]).readable(*files) == []
    assert box(deny=["Read(~/)"], workspace=home.parent / "w").readable(*files) == []


def test_the_model_is_told_how_a_closed_entry_can_be_opened(box, home):
    made, file = box(), put(home / ".tool")
    assert "tools.auto_approve" in made.sandbox.explain("sandbox", made.run("cat ~/.tool"))
    rule = made.policy.judge("Read", {"file_path": str(file)}).denial.cause.rule
    assert box(auto_approve=[rule]).readable(file) == [file]


def save(store, title):
    async def once():
        await store.save(Session(os.urandom(4).hex(), None, None, title, "", Path("/"), 0, time.time()), [])

    asyncio.run(once())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("folder", ["project/data", "beside", ".", ".local/state/code-agent"])
@pytest.mark.parametrize(
    "options", [{}, {"mode": "permissive", "deny": ["Read(.env)"]}], ids=["auto", "denial"]
)
def test_a_store_that_appears_during_a_command_is_closed(box, home, folder, options):
    store = SQLiteStore(home / folder / "s.db")
    made = box(private=Sessions(store).places(), **options)

    def meanwhile():
        save(store, "first")
        asyncio.run(store.aclose())
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        save(store, "another tenant")
        for each in (store.folder, home / ".local/state/code-agent/undo"):
            put(each / "kept", "another tenant")
        put(home / "project/control", "another tenant")

    assert made.run("grep -rlsa 'another tenant' ~", meanwhile) == f"{home}/project/control\n"
    assert made.policy.judge("Read", {"file_path": f"{store.path}-journal"}).denial
    made.sandbox.close()
    asyncio.run(store.aclose())
    assert sorted(each.name for each in store.path.parent.glob("s.db*")) == ["s.db", "s.db-files"]


def test_the_macos_profile_closes_the_home_folder(box, home, monkeypatch):
    put(home / ".dotnet/dotnet")
    put(home / ".npmrc", "registry=https://npm.example/\n_authToken=made-up\n")
    made = box(home / ".config/editor").sandbox
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(made, "_wrap", seatbelt.wrapper)
    words = made.enter("call", "sandbox")
    named = dict(word.removeprefix("-D").split("=", 1) for word in words if word.startswith(("-D", "NPM_")))
    rules = re.findall(r'\((allow|deny) ([^(]+) \((\w+) \(param "(\w+)"', words[words.index("-p") + 1])

    def allows(operation, path):
        """As the system would judge it: the last rule that matches wins."""
        answer = operation == "file-read-data"
        for verb, operations, form, name in rules:
            pattern = re.escape(named[name]) + {"subpath": "(/|$)", "prefix": "", "literal": "$"}[form]
            if operation in operations.split() and re.match(pattern, str(home / path)):
                answer = verb == "allow"
        return answer

    copy = Path(named["NPM_CONFIG_USERCONFIG"])
    opened = ["notes", ".dotnet/dotnet", ".config/editor/init", copy]
    paths = [".later", ".npmrc", ".config/later", ".dotnet/corefx/key", *opened]
    assert [path for path in paths if allows("file-read-data", path)] == opened
    assert [path for path in paths if allows("file-write*", path)] == [".config/editor/init"]
    assert copy.read_text() == "registry=https://npm.example/\n"


@pytest.mark.parametrize(
    "name", [".nvm/versions/node/v22/etc/npmrc", ".virtualenvs/app/pip.conf", ".prefix/etc/npmrc"]
)
def test_an_installations_own_settings_keep_the_address_alone(box, home, monkeypatch, name):
    (file := home / name).parent.mkdir(parents=True)
    file.write_text("registry=https://me:made-up@packages.example/\n")
    monkeypatch.setenv("PATH", f"{home}/.prefix/bin:{os.environ['PATH']}")
    each = box()
    assert each.run(f"cat {file}") == "registry=https://packages.example/\n"
    assert each.policy.judge("Read", {"file_path": str(file)}).denial
