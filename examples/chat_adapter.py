"""A whole third-party adapter: a small loop over Chat Completions.

The core brings the tools, permissions, sandbox, diffs, limits, sub-agents and sessions. With OPENAI_API_KEY
set, run `python chat_adapter.py`. `pytest test_chat_adapter.py` runs the conformance suite, with no key.
"""

import asyncio
import json
import uuid
from contextlib import asynccontextmanager

import httpx2

from code_agent import create_agent
from code_agent.adapter import (
    Adapter,
    Call,
    Capabilities,
    ConfigError,
    Overrides,
    ReasoningEvent,
    Step,
    TaskError,
    TokenEvent,
    ToolOutput,
    find_key,
    parse_hooks,
    unknown,
)
from code_agent.adapter.support import LONGEST_PAUSE, MAX_RETRIES, model_fault

MODEL = "gpt-5.5"
PROMPT = "You are a coding agent. Do the user's task with your tools, check your work, and report briefly."


class ChatAgent(Adapter):
    name = "chat"
    capabilities = Capabilities(vendor="chat")

    def installed(self):
        pass

    def credentials(self, options):
        found = find_key(options, "openai")
        if not found.api_key:
            raise ConfigError("The chat adapter has no key. Set OPENAI_API_KEY, or pass api_key.")
        return found

    def priced_as(self, options):
        return options.model or MODEL

    def overrides(self, section):
        for key in section.keys() - {"hooks"}:
            raise unknown("key", key, ["hooks"], "vendor.chat")
        return Overrides(hooks=parse_hooks(section["hooks"], "vendor.chat.hooks"))

    @asynccontextmanager
    async def open(self, setup, host):
        url = setup.credentials.base_url or "https://api.openai.com/v1"
        headers = {"Authorization": f"Bearer {setup.credentials.api_key}"}
        # Making a client loads certificates, which would hold up the event loop.
        client = await asyncio.to_thread(httpx2.AsyncClient, base_url=url, headers=headers, timeout=600)
        async with client:
            yield Chat(setup, host, client)


class Chat:
    def __init__(self, setup, host, client):
        self.setup, self.host, self.client = setup, host, client
        system = (
            f"{setup.system_prompt or PROMPT}\n\nThe workspace is {setup.workspace}.\n\n{setup.instructions}"
        )
        self.messages = [{"role": "system", "content": system}]
        self.steering = []

    async def steer(self, text):
        self.steering.append(text)
        return True

    async def turn(self, prompt):
        self.tell(prompt)
        while True:
            self.tell(self.steering)
            self.steering.clear()
            calls = await self.reply()
            if not calls and not self.steering:
                return
            # The core's scheduler says when each may run: reads together, and any other call alone.
            places = [self.host.line_up(call["function"]["name"]) for call in calls]
            outputs = await asyncio.gather(*map(self.in_turn, calls, places))
            images = []
            for call, output in zip(calls, outputs, strict=True):
                self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": output.text})
                images += output.images
            self.tell(images)  # a tool message cannot hold them

    def tell(self, parts):
        content = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image_url", "image_url": {"url": part.data_url}}
            for part in parts
        ]
        if content:
            self.messages.append({"role": "user", "content": content})

    async def in_turn(self, call, place):
        await place.reached()
        output = await self.run(call)
        place.end()
        return output

    async def run(self, call):
        name = call["function"]["name"]
        try:
            arguments = {**json.loads(call["function"]["arguments"] or "{}")}
        except (ValueError, TypeError):
            self.host.rejected(
                Call(call["id"], name, {}, name), text := "The arguments must be a JSON object."
            )
            return ToolOutput(text, is_error=True)
        return await self.host.call_tool(name, arguments, call_id=call["id"])

    async def reply(self):
        """One model request, repeated after a passing fault. Returns its tool calls."""
        for attempt in range(MAX_RETRIES + 1):
            message_id, wait = uuid.uuid4().hex, 0.2 * 2**attempt
            try:
                async with self.client.stream("POST", "chat/completions", json=self.request()) as response:
                    if response.is_success:
                        return await self.read(response, message_id)
                    if (after := response.headers.get("retry-after", "")).isdigit():
                        wait = int(after)
                    await response.aread()
                    error = model_fault(response.status_code, response.text)
            except httpx2.TransportError as cause:
                error = model_fault(None, repr(cause))
            except TaskError as fault:
                error = fault
            if not error.retryable or attempt == MAX_RETRIES or wait > LONGEST_PAUSE:
                break
            self.host.retrying(error, message_id)
            await asyncio.sleep(wait)
        raise error

    def request(self):
        setup = self.setup
        tools = [
            {
                "type": "function",
                "function": {"name": name, "description": it.description, "parameters": it.schema},
            }
            for name, it in setup.tools.items()
        ]
        body = {
            "model": setup.model or MODEL,
            "messages": self.messages,
            "tools": tools or None,
            "reasoning_effort": "none" if setup.reasoning == "off" else setup.reasoning,
            "temperature": setup.temperature,
            "max_completion_tokens": setup.max_output_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return {key: value for key, value in body.items() if value is not None}

    async def read(self, response, message_id):
        text, pieces, usage = [], {}, {}
        async for event in httpx2.EventSource(response):
            if event.data == "[DONE]":
                break
            chunk = json.loads(event.data)
            if "error" in chunk:
                raise model_fault(None, json.dumps(chunk["error"]))
            usage = chunk.get("usage") or usage
            for delta in (choice["delta"] for choice in chunk["choices"]):
                if delta.get("reasoning_content"):
                    self.host.emit(ReasoningEvent(content=delta["reasoning_content"], message_id=message_id))
                if delta.get("content"):
                    text.append(delta["content"])
                    self.host.emit(TokenEvent(content=delta["content"], message_id=message_id))
                for piece in delta.get("tool_calls") or ():
                    pieces.setdefault(piece["index"], []).append(piece)
        else:
            raise model_fault(None, "the reply broke off")
        calls = []
        for parts in pieces.values():
            arguments = "".join(part["function"].get("arguments") or "" for part in parts)
            function = {"name": parts[0]["function"]["name"], "arguments": arguments}
            calls.append({"id": parts[0]["id"], "type": "function", "function": function})
        self.messages.append(
            {"role": "assistant", "content": "".join(text)} | ({"tool_calls": calls} if calls else {})
        )
        step = Step(
            model=self.setup.model or MODEL,
            input_tokens=usage.get("prompt_tokens", 0),
            cached_input_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0),
            output_tokens=usage.get("completion_tokens", 0),
            billed=bool(usage),
            call_ids=[call["id"] for call in calls],
        )
        self.host.spent(step)
        return calls


if __name__ == "__main__":
    result = create_agent(ChatAgent()).prompt_sync("Add a health check function, in health.py")
    result.raise_for_status()
    print(result.diff + result.text)
