"""Any mix of a task's calls and a person's edits, then a kill, an undo and a redo. The seeds are fixed."""

import asyncio
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from code_agent import create_agent
from code_agent.testing import call, say, shell, stall
from code_agent.testing.conformance.rigging import until

SEEDS = int(os.environ.get("CODE_AGENT_UNDO_SEEDS", "8"))
NAMES = ["a", "b", "src/c", "src/deep/d", ".env", "x.log", "src/y.log", "data/e", "data/in/f", "é g"]
FOLDERS = ["src", "data", "src/deep", "storage"]
# The person's edits are made in a hook, which runs between two calls.
HOST = """
import subprocess, sys
from code_agent import create_agent

mode, *edits = sys.argv[1:]
edits = iter(edits)

def person(call):
    subprocess.run(["sh", "-c", next(edits)], check=True)

hooks = {"PreToolUse": [{"hooks": [person]}]}
create_agent("native", permission_mode=mode, vendor={"native": {"hooks": hooks}}).prompt_sync("Go")
"""


def step(dice, number):
    one, other = dice.sample(NAMES, 2)
    a, b = shlex.quote(one), shlex.quote(other)
    source, target = dice.sample(FOLDERS, 2)
    return dice.choice(
        [
            call(
                "Write", file_path=f"{one}.{number}" + dice.choice(["", ".log"]), content=f"task {number}\n"
            ),
            call("Delete", file_path=one),
            call("Move", file_path=one, destination=other, overwrite=True),
            call("Copy", file_path=one, destination=other, overwrite=True),
            shell(f"echo task {number} >> {a}; echo task {number} > {b}"),
            shell(f"echo task {number} >> shared; echo task {number} >> shared.log"),
            shell(f"mv {a} {b}"),
            shell(f"rm {a}; chmod 600 {b}"),
            shell(f"rm -f {a}; ln -s nowhere {a}; chmod +x {b}"),
            shell(f"mv -T {source} {target}"),
            shell(f"rm -rf {source}; mkdir -p {target}/empty"),
            shell(f"rm {a} && mkdir {a} && echo task {number} > {a}/inside"),
        ]
    )


def edit(dice, number):
    """It does the same to the starting tree as to the task's."""
    own = dice.choice(["mine", "mine.log", "notes/mine"])
    return dice.choice(
        [
            ":",
            f"echo person {number} >> {own}",
            f"rm -f {own}",
            f"echo person {number} >> shared; echo person {number} >> shared.log",
            f"sed -i '1s/^/person {number} /' shared",
        ]
    )


def state(folder):
    """With folders and permissions."""
    paths = (path for path in folder.path.rglob("*") if ".git" not in path.parts)
    return folder.tree(), {str(path.relative_to(folder.path)): path.lstat().st_mode for path in paths}


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_undo_leaves_the_start_and_the_outside_edits(scripted_model, folder, tmp_path, seed):
    dice, killed, large = random.Random(seed), seed % 2, seed % 4 > 1
    folder.write({".gitignore": ".env\n*.log\n/data/\n", **{f"many/{n}": "" for n in range(310 * large)}})
    folder.write({name: f"{name}\nat the start\n" for name in [*NAMES, "shared", "shared.log", "notes/mine"]})
    (folder / ".env").chmod(0o600)
    (folder / "data").chmod(0o700)
    if seed % 3:
        folder.commit().age()
    expected = type(folder)(shutil.copytree(folder.path, tmp_path / "expected"))
    steps, edits = zip(*((step(dice, n), edit(dice, n)) for n in range(10)), strict=True)
    scripted_model.script(*steps, stall() if killed else say("Done."))
    argv = [sys.executable, "-c", HOST, dice.choice(["auto", "permissive"]), *edits]
    host = await asyncio.create_subprocess_exec(*argv, cwd=folder.path)
    if killed:
        await until(lambda: len(scripted_model.ledger) > len(steps))
        host.send_signal(dice.choice([signal.SIGKILL, signal.SIGHUP]))
    assert bool(await host.wait()) == bool(killed)
    for line in edits:
        subprocess.run(["sh", "-c", line], cwd=expected.path, check=True)
    end = state(folder)
    async with create_agent("native") as agent:
        for _ in range(2):
            assert await agent.sessions.undo(repo_path=folder.path)
            assert state(folder) == state(expected)
            assert await agent.sessions.redo(repo_path=folder.path)
            assert state(folder) == end
