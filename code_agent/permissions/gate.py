"""Decides one call: the caller's hooks, then the policy, then the approver. Whatever fails, denies."""

import asyncio
import copy
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic.alias_generators import to_camel

from code_agent.adapter import Overrides
from code_agent.callbacks import being_cancelled, invoke
from code_agent.errors import TaskError
from code_agent.events import Event, StatusEvent
from code_agent.options import Options
from code_agent.permissions.calls import WRITERS, Allow, ApprovalRequest, Call, Deny, path_arguments
from code_agent.permissions.policy import Policy, Question, Reach, Verdict
from code_agent.permissions.repo_rules import judge_call
from code_agent.tools.builtin import preview

log = logging.getLogger("code_agent")

_REPLACES = ("updatedToolOutput", "updatedMCPToolOutput")
_MAX_PATH = 4096
_MAX_PATHS = 200
_LONG_LINE = 2000
"""A longer command is parsed in a thread."""


class Refusal(Exception):
    """The call must not run."""

    def __init__(self, reason: str, rule: str | None = None) -> None:
        self.reason, self.rule = reason, rule


class BadInput(Exception):
    """The call's arguments make no sense, so it cannot be judged."""


@dataclass(frozen=True, slots=True)
class Permit:
    """The call may run, with these arguments."""

    call: Call
    reach: Reach
    asked: tuple[str, ...] = ()
    """Why it needed approval, if it did."""


