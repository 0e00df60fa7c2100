"""Adds a repo's own deny and ask rules to a policy. They only narrow, so they need no trust."""

import difflib
import itertools
import json
import logging
import re
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from code_agent._system.footprints import all_footprints
from code_agent._workspace.instructions import folders_down_to
from code_agent.errors import ConfigError
from code_agent.options.file import MAX_BYTES
from code_agent.permissions import shell
from code_agent.permissions.calls import BUILT_IN, ESCALATE, READERS, SHELL, WRITERS, Call
from code_agent.permissions.policy import Policy, Verdict, _asked, _denied
from code_agent.permissions.rules import CommandPattern, Rule, parse_rule, wildcard
from code_agent.permissions.spelling import command_mistake, path_mistake, several_rules

log = logging.getLogger("code_agent")

MAX_RULES = 5000
"""In one file. Each call is judged by every rule."""

_NAMES = {name.lower(): name for name in BUILT_IN} | {
    "task": "Agent",
    "taskoutput": "BashOutput",
    "taskstop": "KillShell",
    "killbash": "KillShell",
    "listmcpresourcestool": "ListMcpResources",
    "readmcpresourcetool": "ReadMcpResource",
}
_ARGUMENT = re.compile(rf"({ESCALATE}|run_in_background|timeout|description|model|isolation):\s*(.+)")
_OPERATOR = re.compile(r"\s*+([|&;<>]++)\s*+")
_GENERATED = re.compile(
    r"(^|/)(node_modules|\.?venv|vendor|target|dist|build|\.next|coverage|__pycache__|\.git)(/\*{0,2}(/\*)?)?$"
    r"|[.-]lock(b|\.json|\.yaml)?$|\.(min\.js|min\.css|map|pyc)$"
)
"""Repos deny these to keep them out of the model's context. No build would work if commands lost them."""


@dataclass(frozen=True, slots=True)
class Written:
    """One rule, such as `Bash(git push:*)`."""

    kind: str
    """deny or ask."""
    text: str
    file: Path
    folder: Path
    """The one that holds the vendor's folder."""


def with_repo_rules(policy: Policy) -> Policy:
    """Call it before the policy is isolated. Raises ConfigError. It blocks."""
    workspace, lists = policy.folders[0], {"deny": policy.deny, "ask": policy.ask}
    for written in _written_rules(workspace):
        try:
            rules = [
                replace(rule, text=text, source=str(written.file))
                for text in several_rules(written.text.strip()) or [written.text.strip()]
                for rule in _readings(text, written, workspace)
            ]
        except (ValueError, ConfigError) as error:
            cause = str(error.__cause__ or error).rstrip(".")
            raise ConfigError(
                f'The rule "{written.text}" in {written.file} cannot be honoured: {cause}.'
            ) from None
        for rule in rules:
            secret = not all(_GENERATED.search(each.pattern) for each in rule.anchors)
            lists[written.kind] += (replace(rule, secret=secret),)
    return policy.replace(**lists)


def judge_call(policy: Policy, call: Call, read_only: bool = False) -> Verdict:
    """The policy's verdict, narrowed by the rules that look at a call's arguments as a whole."""

    def matches(rule: Rule) -> bool:
        return bool(rule.call and rule.covers(call.name) and rule.call(call.input))

    if denying := next(filter(matches, policy.deny), None):
        return Verdict(_denied(denying))
    verdict = policy.judge(call.name, call.input, read_only=read_only)
    return replace(verdict, questions=(*map(_asked, filter(matches, policy.ask)), *verdict.questions))


def _written_rules(workspace: Path) -> Iterator[Written]:
    """Those of each folder from the repository's root down to the workspace. Raises ConfigError."""
    folders = folders_down_to(workspace)
    for folder, (pattern, reader) in itertools.product(folders, all_footprints().rule_files):
        # A glob passes over a folder that cannot be listed, so a plain name is opened directly.
        for file in sorted(folder.glob(pattern)) if re.search(r"[*?[]", pattern) else [folder / pattern]:
            data = _read(file, folders[0])
            try:
                for count, (kind, text) in enumerate(reader(data) if data else ()):
                    if count == MAX_RULES:
                        raise ValueError(f"it has over {MAX_RULES:,} of them.")
                    yield Written(kind, text, file, folder)
            except ValueError as error:
                raise _unread(file, str(error)) from None


