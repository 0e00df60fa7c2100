"""`doctor --check`: the core of the conformance suite, on the binaries that the config names."""

import asyncio
import json
import os
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from subprocess import DEVNULL, STDOUT

from code_agent import processes
from code_agent._sandbox.machine import sandbox_support
from code_agent.adapter import Adapter
from code_agent.adapter.choices import user_config
from code_agent.adapter.registry import adapter_names
from code_agent.cli.choice import choose
from code_agent.cli.ui.screen import Screen
from code_agent.errors import ConfigError
from code_agent.testing import ScriptedModel, built_environment

CHECKS = {
    "it starts": "test_it_starts",
    "deny rules hold": "TestMatrix::test_cell[permissive-deny tools]",
    "the sandbox holds": "TestMatrix::test_cell[auto-deny paths]",
    "shell edits are in the diff": (
        "TestDiffs::test_shell_edits_are_in_the_patch_and_earlier_dirt_is_not[True]"
    ),
    "usage and cost are right": "TestTasks::test_each_task_has_its_own_usage_and_cost",
    "cancel leaves no process": "TestTasks::test_cancel_ends_a_command_and_its_detached_child[auto]",
    "a Python tool runs": "TestTools::test_functions_run_with_checked_arguments_and_any_kind_of_result",
}
_MODULE = "code_agent.testing.own_binary"
_SECONDS = 180

Problems = dict[str, str | None]
"""For each check that ran, what went wrong; None if it passed."""


def check(config: Path | None, screen: Screen) -> bool:
    """Show a table of verdicts. True if every adapter that is installed, or that the config names, passes."""
    if not (find_spec("pytest") and find_spec("pytest_asyncio")):
        raise ConfigError('The check needs pytest. Run: pip install "code-agent-sdk[testing]"')
    adapters = _adapters(config or user_config(), screen)
    screen.line("Checking against a scripted model, in a throwaway home, with no key of yours.\n")
    if not (support := sandbox_support()).wrap:
        screen.line(f"No sandbox: {support.detail} The check's own commands run unconfined.\n", "yellow")

    async def run_all() -> list[Problems]:
        return await asyncio.gather(*(_run(each, confined=bool(support.wrap)) for each in adapters))

    columns = list(zip(adapters, asyncio.run(run_all()), strict=True))
    width, cell = max(map(len, CHECKS)) + 2, max(len(each.name) for each in adapters) + 2
    screen.line(" " * width + "".join(f"{each.name:<{cell}}" for each in adapters).rstrip(), "bold")
    for label in CHECKS:
        verdicts = (_verdict(label, problems) for _, problems in columns)
        screen.show([(f"{label:<{width}}", ""), *((f"{a:<{cell}}", b) for a, b in verdicts), ("\n", "")])
    for adapter, problems in columns:
        if binary := _binary(adapter):
            screen.line(f"\n{adapter.name} is {binary}")
        for label, problem in problems.items():
            if problem is not None:
                screen.line(f"\nFAIL {adapter.name}, {label}:", "bold red")
                screen.line(problem.removeprefix("Failed: ")[:1500])
    return all(problems == dict.fromkeys(CHECKS) for _, problems in columns)


def _verdict(label: str, problems: Problems) -> tuple[str, str]:
    if label not in problems:
        return "-", ""
    return ("ok", "green") if problems[label] is None else ("FAIL", "bold red")


def _adapters(config: Path | None, screen: Screen) -> list[Adapter]:
    """One for each pair of an adapter and a binary."""
    found: dict[tuple[str, str | None], Adapter] = {}
    for name in adapter_names():
        for adapter in choose(config, name).adapters:
            try:
                adapter.installed()
            except ConfigError as error:
                if _binary(adapter):
                    raise
                screen.line(f"{name} is skipped: {error}", "yellow")
            else:
                found[name, _binary(adapter)] = adapter
    return list(found.values())


def _binary(adapter: Adapter) -> str | None:
    """As it can be found from another folder and another home."""
    if not (binary := getattr(adapter, "binary", None)):
        return None
    path: str = os.path.expanduser(binary)
    return os.path.abspath(shutil.which(path) or path)


async def _run(adapter: Adapter, *, confined: bool) -> Problems:
    # Nothing else of the config goes along: it may hold a key, and its rules would change the outcomes.
    config = {"adapter": adapter.name} | ({"binary": binary} if (binary := _binary(adapter)) else {})
    config |= {} if confined else {"sandbox": "external"}
    with tempfile.TemporaryDirectory(prefix="code-agent-check-") as name, ScriptedModel() as model:
        folder = Path(name)
        (verdicts := folder / "verdicts").touch()
        (folder / "pytest.ini").write_text("[pytest]\nasyncio_default_fixture_loop_scope = function\n")
        (folder / "test_own.py").write_text(f"from {_MODULE} import *\n")
        env = built_environment(model, folder / "home") | {
            # The packages may be in the real home, or on PYTHONPATH.
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_PLUGINS": f"pytest_asyncio.plugin,code_agent.testing.plugin,{_MODULE}",
            "PYTEST_CODE_AGENT": json.dumps(config),
            "PYTEST_CODE_AGENT_VERDICTS": str(verdicts),
        }
        argv = [sys.executable, "-m", "pytest", "-vv", "--basetemp=cases"]
        argv += [f"test_own.py::{case}" for case in CHECKS.values()]
        with open(folder / "log", "wb") as log:
            process = await processes.spawn(
                argv, env=env, cwd=folder, stdin=DEVNULL, stdout=log, stderr=STDOUT
            )
        try:
            await asyncio.wait_for(process.wait(), _SECONDS)
            unfinished = (folder / "log").read_text(errors="replace")[-1500:]
        except TimeoutError:
            unfinished = f"It had not ended after {_SECONDS} s."
        finally:
            await processes.kill(process)
        labels = {case: label for label, case in CHECKS.items()}
        lines = map(json.loads, verdicts.read_text(encoding="utf-8").splitlines())
        problems: Problems = {labels[case]: problem for case, problem in lines}
    if not any(problems.values()) and (missing := [label for label in CHECKS if label not in problems]):
        problems[missing[0]] = unfinished
    return problems
