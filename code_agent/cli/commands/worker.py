"""Run a fleet's tasks with this machine's adapters and credentials. Ctrl-C or SIGTERM drains it."""

import argparse
import os
import sys
from typing import Any

from code_agent.cli import exits, remote
from code_agent.cli.arguments import count, filled, seconds
from code_agent.cli.ui.screen import escaped, note
from code_agent.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def several(name: str, metavar: str, text: str) -> None:
        ceiling.add_argument(name, metavar=metavar, type=filled, action="append", default=[], help=text)

    parser.usage = "%(prog)s --repos URL [--temporal ADDRESS] [options]"
    parser.epilog = "Exit codes: 0 drained, 1 it lost the server, 2 bad usage or config."
    jobs = "tasks at once (default: 4)"
    parser.add_argument("-j", "--concurrency", metavar="N", type=count, default=4, help=jobs)
    drain = "how long running tasks may go on at a stop, before they move to another worker (default: 60)"
    parser.add_argument("--drain", metavar="SECONDS", type=seconds, default=60, help=drain)
    adapter = "for tasks that name none (default: the first with credentials)"
    parser.add_argument("--adapter", metavar="NAME", type=filled, help=adapter)
    config = "keys, rules and limits for every task, in place of your own config file"
    parser.add_argument("--config", metavar="FILE", type=filled, help=config)
    remote.add_server_flags(parser)
    ceiling = parser.add_argument_group("ceiling", "What a caller may ask for. Repeat a flag for more.")
    mode = "the highest mode: strict, auto (default) or permissive"
    ceiling.add_argument("--ceiling", metavar="MODE", type=filled, default="auto", help=mode)
    several("--tool", "MODULE:FUNCTION", "a Python tool that tasks may choose by name")
    servers = 'a file with "mcpServers" that tasks may choose by name'
    ceiling.add_argument("--mcp", metavar="FILE", type=filled, help=servers)
    several("--repos", "URL", "clone only at or under this URL (required)")
    several("--variables", "NAME", "a variable that a task's env may set")
    several("--share", "NAME", "a variable of this process that tasks' commands get")
    several("--hide", "PATH", "a file or folder that tasks cannot read")


def main(args: argparse.Namespace) -> int:
    import asyncio

    from code_agent.cli.choice import show_log
    from code_agent.cli.signals import stopped_by_signals
    from code_agent.fleet.ceiling import Ceiling
    from code_agent.fleet.settings import parse_settings
    from code_agent.fleet.worker import Worker

    show_log()
    settings = parse_settings(remote.server(args))
    for path in (path for path in args.hide if not os.path.exists(os.path.expanduser(path))):
        raise ConfigError(f"The path {path} (--hide) does not exist.")
    ceiling = Ceiling(
        args.ceiling,
        remote.config_of(args) or {},
        adapter=args.adapter,
        tools=[_imported(each) for each in args.tool],
        mcp=args.mcp,
        repos=args.repos,
        variables=args.variables,
        shared=args.share,
        hidden=args.hide,
    )
    ceiling.rehearse()

    async def work() -> None:
        worker = Worker(settings, ceiling, concurrency=args.concurrency, grace=args.drain)

        async def announce() -> None:
            await worker.ready.wait()
            queue = escaped(settings.task_queue)
            note(f'Serving "{queue}", {args.concurrency} at once, with the ceiling "{ceiling.mode}".')

        announcing = asyncio.create_task(announce())
        with stopped_by_signals(worker.drain):
            await worker.run()
        announcing.cancel()

    asyncio.run(work())
    return exits.DONE


def _imported(name: str) -> Any:
    from pkgutil import resolve_name

    if not all(name.partition(":")):
        raise ConfigError(f"--tool takes MODULE:FUNCTION, such as my_tools:read_ticket, not {escaped(name)}.")
    if os.getcwd() not in sys.path:  # last, so that a file here cannot stand in for a package
        sys.path.append(os.getcwd())
    try:
        return resolve_name(name)
    except Exception as error:  # the module's own code may raise anything
        raise ConfigError(f"Cannot import the tool {escaped(name)}: {error!r}.") from error
