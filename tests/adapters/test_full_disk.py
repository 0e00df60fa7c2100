"""A change that does not fit on the disk leaves the old files whole."""

import subprocess
import sys

PROGRAM = r"""
import asyncio, os, subprocess, sys
from pathlib import Path
from code_agent import create_agent
from code_agent.testing import ScriptedModel, call, patch, read, say
from code_agent_codex import bundled, patcher, patches

disk, private = map(Path, sys.argv[1:])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128k", "tmpfs", disk], check=True)
files = {"a": "first\n" + "old\n" * 4000, "b": "small\n", "c": "kept\n"}
files["n.ipynb"] = '{"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}'
for name, text in files.items():
    (disk / name).write_text(text)
(disk / "c").chmod(0o755)
(disk / "link").symlink_to("a")
large = "new" * 50_000
change = (
    "*** Delete File: c\n*** Delete File: link\n*** Add File: d/e\n+new\n"
    f"*** Update File: b\n@@\n-small\n+other\n*** Update File: a\n@@\n-first\n+{large}"
)


def check():
    found = {path.name: path.read_text() for path in disk.iterdir() if path.name not in ("filler", "link")}
    assert found == files, {name: len(text) for name, text in found.items()}
    assert os.access(disk / "c", os.X_OK) and os.readlink(disk / "link") == "a"


def fails(adapter, said, *steps, **options):
    with ScriptedModel() as model:
        os.environ.update(model.env)
        model.script(*steps, say("Done."))
        agent = create_agent(adapter, repo_path=disk, tools={"deny": ["Bash"]}, **options)
        calls = [each for each in agent.prompt_sync("Go").tool_calls if each.name != "Read"]
        agent.close()
    assert calls and all(each.is_error and said in each.output for each in calls), [it.output for it in calls]
    check()


fails("codex", "No file was changed", patch(change))
sections = patches.parse(f"*** Begin Patch\n{change}\n*** End Patch")
assert not asyncio.run(patcher.apply(sections, bundled.codex(), disk, private))[0]
check()

space = os.statvfs(disk)
(disk / "filler").write_bytes(bytes(space.f_bavail * space.f_frsize))
fails("codex", "no room", patch(change), model="gpt-5.5")
fails(
    "native",
    "No space left",
    [read("a"), read("n.ipynb")],
    [
        call("Write", file_path="a", content=large),
        call("Edit", file_path="a", old_string="first", new_string=large),
        call("NotebookEdit", notebook_path="n.ipynb", new_source="x", edit_mode="insert", cell_type="code"),
        call("Copy", file_path="a", destination="b", overwrite=True),
    ],
)
"""


def test_the_old_files_stay_whole(scripted_model, tmp_path):
    for name in ("disk", "private"):
        (tmp_path / name).mkdir()
    # A namespace of its own, where it may mount a small disk.
    argv = ["unshare", "--mount", "--map-root-user", sys.executable, "-c", PROGRAM]
    done = subprocess.run([*argv, tmp_path / "disk", tmp_path / "private"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
