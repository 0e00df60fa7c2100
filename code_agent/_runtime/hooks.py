"""Runs the caller's hooks for a task's turns. The gate runs those for its calls."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from code_agent._runtime.state import TaskState
from code_agent._runtime.workspace import Workspace
from code_agent.errors import TaskError
from code_agent.permissions.hooks import Answer, Hook
from code_agent.prompts import Parts
from code_agent.sessions.records import URGING

log = logging.getLogger("code_agent")


async def ask_hook(
    hook: Hook, event: str, workspace: Workspace, fields: Mapping[str, Any], task: TaskState
) -> Answer:
    """Call one hook. An answer of `{"continue": False}` ends `task`."""
    payload = {
        "hook_event_name": event,
        "session_id": task.recorder.session_id,
        "cwd": str(workspace.root),
        "permission_mode": workspace.policy.mode,
        **fields,
    }
    answer = Answer.of(await hook(payload, fields.get("tool_use_id")))
    if answer.ends_task and event != "Stop":  # there, the task is ending anyway
        task.stop(reason=answer.reason or f"A {event} hook ended the task.")
    return answer


class TurnHooks:
    def __init__(self, task: TaskState, workspace: Callable[[], Workspace]) -> None:
        """`workspace` gives the present one."""
        self._task, self._workspace, self._hooks = task, workspace, task.plan.merged.turn_hooks
        self._compacting: list[asyncio.Task[None]] = []

    async def prompt_submitted(self, parts: Parts) -> str | None:
        """What the hooks add for the model; None if one refused the prompt, which ends the task."""
        added = []
        for hook in self._hooks.get("UserPromptSubmit", ()):
            prompt = "\n\n".join(part for part in parts if isinstance(part, str))
            try:
                answer = await self._ask(hook, "UserPromptSubmit", prompt=prompt)
                if not answer.refuses and (answer.decisions - {"allow", "approve"} or answer.input):
                    raise ValueError("it can only add context, or refuse the prompt")
            except Exception as error:  # it may be what keeps a secret from the model
                self._task.stop(TaskError("internal", f"A UserPromptSubmit hook failed: {error!r}."))
                return None
            if answer.refuses or answer.ends_task:
                self._task.stop(reason=answer.reason or "A UserPromptSubmit hook refused the prompt.")
                return None
            added.append(answer.context)
        return "\n\n".join(filter(None, added))

    async def stopping(self, text: str, *, again: bool) -> str | None:
        """The next prompt, if a hook wants the model to go on. `again` says that one has before."""
        if "Stop" not in self._hooks:
            return None
        # Otherwise a file that a formatter touches here would count as somebody else's.
        async with self._workspace().writing([], self._task.report, anywhere=True):
            answers = await self._ask_each("Stop", stop_hook_active=again, last_assistant_message=text)
        reasons = [answer.reason or "Go on." for answer in answers if answer.refuses]
        reasons += filter(None, (answer.context for answer in answers))
        if not reasons or any(answer.ends_task for answer in answers):
            return None
        return URGING + "\n".join(reasons)

    def compacting(self) -> None:
        async def tell() -> None:
            with suppress(asyncio.CancelledError):
                await self._ask_each("PreCompact", trigger="auto", custom_instructions=None)

        if "PreCompact" in self._hooks:
            self._compacting.append(self._task.beside(tell()))

    def abort(self) -> None:
        for each in self._compacting:
            each.cancel()

    async def _ask_each(self, event: str, **fields: Any) -> list[Answer]:
        """A hook that fails stops neither the others nor the task."""
        answers = []
        for hook in self._hooks[event]:
            try:
                if hook.matches(fields.get("trigger", "")):
                    answers.append(await self._ask(hook, event, **fields))
            except Exception:
                log.exception("A %s hook failed; the task goes on.", event)
        return answers

    async def _ask(self, hook: Hook, event: str, **fields: Any) -> Answer:
        with self._task.limits.waiting(), (workspace := self._workspace()).inside():
            return await ask_hook(hook, event, workspace, fields, self._task)
