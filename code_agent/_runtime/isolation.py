"""What `isolation="worktree"` adds to a task: checks on its options, and its check."""

import os
import secrets
import time
from pathlib import Path

from code_agent import processes
from code_agent._runtime.commands import CommandEnv
from code_agent._runtime.workspace import Workspace
from code_agent._workspace.disk import Disk
from code_agent._workspace.mirror import Mirror
from code_agent.errors import ConfigError, Setting
from code_agent.events import StatusEvent
from code_agent.options import Options
from code_agent.permissions.calls import SHELL, Call
from code_agent.result import Check
from code_agent.tools.builtin.shell import run_to_end

_CHECK = "the check"


def plan_mirror(options: Options, origin: Path) -> Mirror | None:
    """Where the copy will be, if the task gets one. Nothing is made yet."""
    if options.isolation == "none":
        if options.check:
            raise ConfigError(
                "check runs in a private copy; pass ", Setting("isolation", "worktree"), " too."
            )
        return None
    if options.additional_directories:
        raise ConfigError(
            "isolation copies one folder, so a task would change additional_directories in place; "
            "leave them out, or make repo_path a folder that holds them all."
        )
    for path in options.include_ignored:
        named = (f'"{path}" in ', Setting("include_ignored"))
        parts = os.path.normpath(path).split("/")
        if "\0" in path or {"", ".", "..", ".git"} & {
            *map(str.lower, parts),
            *({".."} & {*Path(path).parts}),
        }:
            raise ConfigError(*named, ' must be a path inside repo_path, such as ".venv".')
        try:
            found = Disk(origin).lstat(os.fsencode("/".join(parts)))
        except OSError as error:
            raise ConfigError("Cannot read ", *named, f": {error.strerror}.") from error
        if found is None:
            raise ConfigError(*named, f" is not in {origin}, or lies beyond a symlink.")
    return new_mirror(origin)


def new_mirror(origin: Path, *, held: bool = False, outer: Mirror | None = None) -> Mirror:
    return Mirror(processes.temp_root() / f"copy-{secrets.token_hex(4)}", origin, held, outer)


async def run_check(workspace: Workspace, variables: CommandEnv) -> Check:
    """Run the caller's command as one of the task's own would run, but without asking the rules."""
    task, started = workspace.task, time.monotonic()
    options, call = task.plan.options, Call(_CHECK, SHELL, {}, SHELL)
    assert workspace.dirs and options.check
    workspace.settle(workspace.dirs, variables)  # the task's sandbox has closed
    task.stream.push(StatusEvent(phase="running", detail="check"))
    try:
        effects = await workspace.begin(call, _CHECK, "sandbox", writes=False, anywhere=False)
        milliseconds = max(1, round(min(options.check_timeout, 1e9) * 1000))
        context = workspace.context(_CHECK, effects, task.stream.push, {})
        output, code = await run_to_end(options.check, milliseconds, context)
    finally:
        await workspace.close_sandbox()
    return Check(
        passed=code == 0,
        timed_out=code is None,
        output=task.plan.conceal(output),
        duration_s=time.monotonic() - started,
    )
