"""Turns a thread's notifications into tokens, usage, retries and errors."""

import asyncio
import re
from contextlib import suppress
from dataclasses import replace

from code_agent.adapter import Host, ReasoningEvent, StatusEvent, Step, TaskError, TokenEvent
from code_agent.adapter.support import MAX_RETRIES
from code_agent_codex.call_queue import CallQueue, literal
from code_agent_codex.failures import fault
from code_agent_codex.settings import Json
from code_agent_codex.tool_bridge import ToolBridge

_CALL_SITE = re.compile(r"\btools(?:\.[\w$]+|\[[^][]*\])\s*\(")
_USAGE_WAIT = 1
"""How many seconds a call's answer waits for the end of its reply."""
_REFUSED = re.compile(
    r"TypeError: tools\.([\w$]+) is not a function|apply_patch verification failed: invalid"
)


class Stream:
    def __init__(self, host: Host, bridge: ToolBridge, calls: CallQueue, model: str) -> None:
        self._host = host
        self._bridge = bridge
        self._call_queue = calls
        self._model = model
        self._streamed: set[str] = set()
        self._message_id: str | None = None
        self._calls: dict[str, Json] = {}
        """The model's calls that have no output yet."""
        self._steps: list[Step] = []
        self._call_ids: list[str] = []
        """The core's ids of the present reply's calls."""
        self._awaited = 0
        """How many more calls the reply's scripts seem to hold."""
        self._billed = asyncio.Event()
        self.retries = 0
        """How often the present request has been repeated."""
        self.unanswered = False
        """Whether a user's message has come since the model's last reply."""

    def delta(self, method: str, params: Json) -> bool:
        """Report a piece of text, if that is what this is."""
        if method == "item/agentMessage/delta":
            self._host.emit(TokenEvent(content=params["delta"], message_id=params["itemId"]))
        elif method in ("item/reasoning/summaryTextDelta", "item/reasoning/textDelta"):
            self._host.emit(ReasoningEvent(content=params["delta"], message_id=params["itemId"]))
        else:
            return False
        self._message_id = params["itemId"]
        self._streamed.add(params["itemId"])
        return True

    async def notified(self, method: str, params: Json) -> None:
        match method, params:
            case "item/started" | "item/completed", {"item": {"type": "fileChange" | "mcpToolCall"} as item}:
                await self._bridge.progressed(item)
            case "item/started", {"item": {"type": "userMessage"}}:
                self.unanswered = True
            case "item/started", {"item": {"type": "contextCompaction"}}:
                self._host.emit(StatusEvent(phase="compacting"))
            case "item/completed", {"item": {"type": "agentMessage", "id": item_id, "text": text}}:
                if text and item_id not in self._streamed:  # some servers send no deltas
                    self.delta("item/agentMessage/delta", {"itemId": item_id, "delta": text})
            case "item/reasoning/summaryPartAdded", {"summaryIndex": index} if index:
                self.delta("item/reasoning/textDelta", {"itemId": params["itemId"], "delta": "\n\n"})
            case "rawResponseItem/completed", {
                "item": {"type": "function_call" | "custom_tool_call"} as item
            }:
                self._listed(item)
            case "rawResponseItem/completed", {"item": {"call_id": call_id, "output": output}}:
                await self._answered(call_id, output)
            case "rawResponse/completed", _:
                self.billed(params)
            case "model/rerouted", {"toModel": model}:
                self._model = model
            case "error", {"willRetry": True}:
                # Left to itself, Codex would go on for seconds with a bad key.
                self.retrying(fault(params["error"]))

    def nested(self, call_id: str) -> bool:
        """Whether a script made the call, and not the model itself."""
        return call_id not in self._calls

    def began(self, call_id: str, name: str, arguments: object) -> None:
        """Note that Codex asks for a call."""
        if self.nested(call_id):
            self._call_ids += self._bridge.ids(call_id, name, arguments)
            self._awaited -= 1
            if self._awaited <= 0:
                self.flush()

    async def accounted(self) -> None:
        """Wait for the reply's usage, so that a limit can stop the task before Codex asks the model again."""
        if not self._billed.is_set():
            with suppress(TimeoutError):  # Codex reports a broken stream only once its calls are answered
                await asyncio.wait_for(self._billed.wait(), _USAGE_WAIT)
            self._billed.set()

    def retrying(self, error: TaskError) -> None:
        """Announce another try, or raise the error if there have been enough."""
        if self.retries >= MAX_RETRIES or not error.retryable:
            raise error
        self.retries += 1
        self._host.retrying(error, self._message_id)
        self._message_id = None

    def billed(self, params: Json) -> None:
        usage = params.get("usage") or {}
        self._steps.append(
            Step(
                model=self._model,
                input_tokens=usage.get("inputTokens", 0),
                output_tokens=usage.get("outputTokens", 0),
                cached_input_tokens=usage.get("cachedInputTokens", 0),
                cache_write_tokens=usage.get("cacheWriteInputTokens", 0),
                billed=bool(usage),
            )
        )
        self._message_id = None
        self._streamed.clear()
        self.retries = 0
        self.unanswered = False
        self._billed.set()
        # A step names its calls, and a script's have no ids until they are made.
        if self._awaited <= 0:
            self.flush()

    def flush(self) -> None:
        steps, self._steps = self._steps, []
        for step in steps:
            call_ids, self._call_ids = self._call_ids, []
            self._host.spent(replace(step, call_ids=call_ids))

    def _listed(self, call: Json) -> None:
        self._calls[call_id := call["call_id"]] = call
        self._billed.clear()
        name, payload = _named(call)
        if name in ("exec", "wait"):
            self._awaited += len(_CALL_SITE.findall(payload))
        else:
            self._call_ids += self._bridge.ids(call_id, name, payload)
            self._call_queue.listed(call_id, name, payload, freeform="input" in call)

    async def _answered(self, call_id: str, output: str | list[Json]) -> None:
        if not (call := self._calls.pop(call_id, None)):
            return
        text = output if isinstance(output, str) else "\n".join(part.get("text", "") for part in output)
        name, source = _named(call)
        if name in ("exec", "wait"):
            _, _, error = text.partition("Script error:\n")
            # A script's error is all that Codex says of a nested call that it has refused.
            settled = error.startswith("apply_patch") and await self._bridge.settle(error)
            if not settled and (refused := _REFUSED.match(error)):
                name = refused[1] or "apply_patch"
                argument = re.split(rf"tools\W+{re.escape(name)}\W*?\(\s*", source, maxsplit=1)[-1]
                self._bridge.rejected(call_id, name, literal(argument), error)
        elif call_id in self._bridge.seen:
            await self._bridge.fail(call_id, text)
        else:
            self._bridge.rejected(call_id, name, source if "input" in call else literal(source), text)
        self._call_queue.answered(call_id)
        if not self._calls:
            self._awaited = 0
            self.flush()
            self._call_ids = []


def _named(call: Json) -> tuple[str, str]:
    """The full name of a call's tool, and the text of its arguments."""
    name, namespace = call["name"], call.get("namespace")
    if namespace not in (None, "functions"):
        name = f"{call['namespace'].removesuffix('__')}__{name}"
    return name, str(call.get("input", call.get("arguments")))
