"""Which files make git run a program, and what may stay of one that a command wrote."""

import os
import re
import stat
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

STEERING = (
    *("config", "config.worktree", "commondir"),
    *("rebase-merge/git-rebase-todo", "rebase-merge/strategy", "sequencer/todo", "sequencer/opts"),
)
"""The files of a git folder that can name a program, besides its hooks."""

_MAX_BYTES = 1 << 20
_HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks"
    r"|autocrlf|eol|safecrlf|quotepath|longpaths|abbrev|sharedrepository|sparsecheckout(cone)?)"
    r"|extensions\.(objectformat|refstorage|worktreeconfig|partialclone|relativeworktrees)"
    r"|remote\..+\.(url|pushurl|fetch|push|tagopt|mirror|prune|promisor|partialclonefilter)"
    r"|branch\..+\.(remote|pushremote|merge|rebase|description)|submodule\.(.+\.)?(url|active|branch)"
    r"|user\.(name|email)|(commit|tag)\.gpgsign|init\.defaultbranch|pull\.(rebase|ff)|fetch\.prune|gc\.auto"
    r"|push\.(default|autosetupremote)|merge\.(ff|conflictstyle)|index\.sparse|(advice|color)\..+"
    r"|lfs\.(repositoryformatversion|.+\.access)|options\.(?!strategy$)[\w-]+"
)
_HELPER_ADDRESS = re.compile(r"[\w+.-]*::|-")
_PLAIN_STEP = re.compile(rb"\s*(#|$|(?!(x|exec)\s)[a-z-]+(\s|$))")
_DRIVER = re.compile(
    r"core\.fsmonitor|diff\.external|(filter|diff|merge)\..+\.(clean|smudge|process|textconv|command|driver)"
)
_MAY_POINT = re.compile(rb"hookspath|include|fsmonitor|external|filter|textconv|command|driver", re.I)
_HOOKS = """
applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg commit-msg
post-commit pre-rebase post-checkout post-merge pre-push pre-receive update proc-receive post-receive
post-update reference-transaction push-to-checkout pre-auto-gc post-rewrite sendemail-validate
post-index-change
""".split()  # noqa: SIM905
_HOOK_RUNNERS = {
    b"pre-commit-config": (".pre-commit-config.yaml",),
    b"lefthook": ("lefthook.yml", ".lefthook.yml", "lefthook-local.yml", ".lefthook-local.yml"),
}
"""A word in an installed hook, and the files in the work tree from which that hook takes its commands."""

Setting = tuple[str, str | None]


def read(path: str, limit: int = _MAX_BYTES) -> bytes | None:
    """A plain file of a sensible size. A command may have left a pipe here, which must not be waited for."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
                content = file.read(limit)
            return content if len(content) < limit else None
    return None


def is_git_folder(folder: str) -> bool:
    def has(name: str) -> bool:
        return os.path.lexists(f"{folder}/{name}")

    return has("HEAD") and (has("commondir") or (has("objects") and has("refs")))


def folder_of(tree: str) -> str:
    """Where the `.git` of a work tree leads. Links are not resolved."""
    if (text := read(f"{tree}/.git")) is None:
        return f"{tree}/.git"
    return _named(tree, text.removeprefix(b"gitdir: "))


def seems_tracked(tree: str, path: str) -> bool:
    """Whether this work tree's index has the file's name. No git runs there: a command may have made it."""
    name = os.fsencode(os.path.relpath(path, tree))
    # An entry's name follows its length, and ends in a null.
    return bytes([len(name) % 256]) + name + b"\0" in (read(f"{folder_of(tree)}/index", 1 << 27) or b"")


def entries(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder)]
    except OSError:
        return []


def harmless_part(git: str, path: str, text: bytes, earlier: bytes) -> bytes | None:
    """What may stay of one of `STEERING`; None for nothing. What it said `earlier` is the user's."""
    folder, name = os.path.split(path)
    if name == "commondir":
        usual = text.rstrip(b"\n") == b"../.." and os.path.basename(os.path.dirname(folder)) == "worktrees"
        return text if usual and is_git_folder(os.path.normpath(f"{folder}/../..")) else None
    if name == "strategy":
        return text if re.fullmatch(rb"[a-z]+\n?", text) else None
    if name.endswith("todo"):
        theirs = set(earlier.split(b"\n"))
        return b"\n".join(line for line in text.split(b"\n") if line in theirs or _PLAIN_STEP.match(line))
    if (settings := _settings(git, text)) is None:
        return None
    known = (_settings(git, earlier) or ()) if earlier else ()
    kept = tuple(each for each in settings if each in known or _is_harmless(folder, *each))
    return text if kept == settings else os.fsencode("".join(_line(*each) for each in kept))


