"""The rule language: a tool, a wildcard, a command or a path."""

import difflib
import fnmatch
import glob
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from code_agent._system.loading import loading
from code_agent.errors import ConfigError, Setting, unknown
from code_agent.permissions.calls import BUILT_IN, READERS, SHELL, WRITERS
from code_agent.permissions.spelling import command_mistake, path_mistake, several_rules

if TYPE_CHECKING:
    from code_agent.permissions.shell import Words

Match = Literal["yes", "maybe", "no"]

_SEPARATOR = "\x1f"
_BRACKETS = re.compile(r"\\.|\[([!^]?\]?[^]/]*)", re.DOTALL)
_KIN = {
    "Read": {"ReadMany", "NotebookRead"},
    "Write": {"Copy", "Move"},
    "Edit": {"MultiEdit", "NotebookEdit", "Delete", "Move"},
    "LS": {"Tree"},
}
"""The tools that do the same by another name, and that a bare rule therefore covers too."""


def wildcard(pattern: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate("*".join(map(glob.escape, pattern.split("*")))))


def _flags(words: Sequence[str | None]) -> set[str]:
    """The options among the words, with `-rf` as `-r` and `-f`."""
    found: set[str] = set()
    for word in words:
        if word and word.startswith("--"):
            found |= {word, word.partition("=")[0]}
        elif word and word.startswith("-"):
            found |= {f"-{letter}" for letter in word[1:]}
    return found


