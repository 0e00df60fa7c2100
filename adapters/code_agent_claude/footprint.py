"""Claude Code's keys and files. Every task loads this, on any adapter, so it must stay light."""

import json
import re
from collections.abc import Iterator

from code_agent.adapter import Footprint, json_hint


def _read_settings(data: bytes) -> Iterator[tuple[str, str]]:
    try:
        # As pairs, since a key that is given twice would otherwise lose its first list.
        settings = json.loads(data, object_pairs_hook=tuple)
        if not isinstance(settings, tuple):
            raise ValueError("it must be one object")
    except (ValueError, RecursionError) as error:
        if re.search(rb"(?i)\b(deny|ask)\b", data.replace(b"\0", b"")):
            raise ValueError(f"it is not valid JSON: {error}. {json_hint(data, error)}".rstrip()) from None
        return
    sections = [settings, *(value for key, value in settings if key.strip().lower() == "permissions")]
    for key, rules in (pair for section in sections if isinstance(section, tuple) for pair in section):
        if (kind := key.strip().lower()) not in ("deny", "ask") or not rules:
            continue
        for text in rules if isinstance(rules, list) else [rules]:
            if not isinstance(text, str):
                raise ValueError(f'"{key}" must be a list of texts, such as ["Read(./.env)"].')
            yield kind, text


FOOTPRINT = Footprint(
    key_variables=[r"(ANTHROPIC|CLAUDE_CODE)_\w*(KEY|TOKEN|HEADERS)"],
    home_paths=[".claude", ".claude.json", ".claude/.credentials.json"],
    home_variables=["CLAUDE_CONFIG_DIR"],
    repo_folders=[".claude"],
    instruction_files=["CLAUDE.md"],
    rule_files=[(".claude/settings.json", _read_settings), (".claude/settings.local.json", _read_settings)],
    workspace_variables=["CLAUDE_PROJECT_DIR"],
    switches={
        "anthropic": [
            *("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY"),
            *("CLAUDE_CODE_USE_MANTLE", "CLAUDE_CODE_USE_GATEWAY", "CLAUDE_CODE_USE_ANTHROPIC_AWS"),
            *("CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD", "ANTHROPIC_UNIX_SOCKET"),
        ]
    },
)