class Gate:
    """One task's gate."""

    def __init__(
        self,
        policy: Policy,
        options: Options,
        overrides: Overrides,
        *,
        task_id: str,
        session_id: str,
        emit: Callable[[Event], None],
        said: Callable[[], tuple[str, ...]] = tuple,
    ) -> None:
        self._said = said
        self._policy, self._options, self._overrides = policy, options, overrides
        self._task_id, self._session_id, self._emit = task_id, session_id, emit
        self._always: set[tuple[str, str]] = set()
        self._one_question_at_a_time = asyncio.Lock()

    def under(self, policy: Policy, overrides: Overrides, emit: Callable[[Event], None]) -> "Gate":
        """A teammate's gate. It asks this task's approver in this task's name, one question at a time."""
        gate = copy.copy(self)
        gate._policy, gate._overrides, gate._emit, gate._always = policy, overrides, emit, set()
        return gate

    def canonical(self, call: Call) -> Call:
        """The call with its path made absolute. Raises BadInput."""
        if self._policy.mounts:
            call = self._policy.mounts.address(call)
        if call.name == "Bash":
            command = call.input.get("command")
            if not isinstance(command, str) or "\0" in command:
                raise BadInput("Bash needs a command, as text without NUL characters.")
        absolute: dict[str, Any] = {}
        for key in path_arguments(call.name):
            written = call.input.get(key) or ("." if key == "path" else None)
            if key != "file_paths":
                absolute[key] = self._absolute(written, f"{call.name} needs {key}, as a path.")
            elif isinstance(written, list) and len(written) <= _MAX_PATHS:
                absolute[key] = [self._absolute(each, f"Each of {key} must be a path.") for each in written]
            else:
                raise BadInput(f"{call.name} needs {key}, as a list of 1 to {_MAX_PATHS} paths.")
        return replace(call, input={**call.input, **absolute}) if absolute else call

    def _absolute(self, written: object, complaint: str) -> str:
        if not isinstance(written, str) or not written or "\0" in written or len(written) > _MAX_PATH:
            raise BadInput(complaint)
        joined = os.path.join(self._policy.folders[0], os.path.expanduser(written))
        path = "/" + os.path.normpath(joined).lstrip("/")
        # Vendors differ on which of the two files such a path means.
        if ".." in joined and os.path.realpath(path) != os.path.realpath(joined):
            raise BadInput(f"{written} goes through a symbolic link and then up; give the file's real path.")
        return path

    async def admit(self, call: Call, *, read_only: bool = False) -> Permit:
        """Judge a canonical call. Raises Refusal."""
        try:
            return await self._admit(call, read_only)
        except Refusal:
            raise
        except TimeoutError as error:
            raise Refusal("It needs approval, and no answer came in time.") from error
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and being_cancelled():
                raise
            log.error("Denied a %s call because its check failed.", call.name, exc_info=error)
            raise Refusal(f"Its permission check failed with {type(error).__name__}.") from error

    async def after(self, call: Call, output: str) -> str:
        """Run the PostToolUse hooks. Returns what they want the model to know. Raises TaskError."""
        notes = []
        for hook in self._overrides.hooks.get("PostToolUse", ()):
            if hook.matches(call.name, call.vendor_name):
                try:
                    answer = await hook(
                        self._payload("PostToolUse", call) | {"tool_response": output}, call.id
                    )
                    specific = answer.get("hookSpecificOutput", {})
                    notes += [answer.get("reason"), specific.get("additionalContext")]
                except Exception:
                    log.exception("A PostToolUse hook failed.")
                    continue
                # Passed over, a hook that redacts would let the model see all.
                for key in (key for key in _REPLACES if specific.get(key) is not None):
                    raise TaskError(
                        "bad_request",
                        f"A hook's {key} cannot be honoured, so the task was stopped. "
                        "Deny the call, or change its input, in a PreToolUse hook.",
                    )
        return "\n".join(str(note) for note in notes if note)

    async def _admit(self, call: Call, read_only: bool) -> Permit:
        answered: set[str] = set()
        while True:
            call, extra = await self._hooks(call)
            if guard := self._overrides.guard:
                async with asyncio.timeout(self._options.approval_timeout):
                    call = self._obey(call, await guard(replace(call, input=copy.deepcopy(call.input))))
            verdict = await self._judge(call, read_only)
            if verdict.denial:
                raise Refusal(verdict.denial)
            # Whoever changed the arguments has seen them, so only a new kind of question is asked again.
            questions = [each for each in (*extra, *verdict.questions) if each.reason not in answered]
            approved = await self._approve(call, questions) if questions else call
            if approved.input == call.input:
                return Permit(call, verdict.reach, (*answered, *(each.reason for each in questions)))
            answered |= {each.reason for each in questions}
            call = approved

    async def _judge(self, call: Call, read_only: bool) -> Verdict:
        if call.name == "Bash" and len(call.input["command"]) > _LONG_LINE:
            return await asyncio.to_thread(judge_call, self._policy, call, read_only)
        return judge_call(self._policy, call, read_only)

    def _obey(self, call: Call, answer: object) -> Call:
        if isinstance(answer, Allow):
            return call if answer.input is None else self.canonical(replace(call, input=dict(answer.input)))
        if answer is True:
            return call
        raise Refusal((answer.reason if isinstance(answer, Deny) else "") or "The user said no.")

    def _payload(self, event: str, call: Call) -> dict[str, Any]:
        return {
            "hook_event_name": event,
            "session_id": self._session_id,
            "cwd": str(self._policy.folders[0]),
            "permission_mode": self._policy.mode,
            "tool_name": call.name,
            "tool_input": copy.deepcopy(dict(call.input)),
            "tool_use_id": call.id,
        }

    async def _hooks(self, call: Call) -> tuple[Call, list[Question]]:
        questions = []
        for hook in self._overrides.hooks.get("PreToolUse", ()):
            if not hook.matches(call.name, call.vendor_name):
                continue
            try:
                answer = _camel(await hook(self._payload("PreToolUse", call), call.id))
            except TimeoutError:
                raise Refusal(f"A hook did not answer within {hook.timeout} s.") from None
            specific = _camel(answer.get("hookSpecificOutput") or answer)
            choices = {specific.get("permissionDecision"), answer.get("decision"), answer.get("behavior")}
            keys = ("permissionDecisionReason", "reason", "message", "stopReason")
            reason = next((str(text) for key in keys if (text := specific.get(key) or answer.get(key))), "")
            if choices & {"deny", "block"} or False in (answer.get("continue"), answer.get("continue_")):
                raise Refusal(reason or "A hook refused it.")
            for choice in choices - {None, "allow", "approve", "ask"}:
                raise Refusal(f'A hook answered "{choice}"; it must be "allow", "deny" or "ask".')
            if "ask" in choices:
                questions.append(Question(f"a hook asks{reason and ': ' + reason}", call.name))
            call = self._obey(call, Allow(input=specific.get("updatedInput")))
        return call, questions

    async def _approve(self, call: Call, questions: list[Question]) -> Call:
        approver, asks = self._options.on_approval, self._overrides.asks
        rule = questions[0].rule if len({each.rule for each in questions}) == 1 else None
        reason = ", and ".join(each.reason for each in questions)
        if approver is None and asks == "guard" and self._overrides.guard:
            return call  # the guard has just allowed it
        if approver is None or asks == "deny":
            raise Refusal(f"It needs approval, because {reason}, and there is nobody to ask.", rule)
        async with self._one_question_at_a_time:
            keys = {(each.reason, each.subject) for each in questions}
            if keys <= self._always:
                return call
            mounts = self._policy.mounts
            to_thread = mounts.to_thread if mounts else asyncio.to_thread
            request = ApprovalRequest(
                task_id=self._task_id,
                call_id=call.id,
                name=call.name,
                input=copy.deepcopy(dict(call.input)),
                reason=reason,
                rule=rule,
                prompts=self._said(),
                workspace=str(self._policy.folders[0]),
                widens=any(each.widens for each in questions),
                diff=await to_thread(preview, call.name, call.input, mounts)
                if call.name in WRITERS
                else None,
            )
            self._emit(StatusEvent(phase="awaiting_approval", detail=reason))
            try:
                answer = await invoke(approver, request, timeout=self._options.approval_timeout)
            finally:
                self._emit(StatusEvent(phase="running"))
            try:
                approved = self._obey(call, answer)
            except Refusal as refusal:
                raise Refusal(refusal.reason, rule) from None
            # Otherwise the very call that the approver corrected would run unasked the next time.
            if isinstance(answer, Allow) and answer.always and approved.input == call.input:
                self._always |= keys
            return approved


def _camel(answer: Mapping[str, Any]) -> dict[str, Any]:
    return {to_camel(key): value for key, value in answer.items()}
