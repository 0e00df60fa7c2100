"""Turns a task's policy into the confinement of each of its commands."""

import math
import os
import re
import sys
import tempfile
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from code_agent import processes
from code_agent._sandbox import caches, stores
from code_agent._sandbox.confinement import TOO_MANY, Confinement
from code_agent._sandbox.finder import Finder
from code_agent._sandbox.hiding import screens_and_masks
from code_agent._sandbox.machine import Wrap
from code_agent._sandbox.planting import Planting
from code_agent._sandbox.repository import SandboxedRepo, StandIns, find_repository
from code_agent.permissions import toolchains
from code_agent.permissions.autorun import is_installed
from code_agent.permissions.home import Secrets
from code_agent.permissions.policy import Policy, Reach
from code_agent.permissions.rules import Rule

MAX_MASKS = 1000
"""The most paths that one command can have masked; bubblewrap's time grows with their square."""

_STOPPED = re.compile(
    r"read-only file system|permission denied|operation not permitted|device or resource busy|EROFS|EACCES"
    r"|network is unreachable|could not resolve|name resolution|ENOTFOUND|EAI_AGAIN|ENETUNREACH"
    r"|connection refused|ECONNREFUSED|(failed to|couldn't) connect|is a directory"
    r"|can only add regular files|unsupported file type|from versions: none",
    re.I,
)
_HINTS = {
    re.compile(r"\b(E401|ENEEDAUTH|401 (Unauthorized|Client Error)|HTTP (error )?40[17]|407 Proxy)", re.I): (
        "In the sandbox, settings and variables keep their addresses but have no credentials. The user can "
        "give one in env, or open a file with a rule such as Read(~/.npmrc) in tools.auto_approve."
    ),
    re.compile(r"AF_UNIX|listen EPERM|multiprocessing/(connection|managers)"): (
        "In the sandbox, a command can reach no Unix socket but its own, and before Linux 7.1 not even those."
    ),
    re.compile(r"unable to (unlink old|create file) .*(Read-only|resource busy)"): (
        "A protected file that git could not update now shows as changed. Leave it out of your commits."
    ),
    re.compile(r"can only add regular files|unsupported file type"): (
        "Git cannot read a closed path; leave it out, as in git add -A -- ':!path'."
    ),
}


