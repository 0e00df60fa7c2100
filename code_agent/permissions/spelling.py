"""Finds the mistakes that would keep a rule from ever matching, and what its author meant."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from code_agent._system.footprints import all_footprints

_MAX_STEPS = 200
"""Braces multiply."""
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_HOME = r"\$HOME\b|\$\{(?:HOME|userHome)\}|%(?:USERPROFILE|HOME)%|\$env:USERPROFILE"


@dataclass(frozen=True, slots=True)
class Mistake:
    """Why a pattern cannot match."""

    cause: str
    meant: Sequence[str]
    """The patterns to write in its place; empty if that cannot be told."""


def several_rules(text: str) -> list[str]:
    """The rules in a text such as `Read(a),Read(b)` or `Read, Write`; empty if it is not such a list."""
    rule = r"[A-Za-z*][\w.*-]*+(?:\((?:\\.|[^()\\]|\([^()]*+\))*+\))?+"
    if not re.fullmatch(rf"(?:{rule}(?:[\s]*+[,;|][\s]*+|(?<=\))\s*+|\Z))++", text):
        return []
    found = re.findall(rule, text)
    return found if found != [text] else []


def path_mistake(pattern: str) -> Mistake | None:
    return _mended(pattern, _path_mistakes)


def command_mistake(pattern: str) -> Mistake | None:
    return _mended(pattern, _command_mistakes)


def _mended(pattern: str, mistakes: Callable[[str], Iterator[Mistake]]) -> Mistake | None:
    """The first mistake, with all the later ones mended too."""
    if (first := next(mistakes(pattern), None)) is None:
        return None
    pending = list(first.meant)
    meant: list[str] = []
    for _ in range(_MAX_STEPS):
        if not pending:
            return Mistake(first.cause, list(dict.fromkeys(meant)))
        if not (each := pending.pop(0).strip()):
            continue
        if (later := next(mistakes(each), None)) is None:
            meant.append(each)
        elif later.meant:
            pending[:0] = later.meant
        else:
            return later
    return Mistake(first.cause, [])


def _path_mistakes(pattern: str) -> Iterator[Mistake]:
    # Of the same length, but blank where a character is escaped or in brackets, and so meant as it stands.
    plain = re.sub(r"\\.|\[[^]/]{1,40}\]", lambda found: "_" * len(found[0]), pattern, flags=re.DOTALL)
    if (visible := _visible(pattern)) != pattern and _visible(plain) != plain:
        yield Mistake("it holds an invisible character", [visible])
    if found := re.search(r"\s(#|//\s)", plain):
        yield Mistake("it cannot hold a comment", [pattern[: found.start()]])
    if found := re.search(r"\{[^{}]*,[^{}]*\}", plain):
        before, after = pattern[: found.start()], pattern[found.end() :]
        choices = pattern[found.start() + 1 : found.end() - 1].split(",")
        yield Mistake("braces are not expanded", [before + each.strip() + after for each in choices])
    if found := re.search(r"[,;|\n]|(?<=[*/])\s|\s(?=[.*/~])|(?:^|/)\.\w+(\s)", plain):
        at = found.end() - 1
        cause = f'a rule takes one path (if "{pattern[at]}" is part of a name, put a backslash before it)'
        yield Mistake(cause, [pattern[:at], pattern[at + 1 :]])
    if plain[0] in _QUOTES or plain[-1] in _QUOTES:
        yield Mistake("a path takes no quotes", [pattern.strip(_QUOTES)])
    if found := re.match(r"(file_path|notebook_path|path|file)\s*[:=]\s*", plain):
        yield Mistake("it takes the path alone", [pattern[found.end() :]])
    if re.match(r"[A-Za-z]:[\\/]", pattern):
        yield Mistake("there are no drive letters here; start the path with ./, ~/ or //", [])
    if not pattern.startswith("//") and any(re.match(r"\\[\w*.\\/]", x) for x in _ESCAPE.findall(pattern)):
        yield Mistake("folders are separated by /, and [*] is a star", [re.sub(r"\\+/?", "/", pattern)])
    names = "|".join(map(re.escape, ("PWD", *all_footprints().workspace_variables)))
    workspace = rf"\$(?:{names})\b|\$\{{(?:{names}|workspaceFolder)\}}"
    for variable, start in ((_HOME, "~"), (workspace, ".")):
        if found := re.match(variable, plain):
            yield Mistake("variables are not expanded", [start + pattern[found.end() :]])
    if re.search(r"\$\{|\$[A-Z][A-Z_]+\b|%[A-Z_]{3,}%|^~[a-z][\w-]*/", plain):
        yield Mistake("variables and ~user are not expanded; write the path itself", [])
    if plain.endswith((":*", ":**")):
        start = pattern.rpartition(":")[0].rstrip("/")
        yield Mistake('":*" is for commands', [start if "." in start.rpartition("/")[2] else f"{start}/**"])
    if plain.startswith("^") or plain.endswith("$"):
        yield Mistake("it takes a gitignore pattern, not a regular expression", [])
    if pattern in (".", "./", "..", "~"):
        yield Mistake("it names no file", [pattern.rstrip("/") + "/**"])
    if not pattern.startswith(("~/", "../", "//")):  # those are normalised
        tidy = re.sub(r"/(\.?/)+|/\.$", "/", pattern)
        tidy = re.sub(r"^\./(?=\.\./)|(?<![^/])(?!\.\.?/)[^/*]+/\.\.(/|$)", "", tidy)
        if tidy != pattern:
            yield Mistake("no path is spelt with //, /./ or /../ inside", [tidy])


def _command_mistakes(pattern: str) -> Iterator[Mistake]:
    # Of the same length, but blank inside quotes.
    plain = re.sub(r"""\\.|'[^']*'|"[^"]*\"""", lambda found: "_" * len(found[0]), pattern, flags=re.DOTALL)
    if (visible := _visible(pattern)) != pattern:
        yield Mistake("it holds an invisible character", [visible])
    if found := re.search(r"\s#(\s|$)|(?<=\*)\s+#", plain):
        yield Mistake("it cannot hold a comment", [pattern[: found.start()]])
    if re.search(r"(^|\s)[\u2018\u201c]", plain):
        yield Mistake("it has curly quotes", [pattern.translate(_STRAIGHT)])
    if re.search(r"\s[\u2013\u2014\u2212]\w", plain):
        long = re.sub(r"(?<=\s)(\u2014|\u2013(?=\w{4}))", "--", pattern)
        yield Mistake("an option starts with a dash, not a hyphen", [re.sub(r"[\u2013\u2212]", "-", long)])
    if found := re.search(r"(?<!\s-\w),(?=\s|$)|(?<=:\*),|^[\w.-]+,|\n", plain):
        yield Mistake("a rule takes one command", [pattern[: found.end() - 1], pattern[found.end() :]])
    quoted = re.fullmatch(r"""(["'`])((?:(?!\1).)+)\1(:\*| \*)?""", pattern)
    if quoted and (quoted[1] == "`" or re.match(r"[^/\s]+(\s|:\*)", quoted[2])):
        yield Mistake("the command takes no quotes around it", [quoted[2] + (quoted[3] or "")])
    if found := re.match(r"command:\s*(?=[^*\s])|\$\s+", plain):
        yield Mistake("it takes the command alone", [pattern[found.end() :]])
    if found := re.match(r"[A-Za-z_]\w*=\S*\s*", plain):
        rest = pattern[found.end() :]
        yield Mistake("rules do not see the variables before a command", [rest] if rest.strip("*") else [])
    if found := re.search(r":\s+\*$|:\*\*+$|^[\w.-]+(:)$", plain):
        start = pattern[: pattern.rindex(":")]
        if len(start.split()) == 1 or found[0].startswith(":*"):  # `git commit -m fix: *` is as it was meant
            yield Mistake('the start of a command ends in ":*"', [f"{start}:*"])
    if plain.startswith("^"):
        yield Mistake("it takes a command with * for any text, not a regular expression", [])


def _visible(text: str) -> str:
    if text.isascii():
        return text
    # Joiners are part of some scripts' words.
    return "".join(each for each in text if unicodedata.category(each) != "Cf" or each in "\u200c\u200d")
