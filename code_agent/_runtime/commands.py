"""What a task's commands get: temporary folders and environment variables."""

import asyncio
import os
import secrets
import shutil
import tempfile
from pathlib import Path

from code_agent import processes
from code_agent._runtime.plan import Plan
from code_agent._sandbox.sandbox import Sandbox
from code_agent._workspace.mirror import Mirror
from code_agent.permissions.policy import Policy
from code_agent.permissions.protected import command_variables, given_variables


class TempDirs:
    """The temporary folders that one task's connections and commands share."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="task-", dir=processes.temp_root()))
        self.scratch = self.folder / "tmp"
        self.scratch.mkdir()
        self.marker = processes.marker(secrets.token_hex(8))

    def private(self) -> Path:
        """A new folder that commands cannot see."""
        return Path(tempfile.mkdtemp(prefix="private-", dir=self.folder))

    async def remove(self) -> None:
        await asyncio.to_thread(shutil.rmtree, self.folder, ignore_errors=True)


class CommandEnv:
    """Reads the host's variables once, at the moment when the task starts."""

    def __init__(self, plan: Plan) -> None:
        self._wrap = plan.wrap
        host = {name: value for name, value in os.environ.items() if plan.inherits(name)}
        self._inherited = command_variables(host, secrets=plan.policy.mode == "permissive", keys=plan.keys)
        names = [name for each in plan.candidates for name in each.adapter.variables(each.options).keys]
        self._given = given_variables(plan.options.env, names, plan.keys)

    def sandbox(self, policy: Policy, dirs: TempDirs, mirror: Mirror | None) -> Sandbox:
        inherited, given = (
            {name: mirror.variable(value) for name, value in each.items()} if mirror else each
            for each in (self._inherited, self._given)
        )
        env = {
            **inherited,
            **({} if policy.mode == "permissive" else {"TMPDIR": str(dirs.scratch)}),
            "PWD": str(policy.folders[0]),
            **given,
            processes.MARKER: dirs.marker,
        }
        return Sandbox(policy, self._wrap, dirs.scratch, env, given)
