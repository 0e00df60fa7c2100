"""Bring the change of an isolated task to its folder, all or nothing."""

import argparse
import sys
from typing import TYPE_CHECKING

from code_agent.cli import exits
from code_agent.cli.arguments import filled
from code_agent.cli.signals import unstoppable
from code_agent.cli.ui.screen import Screen, escaped, note
from code_agent.errors import ConfigError

if TYPE_CHECKING:
    from code_agent.sessions.catalog import Sessions
    from code_agent.sessions.records import Session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit codes: 0 applied, 1 a conflict or nothing to apply, 2 bad usage."
    session = "an id, a unique prefix, or last for this folder's latest"
    parser.add_argument("session", metavar="SESSION", type=filled, help=session)


def main(args: argparse.Namespace) -> int:
    from code_agent.cli.stored import find, with_sessions

    async def apply(sessions: "Sessions") -> list[str]:
        session = await find(sessions, args.session)
        if args.session == "last" and (rivals := await _rivals(sessions, session)):
            raise ConfigError(
                f"The latest session, {session.id}, ran beside others, such as {rivals[0].id}, so it is only "
                "the slowest. Name the one to apply; `code-agent sessions` lists them."
            )
        return await sessions.apply(session.id)

    with unstoppable():
        paths = with_sessions(apply)
    if not paths:
        note("code-agent: That session has no isolated change left to apply.")
        return exits.FAILED
    Screen(sys.stdout).show((f"applied {escaped(path)}\n", "") for path in paths)
    return exits.DONE


async def _rivals(sessions: "Sessions", session: "Session") -> "list[Session]":
    """The folder's other sessions that were at work during this one's latest task, as in a race."""
    from code_agent.cli.stored import latest

    said = [each.time for each in await sessions.messages(session.id) if each.role == "user"]
    since = max(said, default=session.created)
    others = await latest(sessions, session.repo_path)
    return [each for each in others if each.id != session.id and each.updated >= since]
