"""Bring the change of an isolated task to its folder, all or nothing."""

import argparse
import sys
from typing import TYPE_CHECKING

from code_agent.cli import exits
from code_agent.cli.arguments import filled
from code_agent.cli.screen import Screen, escaped, note

if TYPE_CHECKING:
    from code_agent.sessions.catalog import Sessions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit codes: 0 applied, 1 a conflict or nothing to apply, 2 bad usage."
    session = "an id, a unique prefix, or last for this folder's latest"
    parser.add_argument("session", metavar="SESSION", type=filled, help=session)


def main(args: argparse.Namespace) -> int:
    from code_agent.cli.stored import find, with_sessions

    async def apply(sessions: "Sessions") -> list[str]:
        return await sessions.apply((await find(sessions, args.session)).id)

    if not (paths := with_sessions(apply)):
        note("code-agent: That session has no isolated change left to apply.")
        return exits.FAILED
    Screen(sys.stdout).show((f"applied {escaped(path)}\n", "") for path in paths)
    return exits.DONE
