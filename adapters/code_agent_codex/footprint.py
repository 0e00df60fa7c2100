"""Codex's keys and files. Every task loads this, on any adapter, so it must stay light."""

import ast
import itertools
import re
import shlex
from collections.abc import Iterator

from code_agent.adapter import Footprint

_DECISIONS = {"forbidden": "deny", "prompt": "ask", "allow": None}


def _read_rules(data: bytes) -> Iterator[tuple[str, str]]:
    """Codex's language is Starlark. Python's parser reads it, and nothing of it is run."""
    if not re.search(rb"forbidden|prompt", data):
        return
    try:
        statements = ast.parse(data).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"{error}.") from None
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
            raise ValueError(f"write line {statement.lineno} with plain values, as in {example}.") from None


FOOTPRINT = Footprint(
    key_variables=[r"(OPENAI|CODEX)_\w*(KEY|TOKEN|HEADERS)"],
    home_paths=[".codex", ".codex/auth.json"],
    home_variables=["CODEX_HOME"],
    repo_folders=[".codex"],
    rule_files=[(".codex/rules/*.rules", _read_rules)],
    switches={"openai": ["OPENAI_API_TYPE"]},
)
