"""Which files an editor or an agent's own program acts on unasked, and which of their texts are harmless."""

import json
import os
import re
from collections.abc import Collection

SERVER_LIST = ".mcp.json"
EDITOR_FILES = {
    ".vscode": ("settings.json", "tasks.json", "mcp.json"),
    ".cursor": ("mcp.json", "hooks.json"),
    ".gemini": ("settings.json",),
    ".zed": ("settings.json",),
    ".idea": ("workspace.xml", "startup.xml", "watchertasks.xml"),
}
EDITOR_WORKSPACE = ".code-workspace"
DISABLED = ".disabled"
"""The end of the name of what was set aside."""

_SETTINGS = (".json", ".toml", ".rules", ".yaml", ".yml")
_GRANTS = re.compile(r"hooks|allowed.?tools|mcpServers|permissionMode|\\[xuU\r\n]", re.I)
_STARTS = re.compile(r"ProjectStartup|TaskOptions|PATH_TO_GIT|&#[^1]|&#1\d\d|<!ENTITY")
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*")|//[^\r\n\u2028\u2029]*|/\*.*?\*/', re.S)
_STRING_OR_LAST_COMMA = re.compile(r'("(?:[^"\\]|\\.)*")|,(?=\s*[\]}])', re.S)
_ONLY_LOOKS = re.compile(
    r"(editor|files|search|explorer|workbench|window|cSpell|css|scss|less|html|emmet)\..*"
    r"|(java|type)script\.(preferences|format|suggest)\..*|eslint\.(validate|probe|rules\.customizations)"
    r"|python\.analysis\.typeCheckingMode"
)
_NO_MERE_SWITCH = re.compile(r"(chat|security|task|terminal|github|claude)", re.I)


def is_installed(path: str) -> bool:
    """Published packages often hold a stray `.claude` or `.git`, which must not stop a reinstall."""
    return "/node_modules/" in path or "/site-packages/" in path


def is_harmless(path: str, content: bytes, agent_folders: Collection[str]) -> bool:
    """For a file in an agent's folder or an editor's. What cannot be understood is not harmless."""
    folder, name = os.path.split(path.lower())
    folder, text = os.path.basename(folder), content.decode("utf-8-sig", "replace")
    try:
        if name == SERVER_LIST:
            return False
        if name.endswith(EDITOR_WORKSPACE):
            parts = _parse(text)
            known = parts.keys() <= {"folders", "settings", "extensions", "launch", "tasks"}
            return known and _only_looks(parts.get("settings", {})) and _waits(parts.get("tasks"))
        if name in EDITOR_FILES.get(folder, ()):
            if folder == ".idea":
                return "\0" not in text and not _STARTS.search(text)
            if (folder, name) == (".vscode", "settings.json"):
                return _only_looks(_parse(text))
            return name == "tasks.json" and _waits(_parse(text))
        if name.endswith(".md"):
            head = text.lstrip()
            return not (head.startswith("---") and _GRANTS.search(re.split(r"\n---\r?\n", head)[0]))
        if name.endswith(".json") and is_installed(path):
            return _parse(text).keys() <= {"permissions"}
    except (ValueError, RecursionError):
        return False
    # A script further down runs only if one of the settings names it.
    return name.endswith((DISABLED, ".gitignore")) or not (
        folder in agent_folders or name.endswith(_SETTINGS)
    )


def _parse(text: str) -> dict[str, object]:
    """JSON with comments and last commas."""
    for pattern in (_STRING_OR_COMMENT, _STRING_OR_LAST_COMMA):
        text = pattern.sub(lambda match: match[1] or " ", text)
    value = json.loads(text.strip() or "{}", object_pairs_hook=_once_each)
    if not isinstance(value, dict):
        raise ValueError("not an object")
    return value


def _once_each(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return value


def _waits(tasks: object) -> bool:
    return "folderopen" not in json.dumps(tasks).lower()


def _only_looks(settings: object) -> bool:
    """Any extension can have a setting that names a program, so only known ones may hold text."""
    return isinstance(settings, dict) and all(
        _only_looks(value)
        if key.startswith("[")
        else _ONLY_LOOKS.fullmatch(key) or (isinstance(value, int | float) and not _NO_MERE_SWITCH.match(key))
        for key, value in settings.items()
    )
