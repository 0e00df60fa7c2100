"""Take back the latest undo, all or nothing. Run it again for the one before."""

import argparse

from code_agent.cli.commands import undo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    undo.add_arguments(parser, "redo")


def main(args: argparse.Namespace) -> int:
    return undo.main(args, "redo")
