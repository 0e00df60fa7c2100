"""Keeps a task's commands from leaving what the user's own tools would run later, outside the sandbox."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from code_agent.permissions.finder import Finder
from code_agent.permissions.placeholders import Placeholders

RUNS_LATER = (".claude", ".codex", ".mcp.json")
"""Names whose content a vendor's own tool would run later, outside the sandbox."""

_PROTECTED = (".git", *RUNS_LATER)
_INSTALLED = ("/node_modules/", "/site-packages/")
"""Published packages often hold a stray `.claude` or `.git`, which must not stop a reinstall."""


def runs_later(
    path: str, names: Collection[str], folders: Sequence[Path], real: Callable[[str], str]
) -> str | None:
    """The protected name that a file tool's write to the resolved `path` falls under, if any.

    `names` are the path's parts below its folder, case-folded, both as written and resolved.
    """
    for name in RUNS_LATER:
        places = (real(str(each / name)) for each in folders)
        if name in names or any(f"{path}/".startswith(f"{place}/") for place in places):
            return name
    return None


class Planting:
    """One task's. Its methods block."""

    def __init__(self, private: Path) -> None:
        """No command can see the folder `private`."""
        self._nested: list[Path] | None = None
        self._placeholders = Placeholders()

    def before(self, call_id: str, writable: Sequence[Path], denied: Sequence[Path]) -> list[Path]:
        """What must be read-only for a command. `denied` are the literal paths that it may not write."""
        self._placeholders.begin(call_id)
        if self._nested is None:  # once: only what was there before the task holds anything to lose
            names = tuple(f"/{name}{end}" for name in _PROTECTED for end in ("", "/"))
            finder = Finder(lambda path: path.endswith(names), lambda folder: not folder.endswith(_INSTALLED))
            self._nested = [path for path in finder.find(writable) if path.name in _PROTECTED]
        for path in (*(folder / name for folder in writable for name in RUNS_LATER), *denied):
            self._placeholders.hold(path)
        nested = self._nested if writable else []
        return [*nested, *(folder / name for folder in writable for name in _PROTECTED)]

    def held(self) -> list[Path]:
        return self._placeholders.held()

    def after(self, call_id: str | None) -> str:
        """Note the end of one command, or of all. Returns what the model must be told."""
        self._placeholders.end(call_id)
        return ""

    def close(self) -> str:
        """Note the end of the task. Returns what the caller must be told."""
        self._placeholders.close()
        return ""
