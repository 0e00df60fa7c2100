"""Takes each of Codex's tool calls to the core: our tools, patches and a trusted repo's MCP tools."""

import asyncio
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from code_agent.adapter import SHELL, Call, Host, Place, Setup, TaskError
from code_agent.adapter.support import dotted
from code_agent_codex import dynamic_tools, patcher, patches
from code_agent_codex.originals import Originals
from code_agent_codex.settings import Json

_NOT_APPLIED = "The patch was not applied: it does not match the files."
_ODD_PATH = "The patch was not applied: use plain paths, without '..'."


@dataclass(slots=True)
class _AllowedCall:
    """A call of Codex's own that was allowed and has not ended."""

    call_ids: list[str]
    paths: set[str] | None = None
    """For a patch, the real paths that it may touch."""
    item: Json = field(default_factory=dict)
    """Codex's own account of it, once it has started."""
    sections: Sequence[patches.Section] = ()
    ended: Callable[[], None] = lambda: None
    output: str | None = None
    """What the model is told in place of Codex's output."""
    originals: Originals | None = None

    def covers(self, paths: Iterable[str]) -> bool:
        return all(os.path.realpath(path) in (self.paths or ()) for path in paths)


class ToolBridge:
    """One thread's. The core judges each call; this reports them and answers Codex's hooks."""

    def __init__(self, setup: Setup, host: Host, binary: Path, *, patches: bool) -> None:
        self._setup = setup
        self._host = host
        self._binary = binary
        self.patches = patches
        """Whether the model has `apply_patch`."""
        self.trusts_repo = setup.trust_repo
        self.offered = dynamic_tools.offered_names(setup.tools, patches=patches)
        """The keys of `Setup.tools`, by the names that the model sees."""
        self._allowed: dict[str, _AllowedCall] = {}
        self.seen: set[str] = set()
        """Codex's ids of the calls that have been reported."""

    def offers(self, name: str) -> bool:
        return name in self.offered

    def line_up(self, name: str) -> Place:
        return self._host.line_up(self.offered.get(name, ""))

    async def run_tool(self, call_id: str, name: str, arguments: Any) -> Json:
        self.seen.add(call_id)
        arguments = arguments if isinstance(arguments, dict) else {}
        if name == dynamic_tools.SHELL_NAME:
            arguments = dynamic_tools.bash_arguments(arguments)
            if isinstance(command := arguments.get("command"), str):
                arguments["command"] = dynamic_tools.with_patcher(command, self._binary, self._setup.scratch)
        key = self.offered.get(name, name)
        return dynamic_tools.response(
            await self._host.call_tool(key, arguments, call_id=call_id, vendor_name=name)
        )

    async def before(self, call_id: str, name: str, arguments: Any, ended: Callable[[], None]) -> Json:
        """The PreToolUse hook's answer. `ended` is called when the call has."""
        self.seen.add(call_id)
        verdict: _AllowedCall | str
        answer: Json = {}
        if name == "apply_patch":
            verdict = await self._judge_patch(call_id, arguments["command"])
        elif not (self.trusts_repo and name.startswith("mcp__")):
            verdict = self.unavailable(call_id, name, arguments)
        else:
            decision = await self._host.decide(self._calls(call_id, name, arguments)[0])
            verdict = _AllowedCall([call_id]) if decision.allowed else decision.reason
            answer = _permission(decision.input) if decision.allowed and decision.changed else {}
        if isinstance(verdict, _AllowedCall) and verdict.sections:
            try:
                verdict.originals = await asyncio.to_thread(
                    Originals, verdict.sections, self._setup.workspace
                )
            except OSError as error:
                await self._finish(verdict, message := f"The patch was not applied: {error}.", is_error=True)
                verdict = message
        if isinstance(verdict, str):
            ended()
            return _denial(verdict)
        verdict.ended = ended
        self._allowed[call_id] = verdict
        return _permission({"command": patches.render(verdict.sections)}) if verdict.sections else answer

    async def apply(self, call_id: str, patch: str) -> Json:
        """Judge and apply a patch ahead of Codex. The outcome is for `replay`."""
        self.seen.add(call_id)
        verdict = await self._judge_patch(call_id, patch)
        if isinstance(verdict, str):
            return {"applied": False, "output": verdict}
        applied, output, workspace = False, _ODD_PATH, self._setup.workspace
        ends = (path for each in verdict.sections for path in (each.path, each.move_to) if path)
        if verdict.covers(os.path.normpath(workspace / path) for path in ends):
            applied, output = await patcher.apply(
                verdict.sections, self._binary, workspace, self._setup.private
            )
        remark = await self._finish(verdict, output, is_error=not applied)
        return {"applied": applied, "output": f"{output}\n{remark}".strip()}

    def replay(self, call_id: str, outcome: Json) -> Json:
        """The PreToolUse hook's answer for such a patch. A hook cannot skip a call, so Codex gets a dummy."""
        if not outcome["applied"]:
            return _denial(outcome["output"])
        dummy = os.path.realpath(self._setup.private / "dummy")
        self._allowed[call_id] = _AllowedCall([], {dummy}, output=outcome["output"])
        return _permission({"command": patches.render([patches.Section("Add", dummy, lines=["+"])])})

    async def _judge_patch(self, call_id: str, patch: str) -> _AllowedCall | str:
        """What may be applied, or why nothing may."""
        try:
            sections = patches.parse(patch)
        except ValueError as error:
            self.rejected(call_id, "apply_patch", patch, message := f"The patch is not valid: {error}.")
            return message
        calls = self._calls(call_id, "apply_patch", patch)
        allowed = _AllowedCall([], paths := set[str](), sections=sections)
        refusal = None
        for index, section in enumerate(sections):
            inputs, changed = [], False
            for _ in section.calls():
                call = calls[len(allowed.call_ids)]
                allowed.call_ids.append(call.id)
                if refusal is not None:
                    self._host.rejected(call, f"No file of this patch was changed. {refusal}")
                elif (decision := await self._host.decide(call)).allowed:
                    inputs.append(decision.input)
                    changed |= decision.changed
                    paths.add(os.path.realpath(self._setup.workspace / decision.input["file_path"]))
                else:
                    refusal = decision.reason
                    for earlier in allowed.call_ids[:-1]:
                        await self._host.finish(earlier, f"No file was changed. {refusal}", is_error=True)
            if changed and refusal is None:
                try:
                    sections[index] = section.rewritten(inputs)
                except (ValueError, KeyError, AttributeError) as error:
                    refusal = f"The approver changed the call in a way that no patch can express: {error!r}."
                    await self._finish(allowed, refusal, is_error=True)
        return allowed if refusal is None else refusal

    def approves(self, call_id: str) -> bool:
        """Whether a patch, as Codex itself has read it, touches only what the gate allowed."""
        if call_id not in self.seen:
            raise TaskError("internal", "Codex skipped the permission hook, so its patch was stopped.")
        allowed = self._allowed.get(call_id)
        if not (allowed and allowed.paths and allowed.item):
            return False
        ends = ((change["path"], change["kind"].get("move_path")) for change in allowed.item["changes"])
        return allowed.covers(path for pair in ends for path in pair if path)

    def expects(self, server: str) -> bool:
        """Whether a call that the gate allowed is under way on that MCP server."""
        return any(each.item.get("server") == server for each in self._allowed.values())

    async def progressed(self, item: Json) -> None:
        """Note a patch's or an MCP call's item. A success ends in `after`; a failure never gets there."""
        if allowed := self._allowed.get(item["id"]):
            allowed.item = item
            if item["status"] == "declined":
                await self.fail(item["id"], _ODD_PATH)
            elif item["status"] == "failed":
                cause = (item.get("error") or {}).get("message") or _text(item.get("result") or "")
                if allowed.originals:
                    undone = await asyncio.to_thread(allowed.originals.restore)
                    cause = f"The patch could not be written in full. {undone}"
                await self.fail(item["id"], cause or "The call failed.")
        elif item["status"] == "completed" and item["id"] not in self.seen:
            await self._host.finish(item["id"], "")

    async def after(self, call_id: str, output: Any) -> Json:
        """The PostToolUse hook's answer."""
        allowed = self._allowed.pop(call_id, None)
        if allowed and allowed.output is not None:
            return {"continue": False, "reason": allowed.output}
        remark = await self._finish(allowed, _text(output), is_error=False) if allowed else ""
        return (
            {"hookSpecificOutput": {"hookEventName": "PostToolUse", "additionalContext": remark}}
            if remark
            else {}
        )

    async def fail(self, call_id: str, output: str) -> None:
        if allowed := self._allowed.pop(call_id, None):
            await self._finish(allowed, output, is_error=allowed.item.get("status") != "completed")

    async def settle(self, output: str = _NOT_APPLIED) -> bool:
        """End the patches that never started. Codex runs one at a time, and drops a misfit in silence."""
        dropped = [
            call_id for call_id, allowed in self._allowed.items() if allowed.paths and not allowed.item
        ]
        for call_id in dropped:
            await self.fail(call_id, output)
        return bool(dropped)

    def close(self) -> None:
        for allowed in self._allowed.values():
            if allowed.originals:
                allowed.originals.release()

    def rejected(self, call_id: str, name: str, arguments: Any, message: str) -> None:
        for call in self._calls(call_id, name, arguments):
            self._host.rejected(call, message)

    def unavailable(self, call_id: str, name: str, arguments: Any) -> str:
        self.rejected(call_id, name, arguments, message := f"{name} is not available. Use the other tools.")
        return message

    def ids(self, call_id: str, name: str, arguments: Any) -> list[str]:
        """The core's ids for a call of Codex's."""
        return [call.id for call in self._calls(call_id, name, arguments)]

    async def _finish(self, allowed: _AllowedCall, output: str, *, is_error: bool) -> str:
        if allowed.originals:
            allowed.originals.release()
        remarks = [await self._host.finish(each, output, is_error=is_error) for each in allowed.call_ids]
        allowed.ended()
        return "\n".join(filter(None, remarks))

    def _calls(self, call_id: str, name: str, arguments: Any) -> list[Call]:
        """The canonical form of a call that Codex names."""
        if name == "apply_patch":
            try:
                parts = [part for section in patches.parse(str(arguments)) for part in section.calls()]
            except ValueError:
                parts = [("Edit", {"patch": arguments})]
            return [Call(f"{call_id}:{n}" if n else call_id, *part, name) for n, part in enumerate(parts)]
        arguments = arguments if isinstance(arguments, dict) else {}
        if name in dynamic_tools.SHELL_NAMES:
            return [Call(call_id, SHELL, dynamic_tools.bash_arguments(arguments), name)]
        if name in self.offered:
            return [Call(call_id, self._setup.tools[self.offered[name]].name, arguments, name)]
        return [Call(call_id, dotted(name), arguments, name)]


def _text(output: Any) -> str:
    if isinstance(output, dict) and isinstance(output.get("content"), list):
        return "\n".join(part.get("text", "") for part in output["content"])
    return output if isinstance(output, str) else json.dumps(output)


def _permission(arguments: Mapping[str, Any]) -> Json:
    answer = {"permissionDecision": "allow", "updatedInput": dict(arguments)}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **answer}}


def _denial(reason: str) -> Json:
    # Codex takes a denial with no reason for a broken hook.
    answer = {"permissionDecision": "deny", "permissionDecisionReason": reason.strip() or "Denied"}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **answer}}
