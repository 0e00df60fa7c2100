"""Judges a call by the rules and the mode. It runs nothing and asks nobody."""

import glob
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Final, Literal, Self

from code_agent import processes
from code_agent._system.programs import state_folder
from code_agent.options import Mode, ToolRules
from code_agent.permissions import shell
from code_agent.permissions.calls import (
    BUILT_IN,
    ESCALATE,
    HARMLESS,
    OUTPUT,
    SHELL,
    WEB,
    WRITERS,
    Access,
    Cause,
    accesses,
    kind_of,
    path_arguments,
    real_path,
)
from code_agent.permissions.home import Secrets, stores_only, survey
from code_agent.permissions.rules import CommandPattern, Rule, exact_rule, parse_rule
from code_agent.permissions.runs_later import runs_later

Reach = Literal["sandbox", "git", "anywhere"]
"""What a command may touch: what the mode says; that and the repository; or all but the path denials."""

_CLEANS_IGNORED = (CommandPattern("git clean -x:*"), CommandPattern("git clean -X:*"))
_GIT_READS = (("status",), ("diff",), ("log",), ("show",))
_OTHER_PROCESS = re.compile(r"/proc/(self|thread-self|\d+)/(task/\d+/)?(environ|mem|cwd|root|fd)\b|/dev/fd/")


@dataclass(frozen=True, slots=True)
class Question:
    """One reason to ask. `Allow(always=True)` answers every later one with the same reason and subject."""

    cause: Cause
    reason: str
    subject: str = ""
    rule: str | None = None
    """The `auto_approve` rule that would settle it."""
    widens: bool = False
    """Whether a yes takes the call out of the sandbox or the workspace, or onto the network."""


@dataclass(frozen=True, slots=True)
class Denied:
    """Why a call cannot run, in words for the model and as data."""

    reason: str
    cause: Cause = field(default=Cause("other"))


@dataclass(frozen=True, slots=True)
class Verdict:
    """Deny if there is a denial, else ask if there are questions, else run."""

    denial: Denied | None = None
    questions: tuple[Question, ...] = ()
    reach: Reach = "sandbox"


