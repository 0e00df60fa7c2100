"""Brings a worktree's patch into a task's workspace, file by file through the task's gate."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from code_agent._features.teams.trial import try_patch
from code_agent._runtime.feature import RunningTask
from code_agent._workspace.changes import Changes
from code_agent._workspace.undo import apply
from code_agent.errors import ConflictError
from code_agent.permissions.calls import Call
from code_agent.tools.builtin.declare import MAX_TEXT, Refusal
from code_agent.tools.tool import ToolOutput

_NAMED = 50


def summary(changes: Changes) -> str:
    more = f" and {len(changes.files) - _NAMED} more" if len(changes.files) > _NAMED else ""
    return ", ".join(f"{file.path} ({file.change})" for file in changes.files[:_NAMED]) + more


async def deliver(
    task: RunningTask, changes: Changes, call_id: str, note: Callable[[], Awaitable[object]]
) -> str:
    """All of the patch, or a Refusal and none. `note` is called once it is in, even if this is cancelled."""
    workspace, calls, passed = task.workspace, task.calls(call_id), list[str]()
    root = workspace.root

    async def move() -> None:
        await apply(root, trial.patch)
        await note()

    async def finish(output: str, *, is_error: bool = False) -> list[str]:
        remarks = []
        for each in passed:
            remarks.append(await calls.finalize(each, ToolOutput(output, is_error)))
            await asyncio.sleep(0)
        return remarks

    try:
        trial = await try_patch(
            root, changes.patch, partial(_shown, task)
        )  # nobody is asked about a conflict
        for number, (name, arguments) in enumerate(trial.writes, 1):
            decision = await calls.prepare(
                call := Call(f"{call_id}-{number}", name, arguments, "apply_patch")
            )
            if not decision.allowed:
                raise Refusal(f"Nothing was applied, because of {arguments['file_path']}. {decision.reason}")
            passed.append(call.id)
            if decision.changed:
                raise Refusal(f"Nothing was applied: a callback changed {arguments['file_path']}'s edit.")
            await asyncio.sleep(0)  # a gate with nobody to ask never lets the event loop run
        hooked = "PostToolUse" in task.state.plan.overrides.hooks
        async with workspace.writing(trial.paths, calls.emit_late, anywhere=hooked):
            moving = asyncio.create_task(move())
            try:
                await asyncio.shield(moving)
                remarks = await finish("Applied.")
            finally:
                await asyncio.wait([moving])  # files that moved after the task's last diff would not be in it
    except (ConflictError, Refusal) as error:
        await finish("Nothing was applied.", is_error=True)
        if isinstance(error, Refusal):
            raise Refusal(f"{error} The work is kept.") from None
        raise Refusal(
            f"Conflict: {', '.join(error.files[:_NAMED])} changed in the workspace since this work began, so "
            "nothing was applied. The work is kept. Make its edits yourself, or put those files back and "
            f"try again. Its diff:\n{changes.diff[:MAX_TEXT]}"
        ) from None
    finally:
        calls.close()
    merged = ", ".join(trial.merged[:_NAMED])
    caution = merged and f"Merged with other changes, so check the result: {merged}."
    return "\n".join(filter(None, [f"Applied: {summary(changes)}.", caution, *dict.fromkeys(remarks)]))


def _shown(task: RunningTask, path: Path, content: bytes) -> str:
    if task.workspace.policy.unreadable(path):
        return "[not shown, since a rule keeps this file from being read]"
    if b"\0" in content:
        return f"[a binary file of {len(content):,} bytes]"
    return task.state.plan.conceal(content.decode(errors="replace"))
