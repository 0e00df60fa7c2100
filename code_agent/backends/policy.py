"""The policy of a task with backends."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from code_agent.backends.composite import within
from code_agent.backends.filesystem import FilesystemBackend
from code_agent.backends.mounts import NAME, Mounts
from code_agent.backends.protocol import Shell
from code_agent.backends.tables import PersistentBackend
from code_agent.errors import ConfigError, UnsupportedError, unknown
from code_agent.options import Options, ToolRules
from code_agent.permissions.calls import READERS, SHELL, WRITERS, Access, accesses, kind_of, path_arguments
from code_agent.permissions.policy import Denied, Policy, Question, Verdict
from code_agent.permissions.rules import Rule, parse_rule

_SCOPED = re.compile(rf"\s*({NAME}):(.*)", re.DOTALL)
_KINDS = ("allow", "deny", "ask", "auto_approve")


class _Member(Policy):
    """One backend's."""

    on_disk: tuple[str, Policy] | None = None
    """If its files are a folder of the host's: its prefix, and a policy for that folder."""

    def closes(self, real: str) -> bool:
        if self.on_disk is None:
            return False
        prefix, disk = self.on_disk
        return disk.closes(os.path.normpath(disk.folders[0] / real[len(prefix) :].lstrip("/")))


class MountedPolicy(Policy):
    """The host's own policy, and one for each backend, which judges a path by its text alone.

    A rule such as `box:Bash(rm:*)` holds only in the environment that it names.
    """

    def __init__(
        self,
        mounts: Mounts,
        options: Options,
        levels: Sequence[ToolRules],
        folders: Sequence[Path],
        custom: Collection[str],
        private: Sequence[Path],
    ) -> None:
        self.mounts, mode = mounts, options.permission_mode
        # Through the host's disk, a backend's files would be out of reach of its rules and its diff.
        files = (each.path for each in mounts.virtual.values() if isinstance(each, PersistentBackend))
        closed = [*private, *mounts.stores, *(Path(f"{file}-journal") for file in files)]
        own = _rules_in(mounts.default if mounts.local else None, levels, mounts)
        super().__init__(
            mode,
            own,
            folders,
            network=options.network,
            custom=custom,
            private=closed,
            virtual=not mounts.local,
        )
        self._backends: dict[str, Policy] = {}
        self._aliases: dict[str, tuple[str, Policy]] = {}
        """By prefix: where the files really are, and the rules that forbid them by that name."""
        for prefix, backend in mounts.virtual.items():
            name = mounts.owner(prefix)
            homes = [prefix or "/", mounts.environments[name] or "/", mounts.top]
            homes = [each for each in dict.fromkeys(homes) if within(prefix, each)]
            rules = _rules_in(name, levels, mounts)
            member = _Member(mode, rules, [*map(Path, homes)], custom=custom, virtual=True)
            if isinstance(backend, FilesystemBackend) and (root := backend.root):
                self._aliases[prefix] = str(root), _forbidding(rules, folders, custom, virtual=False)
                disk = Policy(mode, rules, [root], custom=custom, private=closed)
                member.on_disk = prefix, disk
            elif isinstance(backend, Shell) and (folder := backend.folder.rstrip("/")) != prefix:
                self._aliases[prefix] = (
                    folder,
                    _forbidding(rules, [Path(backend.folder)], custom, virtual=True),
                )
            self._backends[prefix] = member
        for name, shell in mounts.shells.items():
            # Nothing there keeps a command from writing, which is what strict mode promises.
            trusted = mode != "strict" and (shell.isolated or options.sandbox == "external")
            sandboxed = "external" if trusted or mode == "permissive" else False
            self._backends[mounts.environments[name]] = self._runner(name).replace(sandboxed=sandboxed)

    @property
    def _members(self) -> dict[str, Policy]:
        return {"": self, **self._backends} if self.mounts.local else self._backends

    @property
    def claimed(self) -> Sequence[Path]:
        return [*(self.folders if self.mounts.local else ()), *self.mounts.claimed]

    def check_commands(self, can_ask: bool) -> None:
        """Refuse what cannot be promised of commands that run in a backend."""
        for name in self.mounts.shells:
            member, where = self._runner(name), f"the environment {name}" if name else "this backend"
            if not member.offers(SHELL):
                continue
            off = f'tools={{"deny": ["{name and name + ":"}Bash"]}}'
            for rule in (rule for rule in member.path_denials if not self._lies_elsewhere(rule, member)):
                scope = ', or name the environment that the rule is for, as in "name:Read(.env)"'
                raise UnsupportedError(
                    f"The rule {rule.text} cannot bind the commands of {where}. Keep those files out of it, "
                    f"or switch its commands off with {off}{scope if name else ''}."
                )
            if not (member.sandboxed or can_ask or any(rule.command for rule in member.auto_approve)):
                boundary = "isolated=True if its container is the boundary, " if self.mode == "auto" else ""
                raise UnsupportedError(
                    f"{self.mode} mode cannot limit what the commands of {where} write or reach. "
                    f"Pass {boundary}on_approval to be asked about each one, or {off}."
                )

    def runs_here(self, arguments: Mapping[str, Any]) -> bool:
        chosen = arguments.get("environment", self.mounts.default)
        return self.mounts.local and chosen == self.mounts.default and not Policy.switched_off(self, SHELL)

    def real(self, path: str, access: Access) -> str:
        return super().real(path, access) if self.mounts.on_host(path) else path

    def unreadable(self, path: Path, *, secrets_only: bool = False) -> bool:
        names = self._names(str(path))
        return any(Policy.unreadable(policy, Path(name), secrets_only=secrets_only) for policy, name in names)

    def switched_off(self, tool: str) -> Denied | None:
        if kind_of(tool) == "execute":
            members = [
                self._runner(name) for name in self.mounts.environments if self.mounts.runs_commands(name)
            ]
        elif path_arguments(tool):
            members = list(self._members.values())
        else:
            return super().switched_off(tool)
        reasons = [Policy.switched_off(member, tool) for member in members]
        if not reasons:
            return Denied("This backend cannot run commands.")
        return reasons[0] if all(reasons) else None

    def judge(self, tool: str, arguments: Mapping[str, Any], *, read_only: bool = False) -> Verdict:
        if denial := self.switched_off(tool):
            return Verdict(denial)
        if kind_of(tool) == "execute":
            if not self.mounts.runs_commands(name := arguments.get("environment", self.mounts.default)):
                return Verdict(Denied(f"The environment {name} cannot run commands; choose another."))
            parts = [(name, self._runner(name), self._runner(name)._command(arguments))]
        elif path_arguments(tool):
            parts = [
                (self.mounts.owner(path), self._member(path), policy._file(tool, name, access))
                for path, access in accesses(tool, arguments)
                for policy, name in self._names(path)
            ]
        else:
            return super().judge(tool, arguments, read_only=read_only)
        questions: list[Question] = []
        for name, member, verdict in parts:
            if denial := Policy.switched_off(member, tool) or verdict.denial:
                return Verdict(replace(denial, reason=f"In {name}: {denial.reason}") if name else denial)
            # The reason holds the name, so that `always` answers for one environment only.
            questions += [
                replace(each, reason=f"{each.reason} (in {name})", rule=each.rule and f"{name}:{each.rule}")
                if name
                else each
                for each in (*member.bare_questions(tool), *verdict.questions)
            ]
        return Verdict(None, tuple(dict.fromkeys(questions)), parts[0][2].reach if parts else "sandbox")

    def _member(self, path: str) -> Policy:
        prefix = self.mounts.prefix(path)
        return self if prefix is None else self._members[prefix]

    def _names(self, path: str) -> Iterator[tuple[Policy, str]]:
        """Each name of a file, with the policy that judges it."""
        yield self._member(path), path
        if (prefix := self.mounts.prefix(path)) in self._aliases:
            folder, policy = self._aliases[prefix]
            if policy.deny or policy.ask:
                yield policy, folder.rstrip("/") + path[len(prefix) :] or "/"

    def _runner(self, name: str) -> Policy:
        return self._members[self.mounts.environments[name]]

    def _lies_elsewhere(self, rule: Rule, member: Policy) -> bool:
        """Whether a rule is about other backends' paths and no more, as `Edit(//memories/**)` is."""
        others = [self._member(str(anchor.split()[0])) for anchor in rule.anchors if not anchor.floats]
        home = str(member.folders[0])
        return (
            len(others) == len(rule.anchors)
            and all(other is not member and other is not self for other in others)
            and not any(within(home, str(anchor.split()[0])) for anchor in rule.anchors)
        )


