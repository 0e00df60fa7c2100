"""Sends every tool call to the core: Claude Code's own to be judged, and lent ones to be run."""

import asyncio
import os
from collections.abc import Callable, Mapping
from functools import partial
from io import BytesIO
from typing import Any, cast

from claude_agent_sdk import HookMatcher, PermissionResultAllow, PermissionResultDeny, ToolPermissionContext
from mcp.server import Server
from mcp.types import CallToolRequestParams, CallToolResult, ImageContent, ListToolsResult, TextContent, Tool

from code_agent.adapter import Host, Setup
from code_agent.errors import TaskError
from code_agent.permissions.calls import Call
from code_agent.permissions.hooks import TOOL_EVENTS, Hook
from code_agent.tools.tool import ToolOutput
from code_agent_claude.calls import CallQueue, canonical
from code_agent_claude.launch import FOREVER, SERVER, lent_tools
from code_agent_claude.shell import Shell

Json = Mapping[str, Any]

_ABANDONED = "The call was not run, because the reply that made it broke off."
_KEPT_BYTES = 14_000
"""Of each end of a long output. Both together stay under the size at which Claude Code cuts."""


class Gate:
    """The callbacks of one connection."""

    def __init__(
        self, setup: Setup, host: Host, queue: CallQueue, shell: Shell, fail: Callable[[Exception], None]
    ) -> None:
        self._setup, self._host, self._queue, self._shell, self._fail = setup, host, queue, shell, fail
        self._lent = dict.fromkeys(lent_tools(setup))
        self._taken: dict[str, Call] = {}
        """Calls that the core knows of, until their result is in the stream."""

    def options(self) -> dict[str, Any]:
        """The fields of ClaudeAgentOptions that attach it."""
        # After a hook on the lent Edit, the model would be told that the hook changed the file.
        after = HookMatcher("^(?!Edit$)", [cast(Any, self._after)], FOREVER)
        hooks: dict[str, list[HookMatcher]] = {
            # A hook that fails lets the call through, unless it is marked so.
            "PreToolUse": [HookMatcher(hooks=[cast(Any, self._before)], on_failure="block")],
            "PostToolUse": [after],
            "PostToolUseFailure": [after],
        }
        for event, theirs in self._setup.hooks.items():
            if event not in TOOL_EVENTS:
                hooks.setdefault(event, []).extend(
                    HookMatcher(hook.matcher, [cast(Any, partial(self._relay, hook))], hook.timeout)
                    for hook in theirs
                )
        server = Server(SERVER, on_list_tools=self._list, on_call_tool=self._run)
        return {
            "hooks": hooks,
            "can_use_tool": self._decide,
            "mcp_servers": {SERVER: {"type": "sdk", "name": SERVER, "instance": server}}
            if self._lent
            else {},
        }

    async def ended(self, block: Json) -> None:
        """Take a result from the stream. Most are reported by now; the rest never reached a hook."""
        call_id, is_error = block["tool_use_id"], bool(block.get("is_error"))
        text = _text(block.get("content")).removeprefix("<tool_use_error>").removesuffix("</tool_use_error>")
        if is_error and call_id not in self._taken:
            self._queue.refuse(call_id, text)
            return
        self._taken.pop(call_id, None)
        await self._host.finish(call_id, text, is_error=is_error)
        self._queue.end(call_id)

    async def _before(self, payload: Json, call_id: str, context: object) -> Json:
        # Without "ask", reads and commands that look harmless never reach can_use_tool.
        answer = "allow" if payload["tool_name"] in self._lent else "ask"
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": answer}}

    async def _decide(
        self, name: str, arguments: dict[str, Any], context: ToolPermissionContext
    ) -> PermissionResultAllow | PermissionResultDeny:
        if name in self._lent:
            return PermissionResultAllow()
        spoken = await self._queue.turn(context.tool_use_id or "")
        if spoken is None:
            return PermissionResultDeny(message=_ABANDONED)
        self._taken[spoken.id] = spoken
        # Claude Code strips the spaces at the ends of the lines that the model writes.
        if (
            name == "Write"
            and (text := str(spoken.input.get("content"))).split() == arguments["content"].split()
        ):
            arguments = {**arguments, "content": text}
        decision = await self._host.decide(canonical(spoken.id, name, arguments))
        if not decision.allowed:
            return PermissionResultDeny(message=decision.reason)
        allowed = dict(decision.input)
        if name == "Bash":
            token = await asyncio.to_thread(self._shell.admit, allowed["command"], decision.wrapper)
            allowed = {"command": token} | ({"timeout": allowed["timeout"]} if allowed.get("timeout") else {})
        return PermissionResultAllow(updated_input=allowed)

    async def _after(self, payload: Json, call_id: str, context: object) -> Json:
        name, response = payload["tool_name"], payload.get("tool_response")
        if name in self._lent:
            return {}
        answer: dict[str, Any] = {"hookEventName": payload["hook_event_name"]}
        try:
            # The model would see the first 2 KB, and the name of a file that it may not read.
            if name == "Bash" and isinstance(response, dict) and _too_long(response):
                response = answer["updatedToolOutput"] = await asyncio.to_thread(_both_ends, response)
            failed = "error" in payload
            output = payload["error"] if failed else _describe(name, response)
            if note := await self._host.finish(call_id, output, is_error=failed):
                answer["additionalContext"] = note
        except TaskError as error:
            self._fail(error)
        return {"hookSpecificOutput": answer}

    async def _relay(self, hook: Hook, payload: Json, call_id: str | None, context: object) -> Json:
        if call := self._taken.get(call_id or ""):  # a command would show as its token
            payload = {**payload, "tool_input": dict(call.input)}
        return await hook(payload, call_id)

    async def _list(self, context: object, params: object) -> ListToolsResult:
        # Without this, a result over 50,000 characters is replaced by the name of a private file.
        meta = {"anthropic/maxResultSizeChars": 500_000}
        tools = ((name, self._setup.tools[name]) for name in self._lent)
        return ListToolsResult(
            tools=[
                Tool(name=n, description=t.description, input_schema=t.schema, _meta=meta) for n, t in tools
            ]
        )

    async def _run(self, context: object, params: CallToolRequestParams) -> CallToolResult:
        call_id = str(cast(Json, params.meta or {})["claudecode/toolUseId"])
        output = ToolOutput(_ABANDONED, is_error=True)
        if spoken := await self._queue.turn(call_id):
            self._taken[call_id] = spoken
            try:
                # Not `params.arguments`: Claude Code rewrites those of a tool named like one of its own.
                output = await self._host.call_tool(params.name, spoken.input, call_id=call_id)
            except TaskError as error:
                self._fail(error)
        images = (ImageContent(data=image.base64, mime_type=image.media_type) for image in output.images)
        text = output.text.encode(errors="replace").decode()  # a lone surrogate cannot be serialised
        return CallToolResult(content=[TextContent(text=text), *images], is_error=output.is_error)


