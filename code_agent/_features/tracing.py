"""OpenTelemetry spans for a task, its model steps and its tool calls, by the GenAI conventions."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from opentelemetry.context import attach

from code_agent._runtime.feature import Created, Feature, RunningTask
from code_agent._runtime.notices import Delegated, Ended, Executing, Notice, Prompted, Spent
from code_agent.adapter import Step
from code_agent.events import Event, ToolCallEvent, ToolResultEvent
from code_agent.images import Image
from code_agent.result import Result

if TYPE_CHECKING:
    from opentelemetry.trace import Span


@dataclass(slots=True)
class _Speaker:
    """The task's own agent or a sub-agent, and the reply that it is giving.

    Vendors do not say when they send a request, so a step starts when the last thing that it waited for ends.
    """

    span: "Span"
    free_since: int
    began: int | None = None
    called: int | None = None
    late_calls: Sequence[str] = ()
    """The calls of a step that is reported already."""
    parts: list[dict[str, Any]] = field(default_factory=list)


class Trace(Feature):
    """One task's spans. They hold no prompt, text, argument or output without `trace_content`."""

    def __init__(self, api: Any) -> None:
        self._api, self._tracer = api, api.get_tracer("code_agent")
        self._prompts: list[dict[str, Any]] = []
        self._calls: dict[tuple[str | None, str], Span] = {}
        self._kinds: dict[str, str] = {}

    def on_event(self, event: Event | Notice) -> None:
        match event:
            case Created(task):
                self._begin(task)
            case Prompted(parts):
                self._turn(parts)
            case Spent(step, parent_call_id):
                self._step(step, parent_call_id)
            case Delegated(call_id):
                self._sub_agent(call_id)
            case Executing(call_id, parent_call_id):
                if span := self._calls.get(
                    (parent_call_id, call_id)
                ):  # so that the tool's own spans nest in it
                    attach(self._api.set_span_in_context(span))
            case Ended(result):
                self._end(result)
            case Notice():
                pass
            case _:
                self._event(event)

    def _begin(self, run: RunningTask) -> None:
        self._run, self._content, name = run, run.state.plan.options.trace_content, run.candidate.adapter.name
        attributes = {"gen_ai.agent.name": name, "code_agent.task.id": run.state.id, **self._request()}
        self._task = self._start("invoke_agent", name, None, attributes)
        self._speakers: dict[str | None, _Speaker] = {None: _Speaker(self._task, time.time_ns())}

    def _turn(self, parts: Sequence[str | Image]) -> None:
        self._speakers[None].free_since = time.time_ns()
        if self._content:
            texts = [{"type": "text", "content": part} for part in parts if isinstance(part, str)]
            self._prompts.append({"role": "user", "parts": texts})

    def _event(self, event: Event) -> None:
        if event.type == "token" or event.type == "reasoning":
            speaker = self._speaker(event.parent_call_id)
            speaker.began = speaker.began or speaker.free_since
            if self._content:
                kind = "text" if event.type == "token" else "reasoning"
                if not speaker.parts or speaker.parts[-1]["type"] != kind:
                    speaker.parts.append({"type": kind, "content": []})
                speaker.parts[-1]["content"].append(event.content)
        elif event.type == "tool_call":
            self._call(event)
        elif event.type == "tool_result":
            self._result(event)
        elif event.type == "status" and event.phase in ("queued", "retrying", "compacting", "switching"):
            speaker = self._speaker(event.parent_call_id)
            speaker.span.add_event(f"code_agent.{event.phase}", {"code_agent.detail": event.detail})
            if event.message_id:
                speaker.parts = []

    def _step(self, step: Step, parent_call_id: str | None) -> None:
        speaker, now = self._speaker(parent_call_id), time.time_ns()
        attributes = {**self._request(), "gen_ai.response.model": step.model, **_usage([step])}
        if parent_call_id or "gen_ai.request.model" not in attributes:
            attributes["gen_ai.request.model"] = step.model
        if self._content:
            parts = [{**part, "content": "".join(part["content"])} for part in speaker.parts]
            calls = speaker.called or step.call_ids
            attributes["gen_ai.output.messages"] = self._answer(parts, "tool_call" if calls else "stop")
        self._start(
            "chat",
            attributes["gen_ai.request.model"],
            speaker.span,
            attributes,
            kind=self._api.SpanKind.CLIENT,
            start_time=speaker.began or speaker.free_since,
        ).end(speaker.called or now)
        self._speakers[parent_call_id] = _Speaker(speaker.span, now, late_calls=step.call_ids)

    def _end(self, result: Result) -> None:
        attributes = {**_usage(self._run.state.meter.steps), "code_agent.status": result.status}
        if result.usage.cost_usd is not None:
            attributes["code_agent.cost_usd"] = result.usage.cost_usd
        if self._content:
            ending = "stop" if result.status == "completed" else "error"
            attributes["gen_ai.input.messages"] = self._json(self._prompts)
            attributes["gen_ai.output.messages"] = self._answer(
                [{"type": "text", "content": result.text}], ending
            )
        self._task.set_attributes(attributes)
        if result.error:
            self._fail(self._task, result.error.code, result.error.message)
        for span in self._calls.values():
            span.end()
        for speaker in self._speakers.values():
            speaker.span.end()

    def _call(self, event: ToolCallEvent) -> None:
        speaker = self._speaker(event.parent_call_id)
        if event.call_id not in speaker.late_calls:
            speaker.began = speaker.began or speaker.free_since
            speaker.called = speaker.called or time.time_ns()
        attributes = {
            "gen_ai.tool.name": event.name,
            "gen_ai.tool.call.id": event.call_id,
            "gen_ai.tool.type": "function",
        }
        if self._content:
            attributes["gen_ai.tool.call.arguments"] = self._json(event.input)
        key = (event.parent_call_id, event.call_id)
        self._calls[key] = self._start("execute_tool", event.name, speaker.span, attributes)
        if event.name == "Agent":
            self._kinds[event.call_id] = str(event.input.get("subagent_type") or "general-purpose")

    def _result(self, event: ToolResultEvent) -> None:
        if event.parent_call_id is None and (child := self._speakers.pop(event.call_id, None)):
            child.span.end()
        if span := self._calls.pop((event.parent_call_id, event.call_id), None):
            self._speaker(event.parent_call_id).free_since = time.time_ns()
            if event.is_error:
                self._fail(span, "denied" if event.denied else "tool_error", event.output)
            elif self._content:
                span.set_attribute("gen_ai.tool.call.result", event.output)
            span.end()

    def _sub_agent(self, call_id: str) -> None:
        name = self._kinds.pop(call_id, "")
        attributes = {"gen_ai.agent.name": name, "gen_ai.provider.name": self._provider()}
        span = self._start("invoke_agent", name, self._calls.get((None, call_id), self._task), attributes)
        self._speakers[call_id] = _Speaker(span, time.time_ns())

    def _speaker(self, call_id: str | None) -> _Speaker:
        return self._speakers.get(call_id) or _Speaker(self._task, time.time_ns())

    def _start(
        self, operation: str, subject: str, parent: "Span | None", attributes: Mapping[str, Any], **more: Any
    ) -> "Span":
        shared = {
            "gen_ai.operation.name": operation,
            "gen_ai.conversation.id": self._run.state.recorder.session_id,
        }
        context = parent and self._api.set_span_in_context(parent)
        span: Span = self._tracer.start_span(
            f"{operation} {subject}", context, attributes={**shared, **attributes}, **more
        )
        return span

    def _provider(self) -> str:
        return self._run.candidate.provider

    def _request(self) -> dict[str, Any]:
        options = self._run.candidate.options
        asked = {
            "gen_ai.provider.name": self._provider(),
            "gen_ai.request.model": options.model if isinstance(options.model, str) else None,
            "gen_ai.request.temperature": options.temperature,
            "gen_ai.request.max_tokens": options.max_output_tokens,
        }
        return {name: value for name, value in asked.items() if value is not None}

    def _fail(self, span: "Span", kind: str, message: str) -> None:
        span.set_attribute("error.type", kind)
        span.set_status(self._api.StatusCode.ERROR, message[:2000] if self._content else kind)

    def _answer(self, parts: list[dict[str, Any]], ending: str) -> str:
        return self._json([{"role": "assistant", "parts": parts, "finish_reason": ending}])

    def _json(self, value: object) -> str:
        return self._run.state.plan.conceal(json.dumps(value, ensure_ascii=False, default=str))


def _usage(steps: Sequence[Step]) -> dict[str, Any]:
    if not any(step.billed for step in steps):
        return {}
    return {
        "gen_ai.usage.input_tokens": sum(step.input_tokens for step in steps),
        "gen_ai.usage.output_tokens": sum(step.output_tokens for step in steps),
        "gen_ai.usage.cache_read.input_tokens": sum(step.cached_input_tokens for step in steps),
        "gen_ai.usage.cache_creation.input_tokens": sum(step.cache_write_tokens for step in steps),
    }
