"""How large a workspace and a patch may be, and the refusals past that."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from code_agent._workspace.disk import display
from code_agent.errors import TaskError

MAX_LISTING_SECONDS = 120
MAX_FILES = 2_000_000
"""In a workspace, less the ignored ones."""
MAX_UNSAVED_FILES, MAX_UNSAVED_BYTES = 200_000, 4 * 2**30
"""Of the files that git has no copy of, so that a baseline must make one."""
MAX_ISOLATED_BYTES = 16 * 2**30
MAX_FILE_BYTES = 128 * 2**20
"""A larger file is never read; its size and time tell whether it changed."""
MAX_PATCH_BYTES = 256 * 2**20
"""Of the changed files together, each at the larger of its two sizes."""
MAX_IGNORED_FILE_BYTES, MAX_IGNORED_FILES, MAX_IGNORED_BYTES = 10 * 2**20, 5000, 100 * 2**20
"""Of the ignored files that get a copy, so that undo can bring them back."""
MAX_IGNORED_SEEN = 500_000
"""Past so many ignored files, no further ignored folder is entered."""

UNSAVED = "outside git, untracked, edited or in nested repositories"


def too_large(root: Path, excess: str, weights: Iterable[tuple[bytes, int]] = ()) -> TaskError:
    """It names the entries of `root` that weigh most."""
    tops = Counter[bytes]()
    for path, weight in weights:
        tops[path.partition(b"/")[0]] += weight
    most = ", ".join(display(top) for top, _ in tops.most_common(3))
    return TaskError(
        "limit",
        f"The workspace {root} is too large: {excess}{most and ', most of all in ' + most}. Make repo_path "
        "the project's own folder, or list what the task need not change in a .gitignore.",
    )


def beyond(budget: int, sizes: Mapping[bytes, int]) -> set[bytes]:
    """The largest files, without which the rest fit."""
    excess, found = sum(sizes.values()) - budget, set()
    for path in sorted(sizes, key=lambda path: (-sizes[path], path)) if excess > 0 else ():
        found.add(path)
        if (excess := excess - sizes[path]) <= 0:
            break
    return found
