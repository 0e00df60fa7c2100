"""The flags that the commands which run tasks share, and the options that they stand for."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from code_agent.cli import remote
from code_agent.cli.arguments import Once, amount, count, filled
from code_agent.cli.ui.screen import note
from code_agent.errors import ConfigError

if TYPE_CHECKING:
    from code_agent._runtime.merge import Merged
    from code_agent.options.declaration import Flag
    from code_agent.prompts import Prompt

_KINDS: dict[str, dict[str, Any]] = {
    "text": {"type": filled},
    "list": {"type": filled, "action": "append"},
    "file": {"type": filled, "action": Once},
    "count": {"type": count},
    "amount": {"type": amount},
    "switch": {"action": argparse.BooleanOptionalAction},
    "on": {"action": "store_true", "default": None},
}
"""What argparse needs for each `Flag.kind`."""
_NOT_PASSED_AS_GIVEN = ("additional_directories", "resume", "fork")
"""The first adds to the config file's list, and the others need a look in the store."""
_RULES = {
    "allow": "offer only the tools named by --allow",
    "deny": "never run it, in any mode",
    "ask": "ask first, in any mode",
    "auto_approve": "run it where the mode would ask",
}


def option_flags(*groups: str) -> "dict[str, Flag]":
    """The declared flags in these groups, by their option's name."""
    from code_agent.options import OPTIONS

    return {name: it.flag for name, it in OPTIONS.items() if it.flag and it.flag.group in groups}


def add_flags(parser: argparse.ArgumentParser, *without: str, check: bool = False) -> None:
    """The flags that commands share. Those in `without` are refused, and keep their defaults."""

    def add(group: Any, name: str, **more: Any) -> None:
        action = (argparse.ArgumentParser() if name in without else group).add_argument(name, **more)
        parser.set_defaults(**{action.dest: action.default})

    def flag(group: Any, name: str, metavar: str, text: str, **more: Any) -> None:
        add(group, name, metavar=metavar, help=text, type=filled, **more)

    def declared(group: Any, title: str) -> None:
        for option, each in option_flags(title).items():
            value = {"metavar": each.metavar} if each.metavar else {}
            add(group, each.name, dest=option, help=each.help, **value, **_KINDS[each.kind])

    if check:
        declared(parser, "check")
    flag(parser, "--adapter", "NAME", "claude, codex or native (default: the first with credentials)")
    declared(parser, "main")
    flag(parser, "--config", "FILE", "a TOML, JSON or YAML file, in place of your own", action=Once)
    add(parser, "--json", action="store_true", help="print one event a line, and nothing else")
    flag(parser, "--image", "PATH|URL", "a picture for the prompt", action="append", default=[])
    declared(sessions := parser.add_argument_group("sessions"), "sessions")
    sessions.add_argument("--no-store", action="store_true", help="keep nothing: no resume and no undo")
    limits = parser.add_argument_group("limits", "The task fails, with its changes kept, once it has used:")
    declared(limits, "limits")
    permissions = parser.add_argument_group(
        "permissions", "A RULE is like Bash, 'Bash(git push:*)' or 'Read(.env)'. Repeat a flag for more."
    )
    declared(permissions, "permissions")
    for kind, text in _RULES.items():
        flag(permissions, f"--{kind.replace('_', '-')}", "RULE", text, action="append")


def fleet_options(args: argparse.Namespace) -> dict[str, Any]:
    """The flags as the options of a task on a fleet."""
    rules = {kind: value for kind in _RULES if (value := getattr(args, kind))}
    if args.auto_approve and isinstance(written := remote.written(args).get("tools"), dict):
        from code_agent.options import ToolRules, parse_options

        earlier = parse_options({"tools": written}).tools or ToolRules()
        rules["auto_approve"] = [*earlier.auto_approve, *args.auto_approve]
    return _flags(args) | {"tools": rules or None}


def _flags(args: argparse.Namespace) -> dict[str, Any]:
    names = option_flags("main", "sessions", "limits", "permissions").keys() - _NOT_PASSED_AS_GIVEN
    given = {name: value for name in sorted(names) if (value := getattr(args, name)) is not None}
    if args.output_schema:
        given["output_schema"] = _schema(args.output_schema)
    return given


def rules_and_folders(args: argparse.Namespace, merged: "Merged") -> dict[str, Any]:
    """The run options for the flags that add to the config file's lists."""
    from code_agent.cli.choice import written_rules

    rules = {kind: value for kind in _RULES if (value := getattr(args, kind))}
    # The library would replace these two lists; a repeatable flag adds to them.
    if args.auto_approve:
        rules["auto_approve"] = [*written_rules(merged).auto_approve, *args.auto_approve]
    if args.network is False and merged.options.permission_mode == "permissive":
        raise ConfigError("permissive mode cannot close the network; pass --mode auto, or drop --no-network.")
    return {
        "tools": rules,
        "additional_directories": [
            *merged.options.additional_directories,
            *(args.additional_directories or ()),
        ],
    }


def settings(args: argparse.Namespace) -> tuple[Path | None, str | None, dict[str, Any]]:
    """The config file, the adapter, and the agent's defaults from the other flags."""
    from code_agent.adapter.choices import user_config
    from code_agent.cli.choice import choose, names_an_adapter, show_log, standing
    from code_agent.options import parse_options

    if args.fork and not args.resume:
        raise ConfigError("--fork needs --resume, with the session to branch from.")
    if args.no_store and args.resume:
        raise ConfigError("--resume needs the store; drop --no-store. --fork leaves the session as it is.")
    parse_options(given := _flags(args))  # a bad flag is not the file's fault
    config, adapter = Path(args.config) if args.config else user_config(), args.adapter
    if args.resume:
        from code_agent.cli.stored import find, with_sessions

        here = standing(choose(config, adapter, **given)).options.repo_path
        session = with_sessions(lambda sessions: find(sessions, args.resume, here))
        given = {"repo_path": session.repo_path, **given, "resume": session.id, "fork": bool(args.fork)}
        # A conversation goes to another vendor only when someone has said so.
        if not adapter and not names_an_adapter(config):
            adapter = session.adapter
    if args.no_store:
        given["store"] = None
    show_log()
    return config, adapter, given


def _schema(path: str) -> Any:
    from code_agent.options.file import MAX_BYTES

    try:
        with Path(path).expanduser().open("rb") as file:
            if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ConfigError(f"The schema {path} is larger than {MAX_BYTES >> 20} MB.")
        schema = json.loads(data)
    except OSError as error:
        raise ConfigError(f"Cannot read the schema {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"The schema {path} is not valid JSON: {error}.") from error
    if not isinstance(schema, dict):
        raise ConfigError(f'The schema {path} must be a JSON object, such as {{"type": "string"}}.')
    return schema


def read_prompt(args: argparse.Namespace) -> "Prompt":
    from code_agent.images import Image

    images = [
        Image.from_url(each) if each.startswith(("http://", "https://", "data:")) else Image.from_path(each)
        for each in args.image
    ]
    text = _standard_input() if args.prompt == "-" else args.prompt
    return [text, *images] if images else text


def _standard_input() -> str:
    from code_agent.prompts import MAX_PROMPT

    try:
        with open(0, encoding="utf-8-sig", closefd=False) as file:
            if file.isatty():
                note("Type the prompt, then Ctrl-D.")
            return file.read(MAX_PROMPT + 1)  # enough to be refused; the input may have no end
    except UnicodeError as error:
        raise ConfigError("The prompt on standard input is not UTF-8; convert it first.") from error
    except OSError as error:
        raise ConfigError(f"Cannot read the prompt from standard input: {error.strerror}.") from error
