"""Give one task to several agents, each in a private copy of the folder, and apply the best result."""

import argparse
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from code_agent.cli import exits
from code_agent.cli.arguments import amount, count, filled
from code_agent.cli.screen import Screen, escaped, note
from code_agent.errors import ConfigError, ConflictError

if TYPE_CHECKING:
    from code_agent.agent import Agent
    from code_agent.racing import Entry, Standings

_OPTIONS = (
    *("repo_path", "check", "check_timeout", "include_ignored", "permission_mode", "network", "sandbox"),
    *("max_turns", "max_cost_usd", "timeout"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def flag(name: str, metavar: str, text: str, kind: Any = filled, **more: Any) -> None:
        parser.add_argument(name, metavar=metavar, help=text, type=kind, **more)

    parser.usage = "%(prog)s PROMPT --agent ENTRANT --agent ENTRANT [options]"
    parser.epilog = (
        "Exit codes: 0 one passed, 1 none passed or a conflict, 2 bad usage or config, 130 interrupted."
    )
    parser.add_argument("prompt", metavar="PROMPT", help="what to do; - reads it from standard input")
    flag("--agent", "ENTRANT", "ADAPTER, ADAPTER:MODEL or a config file", action="append", required=True)
    flag("--check", "COMMAND", "what a good result passes, such as 'pytest -q'")
    flag("--check-timeout", "SECONDS", "how long the check may take (default: 600)", amount)
    parser.add_argument("--first", action="store_true", help="stop the others once one passes")
    applying = "apply the winner without asking (default: ask on a terminal, and else apply none)"
    parser.add_argument("--apply", action=argparse.BooleanOptionalAction, help=applying)
    flag("--repo", "DIR", "the folder (default: the current one)", dest="repo_path")
    flag("--include-ignored", "PATH", "an ignored path to copy too, such as .venv", action="append")
    flag("--config", "FILE", "a TOML, JSON or YAML file, in place of your own")
    flag("--mode", "MODE", "strict, auto (default) or permissive", dest="permission_mode")
    flag("--deny", "RULE", "never run it, in any mode", action="append", default=[])
    parser.add_argument("--network", action=argparse.BooleanOptionalAction, help="open the network")
    flag("--sandbox", "KIND", "auto (default), or external if this container is the boundary")
    flag("--max-turns", "N", "model requests for each entrant", count)
    flag("--max-cost", "USD", "dollars for each entrant, at list prices", amount, dest="max_cost_usd")
    flag("--timeout", "SECONDS", "seconds for each entrant, without its check", amount)


def main(args: argparse.Namespace) -> int:
    import asyncio

    from code_agent.cli.approval import can_ask
    from code_agent.cli.run import _standard_input
    from code_agent.cli.scoreboard import follow, reasons

    options = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    if args.deny:
        options["tools"] = {"deny": args.deny}
    agents = [_entrant(name, args.config) for name in args.agent]
    prompt = _standard_input() if args.prompt == "-" else args.prompt
    standings, interrupted = asyncio.run(follow(agents, prompt, options, first=args.first))
    screen = Screen(sys.stdout)
    screen.show(reasons(standings))
    chosen = standings.winner if args.apply and not interrupted else None
    try:
        if args.apply is None and not interrupted and can_ask() and sys.stdout.isatty():
            chosen = _ask(standings, screen)
        if chosen:
            asyncio.run(chosen.result.apply())
    except (ConflictError, KeyboardInterrupt):
        _name_the_sessions(standings)
        raise
    if chosen:
        screen.show((f"applied {escaped(file.path)}\n", "") for file in chosen.result.files)
        note(f"That was {escaped(chosen.name)}'s change. To take it back: code-agent undo")
    else:
        _name_the_sessions(standings)
    return exits.INTERRUPTED if interrupted else exits.DONE if standings.winner or chosen else exits.FAILED


def _entrant(text: str, config: str | None) -> "Agent":
    """Your own config holds for an adapter that is named; an entrant's file takes its place."""
    from code_agent.cli.choice import choose
    from code_agent.config import user_config
    from code_agent.config_file import FORMATS

    if Path(text).suffix.lower() in FORMATS:
        return choose(Path(text), None)
    adapter, colon, model = text.partition(":")
    if not adapter or (colon and not model):
        raise ConfigError(f"--agent {text!r} is not ADAPTER, ADAPTER:MODEL or a config file.")
    return choose(Path(config) if config else user_config(), adapter, model=model or None)


def _ask(standings: "Standings", screen: Screen) -> "Entry | None":
    import termios

    from code_agent.cli.transcript import diff_style

    offered = {str(place): entry for place, entry in enumerate(standings, 1) if entry.result.patch}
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
            screen.show((line + "\n", diff_style(line)) for line in entry.result.diff.splitlines())
    return None


def _name_the_sessions(standings: "Standings") -> None:
    for entry in standings:
        if entry.result.patch:
            session = shlex.quote(entry.result.session_id)
            note(f"To apply {escaped(entry.name)}'s change: code-agent apply {session}")
