"""Brings a worktree's patch into a task's workspace, file by file through the task's gate."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from code_agent.errors import ConflictError
from code_agent.host import TaskHost
from code_agent.permissions.calls import WRITERS, Call
from code_agent.teams.trial import try_patch
from code_agent.tools.builtin.declare import MAX_TEXT, Refusal
from code_agent.workspace.changes import Changes
from code_agent.workspace.mirror import Mirror
from code_agent.workspace.scopes import Scope
from code_agent.workspace.undo import apply

if TYPE_CHECKING:
    from code_agent.run import Run

_NAMED = 50


def summary(changes: Changes) -> str:
    more = f" and {len(changes.files) - _NAMED} more" if len(changes.files) > _NAMED else ""
    return ", ".join(f"{file.path} ({file.change})" for file in changes.files[:_NAMED]) + more


async def so_far(run: "Run", mirror: Mirror | None) -> Changes:
    """The change of a task that is in a copy, as the origin would take it."""
    if not (run.reporter and mirror):
        return Changes()
    changes = await run.reporter.so_far()
    return await asyncio.to_thread(mirror.homeward, changes)


class _Inspection(TaskHost):
    """It takes no diff for each call, which would start git once a file."""

    def _may_write(self, call: Call) -> bool:
        return False


async def deliver(run: "Run", changes: Changes, call_id: str, note: Callable[[], Awaitable[object]]) -> str:
    """All of the patch, or a Refusal and none. `note` is called once it is in, even if this is cancelled."""
    root = run.plan.policy.folders[0]
    tools = {tool.name: tool for tool in run.setups.tools.values() if tool.name in WRITERS}
    host, passed = _Inspection(run, tools, call_id), list[str]()

    async def move() -> None:
        await apply(root, trial.patch)
        await note()

    async def finish(output: str, *, is_error: bool = False) -> list[str]:
        remarks = []
        for each in passed:
            remarks.append(await host.finish(each, output, is_error=is_error))
            await asyncio.sleep(0)
        return remarks

    try:
        trial = await try_patch(root, changes.patch, partial(_shown, run))  # nobody is asked about a conflict
        for number, (name, arguments) in enumerate(trial.writes, 1):
            decision = await host.decide(call := Call(f"{call_id}-{number}", name, arguments, "apply_patch"))
            if not decision.allowed:
                raise Refusal(f"Nothing was applied, because of {arguments['file_path']}. {decision.reason}")
            passed.append(call.id)
            if decision.changed:
                raise Refusal(f"Nothing was applied: a callback changed {arguments['file_path']}'s edit.")
            await asyncio.sleep(0)  # a gate with nobody to ask never lets the event loop run
        scope = Scope(None if "PostToolUse" in run.plan.overrides.hooks else trial.paths)
        if run.reporter:
            await run.reporter.before_write(scope, trial.paths)
        moving = asyncio.create_task(move())
        try:
            await asyncio.shield(moving)
            remarks = await finish("Applied.")
        finally:
            await asyncio.wait([moving])  # files that moved after the task's last diff would not be in it
            if run.reporter:
                await run.reporter.after_write(scope, host._emit_late)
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
        host.close()
    merged = ", ".join(trial.merged[:_NAMED])
    caution = merged and f"Merged with other changes, so check the result: {merged}."
    return "\n".join(filter(None, [f"Applied: {summary(changes)}.", caution, *dict.fromkeys(remarks)]))


def _shown(run: "Run", path: Path, content: bytes) -> str:
    if run.plan.policy.unreadable(path):
        return "[not shown, since a rule keeps this file from being read]"
    if b"\0" in content:
        return f"[a binary file of {len(content):,} bytes]"
    return run.conceal(content.decode(errors="replace"))