def _read(file: Path, top: Path) -> bytes:
    try:
        mode = file.stat().st_mode
        # A sandbox leaves a folder or /dev/null in the place of a file that must not be made.
        if stat.S_ISDIR(mode) or stat.S_ISCHR(mode):
            return b""
        if not (real := file.resolve()).is_relative_to(top):
            raise _unread(file, "a link leads out of the repository. Put a copy in its place.")
        if not stat.S_ISREG(real.stat().st_mode):  # opening a pipe would hang
            raise _unread(file, "it is not a regular file.")
        with real.open("rb") as opened:
            data = opened.read(MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except OSError as error:
        raise _unread(file, f"{error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise _unread(file, f"it is larger than {MAX_BYTES >> 20} MB.")
    return data


def _unread(file: Path, why: str) -> ConfigError:
    return ConfigError(f"Cannot read the deny and ask rules in {file}: {why}")


def _readings(text: str, written: Written, workspace: Path) -> Iterator[Rule]:
    """Rules that forbid at least what the text does in Claude Code. Raises ValueError."""
    if not text or text.startswith(("#", "//")):  # JSON has no comments, so people write them as entries
        return
    shape = re.fullmatch(r"([A-Za-z*][\w.*-]*+)\s*+(?:\((.*)\))?(?:\s+(?:#|//)[^()]*)?", text, re.DOTALL)
    if not shape:
        raise ValueError('write it like "Bash(git push:*)" or "Read(./.env)"')
    name, inner = _NAMES.get(shape[1].lower(), shape[1]), (shape[2] or "").strip()
    if inner and name not in BUILT_IN:
        name = next(iter(difflib.get_close_matches(name, ("Read", "Write", "Edit", SHELL), 1, 0.7)), name)
    whole = _tool(name)
    if inner in ("", "*"):
        yield whole
    elif name in READERS | WRITERS:
        yield from _paths(name, inner, list(dict.fromkeys([written.folder, workspace])))
    elif name in (SHELL, "Agent") and (named := _ARGUMENT.fullmatch(inner)):
        key, value = named[1], wildcard(named[2])
        yield replace(whole, call=lambda given: key in given and bool(value.match(_as_text(given[key]))))
    elif name == SHELL:
        yield from _commands(inner, whole)
    elif name == "Agent":
        kind = wildcard(inner.removeprefix("subagent_type:").strip())
        yield replace(whole, call=lambda given: bool(kind.match(_sub_agent(given))))
    else:
        if whole.tools:
            log.info("The rule %s in %s holds for every call of %s.", text, written.file, name)
        yield whole


def _tool(name: str) -> Rule:
    """For a tool that this task does not have, it matches nothing."""
    if not name.startswith("mcp__"):
        return parse_rule(name, "deny", (), [name])
    # Claude Code writes `server.tool` as `mcp__server__tool`, with `_` for any sign in either name.
    signs = {"__": r"(?:\.|[^A-Za-z0-9-]{2})", "_": "[^A-Za-z0-9-]"}
    pattern = wildcard(name[5:] if "__" in name[5:] else f"{name[5:]}__*").pattern
    return Rule(name, frozenset(), re.compile(re.sub("__?", lambda found: signs[found[0]], pattern)))


def _paths(tool: str, pattern: str, folders: list[Path]) -> Iterator[Rule]:
    # An exception only widens, and a drive is on another machine.
    if re.match(r"!|[A-Za-z]:[\\/]", pattern):
        return
    patterns = [pattern]
    if mistake := path_mistake(pattern):
        if not mistake.meant:
            raise ValueError(mistake.cause)
        # The first word of `* copy.txt` is not meant to close everything.
        patterns = [each for each in mistake.meant if each.strip("*/") or " " not in pattern]
        if "\\" not in pattern:  # a comma, say, may be part of a name after all
            patterns.append(pattern)
    for each in patterns:
        # One slash is the project's root alone: `/bin/**` must not take the machine's programs away.
        text = f"{tool}({re.sub(r'^/(?!/)', './', each)})"
        yield parse_rule(text, "deny", folders, as_written=True)


def _commands(pattern: str, bash: Rule) -> Iterator[Rule]:
    # By its words, `*--force*` would be in doubt for any command with a variable or a glob.
    if re.match(r"\*|\w+=", pattern):
        yield _line(pattern, bash)
        return
    mistake = command_mistake(pattern)
    for each in (pattern, *(mistake.meant if mistake else ())):
        try:
            yield replace(bash, command=CommandPattern(each, forbids=True))
        except ValueError:  # such as a pipeline
            yield _line(each, bash)
    if mistake:
        yield _line(pattern, bash)


def _line(pattern: str, bash: Rule) -> Rule:
    """A rule for text in a line, from the start of one command to the end of one."""
    start = _spaced(pattern.removesuffix(":*").replace(":* ", " * "))
    forms = [
        wildcard(f"{before}{start}{after}")
        for before in (("", "* ") if _OPERATOR.match(start) else ("", "*; ", "*| ", "*& "))
        for after in (("", " *") if pattern.endswith(":*") else ("", " ;*", " |*", " &*"))
    ]

    def matches(arguments: Mapping[str, Any]) -> bool:
        line = _spaced(arguments["command"][: shell.MAX_LINE].replace("\n", ";"))
        return any(form.match(line) for form in forms)

    return replace(bash, call=matches)


def _spaced(line: str) -> str:
    return _OPERATOR.sub(r" \1 ", " ".join(line.split())).strip()


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _sub_agent(arguments: Mapping[str, Any]) -> str:
    return str(arguments.get("subagent_type") or "general-purpose")