class Sandbox:
    """One task's commands. Methods that touch the disk block, so they are called in a thread."""

    def __init__(
        self,
        policy: Policy,
        wrap: Wrap | None,
        scratch: Path,
        env: Mapping[str, str],
        given: Collection[str] = (),
    ) -> None:
        """`env` is for every command; `given` are the names in it that the caller set."""
        self._policy, self._wrap, self._scratch, self._given = policy, wrap, scratch, given
        # These would load a library from the workspace into the sandbox program itself.
        self._loader = {name: value for name, value in env.items() if name.startswith(("LD_", "DYLD_"))}
        self.env = {name: value for name, value in env.items() if name not in self._loader}
        self.unconfined = False
        """Whether a command ran with no process namespace, so that it may have left children behind."""
        self._denied = [(rule, _Matches(rule)) for rule in policy.path_denials]
        self._finder = Finder(
            lambda path: any(matches(path) for _, matches in self._denied),
            lambda folder: any(matches.reaches(folder) for _, matches in self._denied),
        )
        self._furnished = False
        self._held: list[Path] = []
        self._holding = ExitStack()
        self._copies: dict[bytes, Path] = {}
        dotfile = re.escape(os.path.join(env.get("HOME", "/"), "."))
        self._hidden_files = re.compile(rf"(?im)^(?=.*(no such file|not found|ENOENT)).*{dotfile}")
        self._own_files = re.compile(rf"(?im)^(?=.*read-only file system).*{dotfile}")
        self._planting = Planting()
        self._stand_ins = StandIns(scratch.parent)
        self._one_at_a_time = threading.Lock()

    def confines(self, reach: Reach) -> bool:
        """Whether a command with this reach gets the mode's sandbox, and not only the path denials."""
        return self._wrap is not None and self._policy.sandboxed is True and reach != "anywhere"

    def enter(self, call_id: str, reach: Reach) -> tuple[str, ...]:
        """The words that confine a command that is about to start. Call `leave` when it has ended."""
        wrap = self._wrap if self.confines(reach) or self._denied else None
        if wrap is None or sys.platform != "linux":
            self.unconfined = True
            processes.expect_strays()
        if wrap is None:
            variables = [f"{name}={value}" for name, value in self._loader.items()]
            return ("/usr/bin/env", *variables) if variables else ()
        try:
            with self._one_at_a_time:
                repository = find_repository(self._policy.folders[0])
                made = repository is not None and self._planting.made(repository.top / ".git")
                confinement = self._describe(call_id, reach, None if made else repository)
                gone = self._planting.gone()
                if repository and sys.platform == "linux":
                    commits = made or reach == "git" or not self.confines(reach)
                    confinement = self._stand_ins.confine(
                        call_id, confinement, repository, gone, commits=commits
                    )
                for nested in {find_repository(path.parent) for path in gone} - {repository}:
                    if nested and self._planting.made(nested.top / ".git") and _belongs(nested, nested.top):
                        self._stand_ins.mark(call_id, nested, gone)
                return tuple(wrap(confinement))
        except Exception:
            self.leave(call_id)
            raise

    def leave(self, call_id: str | None = None) -> str:
        """Note the end of one command, or of all. Returns what the model must be told."""
        return "\n".join(filter(None, [self._stand_ins.leave(call_id), self._planting.after(call_id)]))

    def keep(self, paths: Sequence[Path]) -> None:
        """Note what a file tool has written, so that it is not taken for a background command's work."""
        self._planting.keep(paths)

    def close(self) -> str:
        """Note the end of the task. Returns what the caller must be told."""
        self._holding.close()
        self._held.clear()
        return "\n".join(filter(None, [self._stand_ins.close(), self._planting.close()]))

    def terms(self) -> str:
        """What the model should know about its commands."""
        if not self.confines("sandbox"):
            return ""
        writes = (
            "write only to the workspace" if self._policy.mode == "auto" else "not write to the workspace"
        )
        network = "" if self._policy.network else ", and have no network"
        return (
            f"Commands run in a sandbox: they can {writes} (.git is read-only, as are git hooks and the "
            f"settings of editors and agents), have a private $TMPDIR for temporary files{network}. Of the "
            "home folder's hidden entries they see only toolchains, and settings without credentials. If a "
            "command needs more, call the shell tool again with its option to run outside the sandbox; the "
            "user may be asked to approve that."
        )

    def explain(self, reach: Reach, output: str) -> str:
        """A note for the model, if a command's output looks as if the sandbox stopped it."""
        tail = output[-20_000:]
        hints = [hint for sign, hint in _HINTS.items() if self.confines(reach) and sign.search(tail)]
        if self.confines(reach) and self._own_files.search(tail):
            hints.append(
                "If a tool only keeps files of its own in the home folder, run it with HOME=$TMPDIR."
            )
        if self.confines(reach) and self._hidden_files.search(tail):
            hints.append(
                "A closed entry of the home folder looks missing. The user can open it with a rule such as "
                "Read(~/.name/**) in tools.auto_approve."
            )
        if not (self.confines(reach) or self._denied) or not (hints or _STOPPED.search(tail)):
            return ""
        rules = ", ".join(rule.text for rule, _ in self._denied)
        denials = f"These paths stay denied whatever you ask for: {rules}." if rules else ""
        terms = self.terms() if self.confines(reach) else ""
        return " ".join(filter(None, ["The sandbox may have stopped this command.", terms, denials, *hints]))

    def _describe(self, call_id: str, reach: Reach, repository: SandboxedRepo | None) -> Confinement:
        policy, env = self._policy, dict(self._loader)
        writable: list[Path] | None = None
        unreadable: list[Path] = []
        history = repository.folders if repository else []
        if self.confines(reach):
            writable = _outermost(policy.folders) if policy.mode == "auto" else []
        denials = list(self._denials())
        readonly = self._planting.before(
            call_id,
            policy.folders if writable is None else writable,
            confined=writable is not None,
            denied=[
                *(path for rule, paths in denials if not rule.covers("Read") for path in paths),
                *_missing_at_login(writable or ()),
            ],
            closed=[path for rule, paths in denials if rule.covers("Read") for path in paths],
            opened=repository if reach == "git" and writable is not None else None,
        )
        if writable is not None:
            if reach == "git" and repository:
                writable = _outermost([*writable, *history])
            else:
                readonly += history
            moved = caches.variables(self._scratch, network=policy.network)
            env |= {name: value for name, value in moved.items() if name not in self._given}
        for rule, paths in denials:
            (unreadable if rule.covers("Read") else readonly).extend(paths)
        whole = [Path("/")] if writable is None else [*writable, *([repository.top] if repository else [])]
        secrets = self._secrets(whole, repository, confined=writable is not None)
        denied = _existing(unreadable)
        screens, masks = screens_and_masks(secrets, whole) if sys.platform == "linux" else ([], [])
        unreadable = _outermost([*denied, *masks])
        readonly = _outermost(_existing(readonly), besides=unreadable)
        if len(readonly) + len(unreadable) > MAX_MASKS:
            raise OSError(TOO_MANY)
        if self.confines(reach) and not self._furnished:
            self._furnished = True

            def closed(path: Path) -> bool:
                hidden = secrets.closes(str(path)) and str(path) not in secrets.cleaned
                return hidden or any(map(path.is_relative_to, denied))

            caches.furnish(self._scratch, self.env, closed)
        search_path = [Path(entry) for entry in self.env.get("PATH", "").split(":") if entry.startswith("/")]
        home = Path(self.env.get("HOME", "/"))
        return Confinement(
            writable=writable,
            readonly=readonly,
            unreadable=unreadable,
            secrets=secrets,
            screens=screens,
            cleaned={
                Path(path): self._copy(text)
                for path, text in secrets.cleaned.items()
                if not any(map(Path(path).is_relative_to, denied))
            },
            workspace=policy.folders[0],
            network=policy.network,
            scratch=self._scratch,
            hidden=processes.temp_root(),
            # A worker's clone lies among the hidden files too, so that no other task can read it.
            copy=policy.copy
            or (policy.folders[0] if processes.temp_root() in policy.folders[0].parents else None),
            needed=_existing(
                [*policy.folders, *policy.borrowed, *history, *search_path, home, Path(sys.prefix)]
            ),
            env=env,
        )

    def _secrets(self, whole: Sequence[Path], repository: SandboxedRepo | None, *, confined: bool) -> Secrets:
        policy = self._policy
        given = {name: self.env[name] for name in self._given if name in self.env}
        secrets = policy.secrets(confined=confined, given=given)
        for folder in repository.folders if repository and _belongs(repository, policy.folders[0]) else ():
            secrets.marks.setdefault(str(folder), "open")
        # A store whose neighbours are closed too lies behind a screen, unless the home folder can have none.
        homes = [Path(path) for path, mark in secrets.marks.items() if mark == "home"]
        screened = not any(home.is_relative_to(folder) for home in homes for folder in whole)
        exposed = [each for each in policy.stores if not (screened and secrets.covers(str(each)))]
        stores.hold([each for each in exposed if each not in self._held], self._holding)
        self._held += set(exposed) - set(self._held)
        return secrets

    def _copy(self, text: bytes) -> Path:
        if text not in self._copies:
            with tempfile.NamedTemporaryFile(
                dir=self._scratch.parent, prefix="settings-", delete=False
            ) as file:
                file.write(text)
            self._copies[text] = Path(file.name)
        return self._copies[text]

    def _denials(self) -> Iterable[tuple[Rule, list[Path]]]:
        found = self._finder.find(Path(root) for _, matches in self._denied for root, _ in matches.roots)
        for rule, matches in self._denied:
            chosen = [
                p for p in found if matches(f"{p}/" if p.is_dir() else str(p)) or not os.access(p, os.R_OK)
            ]
            yield rule, [*matches.literals, *chosen]


