"""Makes the patch between two sets of versions, and keeps secrets out of what people are shown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from code_agent._workspace import sizes
from code_agent._workspace.changes import Changes
from code_agent._workspace.disk import parents
from code_agent._workspace.git import Git
from code_agent._workspace.objects import Objects, Versions, same_content
from code_agent._workspace.patch import describe, placeholder, quote_names, sections

# A line diff is not linear in time, and nobody reads one this long, so larger files count as binary.
_TEXT_BYTES = 8 << 20
# Hunks take several times the memory of their text, so past this the largest files count as binary too.
_ALL_TEXT_BYTES = 64 << 20
# Finding inexact renames compares every deleted file with every added one, hence the limit.
_DIFF = ("diff-tree", "-r", "-p", "-l200", "--full-index", "--no-ext-diff", "--no-textconv")


@dataclass(frozen=True, slots=True)
class SecretFilter:
    """What no patch or diff may show."""

    denied: Callable[[bytes], bool]
    """Whether the task may not read a path."""
    keys: Sequence[bytes] = ()


def compare(
    git: Git, objects: Objects, old: Versions, new: Versions, secrets: SecretFilter, *options: str
) -> Changes:
    changed = [path for path, entry in new.items() if not same_content(entry, old[path])]
    # `git apply` can fail on a rename whose file or symlink trades places with a folder.
    swaps = not set(changed).isdisjoint(parent for path in changed for parent in parents(path))
    command = (*_DIFF, *options, "--no-renames" if swaps else "--find-renames")
    known = {path: size for path in changed if (size := objects.size_of(old[path], new[path])) is not None}
    held = known.keys() - sizes.beyond(sizes.MAX_PATCH_BYTES, known)
    small = {path: known[path] for path in held if known[path] <= _TEXT_BYTES}
    text = small.keys() - sizes.beyond(_ALL_TEXT_BYTES, small)
    patches = []
    for paths, binary in ((text, "auto"), (held - text, "true")):
        if paths:
            trees = [objects.add_tree({path: side[path] for path in paths}) for side in (old, new)]
            # From a subfolder, git would show only the part of the trees that has its name.
            settings = ("-C", str(git.top), "-c", f"diff.default.binary={binary}")
            patches.append(git.run(*settings, *command, *trees, index="none"))
    for path in sorted(set(changed) - held):
        patches.append(
            placeholder(path, *(entry.mode if entry else None for entry in (old[path], new[path])))
        )
    if not patches:
        return Changes()
    patch = quote_names(b"".join(patches))
    denied = frozenset(filter(secrets.denied, changed))
    shown = patch
    for key in secrets.keys:
        shown = shown.replace(key, b"[key]")
    files = sorted(describe(shown, denied.__contains__), key=lambda file: file.path)
    if not (denied or shown != patch or (secrets.keys and b"\nGIT binary patch\n" in patch)):
        return Changes(patch, files)
    secret = set[bytes]()
    for part in sections(patch):
        names = {path for path in (part.old_path, part.new_path) if path}
        texts = [bytes(part.whole)]
        if bytes(part.body[:16]) == b"GIT binary patch":  # which is compressed
            texts += (objects.read(entry.oid) for path in names for entry in (old[path], new[path]) if entry)
        if names & denied or any(key in text for key in secrets.keys for text in texts):
            secret |= names
    return Changes(patch, files, secret=frozenset(secret))
