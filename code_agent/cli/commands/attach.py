"""Follow a task on a fleet from its first event, whoever started it. Ctrl-C leaves it running."""

import argparse
from typing import TYPE_CHECKING, Any

from code_agent.cli import remote
from code_agent.cli.arguments import filled

if TYPE_CHECKING:
    from code_agent.fleet.task import FleetTask


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s TASK [options]"
    parser.epilog = "Exit codes: 0 completed, 1 failed, 2 bad usage or no such task, 130 cancelled or left."
    parser.add_argument("task", metavar="TASK", type=filled, help="the id that `run --temporal` printed")
    parser.add_argument("--cancel", action="store_true", help="stop the task")
    remote.add_patch_flag(parser)
    parser.add_argument("--json", action="store_true", help="print one event a line, and nothing else")
    parser.add_argument("--config", metavar="FILE", type=filled, help="a config file, for its `temporal`")
    remote.add_server_flags(parser)


def main(args: argparse.Namespace) -> int:
    from code_agent.cli.choice import show_log
    from code_agent.fleet.agent import FleetAgent

    show_log()
    agent = FleetAgent(remote.server(args))

    async def start(on_approval: Any) -> "FleetTask":
        task = await agent.attach(args.task, on_approval=None if args.cancel else on_approval)
        if args.cancel:
            await task.cancel()
        return task

    return remote.show(args, agent, start, answers=False)
