"""Decides one call: the caller's hooks, then the policy, then the approver. Whatever fails, denies."""

import asyncio
import copy
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from code_agent._runtime.hooks import ask_hook
from code_agent._runtime.state import TaskState
from code_agent._runtime.workspace import Workspace
from code_agent._system.callbacks import being_cancelled, invoke
from code_agent.errors import TaskError
from code_agent.events import StatusEvent
from code_agent.permissions.calls import Allow, ApprovalRequest, BadInput, Call, Cause, Deny, path_arguments
from code_agent.permissions.hooks import Answer, Hook
from code_agent.permissions.policy import Policy, Question, Reach, Verdict
from code_agent.permissions.repo_rules import judge_call
from code_agent.tools.builtin import preview

log = logging.getLogger("code_agent")

_MAX_PATH = 4096
_MAX_PATHS = 200
_LONG_LINE = 2000
"""A longer command is parsed in a thread."""


class CallDenied(Exception):
    """The call must not run."""

    def __init__(self, reason: str, *causes: Cause, rule: str | None = None) -> None:
        self.reason, self.causes, self.rule = reason, causes or (Cause("other"),), rule


@dataclass(frozen=True, slots=True)
class Permit:
    """The call may run, with these arguments."""

    call: Call
    reach: Reach
    asked: tuple[str, ...] = ()
    """Why it needed approval, if it did."""
    context: str = ""
    """What hooks want the model to know."""


