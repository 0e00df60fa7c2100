"""What `isolation="worktree"` adds to a task: checks on its options, its wait for a copy, and its check."""

import asyncio
import os
import secrets
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from code_agent import processes
from code_agent.errors import ConfigError
from code_agent.events import StatusEvent
from code_agent.options import Options
from code_agent.result import Check
from code_agent.tools.builtin.shell import Bash
from code_agent.tools.tool import ToolContext
from code_agent.workspace.disk import Disk
from code_agent.workspace.mirror import Mirror
from code_agent.workspace.turns import Turn

if TYPE_CHECKING:
    from code_agent.run import Run

_CHECK = "the check"
_FOR_THE_MODEL = " Raise timeout, or set run_in_background."


def plan_mirror(options: Options, origin: Path) -> Mirror | None:
    """Where the copy will be, if the task gets one. Nothing is made yet."""
    if options.isolation == "none":
        if options.check:
            raise ConfigError('check runs in a private copy; pass isolation="worktree" too.')
        return None
    if options.additional_directories:
        raise ConfigError(
            "isolation copies one folder, so a task would change additional_directories in place; "
            "leave them out, or make repo_path a folder that holds them all."
        )
    for path in options.include_ignored:
        parts = os.path.normpath(path).split("/")
        if "\0" in path or {"", ".", "..", ".git"} & {
            *map(str.lower, parts),
            *({".."} & {*Path(path).parts}),
        }:
            raise ConfigError(
                f'"{path}" in include_ignored must be a path inside repo_path, such as ".venv".'
            )
        try:
            found = Disk(origin).lstat(os.fsencode("/".join(parts)))
        except OSError as error:
            raise ConfigError(f'Cannot read "{path}" in include_ignored: {error.strerror}.') from error
        if found is None:
            raise ConfigError(f'"{path}" in include_ignored is not in {origin}, or lies beyond a symlink.')
    return new_mirror(origin)


def new_mirror(origin: Path, *, held: bool = False, outer: Mirror | None = None) -> Mirror:
    return Mirror(processes.temp_root() / f"copy-{secrets.token_hex(4)}", origin, held, outer)


async def take_copy(run: "Run", held: ExitStack, *, nested: bool) -> None:
    """Wait for a slot, which `held` keeps, and copy the folder while no other task can write to it."""
    assert run.worktree
    assert run.plan.mirror

    async def take_slot() -> None:
        if not nested and not (taken := slot.enter_context(run.equipment.slots.take())).done():
            run.stream.push(StatusEvent(phase="queued", detail="max_concurrency tasks are running"))
            await asyncio.wrap_future(taken)

    # The slot first, or a long queue of isolated tasks would keep the folder from everyone else.
    slot = held.enter_context(ExitStack())
    await take_slot()
    try:
        turn = Turn(() if run.plan.mirror.held else [run.plan.repo_path], shared=True)
    except ConfigError:  # the task that writes there is waiting for this one
        turn = Turn(())
    try:
        if not turn.ready:
            slot.close()  # the task ahead may need it
            run.stream.push(StatusEvent(phase="queued", detail="another task can write to this folder"))
            await turn.wait()
            await take_slot()
        run.begin()
        await run.worktree.make()
    finally:
        turn.release()
    run.plan.policy.borrowed = [*run.plan.policy.borrowed, *run.worktree.borrowed]


async def run_check(run: "Run") -> Check:
    """Run the caller's command as one of the task's own would run, but without asking the rules."""
    options, started = run.plan.options, time.monotonic()
    assert run.site
    sandbox = run.setups.sandbox(run.site)
    run.stream.push(StatusEvent(phase="running", detail="check"))
    try:
        context = ToolContext(
            task_id=run.task_id,
            call_id=_CHECK,
            workspace=run.plan.policy.folders[0],
            cancelled=run.ended,
            env=sandbox.env,
            wrapper=await asyncio.to_thread(sandbox.enter, _CHECK, "sandbox"),
            emit=run.stream.push,
            state={},
            exits=run.tool_exits,
        )
        milliseconds = max(1, round(min(options.check_timeout, 1e9) * 1000))
        output = await Bash.run({"command": options.check, "timeout": milliseconds}, context)
    finally:
        await asyncio.to_thread(sandbox.close)
        if sandbox.unconfined:
            await asyncio.to_thread(processes.kill_strays, run.site.marker)
    timed_out = output.is_error and output.text.endswith(_FOR_THE_MODEL)
    return Check(
        passed=not output.is_error,
        timed_out=timed_out,
        output=run.conceal(output.text.removesuffix(_FOR_THE_MODEL)),
        duration_s=time.monotonic() - started,
    )
