"""Events as claude-agent-sdk's messages, and its user messages as prompts."""

import base64
import json
import uuid
from collections import defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from claude_agent_sdk import (
    AssistantMessage,
    Message,
    ResultError,
    ResultMessage,
    StreamEvent,
    SystemMessage,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    UserMessage,
)

import code_agent_claude.dropin_options  # noqa: F401  (so that one import, off the event loop, loads all)
from code_agent.adapter import Step
from code_agent.errors import ConfigError, TaskError
from code_agent.events import Event, ToolCallEvent, ToolResultEvent
from code_agent.images import Image
from code_agent.prompts import Turn
from code_agent.result import Result
from code_agent.task import Task
from code_agent_claude.dropin_approvals import Approvals, sdk_name

_API_ERRORS: dict[str, Any] = {
    "auth": "authentication_failed",
    "quota": "billing_error",
    "rate_limit": "rate_limit",
    "context_overflow": "invalid_request",
    "unavailable": "server_error",
    "bad_request": "unknown",
}


async def turns(prompt: str | AsyncIterable[dict[str, Any]]) -> AsyncIterator[Turn]:
    if not isinstance(prompt, AsyncIterable):
        yield prompt
        return
    async for message in prompt:
        try:
            content = message["message"]["content"]
            turn = content if isinstance(content, str) else [_part(block) for block in content]
        except (LookupError, TypeError, ValueError) as error:
            raise ConfigError(
                'Each item of the prompt must look like {"type": "user", "message": {"content": ...}}, '
                "with text, or with text and image blocks."
            ) from error
        yield turn


def _part(block: Mapping[str, Any]) -> Any:
    if block["type"] != "image":
        return block["text"]
    source = block["source"]
    return Image.from_url(source["url"]) if "url" in source else Image(base64.b64decode(source["data"]))


@dataclass(slots=True)
class _Reply:
    """One model step. The SDK gives a message for each block, and the calls' results after them all."""

    id: str = field(default_factory=lambda: f"msg_{uuid.uuid4().hex}")
    blocks: int = 0
    kind: str | None = None
    """That of the open block, whose pieces these are."""
    pieces: list[str] = field(default_factory=list)
    results: list[ToolResultEvent] = field(default_factory=list)