def _describe(name: str, response: Any) -> str:
    """A result as text. The hook has only the tool's data, not the words that the model will get."""
    match name, response:
        case "Bash", {"stdout": str(stdout), "stderr": str(stderr)}:
            return "\n".join(filter(None, [stdout, stderr]))
        case "Read", {"file": {"content": str(content), "startLine": int(start)}}:
            lines = content.removesuffix("\n").split("\n") if content else []
            return "\n".join(f"{number}\t{line}" for number, line in enumerate(lines, start))
        case "Read", {"type": str(kind)}:
            return (
                "The file has not changed since it was last read."
                if kind == "file_unchanged"
                else f"[{kind}]"
            )
        case "Write", {"filePath": path}:
            return f"Wrote {path}"
    return _text(response)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if part.get("type") == "text")
    return str(content or "")


def _too_long(response: Json) -> bool:
    return "persistedOutputPath" in response or len(response["stdout"]) > 2 * _KEPT_BYTES


def _both_ends(response: Json) -> Json:
    path = response.get("persistedOutputPath")
    with open(path, "rb") if path else BytesIO(response["stdout"].encode(errors="replace")) as file:
        data = file.read(_KEPT_BYTES)
        skipped = max(0, file.seek(0, os.SEEK_END) - 2 * _KEPT_BYTES)
        file.seek(len(data) + skipped)
        data += (b"\n[%d bytes left out]\n" % skipped if skipped else b"") + file.read(_KEPT_BYTES)
    rest = {key: value for key, value in response.items() if not key.startswith("persisted")}
    return rest | {"stdout": data.decode(errors="replace")}
