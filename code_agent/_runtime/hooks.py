"""Runs the caller's hooks for a task's turns. The gate runs those for its calls."""

import logging
from collections.abc import Mapping
from typing import Any

from code_agent._runtime.state import TaskState
from code_agent._runtime.workspace import Workspace
from code_agent.errors import TaskError
from code_agent.permissions.hooks import Answer, Hook
from code_agent.prompts import Parts

log = logging.getLogger("code_agent")

URGING = "A Stop hook asks you to go on:\n"
"""Starts a `user` message that a hook wrote."""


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
    def __init__(self, task: TaskState, workspace: Workspace) -> None:
        self._task, self._workspace, self._hooks = task, workspace, task.plan.merged.turn_hooks

    async def prompt_submitted(self, parts: Parts) -> str | None:
        """What the hooks add for the model; None if one refused the prompt, which ends the task."""
        if "UserPromptSubmit" not in self._hooks:
            return ""
        prompt = "\n\n".join(part for part in parts if isinstance(part, str))
        try:
            answers = await self._ask("UserPromptSubmit", prompt=prompt)
        except Exception as error:  # it may be what keeps a secret from the model
            self._task.stop(TaskError("internal", f"A UserPromptSubmit hook failed: {error!r}."))
            return None
        for answer in (answer for answer in answers if answer.refuses):
            self._task.stop(reason=answer.reason or "A UserPromptSubmit hook refused the prompt.")
            return None
        return "\n\n".join(filter(None, (answer.context for answer in answers)))

    async def stopping(self, text: str, *, again: bool) -> str | None:
        """The next prompt, if a hook wants the model to go on. `again` says that one has before."""
        answers = await self._ask_leniently("Stop", stop_hook_active=again, last_assistant_message=text)
        reasons = [answer.reason or "Go on." for answer in answers if answer.refuses]
        if not reasons or any(answer.ends_task for answer in answers):
            return None
        return URGING + "\n".join(reasons)

    def compacting(self) -> None:
        async def tell() -> None:
            await self._ask_leniently("PreCompact", trigger="auto", custom_instructions=None)

        if "PreCompact" in self._hooks:
            self._task.beside(tell())

    async def _ask_leniently(self, event: str, **fields: Any) -> list[Answer]:
        try:
            return await self._ask(event, **fields)
        except Exception:
            log.exception("A %s hook failed; the task goes on.", event)
            return []

    async def _ask(self, event: str, **fields: Any) -> list[Answer]:
        if event not in self._hooks:
            return []
        with self._task.limits.waiting(), self._workspace.inside():
            return [
                await ask_hook(hook, event, self._workspace, fields, self._task)
                for hook in self._hooks[event]
            ]
