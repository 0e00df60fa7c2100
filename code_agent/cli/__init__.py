"""The `code-agent` command.

A subcommand is a module with `add_arguments(parser)` and `main(args)`, and an entry in `_COMMANDS`.
It imports what is heavy inside `main`, so that `--help` answers at once.
"""

import argparse
import atexit
import gc
import signal
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NoReturn

from code_agent.cli import exits
from code_agent.cli.ui.screen import OutputLost, escaped, note
from code_agent.errors import CodeAgentError, ConfigError, ConflictError, UnsupportedError

_COMMANDS = {
    "run": "run one task",
    "chat": "talk with an agent over several turns",
    "batch": "run a file of tasks, and keep a result and a patch for each",
    "race": "give one task to several agents, and apply the best result",
    "worker": "run the tasks of a fleet, through Temporal",
    "attach": "follow or cancel a task on a fleet, and get its patch",
    "apply": "bring an isolated task's change to its folder",
    "undo": "take back the latest task's change",
    "redo": "take back the latest undo",
    "sessions": "list, read and delete sessions",
    "memory": "list, add, search, forget and organise a repo's notes",
    "schema": "print the JSON Schema of events and of config files",
    "doctor": "check the adapters, credentials, tools and sandbox",
    "demo": "watch each adapter fix a failing test, with a scripted model and no key",
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("code-agent", version("code-agent-sdk"))
        parser.exit()


class _Parser(argparse.ArgumentParser):
    add_arguments: Callable[[argparse.ArgumentParser], None] | None = None
    """Called only for the command that was chosen, since the options' flags need pydantic."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.add_arguments:
            self.add_arguments(self)
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        super().error(escaped(message))  # it may quote a file's name, from a glob


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("code-agent", description="Run coding tasks on Claude Code, Codex or the native loop.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        module = import_module(f"{__name__}.commands.{name}")
        command = commands.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(main=module.main)
        command.add_arguments = module.add_arguments
    return parser


def program() -> int:
    """`main`, for a process that is ours alone."""
    # Collecting garbage among the objects of an SDK takes a fifth of a short run, most of it at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    return main()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and give its exit code."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        args = _parser().parse_args(argv)
        code: int = args.main(args)
    except KeyboardInterrupt:
        return exits.INTERRUPTED
    except ConflictError as error:
        note(f"code-agent: {escaped(str(error))}")
        for path in error.files:
            note(f"conflict {escaped(path)}")
        return exits.FAILED
    except CodeAgentError as error:
        from code_agent.cli.advice import in_flags

        note(f"code-agent: {in_flags(error)}")
        return exits.BAD_INPUT if isinstance(error, ConfigError | UnsupportedError) else exits.FAILED
    except OutputLost as error:
        if isinstance(error.__cause__, BrokenPipeError):
            return exits.PIPE_CLOSED
        note(f"code-agent: cannot write the output: {error}.")
        return exits.FAILED
    return code
