"""A damaged patch gives a clear error and changes nothing, or else gives the right files."""

import os
import random
import shutil

import pytest

from code_agent._workspace.patch import describe, sections
from code_agent._workspace.undo import apply, undo
from code_agent.errors import ConfigError, ConflictError, TaskError

LONG = "".join(f"line {number}\n" for number in range(30))
SCRAPS = [
    b"\0",
    b"\n",
    b"\r",
    b'"',
    b"\\",
    b" ",
    b"\xff",
    b"9" * 30,
    b"diff --git ",
    b"@@ -1 +1 @@\n",
    b"../",
]


@pytest.fixture
async def change(folder):
    """A patch with every kind of section, and a copy of the folder from before it."""
    files = {"edited": LONG, "gone": "1\n2\n", "image": b"\0one", "moved": LONG.upper(), "tool": "t\n"}
    folder.write({**files, "near": LONG.title(), "swap": "s\n", "void": "", 'q"é': "q\n"})
    shutil.copytree(folder.path, before := folder.path.with_name("before"))

    def edit():
        folder.write(
            {"edited": f"first\n{LONG}last", "added/a b": "3\n4\n", "image": b"\0two", "blob": b"\0"}
        )
        folder.write({"near2": LONG.title() + "more\n", 'q"é': "r\n", "zero": "z\n"})
        for name in ("gone", "near", "swap", "void"):
            folder.remove(name)
        (folder / "moved").rename(folder / "moved2")
        (folder / "tool").chmod(0o755)
        (folder / "swap").symlink_to("tool")

    return (await folder.track(edit)).patch, type(folder)(before)


def damaged(patch, chance):
    at, lines = chance.randrange(1, len(patch)), patch.splitlines(keepends=True)
    line = chance.randrange(len(lines) - 1)
    return chance.choice(
        [
            patch[:at],
            b"".join(lines[: line + 1]),
            patch[:at] + patch[at + 1 :],
            patch[:at] + bytes([chance.randrange(256)]) + patch[at + 1 :],
            patch[:at] + chance.choice(SCRAPS) + patch[at:],
            b"".join(lines[:line] + lines[line + 1 :]),
            b"".join(lines[: line + 1] + lines[line:]),
            b"".join([*lines[:line], lines[line + 1], lines[line], *lines[line + 2 :]]),
            patch[:at] + patch[at:].replace(b"\n", b"\r\n"),
        ]
    )


def is_another_patch(patch, bad):
    """Nothing can tell these from sound ones: cut between two files, or moving a file to another name."""
    moves = [b"rename from moved\n", b"rename to moved2\n"]
    cut = patch.startswith(bad) and patch[len(bad) :].startswith(b"diff --git ")
    return cut or (len(bad) > len(patch) - 5 and not all(line in bad for line in moves))


@pytest.mark.parametrize("verb", [undo, apply])
async def test_a_damaged_patch_does_all_or_nothing(folder, change, verb):
    patch, before = change
    place, other = (folder, before) if verb is undo else (before, folder)
    start, goal, names = place.tree(), other.tree(), sorted(os.listdir(place.path))
    chance, refused = random.Random(int(os.environ.get("SEED", 0))), 0
    for bad in (damaged(patch, chance) for _ in range(int(os.environ.get("ROUNDS", 200)))):
        if is_another_patch(patch, bad):
            continue
        try:
            await verb(place.path, bad)
        except (ConfigError, ConflictError, TaskError) as error:
            assert f"Cannot {verb.__name__} this patch" in str(error) or "Nothing was" in str(error), bad
            assert (place.tree(), sorted(os.listdir(place.path))) == (start, names), bad
            refused += 1
        else:
            assert place.tree() == goal, bad
            await (apply if verb is undo else undo)(place.path, patch)
    assert refused > 100


async def test_the_parser_raises_only_value_errors(change):
    chance, read = random.Random(0), 0
    for bad in (damaged(damaged(change[0], chance) + b"x\nx\n", chance) for _ in range(1000)):
        try:
            parts = list(sections(bad))
        except ValueError as error:
            assert type(error) is ValueError, bad
        else:
            assert b"".join(part.whole for part in parts) == bad
            assert "".join(file.diff + file.path for file in describe(bad, lambda _: False)).encode()
            read += 1
    assert 500 < read < 1000
