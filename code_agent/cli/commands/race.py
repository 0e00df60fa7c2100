"""Give one task to several agents, each in a private copy of the folder, and apply the best result."""

import argparse
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from code_agent.cli import exits
from code_agent.cli.arguments import filled
from code_agent.cli.flags import add_flags, option_flags, read_prompt, rules_and_folders, settings
from code_agent.cli.signals import unstoppable
from code_agent.cli.ui.screen import Screen, escaped, note
from code_agent.errors import ConfigError, ConflictError

if TYPE_CHECKING:
    from code_agent.agent import Agent
    from code_agent.racing import Entry, Standings

_NOT_HERE = (
    *("--adapter", "--model", "--add-dir", "--isolation"),
    *("--json", "--output-schema", "--resume", "--fork"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s PROMPT --agent ENTRANT --agent ENTRANT [options]"
    parser.epilog = (
        "Exit codes: 0 one passed, 1 none passed or a conflict, 2 bad usage or config, 130 interrupted."
    )
    parser.add_argument("prompt", metavar="PROMPT", help="what to do; - reads it from standard input")
    entrant = "ADAPTER, ADAPTER:MODEL or a config file"
    parser.add_argument(
        "--agent", metavar="ENTRANT", help=entrant, type=filled, action="append", required=True
    )
    parser.add_argument("--first", action="store_true", help="stop the others once one passes")
    applying = "apply the winner without asking (default: ask on a terminal, and else apply none)"
    parser.add_argument("--apply", action=argparse.BooleanOptionalAction, help=applying)
    add_flags(parser, *_NOT_HERE, check=True)


def main(args: argparse.Namespace) -> int:
    import asyncio

    from code_agent.cli.ui.approval import can_ask
    from code_agent.cli.ui.scoreboard import follow, reasons

    options = {name: getattr(args, name) for name in option_flags("check")}
    agents = [_entrant(name, args) for name in args.agent]
    standings, interrupted = asyncio.run(follow(agents, read_prompt(args), options, first=args.first))
    stored = all(agent.sessions.store for agent in agents)
    screen = Screen(sys.stdout)
    screen.show(reasons(standings))
    chosen = standings.winner if args.apply and not interrupted else None
    try:
        if args.apply is None and not interrupted and can_ask() and sys.stdout.isatty():
            chosen = _ask(standings, screen)
        if chosen:
            with unstoppable():
                asyncio.run(chosen.result.apply())
    except (ConflictError, KeyboardInterrupt):
        if stored:
            _name_the_sessions(standings)
        raise
    if chosen:
        screen.show((f"applied {escaped(file.path)}\n", "") for file in chosen.result.files)
        note(f"That was {escaped(chosen.name)}'s change." + " To take it back: code-agent undo" * stored)
    elif stored:
        _name_the_sessions(standings)
    return exits.INTERRUPTED if interrupted else exits.DONE if standings.winner or chosen else exits.FAILED


def _entrant(text: str, args: argparse.Namespace) -> "Agent":
    """Your own config holds for an adapter that is named; an entrant's file takes its place."""
    from code_agent.cli.choice import choose, standing
    from code_agent.options.file import FORMATS

    config, adapter, given = settings(args)
    if Path(text).suffix.lower() in FORMATS:
        config = Path(text)
    else:
        adapter, colon, model = text.partition(":")
        if not adapter or (colon and not model):
            raise ConfigError(f"--agent {text!r} is not ADAPTER, ADAPTER:MODEL or a config file.")
        given["model"] = model or None
    rules = rules_and_folders(args, standing(choose(config, adapter, **given)))["tools"]
    return choose(config, adapter, tools=rules, **given)


def _ask(standings: "Standings", screen: Screen) -> "Entry | None":
    import termios

    from code_agent.cli.ui.transcript import diff_spans

    offered = {str(place): entry for place, entry in enumerate(standings, 1) if entry.result.files}
    termios.tcflush(0, termios.TCIFLUSH)  # what was typed during the race is no answer to this
    while offered:
        places = ", ".join(offered)
        screen.show([(f"Apply which? {places}, d NUMBER for its diff, or Enter for none: ", "bold yellow")])
        answer = sys.stdin.buffer.readline().decode(errors="replace").strip().lower()
        if answer in ("", "n", "no", "none"):
            break
        if answer in offered:
            return offered[answer]
        if entry := offered.get(answer.removeprefix("d").strip()):
            screen.show(diff_spans(entry.result.diff))
    return None


def _name_the_sessions(standings: "Standings") -> None:
    for entry in standings:
        if entry.result.files:
            session = shlex.quote(entry.result.session_id)
            note(f"To apply {escaped(entry.name)}'s change: code-agent apply {session}")
