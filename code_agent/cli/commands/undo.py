"""Take back the latest task's change, all or nothing. Run it again for the one before."""

import argparse
import sys
from typing import TYPE_CHECKING

from code_agent.cli import exits
from code_agent.cli.arguments import filled
from code_agent.cli.signals import unstoppable
from code_agent.cli.ui.screen import Screen, escaped, note

if TYPE_CHECKING:
    from code_agent.sessions.catalog import Sessions


def add_arguments(parser: argparse.ArgumentParser, verb: str = "undo") -> None:
    parser.epilog = f"Exit codes: 0 {verb}ne, 1 a conflict or nothing to {verb}, 2 bad usage."
    session = "an id, a unique prefix, or last (default: whichever changed the folder last)"
    parser.add_argument("session", metavar="SESSION", nargs="?", type=filled, help=session)
    folder = "the folder (default: the session's, else the current one)"
    parser.add_argument("--repo", metavar="DIR", type=filled, help=folder)


def main(args: argparse.Namespace, verb: str = "undo") -> int:
    from code_agent.cli.stored import find, with_sessions

    async def move(sessions: "Sessions") -> list[str]:
        session = await find(sessions, args.session, args.repo) if args.session else None
        return await (sessions.undo if verb == "undo" else sessions.redo)(
            session.id if session else None, args.repo
        )

    with unstoppable():
        paths = with_sessions(move)
    if not paths:
        where = "of that session" if args.session else f"in {args.repo or 'this folder'}"
        note(f"code-agent: No change {where} is left to {verb}.")
        return exits.FAILED
    Screen(sys.stdout).show((f"{verb}ne {escaped(path)}\n", "") for path in paths)
    return exits.DONE
