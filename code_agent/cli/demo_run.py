"""One adapter's part in the demo."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from code_agent._sandbox.machine import sandbox_support
from code_agent.adapter import Adapter
from code_agent.agent import Agent
from code_agent.cli.ui.screen import Screen
from code_agent.cli.ui.transcript import Transcript, summary
from code_agent.cli.ui.watch import watch
from code_agent.errors import CodeAgentError
from code_agent.permissions.calls import SHELL, ApprovalRequest
from code_agent.testing import ScriptedModel, built_environment, edit, read, say, shell

_SAMPLE = Path(__file__).with_name("sample-repo")
_PYTHON = Path(sys.executable).resolve()
_TEST = [_PYTHON.name, "-B", "-m", "unittest"]
_PROMPT = "A test fails. Find out why, fix it, and run the tests."
_BUG = "    return ordered[middle]\n"
_FIX = """\
    if len(ordered) % 2:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2
"""


def rehearse(adapter: Adapter, screen: Screen) -> str | None:
    """Show the adapter fixing a copy of the sample. Returns what went wrong, if anything did."""
    with (
        tempfile.TemporaryDirectory(prefix="code-agent-demo-") as folder,
        ScriptedModel() as model,
        _only(built_environment(model, Path(folder, "home"))),
    ):
        repo = Path(folder, "repo").resolve()
        repo.mkdir()
        for file in _SAMPLE.glob("*.py"):
            shutil.copyfile(file, repo / file.name)
        if _tests_pass(repo):
            return "the sample's tests passed before the fix."
        if not (support := sandbox_support()).wrap:
            screen.line(
                f"No sandbox: {support.detail} The demo approves its own test command only.", "yellow"
            )
        _script(model, repo)
        screen.line(f"Prompt: {_PROMPT}\n", "bold")
        agent = Agent(adapter, repo_path=repo, on_approval=_is_ours)
        try:
            result = watch(agent, _PROMPT, screen, Transcript(repo).spans)
        except CodeAgentError as error:
            return str(error)
        screen.show(summary(result))
        if result.status == "cancelled":
            raise KeyboardInterrupt
        if result.error:
            return str(result.error)
        if not _tests_pass(repo):
            return "the test still fails on disk."
        if [file.path for file in result.files] != ["stats.py"]:
            return "the diff is not that of the fix."
        if [call.is_error for call in result.tool_calls if call.name == SHELL] != [True, False]:
            return "the agent did not see the test fail and then pass."
    return None


def _script(model: ScriptedModel, repo: Path) -> None:
    model.script(
        [say("I'll run the tests first."), shell(shlex.join(_TEST))],
        [say("The median of an even number of values is wrong."), read(repo / "stats.py")],
        [say("It takes the upper middle value, not the mean of both."), edit(repo / "stats.py", _BUG, _FIX)],
        [say("Now the tests again."), shell(shlex.join(_TEST))],
        say("Fixed: median() now averages the two middle values of an even count."),
    )


def _is_ours(request: ApprovalRequest) -> bool:
    return request.name == SHELL and request.input["command"] == shlex.join(_TEST)


def _tests_pass(repo: Path) -> bool:
    return subprocess.run(_TEST, cwd=repo, capture_output=True, check=False).returncode == 0


@contextmanager
def _only(variables: Mapping[str, str]) -> Iterator[None]:
    """Adapters read this process's environment, so the user's must be out of it meanwhile."""
    saved = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables, PATH=f"{_PYTHON.parent}{os.pathsep}{variables['PATH']}")
    os.environ.update(
        {name: saved[name] for name in ("CODE_AGENT_BWRAP", "LD_LIBRARY_PATH") if name in saved}
    )
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(saved)
