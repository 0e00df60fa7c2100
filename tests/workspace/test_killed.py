"""An apply or an undo whose program is killed leaves the folder as it was, or as it was meant to be."""

import os
import shutil
import subprocess
import sys
import time

import pytest

# It forks for each step, so that the package is imported once. Each child has a lifeline of its own.
PROGRAM = """
import asyncio, os, shutil, signal, sys
from pathlib import Path
from code_agent import processes
from code_agent._workspace import swap, undo

verb, root, patch = sys.argv[1:]
for line in sys.stdin:
    step, alone = map(int, line.split())
    if (child := os.fork()) == 0:
        steps = iter(range(1000))

        def dying(call):
            def wrapped(*args, **options):
                if next(steps) == step:
                    print(watcher := processes._lifeline()._watcher.pid, processes.temp_root(), flush=True)
                    if not alone:
                        os.kill(watcher, signal.SIGKILL)
                    os.kill(os.getpid(), signal.SIGKILL)
                return call(*args, **options)
            return wrapped

        swap._move, shutil.rmtree = dying(swap._move), dying(shutil.rmtree)
        asyncio.run(getattr(undo, verb)(Path(root), Path(patch).read_bytes()))
        print(0, processes.temp_root(), flush=True)
        os._exit(0)
    os.waitpid(child, 0)
"""


@pytest.mark.parametrize(("verb", "alone"), [("undo", True), ("apply", True), ("undo", False)])
async def test_a_kill_at_any_step_loses_nothing(folder, tmp_path, verb, alone):
    """Unless the program dies `alone`, nothing is left to tidy up, as when its container is killed."""
    folder.write({"it's": "1\n", "gone/file": "2\n", "swap": "3\n", "dir/in": "4\n"})
    shutil.copytree(folder.path, before := tmp_path / "before")

    def edit():
        for name in ("gone", "swap", "dir"):
            folder.remove(name)
        folder.write({"it's": "5\n", "swap/in": "6\n", "new\nline/$x": "7\n"})
        (folder / "dir").symlink_to("swap")

    (patch := tmp_path / "patch").write_bytes((await folder.track(edit)).patch)
    source, goal = (folder, type(folder)(before))[:: 1 if verb == "undo" else -1]
    place, outcomes = type(folder)(tmp_path / "place"), []
    argv = [sys.executable, "-c", PROGRAM, verb, place.path, patch]
    with subprocess.Popen(
        argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    ) as program:
        for step in range(100):
            shutil.rmtree(place.path)
            shutil.copytree(source.path, place.path, symlinks=True)
            program.stdin.write(f"{step} {int(alone)}\n")
            killed, temporary = program.stdout.readline().split()
            if killed == "0":
                break
            if not alone:
                shutil.rmtree(temporary)
                for scratch in place.path.glob(f".code-agent-{verb}-*"):
                    script = scratch / "put-back.sh"
                    subprocess.run(["sh", script], check=True) if script.exists() else shutil.rmtree(scratch)
            while os.path.exists(temporary):  # the last thing that the lifeline does
                time.sleep(0.005)
            outcomes.append([source.tree(), goal.tree()].index(place.tree()))
            assert not list(place.path.glob(".code-agent-*"))
    assert (place.tree(), program.returncode) == (goal.tree(), 0)
    assert outcomes == sorted(outcomes) and outcomes.count(0) > 8 and outcomes[-1] == 1
