"""A throwaway home folder, and sandboxes whose commands see it."""

import os
import subprocess

import pytest

from code_agent import processes
from code_agent._sandbox.machine import sandbox_support
from code_agent._sandbox.sandbox import Sandbox
from code_agent.options import ToolRules
from code_agent.permissions.policy import Policy
from code_agent.permissions.protected import command_variables


class Box:
    """One task's policy and sandbox."""

    def __init__(self, scratch, workspace, mode="auto", network=False, private=(), **rules):
        self.policy = Policy(mode, [ToolRules(**rules)], [workspace], network=network, private=private)
        env = command_variables(os.environ, secrets=mode == "permissive", keys=())
        self.sandbox = Sandbox(self.policy, sandbox_support().wrap, scratch, env | {"TMPDIR": str(scratch)})

    def run(self, script, meanwhile=None):
        """`meanwhile` is called once the sandbox stands, before the script goes on."""
        reach = self.policy.judge("Bash", {"command": "true"}).reach
        words = [*self.sandbox.enter("call", reach), "sh", "-c", f"echo; read _; {script}"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(words, cwd=self.policy.folders[0], env=self.sandbox.env, **pipes) as process:
            assert process.stdout.readline() == b"\n"
            if meanwhile:
                meanwhile()
            output = process.communicate(b"\n")[0].decode(errors="replace")
        self.sandbox.leave("call")
        return output

    def readable(self, *paths):
        """Those that a command can read. The file tools must agree."""
        output = self.run(
            f"for each in {' '.join(map(str, paths))}; do cat $each >/dev/null && echo $each; done"
        )
        found = [path for path in paths if str(path) in output.splitlines()]
        assert [
            path for path in paths if not self.policy.judge("Read", {"file_path": str(path)}).denial
        ] == found
        assert [path for path in paths if not self.policy.unreadable(path.resolve())] == found
        return found


@pytest.fixture(autouse=True)
def _not_the_real_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def home(scripted_model, tmp_path):
    (home := tmp_path.resolve() / "home").mkdir()
    for name in [name for name in os.environ if name.startswith(("XDG_", "GIT_", "CODE_AGENT_HOME"))]:
        del os.environ[name]
    os.environ["HOME"] = str(home)
    return home


@pytest.fixture
def box(home):
    made = []

    def make(workspace=home / "project", **options):
        workspace.mkdir(parents=True, exist_ok=True)
        (scratch := processes.temp_root() / os.urandom(4).hex() / "tmp").mkdir(parents=True)
        made.append(Box(scratch, workspace, **options))
        return made[-1]

    yield make
    for each in made:
        each.sandbox.close()
