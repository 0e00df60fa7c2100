"""Run one task. A flag that is left out takes its value from the config file."""

import argparse
import sys
from pathlib import Path
from typing import Any

from code_agent.cli import exits
from code_agent.cli.screen import Screen, escaped, note
from code_agent.errors import ConfigError

_OPTIONS = ("model", "reasoning", "repo_path", "permission_mode", "network", "sandbox", "trust_repo")
_RULES = {
    "allow": "offer only the tools named by --allow",
    "deny": "never run it, in any mode",
    "ask": "ask first, in any mode",
    "auto_approve": "run it where the mode would ask",
}


def _filled(value: str) -> str:
    # An unset shell variable must not turn `--repo "$DIR"` into the current folder.
    if not value.strip():
        raise argparse.ArgumentTypeError("it is empty")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def flag(group: Any, name: str, metavar: str, text: str, **more: Any) -> None:
        group.add_argument(name, metavar=metavar, help=text, type=_filled, **more)

    def switch(group: Any, name: str, text: str) -> None:
        group.add_argument(name, action=argparse.BooleanOptionalAction, help=text)

    parser.usage = "%(prog)s PROMPT [options]"
    parser.epilog = "Exit codes: 0 completed, 1 failed, 2 bad usage or config, 130 interrupted."
    parser.add_argument("prompt", metavar="PROMPT", help="what to do; - reads it from standard input")
    flag(parser, "--adapter", "NAME", "claude, codex or native (default: the first with credentials)")
    flag(parser, "--model", "NAME", "the model (default: the adapter's)")
    flag(parser, "--reasoning", "LEVEL", "off, low, medium or high")
    flag(parser, "--repo", "DIR", "the workspace (default: the current folder)", dest="repo_path")
    flag(parser, "--add-dir", "DIR", "one more folder for the workspace", action="append", default=[])
    flag(parser, "--config", "FILE", "a TOML, JSON or YAML file, in place of your own")
    parser.add_argument("--json", action="store_true", help="print one event a line, and nothing else")
    permissions = parser.add_argument_group(
        "permissions", "A RULE is like Bash, 'Bash(git push:*)' or 'Read(.env)'. Repeat a flag for more."
    )
    flag(permissions, "--mode", "MODE", "strict, auto (default) or permissive", dest="permission_mode")
    for kind, text in _RULES.items():
        flag(permissions, f"--{kind.replace('_', '-')}", "RULE", text, action="append")
    switch(permissions, "--network", "open the network to commands, and let the web tools run")
    flag(permissions, "--sandbox", "KIND", "auto (default), or external if this container is the boundary")
    switch(permissions, "--trust-repo", "load the repo's hooks, MCP servers and settings")


def main(args: argparse.Namespace) -> int:
    from code_agent.cli.advice import in_flags, remedies
    from code_agent.cli.approval import can_ask
    from code_agent.cli.choice import choose, show_log
    from code_agent.cli.transcript import Transcript, summary
    from code_agent.cli.watch import as_json, watch
    from code_agent.config import user_config
    from code_agent.options import ToolRules, parse_options

    show_log()
    given = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    parse_options(given)  # a bad flag is not the file's fault
    agent = choose(Path(args.config) if args.config else user_config(), args.adapter, **given)
    configured = agent.adapter.defaults
    standing = configured.tools or ToolRules()
    rules = {kind: value for kind in _RULES if (value := getattr(args, kind))}
    # The library would replace these two lists; a repeatable flag adds to them.
    if args.auto_approve:
        rules["auto_approve"] = [*standing.auto_approve, *args.auto_approve]
    folders = [*configured.additional_directories, *args.add_dir]

    screen = Screen(sys.stdout, colour=not args.json)
    render = as_json if args.json else Transcript(Path(args.repo_path or configured.repo_path)).spans
    prompt = _standard_input() if args.prompt == "-" else args.prompt
    result = watch(agent, prompt, screen, render, ask=can_ask(), tools=rules, additional_directories=folders)

    if not args.json:
        screen.show(summary(result))
    advice = ((each.name, remedies(each, ToolRules(**rules), standing)) for each in result.denials)
    for line in dict.fromkeys(
        f"To allow the denied {name} call, {' and '.join(to)}" for name, to in advice if to
    ):
        note(escaped(line))
    if result.error:
        note(f"code-agent: {in_flags(str(result.error))}")
    return {"completed": exits.DONE, "failed": exits.FAILED, "cancelled": exits.INTERRUPTED}[result.status]


def _standard_input() -> str:
    try:
        with open(0, encoding="utf-8-sig", closefd=False) as file:
            if file.isatty():
                note("Type the prompt, then Ctrl-D.")
            return file.read()
    except UnicodeError as error:
        raise ConfigError("The prompt on standard input is not UTF-8; convert it first.") from error
    except OSError as error:
        raise ConfigError(f"Cannot read the prompt from standard input: {error.strerror}.") from error
