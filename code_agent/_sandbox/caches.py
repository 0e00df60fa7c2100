"""Gives a task's commands caches of their own, since the user's are read-only in the sandbox."""

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

_FOLDERS = {
    "XDG_CACHE_HOME": ".cache",
    "npm_config_cache": ".npm",
    "YARN_CACHE_FOLDER": ".yarn",
    "RUFF_CACHE_DIR": ".ruff",
    "MYPY_CACHE_DIR": ".mypy",
    "TOX_ENV_DIR": ".pytest",  # the one variable that moves pytest's cache without adding to its options
}
_DOWNLOADS = {"CARGO_HOME": ".cargo-home", "GOMODCACHE": ".go-modules"}
"""With no network, these tools must keep reading from the home folder."""
_SWITCHES = {
    "PYTHONDONTWRITEBYTECODE": "1",
    "npm_config_update_notifier": "false",  # with a new cache, npm would look for an update in every task
}
_INSTALLED = (
    "pypoetry/virtualenvs/*",
    "node/corepack/v1/*/*",
    "node/corepack/lastKnownGood.json",
    "ms-playwright/[!._]*",
    "Cypress/*",
    "huggingface/hub/*--*",
)
"""What tools install in the cache folder, and cannot make again without the network."""


def variables(scratch: Path, *, network: bool) -> dict[str, str]:
    folders = _FOLDERS | (_DOWNLOADS if network else {})
    return {name: str(scratch / folder) for name, folder in folders.items()} | _SWITCHES


def furnish(scratch: Path, env: Mapping[str, str], closed: Callable[[Path], bool]) -> None:
    """Link the user's installations and settings into the new folders, but for those that are closed."""
    home = Path(env.get("HOME", "/"))
    for name, usual, patterns in (
        ("XDG_CACHE_HOME", ".cache", _INSTALLED),
        ("CARGO_HOME", ".cargo", ["config.toml", "config", "credentials.toml", "credentials"]),
    ):
        source = Path(env.get(name) or home / usual)
        with suppress(OSError):
            found = [path for pattern in patterns for path in source.glob(pattern)]
            if found := [path for path in found if not closed(_real(path))]:
                # It is built where no command can write, since one could put a link in the way.
                draft = Path(tempfile.mkdtemp(dir=scratch.parent))
                for path in found:
                    (link := draft / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(path)
                draft.rename(scratch / (_FOLDERS | _DOWNLOADS)[name])


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises at a loop of links
