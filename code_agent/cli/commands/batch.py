"""Run a file of tasks, a few at a time, each in a private copy. Run it again to finish what is left."""

import argparse
from pathlib import Path

from code_agent.cli import exits, remote
from code_agent.cli.arguments import amount, count, filled
from code_agent.cli.flags import add_flags, fleet_options, rules_and_folders, settings
from code_agent.cli.ui.screen import note
from code_agent.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [options]"
    parser.epilog = "Exit codes: 0 all finished, 1 some did not, 2 a bad line or flag, 130 interrupted."
    lines = 'one task a line: {"prompt": ...}, with an optional "id" and any run options'
    parser.add_argument("file", metavar="FILE", type=filled, help=lines)
    group = parser.add_argument_group("batch", "A budget also counts earlier runs in the same folder.")
    out = "the folder for results and patches (default: tasks.out for tasks.jsonl)"
    group.add_argument("--out", metavar="DIR", type=filled, help=out)
    jobs = "tasks at once (default: 4)"
    group.add_argument("-j", "--concurrency", metavar="N", type=count, help=jobs)
    group.add_argument("--budget", metavar="USD", type=amount, help="dollars for all tasks, at list prices")
    group.add_argument("--budget-tokens", metavar="N", type=count, help="tokens for all tasks, in and out")
    isolation = "worktree (default), or none to edit the folder itself, one task at a time"
    group.add_argument("--isolation", metavar="KIND", type=filled, help=isolation)
    group.add_argument("--json", action="store_true", help="print each result line, and nothing else")
    schema = "a JSON Schema for each task's output"
    group.add_argument("--output-schema", metavar="FILE", type=filled, help=schema)
    add_flags(parser, "--isolation", "--json", "--output-schema", "--image", "--resume", "--fork")
    remote.add_task_flags(parser)


def main(args: argparse.Namespace) -> int:
    import asyncio

    from code_agent.agent import Agent
    from code_agent.batch import CONCURRENCY, opened
    from code_agent.cli.choice import choose, standing
    from code_agent.cli.ui.batch_progress import closing_line, follow

    agent: Agent
    if remote.wanted(args):
        agent, options = remote.fleet_agent(args, fleet_options(args)), {}
    else:
        config, adapter, given = settings(args)
        agent = choose(config, adapter, **given)
        options = rules_and_folders(args, standing(agent))
        if args.include_ignored and args.isolation == "none" and not standing(agent).options.team:
            raise ConfigError("--include-ignored fills a private copy; drop it, or --isolation none.")
    file = Path(args.file)
    out = args.out or file.parent / f"{file.name.removesuffix('.jsonl')}.out"
    limits = args.concurrency or CONCURRENCY, args.budget, args.budget_tokens

    async def work() -> int:
        async with agent, opened(agent, file, out, options, *limits) as batch:
            summary = await follow(batch, as_json=args.json)
        note(closing_line(summary))
        return exits.DONE if summary.ok else exits.INTERRUPTED if batch.cancelled else exits.FAILED

    return asyncio.run(work())