class Policy:
    """One task's permissions. It never changes: `replace` and `isolated` give another."""

    def __init__(
        self,
        mode: Mode,
        levels: Sequence[ToolRules],
        folders: Sequence[Path],
        *,
        network: bool = False,
        sandboxed: bool | Literal["external"] = True,
        custom: Collection[str] = (),
        private: Sequence[Path] = (),
        virtual: bool = False,
    ) -> None:
        """`virtual` folders are a backend's: a path is judged by its text, with no look at the disk."""

        def rules(kind: str, level: ToolRules) -> tuple[Rule, ...]:
            return tuple(
                parse_rule(text, kind, folders, custom, virtual=virtual) for text in getattr(level, kind)
            )

        self.virtual: Final = virtual
        self.mode: Final = mode
        self.folders: Final[Sequence[Path]] = tuple(folders)
        self.network: Final = network
        self.sandboxed: Final = sandboxed
        self.allow: Final = tuple(rules("allow", level) for level in levels if level.allow is not None)
        self.deny: Final = tuple(rule for level in levels for rule in rules("deny", level))
        self.ask: Final = tuple(rule for level in levels for rule in rules("ask", level))
        approving = [level for level in levels if "auto_approve" in level.model_fields_set]
        self.auto_approve: Final = rules("auto_approve", approving[-1]) if approving else ()
        self.stores: Final = () if virtual else tuple(own_stores(private))
        """Where sessions, notes, undo data and the backends' files are kept."""
        self.repo_binds_commands: Final[bool] = True
        """False with no sandbox: the path rules of the repo then bind only the file tools."""
        self.scratch: Final[Path | None] = None
        """The task's temporary folder, which counts as inside."""
        self.copy: Final[Path | None] = None
        """The private folder that holds an isolated task's workspace."""
        self.borrowed: Final[Sequence[Path]] = ()
        """The user's folders that the copy reads from."""
        self._prefixes: Final[tuple[str, ...]] = ()
        """What turns a path in the original into its twin; for a copy of a copy, in each original."""
        self._origins: Final = tuple(folders)

    def replace(self, **changes: Any) -> Self:
        """A policy with other values for these attributes."""
        other = object.__new__(type(self))
        kept = (
            name for name in vars(self) if not isinstance(getattr(type(self), name, None), cached_property)
        )
        vars(other).update({name: vars(self)[name] for name in kept}, **changes)
        return other

    @cached_property
    def path_denials(self) -> list[Rule]:
        """The deny rules that bind commands too."""
        rules = (rule for rule in self.deny if rule.anchors and rule.secret)
        return [rule for rule in rules if self.repo_binds_commands or not rule.source]

    @cached_property
    def _hiding(self) -> list[Rule]:
        return [rule for rule in self.deny + self.ask if rule.anchors and rule.covers("Read")]

    @cached_property
    def _secrets(self) -> Secrets:
        return self.secrets()

    @cached_property
    def _temporary(self) -> str | None:
        """Not made earlier: that starts a process, and the run may yet be refused."""
        closes = not self.virtual and (self.mode != "permissive" or self.path_denials)
        return f"{processes.temp_root()}/" if closes else None

    def secrets(self, *, confined: bool = True, given: Mapping[str, str] | None = None) -> Secrets:
        """What is closed with no rule, as the disk is now. `given` are the caller's variables."""
        if self.virtual:
            return Secrets()
        if confined and self.mode != "permissive":
            secrets = survey(self._origins, self.stores, self._opened(), given or {})
        else:
            secrets = stores_only(self._origins, self.stores if self.path_denials else ())
        for prefix in self._prefixes:
            secrets.add_copy(prefix, of=str(self._origins[0]))
        for folder in filter(None, (*self.borrowed, self.copy, self.scratch)):
            secrets.marks.setdefault(str(folder), "open")
        return secrets

    def closes(self, real: str) -> bool:
        """Whether this path is closed with no rule."""
        return self._secrets.closes(real)

    def _opened(self) -> Iterator[str]:
        """What the path rules in `auto_approve` name. Only a rule that spells a hidden name opens it."""
        for anchor in (anchor for rule in self.auto_approve for anchor in rule.anchors):
            start, whole = anchor.split()
            if whole:
                yield str(start)
            elif "/." in (pattern := glob.escape(anchor.folder) + anchor.pattern.lstrip("/")):
                yield from glob.glob(
                    pattern.removesuffix("/**"), recursive="/." in str(start) and anchor.folder == "/"
                )

    def isolated(self, root: Path) -> Self:
        """For a copy of the workspace at the same path below `root`. Denials hold in both places."""

        def twinned(rule: Rule, *, forbids: bool) -> Rule:
            twins = [replace(each, folder=f"{root}{each.folder}") for each in rule.anchors]
            kept = [each for each in rule.anchors if forbids or each.folder == "/"]
            return replace(rule, anchors=(*twins, *kept))

        return self.replace(
            _prefixes=tuple(f"{root}{each}" for each in ("", *self._prefixes)),
            copy=root,
            folders=(Path(f"{root}{self.folders[0]}"),),
            allow=tuple(tuple(twinned(rule, forbids=False) for rule in rules) for rules in self.allow),
            auto_approve=tuple(twinned(rule, forbids=False) for rule in self.auto_approve),
            deny=tuple(twinned(rule, forbids=True) for rule in self.deny),
            ask=tuple(twinned(rule, forbids=True) for rule in self.ask),
        )

    @property
    def claimed(self) -> Sequence[Path]:
        """The folders that a task which can write must lock."""
        return self.folders

    def runs_here(self, arguments: Mapping[str, Any]) -> bool:
        """Whether a `Bash` call runs on the host."""
        return True

    def real(self, path: str, access: Access) -> str:
        return os.path.normpath(path) if self.virtual else real_path(path, access)

    def offers(self, tool: str) -> bool:
        """Whether any call of this tool could run."""
        return self.switched_off(tool) is None

    def unreadable(self, path: Path, *, secrets_only: bool = False) -> bool:
        """Whether a tool that walks folders must leave this path out."""
        text = str(path)
        hiding = (rule for rule in self._hiding if rule.secret or not secrets_only)
        return (
            self.closes(text)
            or self._is_anothers(text)
            or any(rule.matches_path(text, anywhere=True) for rule in hiding)
        )

    def is_secret(self, path: Path) -> bool:
        """Whether patches and diffs must leave this file's text out."""
        return self.unreadable(path, secrets_only=True)

    def judge(self, tool: str, arguments: Mapping[str, Any], *, read_only: bool = False) -> Verdict:
        """A file tool's path must be absolute. `read_only` is the mark of one of the caller's tools."""
        if denial := self.switched_off(tool):
            return Verdict(denial)
        if kind_of(tool) == "execute":
            verdict = self._command(arguments)
        elif path_arguments(tool):
            each = [self._file(tool, path, access) for path, access in accesses(tool, arguments)]
            questions = dict.fromkeys(question for part in each for question in part.questions)
            verdict = Verdict(next((part.denial for part in each if part.denial), None), tuple(questions))
        elif tool == OUTPUT:
            return Verdict()
        else:
            verdict = self._other(tool, read_only)
        return replace(verdict, questions=self.bare_questions(tool) + verdict.questions)

    def bare_questions(self, tool: str) -> tuple[Question, ...]:
        return tuple(_asked(rule) for rule in self.ask if rule.bare and rule.covers(tool))

    def switched_off(self, tool: str) -> Denied | None:
        """Why no call of this tool can run, if none can."""
        if tool == OUTPUT:
            return None
        if tool in ("BashOutput", "KillShell") and (denial := self.switched_off(SHELL)):
            return denial
        if tool in BUILT_IN and not all(any(rule.covers(tool) for rule in each) for each in self.allow):
            return Denied(f"{tool} is not in tools.allow.", Cause("not_allowed", tool))
        return next((_denied(rule) for rule in self.deny if rule.bare and rule.covers(tool)), None)

    def _other(self, tool: str, read_only: bool) -> Verdict:
        if self.mode == "permissive" or tool in HARMLESS or _has_bare(self.auto_approve, tool):
            return Verdict()
        if tool in WEB and not self.network:
            return Verdict(
                questions=(Question(Cause("network"), "it uses the network", tool, tool, widens=True),)
            )
        if tool not in BUILT_IN and self.mode == "strict" and not read_only:
            return Verdict(questions=(Question(Cause("mode"), "it is not marked read-only", tool, tool),))
        return Verdict()

    def _file(self, tool: str, written: str, access: Access) -> Verdict:
        real = self.real(written, access)
        end = "/" if ("path" in path_arguments(tool) if self.virtual else os.path.isdir(real)) else ""
        writes = access != "read"
        like = "Read" if tool in WRITERS and not writes else tool  # what a path rule takes this access for

        def forbidding(rules: Sequence[Rule]) -> list[Rule]:
            paths = {written + end, real + end}
            chosen = (rule for rule in rules if rule.anchors and rule.covers(like))
            return [rule for rule in chosen if any(rule.matches_path(each, anywhere=True) for each in paths)]

        def permitting(rules: Sequence[Rule]) -> list[Rule]:
            return [
                r
                for r in rules
                if (r.covers(tool) if r.bare else r.covers(like) and r.matches_path(real + end))
            ]

        if not all(map(permitting, self.allow)):
            return Verdict(
                Denied(
                    f"{written} is not among the paths in tools.allow.",
                    Cause("not_allowed", exact_rule(tool, written)),
                )
            )
        for rule in forbidding(self.deny):
            return Verdict(_denied(rule))
        # These name other files in a vendor's process than in ours, and hold the model's key.
        if any(_OTHER_PROCESS.match(path) for path in (written, real)):
            return Verdict(Denied("File tools cannot look into processes."))
        if self._is_anothers(real):
            return Verdict(Denied(f"{written} is private to another task, or to the agent."))
        if not any(_within(real, folder) for folder in self.folders):
            vars(self).pop("_secrets", None)  # the home folder may have changed since the last look
        if self.closes(real):
            return Verdict(self._why_closed(written, real))
        questions = [_asked(rule) for rule in forbidding(self.ask)]
        if self.mode == "permissive":
            # Nobody is asked here, and a prompt that names an absolute path leads a model to this.
            for prefix in self._prefixes:
                if writes and _within(twin := prefix + real, self.folders[0]):
                    return Verdict(Denied(f"This task works in a private copy; change {twin} instead."))
            return Verdict(questions=tuple(questions))
        home = next((each for each in (*self.folders, self.scratch) if each and _within(real, each)), None)
        names = {name.casefold() for path in (written, real) for name in _below(path, home).parts}
        if writes and ".git" in names:
            return Verdict(Denied(f".git is read-only in {self.mode} mode.", Cause("git")))
        guarded = self._guarded(real, names) if writes else None
        exact = exact_rule("Edit" if writes else "Read", real)
        approving = permitting(self.auto_approve)
        if guarded:
            if not any(guarded in rule.text or rule.text == exact for rule in approving):
                reason = f"{guarded} can run code later, outside the sandbox"
                questions.append(Question(Cause("runs_later"), reason, real, exact, widens=True))
        elif home is None:
            if all(rule.bare for rule in approving):
                verb = "writes" if writes else "reads"
                questions.append(
                    Question(Cause("outside"), f"it {verb} outside the workspace", real, exact, widens=True)
                )
        elif writes and self.mode == "strict" and not approving:
            questions.append(Question(Cause("mode"), "strict mode asks before each write", rule=tool))
        return Verdict(questions=tuple(questions))

    def _why_closed(self, written: str, real: str) -> Denied:
        if self.virtual or any(_within(real, store) for store in self.stores):
            reason = (
                f"{written} is closed: it counts as a credential store, or holds the agent's own records."
            )
            return Denied(reason, Cause("closed"))
        return Denied(
            f"{written} may hold credentials, so it is closed in {self.mode} mode. If you need it, ask the "
            f"user to add {exact_rule('Read', real)} to tools.auto_approve.",
            Cause("closed", exact_rule("Read", real)),
        )

    def _is_anothers(self, path: str) -> bool:
        """Whether it is among the files that the sandbox hides too, such as a teammate's copy."""
        if not (self._temporary and path.startswith(self._temporary)):
            return False
        own = filter(None, (*self._origins, *self.borrowed, self.copy, self.scratch))
        return not any(_within(path, each) for each in own if str(each).startswith(self._temporary))

    def _guarded(self, real: str, names: set[str]) -> str | None:
        return runs_later(real, names, self.folders, on_disk=not self.virtual)

    def _command(self, arguments: Mapping[str, Any]) -> Verdict:
        text, leaves = arguments["command"], bool(arguments.get(ESCALATE))
        line = shell.parse(text)
        possible = line.commands + line.wrapped
        if not all(_has_bare(each, SHELL) or _every_part(each, line) for each in self.allow):
            reason = "Not every part of this line is among the commands in tools.allow."
            return Verdict(Denied(reason, Cause("not_allowed", SHELL)))
        questions: list[Question] = []
        for rules in (self.deny, self.ask):
            for rule in rules:
                if not rule.command:
                    continue
                caught = {rule.command.catches(words) for words in possible}
                if "yes" in caught and rules is self.deny:
                    return Verdict(_denied(rule))
                if "yes" in caught:
                    questions.append(_asked(rule))
                elif "maybe" in caught or not line.parsed:
                    source = rule.source or ("tools.deny" if rules is self.deny else "tools.ask")
                    reason = f"its text does not show whether it matches {rule.text}"
                    questions.append(Question(Cause("possible_rule", rule.text, source), reason, text))
        if self.mode == "permissive":
            if leaves and self.path_denials:
                questions.append(
                    Question(Cause("outside"), "it asks to leave the sandbox", text, widens=True)
                )
            return Verdict(questions=tuple(questions), reach="anywhere")
        workdir = self.real(str(self.folders[0] / str(arguments.get("workdir") or "")), "read")
        if _every_part(self.auto_approve, line) and any(_within(workdir, each) for each in self.folders):
            uses_git = any(words[0] == "git" and words[1:2] not in _GIT_READS for words in line.commands)
            reach: Reach = "anywhere" if leaves else "git" if uses_git else "sandbox"
            if not _cleans_ignored(possible) or any("clean" in rule.text for rule in self.auto_approve):
                return Verdict(questions=tuple(questions), reach=reach)
        rule_text = _command_rule(line)
        if _cleans_ignored(possible):
            questions.append(
                Question(
                    Cause("mode"), "git clean -x destroys files that undo cannot restore", text, rule_text
                )
            )
        if leaves:
            questions.append(
                Question(Cause("outside"), "it asks to leave the sandbox", text, rule_text, widens=True)
            )
        elif not self.sandboxed:
            place = "in this backend" if self.virtual else "on this machine"
            questions.append(
                Question(Cause("no_sandbox"), f"there is no sandbox {place}", text, rule_text, widens=True)
            )
        return Verdict(questions=tuple(questions), reach="anywhere" if leaves else "sandbox")