class _Matches:
    """A path rule, as the paths that it names outright and the folders in which it may match more."""

    def __init__(self, rule: Rule) -> None:
        self.literals: list[Path] = []
        self.roots: list[tuple[str, float]] = []
        """Each with a final slash, and the most slashes that a folder with a match in it can have."""
        self._anchors = rule.anchors
        self._is_repos = bool(rule.source)
        for anchor in rule.anchors:
            start, whole = anchor.split()
            if whole:
                self.literals.append(start)
            if anchor.floats or not whole:
                endless = anchor.floats or "**/" in anchor.pattern
                depth = math.inf if endless else (anchor.folder + anchor.pattern.lstrip("/")).count("/")
                self.roots.append((anchor.folder if anchor.floats else os.path.join(start, ""), depth))
        # A plain search for a fixed piece rules out nearly every file, far faster than the pattern does.
        pieces = re.split(r"\[.*\]|[*?/]|\\.", rule.anchors[0].pattern.rstrip("/*").rpartition("/")[2])
        self._piece = max(pieces, key=len) if len(rule.anchors) == 1 else ""

    def __call__(self, path: str) -> bool:
        matches = self._piece in path and any(anchor.matches(path) for anchor in self._anchors)
        return matches and not self._spares(os.path.join(os.path.dirname(path.rstrip("/")), ""))

    def reaches(self, folder: str) -> bool:
        near = any(folder.startswith(root) and folder.count("/") <= depth for root, depth in self.roots)
        return near and not self._spares(folder)

    def _spares(self, folder: str) -> bool:
        """A repo's `**/*.pem` or `**/*secret*` is not meant for the files of installed packages."""
        below = (folder[len(root) - 1 :] for root, _ in self.roots if folder.startswith(root))
        return self._is_repos and all(map(is_installed, below))


def _missing_at_login(writable: Iterable[Path]) -> list[Path]:
    home = Path(os.path.realpath(Path.home()))
    names = toolchains.RUN_AT_LOGIN if any(map(home.is_relative_to, writable)) else ()
    return [home / name for name in names if not os.path.lexists(home / name)]


def _belongs(repository: SandboxedRepo, workspace: Path) -> bool:
    """Whether it is the workspace's own. A `.git` file is the repo's text, and could name any repository."""
    if any(
        each.name == ".git" and workspace.is_relative_to(each.parent)
        for each in (repository.own, *repository.own.parents)
    ):
        return True
    try:
        return (
            repository.own / (repository.own / "gitdir").read_text().strip()
        ).resolve() == repository.top / ".git"
    except (OSError, ValueError):
        return False


def _existing(paths: Iterable[Path]) -> list[Path]:
    return [Path(os.path.realpath(path)) for path in paths if os.path.exists(path)]


def _outermost(paths: Iterable[Path], besides: Iterable[Path] = ()) -> list[Path]:
    """The paths that lie in no other one, nor in any of `besides`."""
    chosen, others = set(paths), set(besides)
    covering = chosen | others
    return sorted(path for path in chosen - others if covering.isdisjoint(path.parents))
