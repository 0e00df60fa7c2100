"""What follows from an option's declaration."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from temporalio.exceptions import ApplicationError

from code_agent import ConfigError, NativeAgent, RunOptions, create_agent
from code_agent.fleet import Ceiling
from code_agent.fleet.request import TaskRequest, make_request
from code_agent.fleet.workflows import run_task
from code_agent.options import OPTIONS, spellings
from code_agent.options.declaration import Option

ROOT = Path(__file__).parents[2]


def test_the_generated_files_are_fresh():
    for path, content in runpy.run_path(str(ROOT / "scripts/generate-options"))["files"]().items():
        assert path.read_text() == content, "Run scripts/generate-options."


def test_mypy_accepts_good_options_and_rejects_bad_ones():
    assert RunOptions.__optional_keys__ == {*OPTIONS, "repo_url", "ref"}
    command = [sys.executable, "-m", "mypy", "tests/options/typed_sample.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_option_that_declares_nothing_is_refused_on_a_fleet_and_equal_in_a_chain(
    scripted_model, monkeypatch, tmp_path
):
    url = "https://example.com/a.git"
    ceiling = Ceiling(config="native", repos=["https://example.com"])
    uses = {
        "cannot cross the network": lambda: make_request(
            "Go", "native", [{"repo_url": url, "reasoning": "low"}]
        ),
        "above this worker's ceiling": lambda: ceiling.admit(
            TaskRequest(prompt="Go", repo_url=url, options={"reasoning": "low"}), tmp_path
        ),
        "chain differ in reasoning": lambda: create_agent([NativeAgent(), NativeAgent(reasoning="low")]),
    }
    for use in uses.values():
        use()
    monkeypatch.setitem(OPTIONS, "reasoning", Option())
    for error, use in uses.items():
        with pytest.raises(ConfigError, match=error):
            use()


@pytest.mark.parametrize("key", sorted(spellings(name for name, it in OPTIONS.items() if it.fleet == "key")))
async def test_workflow_code_knows_every_key_though_it_cannot_import_the_declarations(key):
    with pytest.raises(ApplicationError, match=f"{key} would enter history"):
        await run_task("Go", repo_url="https://example.com/a.git", options={key: "secret"})


def test_making_an_agent_loads_neither_the_types_nor_the_names_that_load_on_use():
    late = {"run_options", "options.shapes", "_features.checkpoints", "_runtime.feature"}
    code = "import sys, code_agent; code_agent.create_agent('native'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "code_agent.agent" in loaded
    assert {f"code_agent.{name}" for name in late}.isdisjoint(loaded)
