"""Applies a patch outside a thread. Codex's binary does that when it is run by the name `apply_patch`."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from code_agent.adapter.support import processes
from code_agent_codex.originals import Originals
from code_agent_codex.patches import Section, render


def executable(binary: Path, pid: int) -> Path:
    """The program behind a launcher such as npm's, which would not pass the name on. It blocks."""
    with binary.open("rb") as file:
        if file.read(2) != b"#!":
            return binary
    import psutil

    with suppress(psutil.Error):
        launcher = psutil.Process(pid)
        for process in (launcher, *launcher.children(recursive=True)):
            if (path := Path(process.exe())).name.startswith("codex"):
                return path
    return binary


def program(binary: Path, folder: Path) -> Path:
    link = folder / "apply_patch"
    with suppress(FileExistsError):
        link.symlink_to(binary)
    return link


async def apply(
    sections: Sequence[Section], binary: Path, workspace: Path, private: Path
) -> tuple[bool, str]:
    """Whether it was applied, and what to tell the model."""
    patcher = program(binary, private)
    # Unlike Codex's tool, the program writes each file before it has checked the next, so try it first.
    with tempfile.TemporaryDirectory(dir=private) as stage:
        try:
            copies = await asyncio.to_thread(_copies, sections, workspace, stage)
        except OSError as error:
            return False, f"The patch was not applied: {error}."
        fits, output = await _run(patcher, copies, private)
    if not fits:
        return False, output.replace(stage, "")
    try:
        originals = await asyncio.to_thread(Originals, sections, workspace)
    except OSError as error:
        return False, f"The patch was not applied: {error}."
    try:
        applied, output = await _run(patcher, sections, workspace)
    except BaseException:
        originals.restore()  # the program was killed, maybe in mid-write
        raise
    originals.release()
    return applied, output if applied else f"{output}\n{await asyncio.to_thread(originals.restore)}"


def _copies(sections: Sequence[Section], workspace: Path, stage: str) -> list[Section]:
    def staged(path: str) -> str:
        return stage + os.path.realpath(workspace / path)

    for section in sections:
        if (source := workspace / section.path).is_file():
            os.makedirs(os.path.dirname(staged(section.path)), exist_ok=True)
            shutil.copyfile(source, staged(section.path))
    return [
        replace(each, path=staged(each.path), move_to=each.move_to and staged(each.move_to))
        for each in sections
    ]


async def _run(patcher: Path, sections: Sequence[Section], folder: Path) -> tuple[bool, str]:
    pipe = asyncio.subprocess.PIPE
    process = await processes.spawn(
        [patcher], env={}, cwd=folder, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.STDOUT
    )
    try:
        output, _ = await process.communicate(render(sections).encode(errors="replace"))
    finally:
        await processes.kill(process)
    return process.returncode == 0, output.decode(errors="replace")