class CommandPattern:
    """`git push:*` or `git push *` for a start, `git status` for a whole command; `*` matches any text."""

    def __init__(self, text: str, *, forbids: bool = False) -> None:
        self.open = text.endswith((":*", " *", "\xa0*"))
        lexer = shlex.shlex(text[:-2] if self.open else text, posix=True, punctuation_chars=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        lexer.whitespace += "\xa0"  # in a rule copied from a web page, which would never match
        self.words = list(lexer)
        if not self.words:
            raise ValueError("it names no command")
        if any(set(word) <= set("|&;<>()") for word in self.words):
            raise ValueError("a rule matches one command, so write one for each part of the line")
        if any(":*" in word for word in self.words):
            raise ValueError('":*" can only end it')
        # Nobody runs `dd if=` as it stands: the rule is for the words that start so.
        if forbids and self.open and re.search(r"^[^-].*=$|://", self.words[-1]):
            self.words[-1] += "*"
        whole = _SEPARATOR.join(self.words)
        self._forms = [wildcard(whole), *([wildcard(whole + _SEPARATOR + "*")] if self.open else [])]
        self._program = self.words[0].rpartition("/")[2]
        self._wild = "*" in whole
        self._operands = [word for word in self.words[1:] if not word.startswith("-")]
        self._flags = _flags(self.words[1:])

    def matches(self, words: "Words") -> bool:
        """Whether the command is certainly this one, as written. For rules that permit."""
        if words[0] != self.words[0] and "*" not in self.words[0]:
            return False
        text = _SEPARATOR.join("\0" if word is None else word for word in words)
        return any(form.match(text) for form in self._forms)

    def catches(self, words: "Words") -> Match:
        """Whether it is this one, however its options are arranged. For rules that forbid."""
        if words[0] is None:
            return "maybe"
        program, arguments = words[0].rpartition("/")[2], words[1:]
        if program != self._program and "*" not in self._program:
            return "no"
        if self.matches(words) or self.matches((program if self._wild else self.words[0], *arguments)):
            return "yes"
        if self._wild or not self.open:
            known = arguments[: arguments.index(None)] if None in arguments else None
            fits = known is not None and all(
                wildcard(mine).match(str(theirs)) for mine, theirs in zip(self.words[1:], known, strict=False)
            )
            return "maybe" if fits else "no"
        operands = self._starts(arguments)
        if operands == "no" or self._flags <= _flags(arguments):
            return operands
        return "maybe" if None in arguments else "no"

    def _starts(self, arguments: "Words") -> Match:
        """Whether the rule's operands come first, passing over options and what may be their values."""
        matched, after_option = {0}, False
        for word in arguments:
            if len(self._operands) in matched or not matched:
                break
            if word is None and not after_option:
                return "maybe"
            if word and word.startswith("-"):
                after_option = "=" not in word
                continue
            advanced = {count + 1 for count in matched if self._operands[count] == word}
            matched, after_option = advanced | (matched if after_option else set()), False
        return "yes" if len(self._operands) in matched else "no"


@lru_cache(maxsize=4096)
def _gitignore(pattern: str) -> re.Pattern[str]:
    with loading("pathspec"):
        from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    # The library hands brackets to `re`, for which these mean something else than for git.
    if any(re.search(r"[\[\\]|([-&|~])\1", inside) for inside in _BRACKETS.findall(pattern)):
        raise ValueError(r"[ ] can hold only characters and ranges, as in [a-z_]; for a bracket, write \[")
    # For git, `a/*` also takes what lies in the folders that it matches.
    pattern = re.sub(r"/\*$", "/**", pattern)
    # And `a/**/` takes the folders in `a`, not its files.
    regex, _ = GitIgnoreSpecPattern.pattern_to_regex(re.sub(r"(^|/)\*\*/$", r"\1**/*/", pattern))
    if regex is None:
        raise ValueError("it is not a gitignore pattern")
    try:
        # `$` would also take a name with a newline after it.
        return re.compile(re.sub(r"\|\$\)$", r"|\\Z)", regex), re.DOTALL)
    except re.error as error:
        raise ValueError(f"it has a {error.msg}") from None


@dataclass(frozen=True, slots=True)
class Anchor:
    """A gitignore pattern, and the folder that it is relative to."""

    folder: str
    """Absolute, with a final slash."""
    pattern: str
    regex: re.Pattern[str]

    def matches(self, path: str) -> bool:
        """`path` is absolute, and ends with a slash if it is a folder."""
        return path.startswith(self.folder) and bool(self.regex.search(path[len(self.folder) :]))

    @property
    def floats(self) -> bool:
        """Whether it matches at any depth."""
        return "/" not in self.pattern.rstrip("/") or self.pattern.startswith("**/")

    def split(self) -> tuple[Path, bool]:
        """The path before its first wildcard, and whether the pattern is all of that path and no more."""
        parts = self.pattern.removesuffix("/**").strip("/").split("/")
        wild = (at for at, part in enumerate(parts) if re.search(r"(?<!\\)[*?\[]", part))
        fixed = parts[: next(wild, len(parts))]
        return Path(self.folder, *(re.sub(r"\\(.)", r"\1", part) for part in fixed)), fixed == parts


def _anchors(pattern: str, folders: Sequence[Path]) -> Iterator[Anchor]:
    if pattern.startswith("!"):
        raise ValueError('"!" cannot make an exception here')
    pattern = re.sub("^#", r"\#", pattern)
    if pattern.startswith(("~/", "../", "/")):
        whole = os.path.normpath(
            os.path.join(_escape(folders[0]), re.sub("^~", lambda _: _escape(Path.home()), pattern))
        )
        yield _anchor("/", "/" + whole.lstrip("/") + ("/" if pattern.endswith("/") else ""))
    # A single leading slash is the workspace's root in gitignore syntax, and the disk's to most people.
    if not pattern.startswith(("~/", "../", "//")):
        yield from (_anchor(folder, re.sub(r"^\./", "/", pattern)) for folder in folders)


def _real_anchors(anchors: Sequence[Anchor]) -> Iterator[Anchor]:
    """Where a pattern starts with a symbolic link, the same pattern from the link's target."""
    for anchor in anchors:
        start, _ = anchor.split()
        if (real := os.path.realpath(start)) != str(start):
            rest = anchor.pattern.lstrip("/").split("/")[len(start.relative_to(anchor.folder).parts) :]
            yield _anchor("/", "/".join([_escape(real), *rest]))


def _anchor(folder: str | Path, pattern: str) -> Anchor:
    return Anchor(os.path.join(folder, ""), pattern, _gitignore(pattern))


def _escape(path: str | Path) -> str:
    return re.sub(r"[*?\[\\]| $", r"\\\g<0>", str(path))


def exact_rule(tool: str, path: str) -> str:
    """The rule for one absolute path."""
    # A rule's pattern is trimmed, which would make it one for another path, or for the whole folder.
    pattern = f"{_escape(path + '/')[:-2]}[{path[-1]}]" if path[-1:].isspace() else _escape(path)
    if path_mistake(f"/{pattern}") or ")" in path:
        signs = r"(\\.|\[\s\]$)|[^\w./-]"
        pattern = re.sub(signs, lambda found: found[1] or f"\\{found[0]}", pattern, flags=re.DOTALL)
    return f"{tool}(/{pattern})"


@dataclass(frozen=True, slots=True)
class Rule:
    """One entry of `allow`, `deny`, `ask` or `auto_approve`."""

    text: str
    tools: frozenset[str]
    """The built-in tools that it is about."""
    names: re.Pattern[str]
    """The caller's tools that it is about."""
    command: CommandPattern | None = None
    anchors: tuple[Anchor, ...] = ()
    call: Callable[[Mapping[str, Any]], bool] | None = None
    """Whether it matches a call with these arguments. Only a repo's rules have one."""
    source: str = ""
    """The repo's file that it came from, unless it is the caller's."""
    secret: bool = True
    """False for a repo's rule that only keeps what builds make out of the model's context."""

    @property
    def bare(self) -> bool:
        return self.command is None and not self.anchors and self.call is None

    def covers(self, tool: str) -> bool:
        return tool in self.tools if tool in BUILT_IN else self.bare and bool(self.names.match(tool))

    def matches_path(self, path: str, *, anywhere: bool = False) -> bool:
        """With `anywhere`, a pattern such as `*.pem` also matches outside the workspace."""
        first = self.anchors[0]
        if anywhere and first.floats and not any(path.startswith(each.folder) for each in self.anchors):
            return bool(first.regex.search(path[1:]))
        return any(anchor.matches(path) for anchor in self.anchors)


def parse_rule(
    text: str,
    kind: str,
    folders: Sequence[Path],
    custom: Collection[str] = (),
    *,
    virtual: bool = False,
    as_written: bool = False,
) -> Rule:
    """Read one entry of `tools.<kind>`. `custom` has the caller's tools, and `server.*` for each server.

    `virtual` folders are a backend's, so the host's symbolic links say nothing about them.
    `as_written` takes a pattern that looks like a mistake for what it says.
    """
    where = Setting(f"tools.{kind}")
    if not as_written and (rules := several_rules(text.strip())):
        raise ConfigError(f'The rule "{text}" in ', where, f" is malformed: it is a list; {_advice(rules)}")
    shape = re.fullmatch(r"([^()]+)(?:\((.*)\))?", text.strip(), re.DOTALL)
    if not shape:
        closed = f'did you mean "{text.strip()})"?' if text.find("(") > 0 and ")" not in text else None
        advice = closed or 'write it like "Bash", "Bash(git push:*)" or "Read(.env)".'
        raise ConfigError(f'The rule "{text}" in ', where, f" is malformed; {advice}")
    name, inner = shape[1].rstrip(), shape[2] and shape[2].strip()
    names = wildcard(name)
    tools = {tool for tool in BUILT_IN if names.match(tool)}
    server = name.partition(".")[0] + ".*" if "." in name else None
    if not tools and server not in custom and not any(map(names.match, custom)):
        _refuse_name(name, where, custom)
    forbids = kind in ("deny", "ask")
    if inner is None or (inner == "*" and name == SHELL):
        if kind == "auto_approve" and name.rstrip("*") == SHELL:
            raise ConfigError(
                f'The rule "{text}" in ',
                where,
                " would approve nothing; name the commands, as in "
                '"Bash(git commit:*)", or leave it out. To run every command unasked, use permissive mode.',
            )
        if kind != "allow":
            tools |= {kin for tool in tools for kin in _KIN.get(tool, ())}
        return Rule(text, frozenset(tools), names)
    try:
        if not inner:
            raise ValueError(f'its brackets are empty; did you mean "{name}"?')
        if name != SHELL and name not in READERS | WRITERS:
            raise ValueError(f'only Bash and the file tools take a pattern; did you mean "{name}"?')
        if not as_written and (mistake := (command_mistake if name == SHELL else path_mistake)(inner)):
            meant = [f"{name}({each})" for each in mistake.meant]
            raise ValueError(f"{mistake.cause}; {_advice(meant)}" if meant else mistake.cause)
        if name == SHELL:
            return Rule(text, frozenset(tools), names, command=CommandPattern(inner, forbids=forbids))
        # An edit shows what it replaces, so a file that cannot be read cannot be edited either.
        family = WRITERS if name in WRITERS else READERS | WRITERS if forbids else READERS
        anchors = tuple(_anchors(inner, folders))
        # A link in the workspace is the repo's word, so it can widen only a rule that forbids.
        trusted = [
            each for each in anchors if forbids or not any(map(each.split()[0].is_relative_to, folders))
        ]
        return Rule(text, family, names, anchors=(*anchors, *_real_anchors(() if virtual else trusted)))
    except ValueError as error:
        problem = str(error) if str(error).endswith("?") else f"{error}."
        raise ConfigError(f'The rule "{text}" in ', where, f" is malformed: {problem}") from error


def _advice(rules: Sequence[str]) -> str:
    quoted = " and ".join(f'"{each}"' for each in rules)
    return f"did you mean {'the separate rules ' * (len(rules) > 1)}{quoted}?"


def _refuse_name(name: str, where: Setting, custom: Collection[str]) -> None:
    if name.startswith("mcp__"):
        dotted = ".".join([*name.split("__", 2)[1:], "*"][:2])
        raise ConfigError(f'Unknown tool "{name}" in ', where, f'; did you mean "{dotted}"?')
    server, dot, tool = name.partition(".")
    if not dot:
        raise unknown("tool", name, [*sorted(BUILT_IN), *custom], where)
    # One policy often serves runs with different MCP servers, so an absent server is no mistake by itself.
    servers = {each[:-2].lower(): each[:-2] for each in custom if each.endswith(".*")}
    for near in difflib.get_close_matches(server.lower(), servers, n=1, cutoff=0.8):
        raise ConfigError(f'Unknown tool "{name}" in ', where, f'; did you mean "{servers[near]}.{tool}"?')
