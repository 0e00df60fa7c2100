"""Has the lifeline finish a job in Python, if this program is killed first."""

import inspect
import os
import pickle
import shlex
import sys
from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType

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


def script(jobs: Sequence[Callable[[], object]], *modules: ModuleType) -> str:
    """A script for `processes.if_killed`. `modules` import only the standard library and earlier ones."""
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    program = _PROGRAM.format(sources=_sources(modules), variables=variables, jobs=pickle.dumps(jobs))
    return f"{shlex.quote(python)} -Xutf8 -ISB - <<'END'{program}END\n"


@cache
def _sources(modules: tuple[ModuleType, ...]) -> str:
    """As text, since this package may be installed in the workspace, where a command can change it."""
    return ascii([(module.__name__, inspect.getsource(module)) for module in modules])
