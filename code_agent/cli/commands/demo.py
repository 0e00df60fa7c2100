"""Have each installed adapter fix a failing test in a copy of a sample repo. The model is scripted."""

import argparse
import sys

from code_agent.cli import exits
from code_agent.cli.ui.screen import Screen

_INTRODUCTION = """\
The model in this demo is scripted: it plays back fixed replies on this machine, and its tokens and cost
are made up. No key, login or config of yours is used. The agents, their tools and the diffs are real."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--adapter", metavar="NAME", action="append", help="only this one; repeat for more")


def main(args: argparse.Namespace) -> int:
    from code_agent.adapter.registry import adapter_class, adapter_names
    from code_agent.cli.choice import show_log
    from code_agent.cli.demo_run import rehearse
    from code_agent.errors import ConfigError

    show_log()
    adapters = [adapter_class(name)() for name in args.adapter or adapter_names()]
    screen = Screen(sys.stdout)
    screen.line(_INTRODUCTION)
    verdicts: dict[str, tuple[str, str]] = {}
    for adapter in adapters:
        try:
            adapter.installed()
        except ConfigError as error:
            if args.adapter:
                raise
            verdicts[adapter.name] = f"skipped: {error}", "yellow"
            continue
        screen.line(f"\n== {adapter.name} ==", "bold magenta")
        problem = rehearse(adapter, screen)
        passed = "ok: checked on disk, the test failed before and passes now"
        verdicts[adapter.name] = (f"FAILED: {problem}", "red") if problem else (passed, "green")
    screen.line()
    for name, (verdict, style) in verdicts.items():
        screen.show([(f"{name:<7} ", "bold"), (verdict, style), ("\n", "")])
    screen.line('\nFor a real model, check `code-agent doctor`, then: code-agent run "what to do"')
    styles = {style for _, style in verdicts.values()}
    return exits.DONE if "green" in styles and "red" not in styles else exits.FAILED
