"""Takes each of Codex's tool calls to the core: lent tools, patches and a trusted repo's MCP tools."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from code_agent.adapter import Host, Setup
from code_agent.errors import TaskError
from code_agent.permissions.calls import Call
from code_agent_codex import lending, patches
from code_agent_codex.settings import Json

_NOT_APPLIED = "The patch was not applied: it does not match the files."


@dataclass(slots=True)
class _Passed:
    """A call of Codex's own that was allowed and has not ended."""

    call_ids: list[str]
    paths: set[str] | None = None
    """For a patch, the real paths that it may touch."""
    item: Json = field(default_factory=dict)
    """Codex's own account of it, once it has started."""


class Gate:
    def __init__(self, setup: Setup, host: Host, lent: Mapping[str, str], binary: Path) -> None:
        self._setup = setup
        self._host = host
        self._lent = lent
        self._binary = binary
        self._passed: dict[str, _Passed] = {}
        self.seen: set[str] = set()
        """Codex's ids of the calls that have been reported."""

    def waves_through(self, name: str) -> bool:
        """Lent tools are judged when they run, and code mode's own two only call other tools."""
        return name in self._lent or name in ("exec", "wait")

    async def run_lent(self, params: Json) -> Json:
        call_id, name, arguments = params["callId"], params["tool"], params["arguments"]
        self.seen.add(call_id)
        arguments = arguments if isinstance(arguments, dict) else {}
        if name == lending.SHELL:
            arguments = lending.bash_arguments(arguments)
            if isinstance(command := arguments.get("command"), str):
                arguments["command"] = lending.with_patcher(command, self._binary, self._setup.scratch)
        key = self._lent.get(name, name)
        return lending.response(await self._host.call_tool(key, arguments, call_id=call_id, vendor_name=name))

    async def before(self, call_id: str, name: str, arguments: Any) -> Json:
        """The PreToolUse hook's answer."""
        self.seen.add(call_id)
        if name == "apply_patch":
            return await self._before_patch(call_id, arguments["command"])
        if not (self._setup.trust_repo and name.startswith("mcp__")):
            return self._refuse(call_id, name, arguments, f"{name} is not available. Use the other tools.")
        decision = await self._host.decide(self._calls(call_id, name, arguments)[0])
        if not decision.allowed:
            return _denial(decision.reason)
        self._passed[call_id] = _Passed([call_id])
        return _permission(decision.input) if decision.changed else {}

    async def _before_patch(self, call_id: str, patch: str) -> Json:
        try:
            sections = patches.parse(patch)
        except ValueError as error:
            return self._refuse(call_id, "apply_patch", patch, f"The patch is not valid: {error}.")
        calls = self._calls(call_id, "apply_patch", patch)
        passed = _Passed([], paths := set[str]())
        refusal = None
        for index, section in enumerate(sections):
            inputs, changed = [], False
            for _ in section.calls():
                call = calls[len(passed.call_ids)]
                passed.call_ids.append(call.id)
                if refusal is not None:
                    self._host.rejected(call, f"No file of this patch was changed. {refusal}")
                elif (decision := await self._host.decide(call)).allowed:
                    inputs.append(decision.input)
                    changed |= decision.changed
                    paths.add(os.path.realpath(self._setup.workspace / decision.input["file_path"]))
                else:
                    refusal = decision.reason
                    for earlier in passed.call_ids[:-1]:
                        await self._host.finish(earlier, f"No file was changed. {refusal}", is_error=True)
            if changed and refusal is None:
                try:
                    sections[index] = section.rewritten(inputs)
                except (ValueError, KeyError, AttributeError) as error:
                    refusal = f"The approver changed the call in a way that no patch can express: {error!r}."
                    await self._finish(passed, refusal, is_error=True)
        if refusal is not None:
            return _denial(refusal)
        self._passed[call_id] = passed
        return _permission({"command": patches.render(sections)})

    def approves(self, call_id: str) -> bool:
        """Whether a patch, as Codex itself has read it, touches only what the gate allowed."""
        if call_id not in self.seen:
            raise TaskError("internal", "Codex skipped the permission hook, so its patch was stopped.")
        passed = self._passed.get(call_id)
        if not (passed and passed.paths and passed.item):
            return False
        ends = ((change["path"], change["kind"].get("move_path")) for change in passed.item["changes"])
        return all(os.path.realpath(path) in passed.paths for pair in ends for path in pair if path)

    def expects(self, server: str) -> bool:
        """Whether a call that the gate allowed is under way on that MCP server."""
        return any(each.item.get("server") == server for each in self._passed.values())

    async def progressed(self, item: Json) -> None:
        """Note a patch's or an MCP call's item. A success ends in `after`; a failure never gets there."""
        if passed := self._passed.get(item["id"]):
            passed.item = item
            if item["status"] == "declined":
                await self.fail(item["id"], "The patch was not applied: use plain paths, without '..'.")
            elif item["status"] == "failed":
                cause = (item.get("error") or {}).get("message") or _text(item.get("result") or "")
                await self.fail(item["id"], cause or "The patch could not be written in full.")
        elif item["status"] == "completed" and item["id"] not in self.seen:
            await self._host.finish(item["id"], "")

    async def after(self, call_id: str, output: Any) -> Json:
        """The PostToolUse hook's answer."""
        passed = self._passed.pop(call_id, None)
        remark = await self._finish(passed, _text(output), is_error=False) if passed else ""
        return (
            {"hookSpecificOutput": {"hookEventName": "PostToolUse", "additionalContext": remark}}
            if remark
            else {}
        )

    async def fail(self, call_id: str, output: str) -> None:
        if passed := self._passed.pop(call_id, None):
            await self._finish(passed, output, is_error=passed.item.get("status") != "completed")

    async def settle(self, output: str = _NOT_APPLIED) -> bool:
        """End the patches that never started. Codex runs one at a time, and drops a misfit in silence."""
        dropped = [call_id for call_id, passed in self._passed.items() if passed.paths and not passed.item]
        for call_id in dropped:
            await self.fail(call_id, output)
        return bool(dropped)

    def rejected(self, call_id: str, name: str, arguments: Any, message: str) -> None:
        for call in self._calls(call_id, name, arguments):
            self._host.rejected(call, message)

    def _refuse(self, call_id: str, name: str, arguments: Any, message: str) -> Json:
        self.rejected(call_id, name, arguments, message)
        return _denial(message)

    async def _finish(self, passed: _Passed, output: str, *, is_error: bool) -> str:
        remarks = [await self._host.finish(each, output, is_error=is_error) for each in passed.call_ids]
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
        if name in lending.SHELLS:
            return [Call(call_id, "Bash", lending.bash_arguments(arguments), name)]
        if name in self._lent:
            return [Call(call_id, self._setup.tools[self._lent[name]].name, arguments, name)]
        canonical = name.removeprefix("mcp__").replace("__", ".", 1) if name.startswith("mcp__") else name
        return [Call(call_id, canonical, arguments, name)]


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