class MessageTranslator:
    """Turns one query's events into messages. `follow`, `tell` and `conclude` run for each task."""

    def __init__(self, approvals: Approvals) -> None:
        self._approvals, self._options = approvals, approvals.options
        self._replies: defaultdict[str | None, _Reply] = defaultdict(_Reply)
        self._models: dict[str | None, str] = {}
        self._earlier: list[Step] = []
        self._last: ResultMessage | None = None
        self._error: TaskError | None = None
        self.cost: float | None = 0.0

    def follow(self, task: Task) -> None:
        # The offered tools, the answering model and cache writes are in no event.
        self._workspace = task.workspace
        self._details, self._session, self._introduced = task.details(), task.session_id, False

    def tell(self, event: Event) -> Iterator[Message]:
        parent = event.parent_call_id
        if event.type == "token" or event.type == "reasoning":
            if parent is None or self._options.forward_subagent_text:
                yield from self._piece("text" if event.type == "token" else "thinking", event.content, parent)
        elif event.type == "tool_call":
            yield from self._call(event)
        elif event.type == "tool_result":
            if parent is None and event.call_id in self._replies:
                yield from self._end_reply(event.call_id)
            self._replies[parent].results.append(event)
        elif event.type == "metric" and event.name == "output_tokens":
            yield from self._end_reply(parent, int(event.value))
        elif event.type == "status" and event.phase == "running":
            yield from self._introduce()
        elif event.type == "status" and event.phase == "retrying":
            if event.message_id:
                self._replies[parent].kind = None
            yield from self._end_reply(parent)
            yield self._system("api_retry", error=_API_ERRORS.get(event.detail, "unknown"))
        elif event.type == "status" and event.phase == "switching":
            yield from self._end_reply(parent)
        elif event.type == "status" and event.phase == "compacting":
            yield self._system("status", status="compacting")

    def conclude(self, result: Result) -> Iterator[Message]:
        yield from self._introduce()
        for parent in reversed(list(self._replies)):
            yield from self._end_reply(parent)
        steps, cost, self._error = self._details.steps, result.usage.cost_usd, result.error
        self._earlier += steps
        self.cost = None if cost is None or self.cost is None else self.cost + cost
        halted, self._approvals.halted = self._approvals.halted and not result.error, False
        refusal, self._approvals.refusal = self._approvals.refusal, None
        # The core cancels a task whose prompt is refused. The SDK calls that a success.
        refused = refusal is not None and result.status == "cancelled"
        message = self._result(*(("success", "hook_stopped") if halted or refused else _ending(result)))
        message.duration_ms = round(result.duration_s * 1000)
        message.num_turns = 1 + sum(call.parent_call_id is None for call in result.tool_calls)
        message.usage = _usage(steps)
        message.permission_denials = [
            {"tool_name": sdk_name(each.name), "tool_use_id": each.call_id, "tool_input": dict(each.input)}
            for each in result.denials
        ]
        if result.status == "completed":
            message.stop_reason, message.result, output = "end_turn", result.text, result.output
            if output is not None:
                message.structured_output = output
                message.result = json.dumps(output, separators=(",", ":"), ensure_ascii=False, default=str)
        elif refused:
            message.result = refusal
        elif halted:
            message.stop_reason, message.result = "tool_use", ""
        elif result.error and result.error.code in _API_ERRORS:
            message.result = f"API Error: {result.error.message}"
            message.api_error_status = result.error.status
            yield AssistantMessage(
                [TextBlock(message.result)],
                "<synthetic>",
                error=_API_ERRORS[result.error.code],
                **self._stamp(),
            )
        else:
            message.errors = [result.error.message if result.error else "The task was interrupted."]
        yield message

    def out_of_budget(self) -> ResultMessage:
        message = self._result("error_max_budget_usd", "budget_exhausted")
        message.errors = [f"The query reached its max_budget_usd of ${self._options.max_budget_usd:g}."]
        return message

    def raise_for_status(self) -> None:
        """As the SDK does, after it has yielded a last result that is an error."""
        if (last := self._last) and last.is_error:
            text = last.result or "; ".join(last.errors or ())
            raise ResultError(f"The agent returned an error result: {text}", asdict(last), 1) from self._error

    def _result(self, subtype: str, reason: str) -> ResultMessage:
        by_model = defaultdict(list)
        for step in self._earlier:
            by_model[step.model].append(step)
        self._last = ResultMessage(
            subtype,
            duration_ms=0,
            duration_api_ms=0,
            is_error=reason not in ("completed", "hook_stopped"),
            num_turns=0,
            total_cost_usd=self.cost,
            model_usage={
                model: _model_usage(steps, self._details.cost(steps)) for model, steps in by_model.items()
            },
            terminal_reason=reason,
            **self._stamp(),
        )
        return self._last

    def _introduce(self) -> Iterator[Message]:
        if not self._introduced:
            self._introduced, tools = True, self._details.tools
            yield self._system(
                "init",
                cwd=str(self._workspace),
                tools=[sdk_name(name) for name in tools],
                mcp_servers=[
                    {"name": name, "status": "connected" if tools else "failed"}
                    for name in self._approvals.servers
                ],
                model=self._model(None),
                permissionMode=self._approvals.mode,
                apiKeySource=self._details.candidate.credentials.source,
                agents=["general-purpose", *self._details.options.agents],
                slash_commands=[],
                skills=[],
                plugins=[],
                adapter=self._details.candidate.adapter.name,
            )

    def _piece(self, kind: str, text: str, parent: str | None) -> Iterator[Message]:
        reply = self._replies[parent]
        if reply.kind != kind:
            empty = {"type": kind, kind: "", **({"signature": ""} if kind == "thinking" else {})}
            yield from self._open_block(empty, parent)
            reply.kind, reply.pieces = kind, []
        reply.pieces.append(text)
        yield from self._delta(parent, {"type": f"{kind}_delta", kind: text})

    def _call(self, event: ToolCallEvent) -> Iterator[Message]:
        parent, name = event.parent_call_id, sdk_name(event.name)
        yield from self._open_block(
            {"type": "tool_use", "id": event.call_id, "name": name, "input": {}}, parent
        )
        yield from self._delta(parent, {"type": "input_json_delta", "partial_json": json.dumps(event.input)})
        yield from self._close_block(ToolUseBlock(event.call_id, name, event.input), parent)
        if event.name == "Agent" and parent is None:
            kind = self._details.options.agents.get(str(event.input.get("subagent_type")))
            if kind and kind.model != "inherit":
                self._models[event.call_id] = kind.model
            task = [TextBlock(str(event.input.get("prompt", "")))]
            yield UserMessage(list(task), str(uuid.uuid4()), event.call_id)

    def _open_block(self, block: dict[str, Any], parent: str | None) -> Iterator[Message]:
        yield from self._close_text(parent)
        reply = self._replies[parent]
        if not reply.blocks:
            empty: dict[str, Any] = {
                "type": "message",
                "role": "assistant",
                "content": [],
                "stop_reason": None,
            }
            message = {"id": reply.id, "model": self._model(parent), **empty, "usage": _usage([])}
            yield from self._partial(parent, "message_start", message=message)
        reply.blocks += 1
        yield from self._partial(parent, "content_block_start", index=reply.blocks - 1, content_block=block)

    def _close_text(self, parent: str | None) -> Iterator[Message]:
        reply = self._replies[parent]
        if reply.kind:
            text = "".join(reply.pieces)
            block = TextBlock(text) if reply.kind == "text" else ThinkingBlock(text, "")
            reply.kind = None
            yield from self._close_block(block, parent)

    def _close_block(self, block: Any, parent: str | None) -> Iterator[Message]:
        reply = self._replies[parent]
        yield AssistantMessage([block], self._model(parent), parent, message_id=reply.id, **self._stamp())
        yield from self._partial(parent, "content_block_stop", index=reply.blocks - 1)

    def _end_reply(self, parent: str | None, output_tokens: int = 0) -> Iterator[Message]:
        yield from self._close_text(parent)
        reply = self._replies.pop(parent)
        if reply.blocks:
            delta = {"stop_reason": "tool_use" if reply.results else "end_turn", "stop_sequence": None}
            yield from self._partial(
                parent, "message_delta", delta=delta, usage={"output_tokens": output_tokens}
            )
            yield from self._partial(parent, "message_stop")
        for each in reply.results:
            listed = ("." in each.name or each.name == "Agent") and not each.is_error
            content = [{"type": "text", "text": each.output}] if listed else each.output
            block = ToolResultBlock(each.call_id, content, each.is_error or None)
            yield UserMessage([block], str(uuid.uuid4()), parent, content)

    def _delta(self, parent: str | None, delta: dict[str, Any]) -> Iterator[Message]:
        return self._partial(
            parent, "content_block_delta", index=self._replies[parent].blocks - 1, delta=delta
        )

    def _partial(self, parent: str | None, kind: str, **body: Any) -> Iterator[Message]:
        if self._options.include_partial_messages and parent is None:
            yield StreamEvent(event={"type": kind, **body}, **self._stamp())

    def _model(self, parent: str | None) -> str:
        candidate = self._details.candidate
        named = self._models.get(parent) or candidate.options.model
        steps = self._earlier or self._details.steps
        if isinstance(named, str):
            return named
        first = not self._details.failed_over
        return (
            steps[0].model if steps and first else candidate.adapter.priced_as(candidate.options) or "default"
        )

    def _system(self, subtype: str, **data: Any) -> SystemMessage:
        return SystemMessage(subtype, {"type": "system", "subtype": subtype, **data, **self._stamp()})

    def _stamp(self) -> dict[str, Any]:
        return {"session_id": self._session, "uuid": str(uuid.uuid4())}


