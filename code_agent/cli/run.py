"""Run one task. A flag that is left out takes its value from the config file."""

import argparse
import json
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from code_agent.cli import exits, remote
from code_agent.cli.arguments import Once, amount, count, filled
from code_agent.cli.screen import Screen, escaped, note
from code_agent.errors import ConfigError

if TYPE_CHECKING:
    from code_agent.agent import Agent
    from code_agent.fleet.task import FleetTask
    from code_agent.levels import Merged
    from code_agent.prompts import Prompt
    from code_agent.result import Result
    from code_agent.task import Task

_LIMITS = {
    "max_turns": ("--max-turns", "N", count, "model requests"),
    "max_cost_usd": ("--max-cost", "USD", amount, "dollars, at list prices"),
    "max_total_tokens": ("--max-tokens", "N", count, "tokens, in and out"),
    "timeout": ("--timeout", "SECONDS", amount, "seconds"),
}
_OPTIONS = (
    *("model", "reasoning", "repo_path", "permission_mode", "network", "sandbox", "trust_repo", "mcp"),
    *("debug", "memory", "isolation", "include_ignored"),
    *_LIMITS,
)
_RULES = {
    "allow": "offer only the tools named by --allow",
    "deny": "never run it, in any mode",
    "ask": "ask first, in any mode",
    "auto_approve": "run it where the mode would ask",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s PROMPT [options]"
    parser.epilog = "Exit codes: 0 completed, 1 failed, 2 bad usage or config, 130 interrupted."
    parser.add_argument("prompt", metavar="PROMPT", help="what to do; - reads it from standard input")
    add_flags(parser)
    fleet = remote.add_task_flags(parser)
    remote.add_patch_flag(fleet)
    fleet.add_argument(
        "--detach", action="store_true", default=None, help="print the task's id, and leave it"
    )


def add_flags(parser: argparse.ArgumentParser, *without: str) -> None:
    """The flags that other commands share. Those in `without` are refused, and keep their defaults."""

    def add(group: Any, name: str, **more: Any) -> None:
        action = (argparse.ArgumentParser() if name in without else group).add_argument(name, **more)
        parser.set_defaults(**{action.dest: action.default})

    def flag(group: Any, name: str, metavar: str, text: str, **more: Any) -> None:
        add(group, name, metavar=metavar, help=text, type=filled, **more)

    def switch(group: Any, name: str, text: str) -> None:
        group.add_argument(name, action=argparse.BooleanOptionalAction, help=text)

    flag(parser, "--adapter", "NAME", "claude, codex or native (default: the first with credentials)")
    flag(parser, "--model", "NAME", "the model (default: the adapter's)")
    flag(parser, "--reasoning", "LEVEL", "off, low, medium or high")
    flag(parser, "--repo", "DIR", "the workspace (default: the current folder)", dest="repo_path")
    flag(parser, "--add-dir", "DIR", "one more folder for the workspace", action="append", default=[])
    flag(parser, "--isolation", "KIND", "worktree to work in a private copy; `code-agent apply` follows")
    flag(parser, "--include-ignored", "PATH", "an ignored path for the copy, such as .venv", action="append")
    flag(parser, "--config", "FILE", "a TOML, JSON or YAML file, in place of your own", action=Once)
    add(parser, "--json", action="store_true", help="print one event a line, and nothing else")
    debug = "log each step and decision on standard error"
    parser.add_argument("--debug", action="store_true", default=None, help=debug)
    flag(parser, "--image", "PATH|URL", "a picture for the prompt", action="append", default=[])
    flag(parser, "--mcp", "FILE", 'a file of MCP servers, with "mcpServers"', action=Once)
    schema = "a JSON Schema; the answer goes to standard output, and the transcript to standard error"
    flag(parser, "--output-schema", "FILE", schema)
    sessions = parser.add_argument_group("sessions")
    flag(sessions, "--resume", "SESSION", "an id, a unique prefix, or last for this folder's latest")
    add(sessions, "--fork", action="store_true", help="with --resume, go on in a copy of it")
    sessions.add_argument("--no-store", action="store_true", help="keep nothing: no resume and no undo")
    switch(sessions, "--memory", "let the model save and recall notes about this repo")
    limits = parser.add_argument_group("limits", "The task fails, with its changes kept, once it has used:")
    for option, (name, metavar, check, text) in _LIMITS.items():
        limits.add_argument(name, metavar=metavar, type=check, help=text, dest=option)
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
    from code_agent.cli.choice import standing, written_rules
    from code_agent.cli.lines import JsonLines
    from code_agent.cli.transcript import Transcript, summary
    from code_agent.cli.watch import watch
    from code_agent.options import ToolRules

    if remote.wanted(args):
        return _on_a_fleet(args)
    agent = _agent(args)
    merged = standing(agent)
    configured, written = merged.options, written_rules(merged)
    options = rules_and_folders(args, merged)
    rules = options["tools"]

    answers = configured.output_schema is not None and not args.json
    screen, lines = Screen(sys.stderr if answers else sys.stdout, colour=not args.json), JsonLines()

    def started(task: "Task") -> None:
        lines.session_id = task.session_id if agent.sessions.store else None
        transcript.workspace = os.path.join(task.workspace, "")

    if args.include_ignored and configured.isolation == "none" and not configured.team:
        raise ConfigError("--include-ignored fills a private copy; pass --isolation worktree too.")
    if configured.isolation != "none" and not agent.sessions.store:
        raise ConfigError("An isolated task's change is kept in its session; drop --no-store.")
    transcript = Transcript(configured.repo_path)
    render = lines.spans if args.json else transcript.spans
    result = watch(agent, read_prompt(args), screen, render, ask=can_ask(), started=started, **options)

    screen.show(lines.closing(result) if args.json else summary(result))
    if answers and result.status == "completed":
        Screen(sys.stdout, colour=False).line(json.dumps(result.output))
    if lines.session_id and not args.json:
        _name_the_session(result, screen)
    advice = ((each.name, remedies(each, ToolRules(**rules), written)) for each in result.denials)
    for line in dict.fromkeys(
        f"To allow the denied {name} call, {' and '.join(to)}" for name, to in advice if to
    ):
        note(escaped(line))
    if result.error:
        message = in_flags(str(result.error))
        if result.error.code in ("limit", "timeout"):
            for option, (name, *_) in _LIMITS.items():
                if getattr(args, option):
                    message = message.replace(f" {option}", f" {name}")
        note(f"code-agent: {message}")
    return {"completed": exits.DONE, "failed": exits.FAILED, "cancelled": exits.INTERRUPTED}[result.status]


def _on_a_fleet(args: argparse.Namespace) -> int:
    import asyncio
    from functools import partial

    if args.detach and (args.patch or args.json):
        raise ConfigError(
            "--detach prints only the task's id; give --patch and --json to `code-agent attach`."
        )
    agent, prompt = remote.fleet_agent(args, fleet_options(args)), read_prompt(args)

    async def start(prompt: "Prompt", **options: Any) -> "FleetTask":
        return await agent._start(prompt, [options], agent.sessions)

    async def leave() -> str:
        async with agent:
            task = await start(prompt)
            await task.detach()
            return task.id

    if not args.detach:
        answers = bool(args.output_schema) or bool(
            {"output_schema", "outputSchema"} & remote.written(args).keys()
        )
        return remote.show(args, agent, partial(start, prompt), answers)
    Screen(sys.stdout, colour=False).line(task_id := asyncio.run(leave()))
    note(f"To follow it: {remote.attach_command(args, task_id)}")
    return exits.DONE


def fleet_options(args: argparse.Namespace) -> dict[str, Any]:
    """The flags as the options of a task on a fleet."""
    rules = {kind: value for kind in _RULES if (value := getattr(args, kind))}
    if args.auto_approve and isinstance(written := remote.written(args).get("tools"), dict):
        from code_agent.options import ToolRules, parse_options

        earlier = parse_options({"tools": written}).tools or ToolRules()
        rules["auto_approve"] = [*earlier.auto_approve, *args.auto_approve]
    return _flags(args) | {"tools": rules or None}


def _flags(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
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
    return {"tools": rules, "additional_directories": [*merged.options.additional_directories, *args.add_dir]}


def _agent(args: argparse.Namespace) -> "Agent":
    from code_agent.cli.choice import choose

    config, adapter, given = settings(args)
    return choose(config, adapter, **given)


def settings(args: argparse.Namespace) -> tuple[Path | None, str | None, dict[str, Any]]:
    """The config file, the adapter, and the agent's defaults from the other flags."""
    from code_agent.cli.choice import choose, names_an_adapter, show_log, standing
    from code_agent.config import user_config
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
        given = {"repo_path": session.repo_path, **given, "resume": session.id, "fork": args.fork}
        # A conversation goes to another vendor only when someone has said so.
        if not adapter and not names_an_adapter(config):
            adapter = session.adapter
    if args.no_store:
        given["store"] = None
    show_log()
    return config, adapter, given


def _name_the_session(result: "Result", screen: Screen) -> None:
    from code_agent.cli.stored import with_sessions

    try:
        with_sessions(lambda sessions: sessions.get(result.session_id))
    except ConfigError:  # a task that ended before its prompt was sent has stored nothing
        return
    # `files` has those with secrets too, which `patch` lacks and `apply` brings.
    if result.files and not result.applied:
        screen.line(f"Nothing is applied yet. To apply: code-agent apply {shlex.quote(result.session_id)}")
    for name, each in result.team.items():
        if each.files:
            screen.line(f"The work of {name} is not applied. To apply: code-agent apply {each.session_id}")
    screen.line(f"To continue: code-agent run --resume {shlex.quote(result.session_id)} PROMPT", "dim")


def _schema(path: str) -> Any:
    from code_agent.config_file import MAX_BYTES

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
