"""Where our own folders and the programs that we run outside the sandbox are."""

import os
import shutil
from functools import cache
from pathlib import Path

import platformdirs

_SYSTEM = "/usr/local/bin:/opt/homebrew/bin:/usr/bin:/bin"


def state_folder() -> Path:
    """Where state that outlives a task is kept. It may not exist yet; make it with mode 0o700."""
    home = os.environ.get("CODE_AGENT_HOME")
    return Path(home).expanduser().absolute() if home else platformdirs.user_state_path("code-agent")


@cache
def find_program(name: str) -> str | None:
    """The system's copy, else one that an adapter's wheel holds, else the one on the PATH.

    The PATH comes last: it often starts with a folder that the model can write to, such as `.venv/bin`.
    """
    if found := shutil.which(name, path=_SYSTEM):
        return found
    from importlib.metadata import entry_points

    for entry in entry_points(group="code_agent.programs", name=name):
        if bundled := entry.load()():
            return str(bundled)
    return shutil.which(name)
