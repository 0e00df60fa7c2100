"""Checks a run before any work, and settles all that its task needs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from code_agent.adapter import Adapter, Credentials, Overrides
from code_agent.errors import ConfigError, UnsupportedError
from code_agent.images import Image
from code_agent.levels import Merged
from code_agent.options import Options
from code_agent.permissions.calls import WRITERS
from code_agent.permissions.machine import Wrap, sandbox_support
from code_agent.permissions.policy import Policy
from code_agent.tools import builtin
from code_agent.tools.tool import Tool

Prompt = str | Sequence[str | Image]


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """A run that has passed every check."""

    adapter: Adapter
    prompt: list[str | Image]
    options: Options
    overrides: Overrides
    credentials: Credentials
    policy: Policy
    wrap: Wrap | None
    tools: dict[str, Tool]
    can_write: bool


def make_plan(adapter: Adapter, prompt: Prompt, merged: Merged, alternatives: str = "") -> Plan:
    """Raises ConfigError or UnsupportedError. It blocks, so call it in a thread."""
    options, overrides = merged.options, merged.overrides
    parts = _parts(prompt)
    folders = [_folder(options.repo_path, "repo_path")]
    folders += [_folder(path, "additional_directories") for path in options.additional_directories]
    policy = Policy(options.permission_mode, merged.rules, folders, network=options.network)
    adapter.installed()
    try:
        credentials = adapter.credentials(options)
    except ConfigError as error:
        raise ConfigError(f"{error}\n{alternatives}".strip()) from None
    can_ask = overrides.asks != "deny" and bool(
        options.on_approval or (overrides.asks == "guard" and overrides.guard)
    )
    wrap = _sandbox(policy, options, can_ask)
    adapter.check(options)
    tools = {tool.name: tool for tool in builtin.available() if policy.offers(tool.name)}
    may_write = (
        policy.mode != "strict" or can_ask or bool(policy.auto_approve) or policy.sandboxed is not True
    )
    return Plan(
        adapter=adapter,
        prompt=parts,
        options=options,
        overrides=overrides,
        credentials=credentials,
        policy=policy,
        wrap=wrap,
        tools=tools,
        can_write=options.trust_repo or (may_write and not tools.keys().isdisjoint({*WRITERS, "Bash"})),
    )


def _parts(prompt: Prompt) -> list[str | Image]:
    parts: list[Any] = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    if not all(isinstance(part, str | Image) for part in parts):
        raise ConfigError("The prompt must be text, or a list of text and Image parts.")
    # A lone surrogate, as from a file name that is not UTF-8, makes model servers refuse the request.
    kept = [
        part.encode(errors="replace").decode() if isinstance(part, str) else part
        for part in parts
        if isinstance(part, Image) or part.strip()
    ]
    if not kept:
        raise ConfigError("The prompt is empty; say what the agent should do.")
    return kept


def _folder(path: Path, option: str) -> Path:
    try:
        folder = Path(os.path.realpath(os.path.expanduser(path), strict=True))
        os.scandir(folder).close()
    except (OSError, ValueError) as error:
        problem = "does not exist" if isinstance(error, FileNotFoundError) else "is not a readable folder"
        raise ConfigError(f"The folder {path} ({option}) {problem}.") from error
    return folder


def _sandbox(policy: Policy, options: Options, can_ask: bool) -> Wrap | None:
    """Find the sandbox if commands need one, and tell the policy where they will run."""
    wanted = policy.mode != "permissive" and options.sandbox == "auto"
    if not wanted:
        policy.sandboxed = "external"
    if not policy.offers("Bash") or not (wanted or policy.path_denials):
        return None
    support = sandbox_support()
    if support.wrap:
        return support.wrap
    if policy.path_denials:
        raise UnsupportedError(
            f"The rule {policy.path_denials[0].text} cannot bind commands with no sandbox: {support.detail} "
            'Or switch commands off with tools={"deny": ["Bash"]}.'
        )
    if not can_ask and not any(rule.command for rule in policy.auto_approve):
        raise UnsupportedError(
            f"There is no sandbox for commands: {support.detail} Or pass on_approval to be asked about each "
            'one, sandbox="external" if this container is the boundary, or tools={"deny": ["Bash"]}.'
        )
    policy.sandboxed = False
    return None
