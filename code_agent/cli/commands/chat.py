"""Talk with an agent over several turns. Type /help there for its commands."""

import argparse
import os

from code_agent.cli.flags import add_flags
from code_agent.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]"
    parser.epilog = "The limits hold for each turn. Exit codes: 0 ended, 2 bad usage or config, 130 SIGTERM."
    add_flags(parser, "--isolation", "--include-ignored", "--json", "--image", "--output-schema")


def main(args: argparse.Namespace) -> int:
    if not all(map(os.isatty, (0, 1, 2))):
        raise ConfigError(
            "chat needs a terminal. In a script or a pipe, use `code-agent run`, with --resume."
        )
    import asyncio

    from code_agent.cli.chat_loop import Chat
    from code_agent.cli.chat_vendors import Vendors

    return asyncio.run(Chat(Vendors(args)).run())
