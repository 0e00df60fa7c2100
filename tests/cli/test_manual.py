import argparse
import re
from pathlib import Path

from code_agent.cli import _COMMANDS, _parser

PAGE = (Path(__file__).parents[2] / "docs/cli.md").read_text()


def words(parser):
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                if add := getattr(command, "add_arguments", None):
                    add(command)
                yield from (name, *words(command))


def test_the_first_table_has_every_command():
    assert set(re.findall(r"^\| `code-agent (\w+)", PAGE.partition("\n## ")[0], re.M)) == set(_COMMANDS)


def test_the_page_names_every_action_and_flag():
    code = " ".join(re.findall(r"`([^`\n]+)`", PAGE))
    assert set(words(_parser())) - set(re.findall(r"[\w-]+", code)) == {"-h"}
