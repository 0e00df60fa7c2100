"""Makes the table in docs/capabilities.md from a whole run of the conformance suite.

A class's docstring names its row. A case in which adapters may differ adds a row of its own, with
`record_property("capability", [title, outcome])`. A run that disagrees with the page fails.
"""

import re
from collections import defaultdict
from pathlib import Path

import pytest

from code_agent.testing import conformance

PAGE = Path(__file__).parents[2] / "docs/capabilities.md"
COLUMNS = {"claude": "Claude Code", "codex": "Codex", "native": "native loop"}
_CASE = re.compile(rf"tests/test_conformance\.py::(\w+)::(\w+)\[.*?\b({'|'.join(COLUMNS)})\b")


def pytest_addoption(parser):
    parser.addoption("--write-capabilities", action="store_true", help=f"rewrite the table in {PAGE.name}")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Table())


class Table:
    def __init__(self):
        self.classes = [getattr(conformance, name) for name in conformance.__all__ if name != "rig"]
        self.passed = defaultdict(list)
        self.differences = defaultdict(dict)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed and (case := _CASE.match(report.nodeid)):
            self.passed[case[1], case[3]].append(case[2])
            for title, outcome in (value for key, value in report.user_properties if key == "capability"):
                self.differences[title][case[3]] = outcome

    def pytest_sessionfinish(self, session):
        options = session.config.option
        whole = all(
            set(self.passed[each.__name__, adapter])
            == {name for name in vars(each) if name.startswith("test")}
            for each in self.classes
            for adapter in COLUMNS
        )
        if session.testsfailed or options.keyword or not whole:
            return
        page = PAGE.read_text()
        fresh = re.sub(r"(?m)(^\|.*\n)+", lambda _: self.render(), page, count=1)
        if options.write_capabilities:
            PAGE.write_text(fresh)
        elif fresh != page:
            print(f"\n{PAGE.name} is stale. Run: scripts/test tests/test_conformance.py --write-capabilities")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def render(self):
        rows = [["capability", *COLUMNS.values()], ["---"] * (1 + len(COLUMNS))]
        rows += sorted(
            [each.__doc__.strip().rstrip("."), *["yes"] * len(COLUMNS)]
            for each in self.classes
            if each.__doc__
        )
        rows += [[title, *map(cells.get, COLUMNS)] for title, cells in sorted(self.differences.items())]
        return "".join(f"| {' | '.join(row)} |\n" for row in rows)