def _forbidding(
    levels: Sequence[ToolRules], folders: Sequence[Path], custom: Collection[str], *, virtual: bool
) -> Policy:
    """Only the path rules that deny or ask, less those like `*.pem`, which hold under any name already."""
    policy = Policy("permissive", levels, folders, custom=custom, virtual=virtual)
    deny, ask = (
        tuple(rule for rule in rules if rule.anchors and not rule.anchors[0].floats)
        for rules in (policy.deny, policy.ask)
    )
    return policy.replace(allow=(), deny=deny, ask=ask)


def _rules_in(name: str | None, levels: Sequence[ToolRules], mounts: Mounts) -> list[ToolRules]:
    def holding(texts: list[str], kind: str) -> list[str]:
        kept = []
        for text in texts:
            if not (scoped := _SCOPED.fullmatch(text)):
                kept.append(text)
                continue
            if scoped[1] not in mounts.environments:
                raise unknown("environment", scoped[1], filter(None, mounts.environments), f"tools.{kind}")
            if parse_rule(scoped[2], kind, [Path("/")], virtual=True).tools.isdisjoint(
                {SHELL, *READERS, *WRITERS}
            ):
                raise ConfigError(f'In the rule "{text}", only Bash and the file tools take an environment.')
            if scoped[1] == name:
                kept.append(scoped[2])
        return kept

    return [
        level.model_copy(
            update={kind: holding(getattr(level, kind), kind) for kind in _KINDS if getattr(level, kind)}
        )
        for level in levels
    ]