def _ending(result: Result) -> tuple[str, str]:
    """The SDK's subtype and terminal reason. It calls a turn that ended in an API error a success."""
    error = result.error
    if error is None:
        completed = result.status == "completed"
        return ("success", "completed") if completed else ("error_during_execution", "aborted_tools")
    if error.code in _API_ERRORS:
        return "success", "api_error"
    if error.code == "limit" and "max_turns" in error.options:
        return "error_max_turns", "max_turns"
    if error.code == "limit" and error.options == ("max_cost_usd",):  # an unknown price names two
        return "error_max_budget_usd", "budget_exhausted"
    if error.code == "invalid_output":
        return "error_max_structured_output_retries", error.code
    return "error_during_execution", error.code


def _usage(steps: Sequence[Step]) -> dict[str, int]:
    """In the SDK, `input_tokens` leaves out what was read from the cache or written to it."""
    read = sum(step.cached_input_tokens for step in steps)
    written = sum(step.cache_write_tokens for step in steps)
    return {
        "input_tokens": sum(step.input_tokens for step in steps) - read - written,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "output_tokens": sum(step.output_tokens for step in steps),
    }


def _model_usage(steps: Sequence[Step], cost: float | None) -> Any:
    names = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens", "outputTokens")
    return {**dict(zip(names, _usage(steps).values(), strict=True)), "costUSD": cost}
