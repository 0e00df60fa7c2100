"""Runs the command line in forks of one process, since most of a short run's time goes to its imports.

Each line of input has the arguments, the folder, the variables and the paths of the three standard streams.
The answer is the fork's id, and then its exit code. Adapters and commands are imported by the fork, as usual.
"""

import gc
import json
import os
import sys
from importlib import import_module

from code_agent.cli import program

LIBRARIES = ("agents", "genai_prices.data", "httpcore2", "jsonschema")
for name in (*LIBRARIES, "code_agent.agent", "code_agent._runtime.run"):
    import_module(name)
gc.freeze()

for line in sys.stdin:
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    sys.argv[1:], folder, env, streams = json.loads(line)
    answers = os.dup(1)
    for number, path in enumerate(streams):
        os.dup2(opened := os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOCTTY), number)
        os.close(opened)
    if os.isatty(0):
        os.login_tty(os.dup(0))
        sys.stdout.reconfigure(line_buffering=True)
    os.write(answers, b"%d\n" % os.getpid())
    os.close(answers)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.exit(program())
