"""What `run`, `batch`, `attach` and `worker` need for a fleet."""

import argparse
import json
import os
import shlex
import signal
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from code_agent.cli import exits
from code_agent.cli.arguments import filled
from code_agent.cli.ui.screen import OutputLost, Screen, escaped, note
from code_agent.errors import CodeAgentError, ConfigError

if TYPE_CHECKING:
    from code_agent.fleet.agent import FleetAgent
    from code_agent.fleet.task import FleetTask
    from code_agent.result import Result

_SERVER = {
    "address": ("--temporal", "ADDRESS", "the Temporal server, as host:port"),
    "namespace": ("--namespace", "NAME", "default: TEMPORAL_NAMESPACE, or default"),
    "task_queue": ("--task-queue", "NAME", "default: TEMPORAL_TASK_QUEUE, or code-agent"),
    "profile": ("--temporal-profile", "NAME", "a profile in Temporal's config file"),
    "storage": ("--storage", "URL", "an fsspec URL for large payloads (default: CODE_AGENT_STORAGE)"),
}
_OF_A_TASK = {"ref": "--ref", "custom_tools": "--tool", "servers": "--mcp-server"}
_OF_A_RUN = {"patch": "--patch", "detach": "--detach"}


def add_server_flags(parser: argparse.ArgumentParser) -> Any:
    keys = "Temporal's API key and certificates come from its TEMPORAL_* variables or its config file."
    group = parser.add_argument_group("fleet", keys)
    for name, (flag, metavar, text) in _SERVER.items():
        group.add_argument(flag, metavar=metavar, type=filled, help=text, dest=f"temporal_{name}")
    tls = "default: on with an API key or a certificate"
    group.add_argument("--tls", action=argparse.BooleanOptionalAction, help=tls, dest="temporal_tls")
    return group


def add_task_flags(parser: argparse.ArgumentParser) -> Any:
    group = add_server_flags(parser)
    group.add_argument("--ref", type=filled, help="a branch, tag or commit; on a fleet, --repo is a git URL")
    for name, kind in (("custom_tools", "Python tool"), ("servers", "MCP server")):
        text = f"a {kind} of the worker's; repeatable"
        group.add_argument(
            _OF_A_TASK[name], metavar="NAME", type=filled, action="append", help=text, dest=name
        )
    return group


def add_patch_flag(group: Any) -> None:
    group.add_argument("--patch", metavar="FILE", type=filled, help="save the patch; - is standard output")


def config_of(args: argparse.Namespace) -> Path | None:
    from code_agent.adapter.choices import user_config

    return Path(args.config) if args.config else user_config()


def server(args: argparse.Namespace) -> dict[str, Any]:
    """The option `temporal`: the config file's, under the flags."""
    from pydantic.alias_generators import to_snake

    own = written(args).get("temporal")
    if not isinstance(own, dict):
        own = {"address": own} if isinstance(own, str) else {}
    return {to_snake(str(name)): value for name, value in own.items()} | _given(args)


def wanted(args: argparse.Namespace) -> bool:
    """Whether the tasks go to a fleet. Raises ConfigError for a flag that would otherwise be ignored."""
    if args.temporal_address or args.temporal_profile or written(args).get("temporal") not in (None, False):
        return True
    flags = {f"temporal_{name}": flag for name, (flag, *_) in _SERVER.items()} | {"temporal_tls": "--tls"}
    for name, flag in (flags | _OF_A_TASK | _OF_A_RUN).items():
        if getattr(args, name, None) is not None:
            raise ConfigError(f"{flag} is for a task on a fleet; pass --temporal ADDRESS too.")
    return False


def _given(args: argparse.Namespace) -> dict[str, Any]:
    return {
        name: value for name in (*_SERVER, "tls") if (value := getattr(args, f"temporal_{name}")) is not None
    }


def written(args: argparse.Namespace) -> dict[str, Any]:
    """The config file's own keys."""
    from code_agent.options.file import read_config

    content = read_config(config) if (config := config_of(args)) else None
    return content if isinstance(content, dict) else {}


