"""What an adapter is told for a task."""

import os
from collections.abc import Iterable
from pathlib import Path

from code_agent import processes
from code_agent.adapter import Setup
from code_agent.instructions import repo_instructions
from code_agent.link import Site
from code_agent.options import Replace
from code_agent.permissions.protected import command_variables, given_variables
from code_agent.permissions.sandbox import Sandbox
from code_agent.plan import Leg, Plan
from code_agent.tools.names import wire_names
from code_agent.tools.tool import Tool


class Setups:
    """Reads the host's variables and the repo's instructions once, at the moment when the task starts."""

    def __init__(self, plan: Plan, tools: Iterable[Tool], *, journal: bool) -> None:
        self._plan, self._journal = plan, journal and not plan.mirror  # a journal names its workspace
        policy = plan.policy
        self.tools = wire_names(tool for tool in tools if policy.offers(tool.name))
        host = {name: value for name, value in os.environ.items() if plan.inherits(name)}
        self._inherited = command_variables(host, secrets=policy.mode == "permissive", keys=plan.keys)
        self._repo = "" if policy.virtual else repo_instructions(policy.folders[0], policy.unreadable)
        names = [name for leg in plan.legs for name in leg.adapter.variables(leg.options).keys]
        self._given = given_variables(plan.options.env, names, plan.keys)
        if mirror := plan.mirror:
            self._inherited = {name: mirror.variable(value) for name, value in self._inherited.items()}
            self._given = {name: mirror.variable(value) for name, value in self._given.items()}

    def sandbox(self, site: Site) -> Sandbox:
        plan, policy = self._plan, self._plan.policy
        env = {
            **self._inherited,
            **({} if policy.mode == "permissive" else {"TMPDIR": str(site.scratch)}),
            "PWD": str(policy.folders[0]),
            **self._given,
            processes.MARKER: site.marker,
        }
        return Sandbox(policy, plan.wrap, site.scratch, env, self._given)

    def make(self, leg: Leg, site: Site, private: Path) -> Setup:
        plan, options, folders = self._plan, leg.options, self._plan.policy.folders
        sandbox, own, mounts = self.sandbox(site), options.system_prompt, plan.policy.mounts
        others = ", ".join(map(str, folders[1:]))
        instructions = [
            sandbox.terms() if "Bash" in self.tools else "",
            others and f"These folders belong to the workspace too: {others}",
            f"The workspace is a private copy of {plan.repo_path}. Where a path in that folder is named, use "
            "the same path in the workspace, and leave the original alone."
            if plan.mirror
            else "",
            self._repo,
            mounts.instructions if mounts else "",
            own if isinstance(own, str) else "",
        ]
        return Setup(
            workspace=mounts.workspace if mounts else folders[0],
            local=not plan.policy.virtual,
            directories=tuple(folders[1:]),
            credentials=leg.credentials,
            model=options.model,
            reasoning=options.reasoning,
            temperature=options.temperature,
            max_output_tokens=options.max_output_tokens,
            system_prompt=own.replace if isinstance(own, Replace) else None,
            instructions="\n\n".join(filter(None, instructions)),
            tools=self.tools,
            env=sandbox.env,
            scratch=site.scratch,
            private=private,
            journal=_made(private / "journal")
            if self._journal and leg.adapter.capabilities.resumes
            else None,
            trust_repo=plan.options.trust_repo,
            hooks=leg.overrides.hooks,
            own=leg.overrides.own,
        )


def _made(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    return folder
