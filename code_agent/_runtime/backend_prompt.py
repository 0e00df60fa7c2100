"""What the model is told of a task's backends."""

from collections.abc import Callable
from pathlib import Path

from code_agent._workspace.instructions import MAX_BYTES, instruction_files, worded
from code_agent.backends.mounts import Mounts
from code_agent.backends.protocol import REGULAR
from code_agent.errors import TaskError


async def brief(mounts: Mounts, unreadable: Callable[[Path], bool]) -> None:
    """Fill in `mounts.instructions`. A backend that cannot be used fails the task, before any request."""
    try:
        mounts.instructions = await mounts.to_thread(_instructions, mounts, unreadable)
    except OSError as error:
        raise TaskError("crashed", f"The backend cannot be used: {error}") from error


def _instructions(mounts: Mounts, unreadable: Callable[[Path], bool]) -> str:
    for backend in mounts.virtual.values():
        if backend.stat("/") is None:
            raise OSError(f"the root of its {type(backend).__name__} is gone.")
    lines = []
    if mounts.named:
        lines.append(
            "You have these environments. Choose one with a tool's `environment` argument, "
            "or by an absolute path in its folder:"
        )
        for name, prefix in mounts.environments.items():
            shell = mounts.shells.get(name)
            commands = f", which its commands see as {shell.folder}" if shell else ""
            none = "" if mounts.runs_commands(name) else "; it runs no commands"
            lines.append(f"- {name}: {prefix or mounts.workspace}{commands}{none}")
    if routes := sorted(f"{each}/" for each in mounts.virtual.keys() - mounts.environments.values()):
        lines.append(f"These folders are kept apart, and only the file tools reach them: {', '.join(routes)}")
    homes = [prefix or "/" for prefix in mounts.environments.values() if prefix in mounts.virtual]
    found = {}
    for path in (Path(home, name) for home in homes for name in instruction_files()):
        if not unreadable(path) and (info := mounts.stat(str(path))) and info.kind in REGULAR:
            with mounts.open(str(path)) as file:
                found[path] = file.read(MAX_BYTES + 1)
    return "\n\n".join(filter(None, ["\n".join(lines), worded(found)]))
