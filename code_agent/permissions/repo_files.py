"""Reads the deny and ask rules that a repo keeps for Claude Code and Codex, as texts."""

import ast
import itertools
import json
import re
import shlex
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from code_agent._system.files import open_file
from code_agent._workspace.instructions import folders_down_to
from code_agent.errors import ConfigError
from code_agent.options.file import MAX_BYTES, slip

MAX_RULES = 5000
"""In one file. Each call is judged by every rule."""

_SETTINGS = (".claude/settings.json", ".claude/settings.local.json")
_DECISIONS = {"forbidden": "deny", "prompt": "ask", "allow": None}


@dataclass(frozen=True, slots=True)
class Written:
    """One rule, in Claude Code's syntax."""

    kind: str
    """deny or ask."""
    text: str
    file: Path
    folder: Path
    """The one that holds `.claude` or `.codex`."""


def written_rules(workspace: Path) -> Iterator[Written]:
    """Those of each folder from the repository's root down to the workspace. Raises ConfigError."""
    folders = folders_down_to(workspace)
    for folder in folders:
        files = [*(folder / name for name in _SETTINGS), *sorted(folder.glob(".codex/rules/*.rules"))]
        for file in files:
            data = _read(file, folders[0])
            reader = _settings if file.suffix == ".json" else _prefix_rules
            for count, (kind, text) in enumerate(reader(data, file) if data else ()):
                if count == MAX_RULES:
                    raise _unread(file, f"it has over {MAX_RULES:,} of them.")
                yield Written(kind, text, file, folder)


def _read(file: Path, top: Path) -> bytes:
    try:
        mode = file.stat().st_mode
        # A sandbox leaves a folder or /dev/null in the place of a file that must not be made.
        if stat.S_ISDIR(mode) or stat.S_ISCHR(mode):
            return b""
        if not (real := file.resolve()).is_relative_to(top):
            raise _unread(file, "a link leads out of the repository. Put a copy in its place.")
        with open_file(str(real)) as opened:
            data = opened.read(MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except OSError as error:
        raise _unread(file, f"{error.strerror}." if error.strerror else "it is not a regular file.") from None
    if len(data) > MAX_BYTES:
        raise _unread(file, f"it is larger than {MAX_BYTES >> 20} MB.")
    return data


def _settings(data: bytes, file: Path) -> Iterator[tuple[str, str]]:
    try:
        # As pairs, since a key that is given twice would otherwise lose its first list.
        settings = json.loads(data, object_pairs_hook=tuple)
        if not isinstance(settings, tuple):
            raise ValueError("it must be one object")
    except (ValueError, RecursionError) as error:
        if re.search(rb"(?i)\b(deny|ask)\b", data.replace(b"\0", b"")):
            raise _unread(file, f"it is not valid JSON: {error}. {slip(data, error)}".rstrip()) from None
        return
    sections = [settings, *(value for key, value in settings if key.strip().lower() == "permissions")]
    for key, rules in (pair for section in sections if isinstance(section, tuple) for pair in section):
        if (kind := key.strip().lower()) not in ("deny", "ask") or not rules:
            continue
        for text in rules if isinstance(rules, list) else [rules]:
            if not isinstance(text, str):
                raise _unread(file, f'"{key}" must be a list of texts, such as ["Read(./.env)"].')
            yield kind, text


def _prefix_rules(data: bytes, file: Path) -> Iterator[tuple[str, str]]:
    """Codex's language is Starlark. Python's parser reads it, and nothing of it is run."""
    if not re.search(rb"forbidden|prompt", data):
        return
    try:
        statements = ast.parse(data).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise _unread(file, f"{error}.") from None
    for statement in statements:
        try:
            match statement:
                case ast.Expr(ast.Call(ast.Name("prefix_rule"), [], keywords)):
                    given = {each.arg: each.value for each in keywords}
                    kind = _DECISIONS[ast.literal_eval(given.get("decision", "'allow'"))]
                    words = ast.literal_eval(given["pattern"]) if kind else None
                case ast.Expr(ast.Constant() | ast.Call(ast.Name("host_executable" | "network_rule"))):
                    continue
                case _:
                    raise ValueError
            if kind and words:
                for command in itertools.product(*([x] if isinstance(x, str) else x for x in words)):
                    yield kind, f"Bash({shlex.join(command)}:*)"
        except (ValueError, TypeError, KeyError):
            example = 'prefix_rule(pattern=["git", "push"], decision="forbidden")'
            raise _unread(
                file, f"write line {statement.lineno} with plain values, as in {example}."
            ) from None


def _unread(file: Path, why: str) -> ConfigError:
    return ConfigError(f"Cannot read the deny and ask rules in {file}: {why}")
