"""Sends every tool call to the core, which runs its own tools and judges those of the repo's servers."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, cast

from claude_agent_sdk import HookMatcher, PermissionResultAllow, PermissionResultDeny, ToolPermissionContext
from mcp.server import Server
from mcp.types import (
    CallToolRequestParams,
    CallToolResult,
    ImageContent,
    ListToolsResult,
    TextContent,
    Tool,
    ToolAnnotations,
)

from code_agent.adapter import TOOL_EVENTS, Hook, Host, Image, Setup, TaskError, ToolOutput
from code_agent_claude.call_queue import CallQueue, canonical
from code_agent_claude.journal import ClaudeJournal, tool_result
from code_agent_claude.launch import FOREVER, SERVER

Json = Mapping[str, Any]

_ABANDONED = "The call was not run, because the reply that made it broke off."
_OWN = {"Bash", "Edit", "Read", "Write", "NotebookEdit", "Skill", "WebSearch"}
"""Claude Code lists some of these if its own tools are on."""
_MAX_RESULT = 500_000
"""The most characters that Claude Code passes on. Of more, the model would get only a private file's name."""


class ToolCallbacks:
    """The hooks, permission callback and in-process MCP server of one connection."""

    def __init__(
        self,
        setup: Setup,
        host: Host,
        queue: CallQueue,
        journal: ClaudeJournal,
        fail: Callable[[Exception], None],
    ) -> None:
        self._setup, self._host, self._queue, self._journal, self._fail = setup, host, queue, journal, fail
        self._handed_over: set[str] = set()
        """Calls that the core knows of, until their result is in the stream."""
        self._as_parsed: dict[str, Any] = {}

    def options(self) -> dict[str, Any]:
        """The fields of ClaudeAgentOptions that attach it."""
        others = f"^(?!({'|'.join(map(re.escape, self._setup.tools))})$)"
        after = HookMatcher(others, [cast(Any, self._after)], FOREVER)
        hooks: dict[str, list[HookMatcher]] = {
            # A hook that fails lets the call through, unless it is marked so.
            "PreToolUse": [HookMatcher(others, [cast(Any, self._before)], on_failure="block")],
            "PostToolUse": [after],
            "PostToolUseFailure": [after],
        }
        for event, theirs in self._setup.hooks.items():
            if event not in TOOL_EVENTS:
                hooks.setdefault(event, []).extend(
                    HookMatcher(hook.matcher, [cast(Any, partial(_relay, hook))], hook.timeout)
                    for hook in theirs
                )
        server = Server(SERVER, on_list_tools=self._list, on_call_tool=self._run)
        servers = {SERVER: {"type": "sdk", "name": SERVER, "instance": server}} if self._setup.tools else {}
        return {"hooks": hooks, "can_use_tool": self._decide, "mcp_servers": servers}

    def offered(self, names: Iterable[str]) -> None:
        """Stop if its own tools are on: one would replace our tool of that name, unjudged."""
        if own := _OWN.intersection(names) - self._setup.tools.keys():
            raise TaskError(
                "crashed",
                f"Claude Code kept its own tools ({', '.join(sorted(own))}), which would run outside the "
                "sandbox, so it was stopped. Leave out `binary` to use the packaged one.",
            )

    def began(self, message: Json) -> None:
        """Take a reply's calls as Claude Code has them before any hook."""
        for part in message["content"]:
            if part.get("type") == "tool_use":
                self._as_parsed[part["id"]] = part["input"]

    async def ended(self, block: Json) -> None:
        """Take a result from the stream. Most are reported by now; the rest never reached the core."""
        call_id, is_error = block["tool_use_id"], bool(block.get("is_error"))
        self._as_parsed.pop(call_id, None)
        text = _text(block.get("content")).removeprefix("<tool_use_error>").removesuffix("</tool_use_error>")
        if is_error and call_id not in self._handed_over:
            self._queue.refuse(call_id, text)
            return
        self._handed_over.discard(call_id)
        await self._host.finish(call_id, text, is_error=is_error)
        self._queue.end(call_id)

    async def _before(self, payload: Json, call_id: str, context: object) -> Json:
        # Otherwise a call that a hook of the repo allows never reaches can_use_tool.
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "ask"}}

    async def _decide(
        self, name: str, arguments: dict[str, Any], context: ToolPermissionContext
    ) -> PermissionResultAllow | PermissionResultDeny:
        if name in self._setup.tools:
            return PermissionResultAllow()
        if not name.startswith("mcp__"):  # a tool of its own, which no rule or sandbox of ours covers
            return PermissionResultDeny(message=f"{name} is not available. Use the other tools.")
        call = await self._queue.turn(context.tool_use_id or "")
        if call is None:
            return PermissionResultDeny(message=_ABANDONED)
        self._handed_over.add(call.id)
        decision = await self._host.decide(canonical(call.id, name, arguments))
        if not decision.allowed:
            return PermissionResultDeny(message=decision.reason)
        return PermissionResultAllow(updated_input=dict(decision.input))

    async def _after(self, payload: Json, call_id: str, context: object) -> Json:
        answer: dict[str, Any] = {"hookEventName": payload["hook_event_name"]}
        try:
            output = _text(payload.get("error", payload.get("tool_response")))
            if note := await self._host.finish(call_id, output, is_error="error" in payload):
                answer["additionalContext"] = note
        except TaskError as error:
            self._fail(error)
        return {"hookSpecificOutput": answer}

    async def _list(self, context: object, params: object) -> ListToolsResult:
        tools = [
            Tool(
                name=name,
                description=tool.description,
                input_schema=tool.schema,
                # Claude Code asks for calls side by side only if they are marked so.
                annotations=ToolAnnotations(read_only_hint=tool.overlaps),
                _meta={"anthropic/maxResultSizeChars": _MAX_RESULT},
            )
            for name, tool in self._setup.tools.items()
        ]
        return ListToolsResult(tools=tools)

    async def _run(self, context: object, params: CallToolRequestParams) -> CallToolResult:
        call_id = str(cast(Json, params.meta or {})["claudecode/toolUseId"])
        call = await self._queue.turn(call_id)
        if call is None:
            return CallToolResult(content=[TextContent(text=_ABANDONED)], is_error=True)
        self._handed_over.add(call_id)
        # Claude Code trims the texts of a tool named like one of its own, so only a hook's change is taken.
        changed = self._setup.trust_repo and params.arguments != self._as_parsed.get(call_id)
        arguments = (params.arguments or {}) if changed else call.input
        try:
            output = await self._host.call_tool(params.name, arguments, call_id=call_id)
        except TaskError as error:
            self._fail(error)
            output = ToolOutput(error.message, is_error=True)
        # A lone surrogate cannot be serialised, and the API refuses an empty text.
        text = output.text.encode(errors="replace").decode() or "(No output.)"
        if len(text) > _MAX_RESULT:
            kept = _MAX_RESULT // 2 - 50
            text = f"{text[:kept]}\n[{len(text) - 2 * kept} characters left out]\n{text[-kept:]}"
        blocks = [block(text), *map(block, output.images)]
        self._journal.note(tool_result(call_id, blocks, is_error=output.is_error))
        self._queue.end(call_id)
        images = (ImageContent(data=image.base64, mime_type=image.media_type) for image in output.images)
        return CallToolResult(content=[TextContent(text=text), *images], is_error=output.is_error)


def block(part: str | Image) -> dict[str, Any]:
    """A part of a message, as the Messages API has it."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image", "source": {"type": "base64", "media_type": part.media_type, "data": part.base64}}


async def _relay(hook: Hook, payload: Json, call_id: str | None, context: object) -> Json:
    return await hook(payload, call_id)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if part.get("type") == "text")
    return str(content or "")
