"""Has the lifeline finish a job in Python, if this program is killed first."""

import inspect
import os
import pickle
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from types import ModuleType

from code_agent import processes

_VARIABLES = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM")

_PROGRAM = """
import os, pickle, sys
sys.modules["code_agent"] = type(sys)("code_agent")
for name, source in {sources}:
    sys.modules[name] = module = type(sys)(name)
    exec(source, vars(module))
os.environ.update({variables!a})
for job in pickle.loads({jobs!a}):
    job()
"""


class LastResort:
    def __init__(self, *modules: ModuleType) -> None:
        """The jobs' `modules` import only the standard library and earlier ones."""
        self._modules, self._open = modules, ExitStack()
        self._write: Callable[[str], None] | None = None

    def set(self, jobs: Sequence[Callable[[], object]]) -> None:
        """Replace the jobs. With none, nothing is left with the lifeline."""
        if not jobs:
            self._write = None
            self._open.close()
            return
        python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
        env = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        program = _PROGRAM.format(sources=_sources(self._modules), variables=env, jobs=pickle.dumps(jobs))
        self._write = self._write or self._open.enter_context(processes.if_killed())
        self._write(f"{shlex.quote(python)} -Xutf8 -ISB - <<'END'{program}END\n")


@cache
def _sources(modules: tuple[ModuleType, ...]) -> str:
    """As text, since this package may be installed in the workspace, where a command can change it."""
    return ascii([(module.__name__, inspect.getsource(module)) for module in modules])
