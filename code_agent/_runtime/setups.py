"""What an adapter is told for a task."""

from collections.abc import Iterable
from pathlib import Path

from code_agent._runtime.commands import CommandEnv, TempDirs
from code_agent._runtime.plan import Candidate, Plan
from code_agent._workspace.instructions import repo_instructions
from code_agent.adapter import Setup
from code_agent.options import Replace
from code_agent.permissions.calls import SHELL
from code_agent.permissions.policy import Policy
from code_agent.tools.names import wire_names
from code_agent.tools.tool import Tool


class Setups:
    """Reads the repo's instructions once, at the moment when the task starts."""

    def __init__(self, plan: Plan, policy: Policy, tools: Iterable[Tool], *, journal: bool) -> None:
        self._plan, self._policy = plan, policy
        self._journal = journal and not plan.mirror  # a journal names its workspace
        self.tools = wire_names(tool for tool in tools if policy.offers(tool.name))
        self.variables = CommandEnv(plan)
        self._repo = "" if policy.virtual else repo_instructions(policy.folders[0], policy.unreadable)

    def make(self, candidate: Candidate, dirs: TempDirs, private: Path) -> Setup:
        plan, options, folders = self._plan, candidate.options, self._policy.folders
        sandbox, own, mounts = (
            self.variables.sandbox(self._policy, dirs, plan.mirror),
            options.system_prompt,
            plan.mounts,
        )
        others = ", ".join(map(str, folders[1:]))
        instructions = [
            sandbox.terms() if SHELL in self.tools else "",
            others and f"These folders belong to the workspace too: {others}",
            f"The workspace is a private copy of {plan.mirror.origin}. Where a path in that folder is named, "
            "use the same path in the workspace, and leave the original alone."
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
            credentials=candidate.credentials,
            model=options.model,
            reasoning=options.reasoning,
            temperature=options.temperature,
            max_output_tokens=options.max_output_tokens,
            system_prompt=own.replace if isinstance(own, Replace) else None,
            instructions="\n\n".join(filter(None, instructions)),
            tools=self.tools,
            env=sandbox.env,
            scratch=dirs.scratch,
            private=private,
            journal=_made(private / "journal")
            if self._journal and candidate.adapter.capabilities.resumes
            else None,
            trust_repo=plan.options.trust_repo,
            hooks=candidate.overrides.hooks,
            own=candidate.overrides.own,
        )


def _made(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    return folder
