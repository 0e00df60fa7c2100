"""The repo's own instructions, read the same way for every adapter."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from code_agent._system.footprints import all_footprints

MAX_BYTES = 200_000
"""Of each file. The model is told where to read the rest."""


def instruction_files() -> tuple[str, ...]:
    return ("AGENTS.md", *all_footprints().instruction_files)


def folders_down_to(workspace: Path) -> list[Path]:
    """From the repository's root down to the workspace; outside a repository, the workspace alone."""
    upward = [workspace, *workspace.parents]
    top = next((at for at, folder in enumerate(upward) if os.path.lexists(folder / ".git")), 0)
    return upward[top::-1]


def repo_instructions(workspace: Path, unreadable: Callable[[Path], bool]) -> str:
    """The instruction files of each folder from the repository's root down to the workspace."""
    folders = folders_down_to(workspace)
    found: dict[Path, bytes] = {}
    for path in (folder / name for folder in folders for name in instruction_files()):
        if not os.path.isfile(path):  # first, since `unreadable` may have to look through the home folder
            continue
        real = Path(os.path.realpath(path))
        # A link could otherwise send any file of this machine to the model.
        if (
            not real.is_relative_to(folders[0])
            or ".git" in real.parts
            or unreadable(real)
            or unreadable(path)
        ):
            continue
        if os.access(real, os.R_OK):
            with real.open("rb") as file:
                found[path] = file.read(MAX_BYTES + 1)
    return worded(found)


def worded(found: Mapping[Path, bytes]) -> str:
    """The starts of such files, as the model gets them."""
    texts: dict[str, Path] = {}
    for path, data in found.items():
        text = data[:MAX_BYTES].decode("utf-8-sig", errors="replace").replace("\0", "").strip()
        rest = f"\n[Cut here. Read {path} for the rest.]" if len(data) > MAX_BYTES else ""
        if text and not re.fullmatch(r"@AGENTS\.md", text):
            texts.setdefault(text + rest, path)
    return "\n\n".join(
        f"The repository's instructions, from {path}:\n\n{text}" for text, path in texts.items()
    )
