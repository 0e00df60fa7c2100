"""For random edits, the patch replays exactly and undo gives the start back."""

import asyncio
import json
import os
import tempfile
from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from code_agent._workspace.tracker import Tracker

ODD = [
    "a b",
    "-x",
    "é",
    os.fsdecode(b"\xff\xfe"),
    'q"\\',
    "new\nline",
    "\t",
    "*",
    ":(top)",
    "a.b",
    " b/a ",
    "[a]",
]
names = st.sampled_from(["a", "b", "c"]) | st.sampled_from(ODD)
paths = st.lists(names, min_size=1, max_size=3).map("/".join)
LINES = [
    b"x\n",
    b"y\r\n",
    b"\xe9\xff\n",
    b"\n",
    b"\r",
    b"end",
    b" \t\n",
    b"diff --git a/a b/a\n",
    b"@@ -1 +1 @@\n",
]
LINES += [b"-- a\n", b"\\ No newline at end of file\n", b"$Id$\n", b"a long and steady line\n" * 9]
contents = st.lists(st.sampled_from(LINES), max_size=6).map(b"".join) | st.binary().map(lambda b: b"\0" + b)
# No loops: `git apply` cannot put a folder in the place of a symlink that leads to itself.
targets = st.sampled_from([".", "..", "nowhere", os.fsdecode(b"no\nwhere/\xff")])
existing = st.integers(0, 20)
creations = st.one_of(
    st.tuples(st.just("write"), paths, contents),
    st.tuples(st.just("write"), paths, contents),
    st.tuples(st.just("link"), paths, targets),
    st.tuples(st.just("chmod"), existing),
)
edits = st.one_of(
    creations,
    st.tuples(st.just("append"), existing, contents),
    st.tuples(st.just("write"), existing, contents),
    st.tuples(st.just("link"), existing, targets),
    st.tuples(st.just("bury"), existing, names),
    st.tuples(st.just("rename"), existing, paths),
    st.tuples(st.just("delete"), existing),
    st.tuples(st.just("nest"), existing),
)


def clear(folder, name):
    """Make room for a file, whatever is in the way."""
    for parent in reversed(Path(name).parents[:-1]):
        if (folder / parent).is_symlink() or (folder / parent).is_file():
            folder.remove(parent)
    if os.path.lexists(folder / name):
        folder.remove(name)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)


def edit(folder, action, name, argument=None):
    tree = folder.tree()
    if isinstance(name, int):
        if not tree:
            return
        name = sorted(tree)[name % len(tree)]
    path = folder / name
    if action in ("write", "link"):
        clear(folder, name)
        path.write_bytes(argument) if action == "write" else path.symlink_to(argument)
    elif action in ("rename", "bury"):
        target = argument if action == "rename" else f"{name}/{argument}"
        aside = path.rename(folder / "aside")
        clear(folder, target)
        aside.rename(folder / target)
    elif action == "delete":
        path.unlink()
    elif action == "nest" and path.parent != folder.path:
        folder.sub(path.parent).init()
    elif action == "chmod" and not path.is_symlink():
        path.chmod(path.stat().st_mode ^ 0o111)
    elif action == "append" and not path.is_symlink():
        path.write_bytes(path.read_bytes() + argument)


def tidy(folder, start):
    """A patch cannot hold a `.git`, so one that stands where a file was would rightly block the undo."""
    for git_dir in list(folder.path.rglob(".git")):
        if any(str(parent) in start for parent in git_dir.relative_to(folder.path).parents):
            folder.remove(git_dir)


@pytest.mark.parametrize("kind", ["plain", "repo", "subfolder"])
@settings(
    max_examples=int(os.environ.get("REPLAY_EXAMPLES", 25)),
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    committed=st.lists(creations, min_size=2, max_size=8),
    dirt=st.lists(edits, max_size=3),
    steps=st.lists(st.lists(edits, min_size=1, max_size=5), min_size=1, max_size=3),
)
def test_random_edits_replay_and_undo(folder, baseline, kind, committed, dirt, steps):
    async def run(top):
        work = top.sub("in [here]") if kind == "subfolder" else top
        for change in committed:
            edit(work, *change)
        if kind != "plain":
            top.commit({".gitattributes": "* text=auto ident\n"}).age()
        for change in dirt:
            edit(work, *change)
        start = before = work.tree()
        tracker = Tracker(work.path)
        try:
            await tracker.start()
            for step in steps:
                for change in step:
                    edit(work, *change)
                files, after = await tracker.step(), work.tree()
                changed = {name for name in before | after if before.get(name) != after.get(name)}
                assert {name for file in files for name in (file.path, file.old_path) if name} == {
                    os.fsencode(name).decode(errors="backslashreplace") for name in changed
                }
                json.dumps([asdict(file) for file in files], ensure_ascii=False).encode()
                before = after
            changes = await tracker.finish()
        finally:
            await tracker.aclose()
        tidy(work, start)
        await work.check(changes.patch, start)

    with tempfile.TemporaryDirectory(dir=folder.path) as scratch:
        asyncio.run(run(folder.sub(scratch)))