def fleet_agent(args: argparse.Namespace, options: dict[str, Any]) -> "FleetAgent":
    """`options` are those of the flags that a local task has too."""
    from code_agent.cli.choice import show_log
    from code_agent.create import create_agent
    from code_agent.fleet.agent import FleetAgent
    from code_agent.fleet.request import check_defaults

    if args.mcp:
        raise ConfigError("A worker starts only its own MCP servers; name one with --mcp-server, not --mcp.")
    options = options | {"resume": args.resume, "fork": args.fork}
    options |= {"additional_directories": args.additional_directories}
    options |= {"ref": args.ref, "custom_tools": args.custom_tools, "mcp": args.servers}
    check_defaults(None, [options])  # a bad flag is not the file's fault
    show_log()
    agent = create_agent(config_of(args) or {}, adapter=args.adapter, temporal=server(args), **options)
    assert isinstance(agent, FleetAgent)
    return agent


def attach_command(args: argparse.Namespace, task_id: str) -> str:
    """How to reach the task from another shell. A storage URL is left out, as it may hold a password."""
    words = ["code-agent", "attach", task_id, *(["--config", args.config] if args.config else [])]
    for name, value in _given(args).items():
        if name == "tls":
            words.append("--tls" if value else "--no-tls")
        elif name != "task_queue" and not (name == "storage" and {"@", "?"} & {*value}):
            words += [_SERVER[name][0], value]
    return escaped(shlex.join(words))


def show(
    args: argparse.Namespace, agent: "FleetAgent", start: Callable[..., Awaitable["FleetTask"]], answers: bool
) -> int:
    """Follow the task that `start(on_approval=...)` gives, and close the agent.

    With `answers`, standard output is for the task's output alone.
    """
    import asyncio

    from code_agent.cli.advice import in_flags
    from code_agent.cli.signals import stopped_by_signals
    from code_agent.cli.ui.approval import Approver, can_ask
    from code_agent.cli.ui.lines import JsonLines
    from code_agent.cli.ui.transcript import Transcript, summary
    from code_agent.cli.ui.watch import follow

    _check_patch(args.patch, taken=answers or args.json)
    answers &= not args.json
    screen = Screen(sys.stderr if answers or args.patch == "-" else sys.stdout, colour=not args.json)
    lines, transcript = JsonLines(), Transcript(Path(os.devnull))

    async def work() -> "Result | None":
        approver, leaving = Approver() if can_ask() else None, []
        async with agent:
            task = await start(on_approval=approver and approver.approve)

            def render(event: Any) -> Any:
                transcript.workspace = os.path.join(task.workspace, "")
                return (lines if args.json else transcript).spans(event)

            async def detach() -> None:
                leaving.append(task)
                await task.detach()

            loop = asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGQUIT, lambda: leaving or loop.create_task(detach()))
            with stopped_by_signals(detach if task.attached else task.cancel):
                if not task.attached:
                    note(f"Task {task.id}")
                await follow(task, screen, render, approver)
                if not leaving:
                    return await task.wait()
            note(f"\nThe task goes on. To follow it: {attach_command(args, task.id)}")
            return None

    if (result := asyncio.run(work())) is None:
        return exits.INTERRUPTED
    again = attach_command(args, result.task_id)
    if args.patch:
        _save(result.patch, args.patch, again)
    screen.show(lines.closing(result) if args.json else summary(result))
    if answers and result.status == "completed":
        Screen(sys.stdout, colour=False).line(json.dumps(result.output))
    if result.patch and not args.patch and not args.json:
        screen.line(f"Nothing is applied. In a clone, run: {again} --patch - | git apply")
    if result.error:
        note(f"code-agent: {in_flags(result.error)}")
    return {"completed": exits.DONE, "failed": exits.FAILED, "cancelled": exits.INTERRUPTED}[result.status]


def _check_patch(path: str | None, *, taken: bool) -> None:
    if path == "-" and (taken or os.isatty(1)):
        raise ConfigError("--patch - needs standard output to itself, as a pipe or a file; or name a file.")
    if path and path != "-":
        file = Path(path).expanduser()
        if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
            raise ConfigError(f"Cannot write the patch to {path}; name a file in a folder that exists.")


def _save(patch: bytes, path: str, again: str) -> None:
    try:
        with open(1 if path == "-" else os.path.expanduser(path), "wb", closefd=path != "-") as file:
            file.write(patch)
    except BrokenPipeError as error:
        raise OutputLost(error.strerror) from error
    except OSError as error:
        raise CodeAgentError(
            f"Cannot write the patch to {path}: {error.strerror}. To get it: {again} --patch FILE"
        ) from error