def own_stores(private: Sequence[Path]) -> list[Path]:
    stores = [os.path.realpath(place) for place in (state_folder(), *private)]
    stores += [store.removesuffix("wal") + "journal" for store in stores if store.endswith("-wal")]
    return [*map(Path, dict.fromkeys(stores))]


def _denied(rule: Rule) -> Denied:
    source = rule.source or "tools.deny"
    return Denied(f"The rule {rule.text} in {source} forbids this.", Cause("rule", rule.text, source))


def _asked(rule: Rule) -> Question:
    source = rule.source or "tools.ask"
    return Question(Cause("rule", rule.text, source), f"the rule {rule.text} in {source} matches")


def _has_bare(rules: Sequence[Rule], tool: str) -> bool:
    return any(rule.bare and rule.covers(tool) for rule in rules)


def _every_part(rules: Sequence[Rule], line: shell.CommandLine) -> bool:
    patterns = [rule.command for rule in rules if rule.command]
    matched = (any(pattern.matches(words) for pattern in patterns) for words in line.commands)
    return line.plain and bool(line.commands) and all(matched)


def _cleans_ignored(commands: list[shell.Words]) -> bool:
    return any(pattern.catches(words) == "yes" for words in commands for pattern in _CLEANS_IGNORED)


def _command_rule(line: shell.CommandLine) -> str | None:
    """A rule for a line of one command: its program, and its subcommand if it seems to have one."""
    if not line.plain or len(line.commands) != 1:
        return None
    program, *rest = line.commands[0]
    if not program or not re.fullmatch(r"[\w./+-]+", program):
        return None
    subcommand = f" {rest[0]}" if rest and re.fullmatch(r"[a-z][a-z-]*", rest[0] or "") else ""
    return f"Bash({program}{subcommand}:*)"


def _within(path: str, folder: str | Path) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _below(path: str, folder: Path | None) -> Path:
    return Path(path).relative_to(folder) if folder and _within(path, folder) else Path(path)
