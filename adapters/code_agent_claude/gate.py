"""Sends every tool call to the core: Claude Code's own to be judged, and lent ones to be run."""

import asyncio
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

from claude_agent_sdk import HookMatcher, PermissionResultAllow, PermissionResultDeny, ToolPermissionContext
from mcp.server import Server
from mcp.types import CallToolRequestParams, CallToolResult, ImageContent, ListToolsResult, TextContent, Tool

from code_agent.adapter import Host, Setup
from code_agent.errors import TaskError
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
        self._taken: set[str] = set()
        """Calls that the core knows of, until their result is in the stream."""

    def options(self) -> dict[str, Any]:
        """The fields of ClaudeAgentOptions that attach it."""
        hooks: dict[str, list[HookMatcher]] = {
            # A hook that fails lets the call through, unless it is marked so.
            "PreToolUse": [HookMatcher(hooks=[cast(Any, self._before)], on_failure="block")],
            "PostToolUse": [HookMatcher(hooks=[cast(Any, self._after)], timeout=FOREVER)],
            "PostToolUseFailure": [HookMatcher(hooks=[cast(Any, self._after)], timeout=FOREVER)],
        }
        for event, theirs in self._setup.hooks.items():
            if event not in TOOL_EVENTS:
                hooks.setdefault(event, []).extend(
                    HookMatcher(hook.matcher, [cast(Any, partial(_relay, hook))], hook.timeout)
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
        self._taken.discard(call_id)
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
        self._taken.add(spoken.id)
        for key in arguments.keys() & spoken.input.keys() & {"content", "new_string"}:
            # Claude Code strips the spaces at the ends of the lines that the model writes.
            if str(spoken.input[key]).split() == arguments[key].split():
                arguments = {**arguments, key: str(spoken.input[key])}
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
            if (
                name == "Bash"
                and isinstance(response, dict)
                and (path := response.get("persistedOutputPath"))
            ):
                # The model would see the first 2 KB, and the name of a file that it may not read.
                response = {key: value for key, value in response.items() if not key.startswith("persisted")}
                response["stdout"] = await asyncio.to_thread(_both_ends, path)
                answer["updatedToolOutput"] = response
            failed = "error" in payload
            output = payload["error"] if failed else _describe(name, response)
            if note := await self._host.finish(call_id, output, is_error=failed):
                answer["additionalContext"] = note
        except TaskError as error:
            self._fail(error)
        return {"hookSpecificOutput": answer}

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
        if await self._queue.turn(call_id):
            self._taken.add(call_id)
            try:
                output = await self._host.call_tool(params.name, params.arguments or {}, call_id=call_id)
            except TaskError as error:
                self._fail(error)
        images = (ImageContent(data=image.base64, mime_type=image.media_type) for image in output.images)
        text = output.text.encode(errors="replace").decode()  # a lone surrogate cannot be serialised
        return CallToolResult(content=[TextContent(text=text), *images], is_error=output.is_error)


async def _relay(hook: Hook, payload: Json, call_id: str | None, context: object) -> Json:
    return await hook(payload, call_id)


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
        case "Write" | "Edit" | "NotebookEdit", {"filePath": path} | {"notebook_path": path}:
            return f"{'Wrote' if name == 'Write' else 'Edited'} {path}"
    return _text(response)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if part.get("type") == "text")
    return str(content or "")


def _both_ends(path: str) -> str:
    with open(path, "rb") as file:
        data = file.read(_KEPT_BYTES)
        if (skipped := os.fstat(file.fileno()).st_size - 2 * _KEPT_BYTES) > 0:
            file.seek(skipped, os.SEEK_CUR)
            data += b"\n[%d bytes left out]\n" % skipped
        return (data + file.read(_KEPT_BYTES)).decode(errors="replace")