class Gate:
    """One task's gate."""

    def __init__(
        self, task: TaskState, said: Callable[[], tuple[str, ...]], parent: "Gate | None" = None
    ) -> None:
        """With a `parent`, it asks that task's approver in that task's name, one question at a time."""
        self._task, self._overrides = task, task.plan.overrides
        self._asker: TaskState = parent._asker if parent else task
        self._said: Callable[[], tuple[str, ...]] = parent._said if parent else said
        self._options = self._asker.plan.options
        self._always: set[tuple[str, str]] = set()
        self._one_question_at_a_time: asyncio.Lock = (
            parent._one_question_at_a_time if parent else asyncio.Lock()
        )

    def canonical(self, call: Call, workspace: Workspace) -> Call:
        """The call with its path made absolute. Raises BadInput."""
        if workspace.mounts:
            call = workspace.mounts.address(call)
        if call.kind == "execute":
            command = call.input.get("command")
            if not isinstance(command, str) or "\0" in command:
                raise BadInput("Bash needs a command, as text without NUL characters.")
        absolute: dict[str, Any] = {}
        for key in path_arguments(call.name):
            written = call.input.get(key) or ("." if key == "path" else None)
            if key != "file_paths":
                absolute[key] = _absolute(written, workspace.root, f"{call.name} needs {key}, as a path.")
            elif isinstance(written, list) and len(written) <= _MAX_PATHS:
                absolute[key] = [
                    _absolute(each, workspace.root, f"Each of {key} must be a path.") for each in written
                ]
            else:
                raise BadInput(f"{call.name} needs {key}, as a list of 1 to {_MAX_PATHS} paths.")
        return replace(call, input={**call.input, **absolute}) if absolute else call

    async def admit(self, call: Call, workspace: Workspace, *, read_only: bool = False) -> Permit:
        """Judge a canonical call. Raises Refusal."""
        try:
            return await self._admit(call, workspace, read_only)
        except CallDenied:
            raise
        except TimeoutError as error:
            raise CallDenied("It needs approval, and no answer came in time.") from error
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and being_cancelled():
                raise
            log.error("Denied a %s call because its check failed.", call.name, exc_info=error)
            raise CallDenied(f"Its permission check failed with {type(error).__name__}.") from error

    def follows(self, call: Call) -> bool:
        """Whether a hook will run after this call."""
        return bool(self._hooks("PostToolUse", call))

    async def after(self, call: Call, workspace: Workspace, output: str) -> str:
        """Run the PostToolUse hooks. Returns what they want the model to know. Raises TaskError."""
        notes = []
        for hook in self._hooks("PostToolUse", call):
            try:
                answer = await self._ask(hook, "PostToolUse", call, workspace, tool_response=output)
            except Exception:
                log.exception("A PostToolUse hook failed.")
                continue
            notes += [answer.reason, answer.context]
            if answer.replaces:  # passed over, a hook that redacts would let the model see all
                raise TaskError(
                    "bad_request",
                    f"A hook's {answer.replaces} cannot be honoured, so the task was stopped. "
                    "Deny the call, or change its input, in a PreToolUse hook.",
                )
        return "\n".join(filter(None, notes))

    async def _admit(self, call: Call, workspace: Workspace, read_only: bool) -> Permit:
        answered: set[str] = set()
        while True:
            call, extra, context = await self._before(call, workspace)
            if guard := self._overrides.guard:
                async with asyncio.timeout(self._options.approval_timeout):
                    call = self._obey(
                        call, workspace, await guard(replace(call, input=copy.deepcopy(call.input)))
                    )
            verdict = await _judge(workspace.policy, call, read_only)
            if verdict.denial:
                raise CallDenied(verdict.denial.reason, verdict.denial.cause)
            # Whoever changed the arguments has seen them, so only a new kind of question is asked again.
            questions = [each for each in (*extra, *verdict.questions) if each.reason not in answered]
            approved = await self._approve(call, workspace, questions) if questions else call
            if approved.input == call.input:
                return Permit(call, verdict.reach, (*answered, *(each.reason for each in questions)), context)
            answered |= {each.reason for each in questions}
            call = approved

    def _obey(self, call: Call, workspace: Workspace, answer: object) -> Call:
        if isinstance(answer, Allow):
            return (
                call
                if answer.input is None
                else self.canonical(replace(call, input=dict(answer.input)), workspace)
            )
        if answer is True:
            return call
        raise CallDenied(
            (answer.reason if isinstance(answer, Deny) else "") or "The user said no.", Cause("refused")
        )

    def _hooks(self, event: str, call: Call) -> list[Hook]:
        return [
            hook for hook in self._overrides.hooks.get(event, ()) if hook.matches(call.name, call.vendor_name)
        ]

    async def _ask(self, hook: Hook, event: str, call: Call, workspace: Workspace, **more: str) -> Answer:
        fields = {
            "tool_name": call.name,
            "tool_input": copy.deepcopy(dict(call.input)),
            "tool_use_id": call.id,
        }
        return await ask_hook(hook, event, workspace, fields | more, self._asker)

    async def _before(self, call: Call, workspace: Workspace) -> tuple[Call, list[Question], str]:
        questions, context = [], []
        for hook in self._overrides.hooks.get("PreToolUse", ()):
            if not hook.matches(call.name, call.vendor_name):
                continue
            try:
                answer = await self._ask(hook, "PreToolUse", call, workspace)
            except TimeoutError:
                raise CallDenied(f"A hook did not answer within {hook.timeout} s.", Cause("hook")) from None
            if answer.refuses or answer.ends_task:
                raise CallDenied(answer.reason or "A hook refused it.", Cause("hook"))
            if odd := answer.decisions - {"allow", "approve", "ask"}:
                raise CallDenied(
                    f'A hook answered "{odd.pop()}"; it must be "allow", "deny" or "ask".', Cause("hook")
                )
            if "ask" in answer.decisions:
                questions.append(
                    Question(Cause("hook"), f"a hook asks{answer.reason and ': ' + answer.reason}", call.name)
                )
            call = self._obey(call, workspace, Allow(input=answer.input))
            context.append(answer.context)
        return call, questions, "\n".join(filter(None, context))

    async def _approve(self, call: Call, workspace: Workspace, questions: list[Question]) -> Call:
        approver, asks = self._options.on_approval, self._overrides.asks
        rule = questions[0].rule if len({each.rule for each in questions}) == 1 else None
        reason = ", and ".join(each.reason for each in questions)
        causes = tuple(dict.fromkeys(each.cause for each in questions))
        if approver is None and asks == "guard" and self._overrides.guard:
            return call  # the guard has just allowed it
        if approver is None or asks == "deny":
            reason = f"It needs approval, because {reason}, and there is nobody to ask."
            raise CallDenied(reason, *causes, Cause("nobody_to_ask"), rule=rule)
        async with self._one_question_at_a_time:
            keys = {(each.reason, each.subject) for each in questions}
            if keys <= self._always:
                return call
            mounts = workspace.mounts
            to_thread = mounts.to_thread if mounts else asyncio.to_thread
            request = ApprovalRequest(
                task_id=self._asker.id,
                call_id=call.id,
                name=call.name,
                input=copy.deepcopy(dict(call.input)),
                reason=reason,
                rule=rule,
                causes=causes,
                prompts=self._said(),
                workspace=str(workspace.root),
                widens=any(each.widens for each in questions),
                diff=await to_thread(preview, call.name, call.input, mounts) if call.kind == "edit" else None,
            )
            self._task.stream.push(StatusEvent(phase="awaiting_approval", detail=reason))
            try:
                answer = await invoke(approver, request, timeout=self._options.approval_timeout)
            finally:
                self._task.stream.push(StatusEvent(phase="running"))
            try:
                approved = self._obey(call, workspace, answer)
            except CallDenied as refusal:
                raise CallDenied(refusal.reason, *causes, *refusal.causes, rule=rule) from None
            # Otherwise the very call that the approver corrected would run unasked the next time.
            if isinstance(answer, Allow) and answer.always and approved.input == call.input:
                self._always |= keys
            return approved


async def _judge(policy: Policy, call: Call, read_only: bool) -> Verdict:
    if call.kind == "execute" and len(call.input["command"]) > _LONG_LINE:
        return await asyncio.to_thread(judge_call, policy, call, read_only)
    return judge_call(policy, call, read_only)


def _absolute(written: object, root: Path, complaint: str) -> str:
    if not isinstance(written, str) or not written or "\0" in written or len(written) > _MAX_PATH:
        raise BadInput(complaint)
    joined = os.path.join(root, os.path.expanduser(written))
    path = "/" + os.path.normpath(joined).lstrip("/")
    # Vendors differ on which of the two files such a path means.
    if ".." in joined and os.path.realpath(path) != os.path.realpath(joined):
        raise BadInput(f"{written} goes through a symbolic link and then up; give the file's real path.")
    return path
