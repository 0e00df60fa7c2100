"""The programs in the openai-codex-cli-bin wheel. Each is None when the `codex` extra is missing."""

from importlib.util import find_spec
from pathlib import Path


def _find(relative: str) -> Path | None:
    spec = find_spec("codex_cli_bin")
    path = Path(spec.origin).parent / relative if spec and spec.origin else None
    return path if path and path.is_file() else None


def codex() -> Path | None:
    return _find("bin/codex")


def bwrap() -> Path | None:
    return _find("codex-resources/bwrap")


def rg() -> Path | None:
    return _find("codex-path/rg")
