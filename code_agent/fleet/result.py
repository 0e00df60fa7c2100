"""The Result of a task that ran on a worker."""

import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from code_agent._workspace.changes import Changes
from code_agent._workspace.disk import display
from code_agent._workspace.patch import describe
from code_agent.errors import CodeAgentError, TaskError
from code_agent.result import Delivery, Result

if TYPE_CHECKING:
    from code_agent.fleet.state import LogState


@dataclass(frozen=True, slots=True, kw_only=True)
class FleetResult(Result):
    """Its `repo_path` was the worker's clone, which is gone."""

    commit: str
    """What the patch applies to. Empty if the repo was never cloned."""
    attempts: int
    """How many workers took the task."""
    _steps: Sequence[bytes] = field(repr=False, compare=False)
    """The patch, or its parts in order if no worker was left to make the net change."""

    async def apply(self, repo_path: str | os.PathLike[str] | None = None) -> None:
        """Bring the change to a clone on this machine, all or nothing. Raises ConflictError."""
        await self._move(repo_path, applied=True)

    async def undo(self, repo_path: str | os.PathLike[str] | None = None) -> None:
        """Take the change out of a clone that it was applied to. Raises ConflictError."""
        await self._move(repo_path, applied=False)

    async def _move(self, repo_path: str | os.PathLike[str] | None, *, applied: bool) -> None:
        if not repo_path:
            raise CodeAgentError(
                "This task ran in a worker's clone, which is gone. "
                f"Name a clone of your own: {'apply' if applied else 'undo'}(path)."
            )
        if not (folder := Path(repo_path).expanduser().resolve()).is_dir():
            raise CodeAgentError(f"The folder {repo_path} does not exist.")

        async def deliver(patch: bytes, applied: bool) -> None:
            step = replace(
                self, repo_path=folder, patch=patch, _delivery=Delivery(None, not applied, Changes())
            )
            await step._deliver(applied=applied)

        async with AsyncExitStack() as back:
            for patch in self._steps if applied else reversed(self._steps):
                await deliver(patch, applied)
                back.push_async_callback(deliver, patch, not applied)
            back.pop_all()
        self._delivery.applied = applied


def result_of(task_id: str, state: "LogState", output: object) -> FleetResult:
    """It reads the whole patch, so it blocks."""
    ending, patch = state.ending, state.patch
    assert ending
    files = describe(patch, lambda path: display(path) in state.unreadable) if patch else []
    return FleetResult(
        task_id=task_id,
        session_id=task_id,
        adapter=state.latest.adapter,
        repo_path=Path(state.latest.workspace or os.devnull),
        status=ending.status,
        text=ending.text,
        output=output,
        error=TaskError(ending.code, ending.message) if ending.code else None,
        patch=patch,
        files=sorted(files, key=lambda file: file.path),
        change=ending.change,
        outside_patch=list(ending.outside_patch),
        tool_calls=state.calls,
        denials=state.denials,
        todos=state.todos,
        usage=state.latest.usage,
        duration_s=state.latest.seconds,
        check=ending.check,
        commit=state.latest.commit,
        attempts=state.workers,
        _steps=state.patches if ending.patch is None else [patch],
        _isolated=True,
        _delivery=Delivery(None, False, Changes()),
    )
