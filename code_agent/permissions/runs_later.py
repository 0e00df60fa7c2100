"""Which of a file tool's writes the user's git, editor or agent would later run."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from code_agent._system.footprints import all_footprints
from code_agent._system.programs import find_program
from code_agent.permissions import autorun, gitfiles

_GIT_FOLDER = "a git repository's own folder"
_GIT_PARTS = {"head", "hooks", "objects", "refs", *(name.partition("/")[0] for name in gitfiles.STEERING)}


def agent_entries() -> tuple[str, ...]:
    """The names of the folders and files in a repo from which an agent's own program would run code."""
    return (*all_footprints().repo_folders, autorun.SERVER_LIST)


def guarded_names(folder: Path) -> list[str]:
    """The names that `runs_later` can give for this workspace."""
    places = [
        os.path.basename(os.path.realpath(place)) for place in _places([folder], os.path.join(folder, "any"))
    ]
    return [*agent_entries(), *autorun.EDITOR_FILES, autorun.EDITOR_WORKSPACE, _GIT_FOLDER, *places]


def runs_later(path: str, names: Collection[str], folders: Sequence[Path], *, on_disk: bool) -> str | None:
    """The protected name that a file tool's write to the resolved `path` falls under, if any.

    `names` are the path's parts below its folder, case-folded, both as written and resolved.
    """
    last = os.path.basename(path).casefold()
    for name in agent_entries():
        if name in names:
            return name
    for name, files in autorun.EDITOR_FILES.items():
        if name in names and (last == name or any(each in names for each in files)):
            return name
    if last.endswith(autorun.EDITOR_WORKSPACE):
        return autorun.EDITOR_WORKSPACE
    if not on_disk:
        return None
    for real in map(os.path.realpath, _places(folders, path)):
        # A folder that is moved or copied here could bring the place along.
        if f"{path}/".startswith(f"{real}/") or real.startswith(f"{path}/"):
            return os.path.basename(real)
    return _GIT_FOLDER if _shapes_a_repository(Path(path)) else None


def _places(folders: Sequence[Path], path: str) -> Iterator[str]:
    """What runs later by another name: through a link, or because git's settings name it."""
    for folder in folders:
        for name in agent_entries():
            place = f"{folder}/{name}"
            yield from filter(os.path.islink, [place, *gitfiles.entries(place)])
        for name, files in autorun.EDITOR_FILES.items():
            if os.path.lexists(place := f"{folder}/{name}"):
                yield from (each for file in files if os.path.realpath(each := f"{place}/{file}") != each)
    roots = tuple(os.path.join(folder, "") for folder in folders)
    for tree in dict.fromkeys([*map(str, folders), *gitfiles.enclosing_trees(path)]):
        pointed = gitfiles.pointed_at(find_program("git") or "git", tree)
        yield from (place for place in pointed if os.path.realpath(place).startswith(roots))


def _shapes_a_repository(path: Path) -> bool:
    """Git takes any folder with the right entries for a repository, whatever its name."""
    if path.name.casefold() == "head" and any(
        os.path.lexists(path.parent / name) for name in ("refs", "commondir")
    ):
        return True
    steps = (step for step in (path, *path.parents) if step.name.casefold() in _GIT_PARTS - {"head"})
    return any(os.path.lexists(head := step.parent / "HEAD") and not os.path.isdir(head) for step in steps)
