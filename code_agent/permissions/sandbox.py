"""Turns a task's policy into the confinement of each of its commands."""

import os
import re
import sys
import tempfile
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from code_agent import processes
from code_agent.permissions.confinement import Confinement
from code_agent.permissions.finder import Finder
from code_agent.permissions.machine import Wrap
from code_agent.permissions.policy import Policy, Reach
from code_agent.permissions.protected import RUNS_LATER
from code_agent.permissions.rules import Rule

MAX_MASKS = 1000
"""The most paths that one command can have masked; bubblewrap's time grows with their square."""

_PROTECTED = (".git", *RUNS_LATER)
_CACHES = {
    "XDG_CACHE_HOME": "cache",
    "npm_config_cache": "npm",
    "YARN_CACHE_FOLDER": "yarn",
    "RUFF_CACHE_DIR": "ruff",
    "MYPY_CACHE_DIR": "mypy",
    "TOX_ENV_DIR": "pytest",  # the one variable that moves pytest's cache without adding to its options
}
_STOPPED = re.compile(
    r"read-only file system|permission denied|operation not permitted|device or resource busy|EROFS|EACCES"
    r"|network is unreachable|could not resolve|name resolution|ENOTFOUND|EAI_AGAIN|ENETUNREACH"
    r"|connection refused|ECONNREFUSED|(failed to|couldn't) connect|is a directory",
    re.I,
)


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
        self._finder = Finder(lambda path: any(matches(path) for _, matches in self._denied))
        self._nested: list[Path] | None = None
        self._placeholders: dict[Path, Path] = {}
        self._running: set[str] = set()
        self._lock = threading.Lock()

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
        with self._lock:
            self._running.add(call_id)
            return tuple(wrap(self._describe(reach)))

    def leave(self, call_id: str | None = None) -> None:
        """Note the end of one command, or of all."""
        with self._lock:
            self._running -= {call_id} if call_id else set(self._running)
            # Deleting a placeholder takes its mask from every command that still runs.
            while self._placeholders and not self._running:
                path, record = self._placeholders.popitem()
                with suppress(OSError):
                    path.rmdir()
                record.unlink(missing_ok=True)

    def terms(self) -> str:
        """What the model should know about its commands."""
        if not self.confines("sandbox"):
            return ""
        writes = (
            "write only to the workspace" if self._policy.mode == "auto" else "not write to the workspace"
        )
        network = "" if self._policy.network else ", and have no network"
        return (
            f"Commands run in a sandbox: they can {writes} (.git is read-only), have a private $TMPDIR for "
            f"temporary files{network}. If a command needs more, call the shell tool again with its option "
            "to run outside the sandbox; the user may be asked to approve that."
        )

    def explain(self, reach: Reach, output: str) -> str:
        """A note for the model, if a command's output looks as if the sandbox stopped it."""
        if not (self.confines(reach) or self._denied) or not _STOPPED.search(output[-20_000:]):
            return ""
        rules = ", ".join(rule.text for rule, _ in self._denied)
        denials = f"These paths stay closed whatever you ask for: {rules}." if rules else ""
        terms = self.terms() if self.confines(reach) else ""
        return " ".join(filter(None, ["The sandbox may have stopped this command.", terms, denials]))

    def _describe(self, reach: Reach) -> Confinement:
        policy, env = self._policy, dict(self._loader)
        writable: list[Path] | None = None
        readonly: list[Path] = []
        unreadable: list[Path] = []
        repository = _repository(policy.folders[0])
        if self.confines(reach):
            writable = _outermost(policy.folders) if policy.mode == "auto" else []
            readonly = self._protected(writable)
            if reach == "git":
                writable = _outermost([*writable, *repository])
                readonly = [path for path in readonly if path not in repository]
                readonly += [folder / name for folder in repository for name in ("config", "hooks")]
            else:
                readonly += repository
            unreadable += policy.stores
            caches = {name: str(self._scratch / f".{folder}") for name, folder in _CACHES.items()}
            caches["PYTHONDONTWRITEBYTECODE"] = "1"
            env |= {name: value for name, value in caches.items() if name not in self._given}
        for rule, paths in self._denials(writable):
            (unreadable if rule.covers("Read") else readonly).extend(paths)
        unreadable = _outermost(_existing(unreadable))
        readonly = _outermost(_existing(readonly), besides=unreadable)
        if len(readonly) + len(unreadable) > MAX_MASKS:
            raise OSError(f"the path rules match over {MAX_MASKS} files; deny their folders instead")
        search_path = [Path(entry) for entry in self.env.get("PATH", "").split(":") if entry.startswith("/")]
        home = Path(self.env.get("HOME", "/"))
        return Confinement(
            writable=writable,
            readonly=readonly,
            unreadable=unreadable,
            network=policy.network,
            scratch=self._scratch,
            hidden=processes.temp_root(),
            needed=_existing([*policy.folders, *repository, *search_path, home, Path(sys.prefix)]),
            env=env,
        )

    def _protected(self, writable: Sequence[Path]) -> list[Path]:
        if self._nested is None:  # once: only what was there before the task holds anything to lose
            names = tuple(f"/{name}{end}" for name in _PROTECTED for end in ("", "/"))
            found = Finder(lambda path: path.endswith(names)).find(writable)
            self._nested = [path for path in found if path.name in _PROTECTED]
        for folder in writable:
            for name in RUNS_LATER:
                self._hold_place(folder / name)
        return [*self._nested, *(folder / name for folder in writable for name in _PROTECTED)]

    def _denials(self, writable: Sequence[Path] | None) -> Iterable[tuple[Rule, list[Path]]]:
        roots = _outermost(root for _, matches in self._denied for root in matches.roots)
        found = self._finder.find(roots)
        for rule, matches in self._denied:
            if not rule.covers("Read"):
                open_folders = self._policy.folders if writable is None else writable
                for path in matches.literals:
                    if any(folder in path.parents for folder in open_folders):
                        self._hold_place(path)
            chosen = [
                p for p in found if matches(f"{p}/" if p.is_dir() else str(p)) or not os.access(p, os.R_OK)
            ]
            yield rule, [*matches.literals, *chosen]

    def _hold_place(self, path: Path) -> None:
        """Make a missing path an empty folder, which can be masked and which git does not see."""
        path = Path(os.path.realpath(path))
        for each in (*reversed(path.parents), path):
            if not os.path.lexists(each):
                with suppress(OSError):
                    each.mkdir()
                    # The lifeline removes the folder by this link if the program is killed.
                    record = Path(tempfile.mktemp(prefix="placeholder-", dir=processes.temp_root()))
                    record.symlink_to(each)
                    self._placeholders[each] = record


