"""Run one task. A flag that is left out takes its value from the config file."""

import argparse
import json
import os
import shlex
import sys
from typing import TYPE_CHECKING, Any

from code_agent.cli import exits, remote
from code_agent.cli.flags import (
    add_flags,
    fleet_options,
    option_flags,
    read_prompt,
    rules_and_folders,
    settings,
)
from code_agent.cli.ui.screen import Screen, escaped, note
from code_agent.errors import ConfigError

if TYPE_CHECKING:
    from code_agent.agent import Agent
    from code_agent.fleet.task import FleetTask
    from code_agent.prompts import Prompt
    from code_agent.result import Result
    from code_agent.task import Task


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


def main(args: argparse.Namespace) -> int:
    from code_agent.cli.advice import in_flags, remedies
    from code_agent.cli.choice import standing, written_rules
    from code_agent.cli.ui.approval import can_ask
    from code_agent.cli.ui.lines import JsonLines
    from code_agent.cli.ui.transcript import Transcript, summary
    from code_agent.cli.ui.watch import watch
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
        limits = option_flags("limits")
        from_config = [name for name in limits if getattr(configured, name) and not getattr(args, name)]
        note(f"code-agent: {in_flags(result.error, from_config)}")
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
        return await agent.start(prompt, options)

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


def _agent(args: argparse.Namespace) -> "Agent":
    from code_agent.cli.choice import choose

    config, adapter, given = settings(args)
    return choose(config, adapter, **given)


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
