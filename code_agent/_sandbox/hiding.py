"""Turns what is closed into what a sandbox can mount."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from code_agent._sandbox.confinement import HiddenFolder
from code_agent.permissions.home import Secrets

_MAX_SHOWN = 300
"""Each entry that a screen shows is a mount, and bubblewrap's time grows with their square."""


def screens_and_masks(secrets: Secrets, whole: Sequence[Path]) -> tuple[list[HiddenFolder], list[Path]]:
    """A screen also hides what appears later, but nothing can be written through one, and git takes what it
    hides for deleted. So in the folders that must stay `whole`, each closed entry gets a mask."""
    screens: list[HiddenFolder] = []
    masks: list[Path] = []
    closes = secrets.closes
    opened = [path for path, mark in secrets.marks.items() if mark != "closed" and secrets.covers(path)]

    def hide(path: str) -> None:
        inside = path.rstrip("/") + "/"
        shown = [each for each in opened if each.startswith(inside)]
        if closes(path) and not any(
            each.startswith(inside) for each in (*shown, *secrets.cleaned, *secrets.links)
        ):
            masks.append(Path(path))
            return
        entries: dict[str, bool] = {}
        with suppress(OSError), os.scandir(path) as found:
            entries = {entry.path: entry.is_symlink() for entry in found}
        visible = [each for each in entries if not closes(each)]
        if path == "/" or len(visible) > _MAX_SHOWN or any(map(Path(path).is_relative_to, whole)):
            for each, is_link in entries.items():
                if closes(each) and not is_link:
                    hide(each)
            return
        links = {at: text for at, text in secrets.links.items() if at.startswith(inside) and closes(at)}
        for each in visible:
            with suppress(OSError):
                links |= {each: os.readlink(each)} if entries[each] else {}
        # What lies in an open folder is that folder's business.
        shown = [each for each in {*shown, *visible} - links.keys() if os.path.exists(each)]
        tops = tuple(f"{each}/" for each in shown)
        screens.append(
            HiddenFolder(
                Path(path),
                [Path(each) for each in sorted(shown) if not each.startswith(tops)],
                {Path(at): text for at, text in links.items() if not at.startswith(tops)},
            )
        )

    for path, mark in sorted(secrets.marks.items()):
        is_root = mark == "home" or (mark == "closed" and not secrets.covers(path))
        if is_root and os.path.lexists(path):
            hide(path)
    return screens, masks