class _Matches:
    """A path rule, as the paths that it names outright and the folders in which it may match more."""

    def __init__(self, rule: Rule) -> None:
        self.literals: list[Path] = []
        self.roots: list[Path] = []
        self._anchors = rule.anchors
        for anchor in rule.anchors:
            start, whole = anchor.split()
            if whole:
                self.literals.append(start)
            if anchor.floats or not whole:
                self.roots.append(Path(anchor.folder) if anchor.floats else start)
        # A plain search for a fixed piece rules out nearly every file, far faster than the pattern does.
        pieces = re.split(r"\[.*\]|[*?/]|\\.", rule.anchors[0].pattern.rstrip("/*").rpartition("/")[2])
        self._piece = max(pieces, key=len) if len(rule.anchors) == 1 else ""

    def __call__(self, path: str) -> bool:
        return self._piece in path and any(anchor.matches(path) for anchor in self._anchors)


def _repository(workspace: Path) -> list[Path]:
    """The folders that hold the workspace's history. A linked worktree has two."""
    for folder in (workspace, *workspace.parents):
        entry = folder / ".git"
        if entry.is_dir():
            return [entry.resolve()]
        with suppress(OSError, ValueError):
            own = (folder / entry.read_text().removeprefix("gitdir:").strip()).resolve()
            shared = own.parent.parent if own.parent.name == "worktrees" else own
            # Only a folder that is a repository counts: the link is the repo's text, and could name any.
            return list({own, shared}) if (shared / "objects").is_dir() and (own / "HEAD").is_file() else []
    return []


def _existing(paths: Iterable[Path]) -> list[Path]:
    return [Path(os.path.realpath(path)) for path in paths if os.path.exists(path)]


def _outermost(paths: Iterable[Path], besides: Iterable[Path] = ()) -> list[Path]:
    """The paths that lie in no other one, nor in any of `besides`."""
    chosen, others = set(paths), set(besides)
    covering = chosen | others
    return sorted(path for path in chosen - others if covering.isdisjoint(path.parents))