def pointed_at(git: str, tree: str) -> list[str]:
    """The paths that git takes programs or settings from, when it runs in this work tree or bare folder."""
    own = folder_of(tree) if os.path.lexists(f"{tree}/.git") or not is_git_folder(tree) else tree
    shared = _named(own, read(f"{own}/commondir") or b".")
    home, variables = os.path.expanduser("~"), os.environ
    files = [
        variables.get("GIT_CONFIG_SYSTEM") or "/etc/gitconfig",
        variables.get("GIT_CONFIG_GLOBAL") or f"{home}/.gitconfig",
        f"{variables.get('XDG_CONFIG_HOME') or f'{home}/.config'}/git/config",
    ]
    paths, hooks = list(files), [f"{shared}/hooks"]
    files += [f"{shared}/config", f"{own}/config.worktree"]
    paths += filter(os.path.islink, [*files[3:], *hooks])
    for file in files:  # it grows, up to a bound, since files can include each other
        text = read(file) or b""
        for key, value in (_MAY_POINT.search(text) and _settings(git, text)) or ():
            if value and re.fullmatch(r"include(if\..+)?\.path", key) and len(files) < 100:
                files.append(os.path.join(os.path.dirname(file), os.path.expanduser(value)))
                paths.append(files[-1])
            elif value and key == "core.hookspath":
                hooks.append(os.path.join(tree, os.path.expanduser(value)).rstrip("/"))
                paths += _hook_places(tree, hooks[-1])
            elif value and _DRIVER.fullmatch(key):
                paths += _scripts(tree, value)
    for hook in (each for folder in hooks for each in entries(folder) if not each.endswith(".sample")):
        text = read(hook) or b""
        paths += (f"{tree}/{name}" for word, names in _HOOK_RUNNERS.items() if word in text for name in names)
        if os.path.islink(hook):
            paths.append(hook)
    return paths


def _hook_places(tree: str, folder: str) -> list[str]:
    if f"{tree}/".startswith(os.path.join(os.path.realpath(folder), "")):  # not the whole work tree
        return [f"{folder}/{name}" for name in _HOOKS]
    # Husky's hooks are in `_`, and each runs the file of its name one folder up.
    above = _hook_places(tree, folder[:-2]) if folder.endswith("/_") and os.path.isdir(folder) else []
    return [*above, folder]


def _scripts(tree: str, command: str) -> Iterator[str]:
    """The project's own script in a command such as `sh tools/clean.sh`. Installed programs get replaced."""
    for word in command.split()[:2]:
        path = os.path.join(tree, word.strip("'\""))
        installed = "/node_modules/" in path or os.path.exists(f"{os.path.dirname(path)}/../pyvenv.cfg")
        if re.search(r"[./]", word) and os.path.isfile(path) and not installed:
            yield path


def _named(folder: str, text: bytes) -> str:
    return os.path.join(folder, os.fsdecode(text.rstrip(b"\r\n").partition(b"\0")[0]))


def _is_harmless(folder: str, key: str, value: str | None) -> bool:
    if key == "core.worktree":  # a submodule's, which points back
        tree = os.path.realpath(os.path.join(folder, value or ""))
        return os.path.realpath(folder_of(tree)) == folder
    address = key.endswith(("url", "remote")) and _HELPER_ADDRESS.match(value or "")
    return bool(_HARMLESS.fullmatch(key)) and not address


@lru_cache(maxsize=64)
def _settings(git: str, text: bytes) -> tuple[Setting, ...] | None:
    """As git itself reads them, with no include followed. None if it cannot."""
    try:
        words = [git, "config", "--no-includes", "--file", "-", "--list", "-z"]
        listed = subprocess.run(words, input=text, capture_output=True, check=True, cwd="/", env={}).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        return None
    parts = (each.partition("\n") for each in os.fsdecode(listed).split("\0")[:-1])
    return tuple((key, value if has_value else None) for key, has_value, value in parts)


def _line(key: str, value: str | None) -> str:
    def quoted(text: str) -> str:
        return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", r"\n") + '"'

    section, _, rest = key.partition(".")
    middle, has_middle, name = rest.rpartition(".")
    head = f"[{section} {quoted(middle)}]" if has_middle else f"[{section}]"
    return f"{head}\n\t{name}\n" if value is None else f"{head}\n\t{name} = {quoted(value)}\n"


def enclosing_trees(path: str) -> list[str]:
    return [str(folder) for folder in Path(path).parents if os.path.lexists(folder / ".git")]
