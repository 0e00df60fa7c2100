"""One conversation with one Claude Code process."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient

from code_agent import processes
from code_agent.adapter import Host, Setup
from code_agent.faults import model_fault
from code_agent.images import Image
from code_agent_claude.adapter import LOGIN
from code_agent_claude.calls import CallQueue
from code_agent_claude.gate import Gate
from code_agent_claude.launch import environment, prepare
from code_agent_claude.process import Process
from code_agent_claude.shell import Shell
from code_agent_claude.stream import Stream, failure


@asynccontextmanager
async def connect(program: Path, setup: Setup, host: Host) -> AsyncIterator["Conversation"]:
    """Start Claude Code, and end it on leaving."""
    if setup.trust_repo:
        processes.expect_strays()
    conversation = Conversation(prepare(program, setup), setup, host)
    try:
        await conversation.start()
        yield conversation
    finally:
        await conversation.close()
        if setup.trust_repo and (marker := setup.env.get(processes.MARKER)):
            # The repo's hooks run in process groups of their own.
            await asyncio.to_thread(processes.kill_strays, marker.partition("-")[2])


class Conversation:
    """Joins the SDK's client, the gate and the stream."""

    def __init__(self, options: ClaudeAgentOptions, setup: Setup, host: Host) -> None:
        shell, queue = Shell(setup), CallQueue(host)
        self._stream = Stream(host, queue)
        self._gate = Gate(setup, host, queue, shell, self._fail)
        options = replace(options, **self._gate.options())
        env = environment(setup, shell.path, os.environ)
        self._process = Process(options, env, setup, self._receive, self._fail)
        self._client = ClaudeSDKClient(options, self._process)
        self._can_refresh = setup.credentials.source == LOGIN
        self._failed: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._answered = asyncio.Event()

    async def start(self) -> None:
        await self._unless_failed(self._client.connect())

    async def turn(self, prompt: Sequence[str | Image]) -> None:
        async def message() -> AsyncIterator[dict[str, Any]]:
            content = [_block(part) for part in prompt]
            yield {
                "type": "user",
                "message": {"role": "user", "content": content},
                "parent_tool_use_id": None,
            }

        async def exchange() -> None:
            self._answered.clear()
            await self._client.query(message())
            await self._answered.wait()

        await self._unless_failed(exchange())

    async def close(self) -> None:
        # Left to disconnect by itself, Claude Code works on for five seconds.
        self._process.halt()
        try:
            await self._client.disconnect()
        finally:
            await self._process.close()
            self._stream.settle()

    async def _receive(self, frame: dict[str, Any]) -> None:
        match frame["type"], frame.get("subtype"):
            case "stream_event", _:
                self._stream.event(frame["event"])
            case "assistant", _:
                self._stream.assistant(frame["message"])
            case "user", _ if isinstance(content := frame["message"]["content"], list):
                for block in content:
                    if block.get("type") == "tool_result":
                        await self._gate.ended(block)
            case "system", "status":
                self._stream.status(frame)
            case "system", "api_retry":
                status = frame.get("error_status")
                said = await self._process.server_message(status)
                error = model_fault(status, said or ("no message" if status else "the connection broke off"))
                # Claude Code repeats a 401 too, which helps only a login, and only once.
                if not error.retryable and not (
                    status == 401 and self._can_refresh and frame["attempt"] == 1
                ):
                    raise error
                self._stream.retry(error)
            case "result", _:
                self._stream.result(frame)
                if frame.get("is_error"):
                    raise failure(frame, await self._process.server_message(frame.get("api_error_status")))
                self._answered.set()

    def _fail(self, error: Exception) -> None:
        self._process.halt()
        if not self._failed.done():
            self._failed.set_result(error)

    async def _unless_failed(self, work: Awaitable[None]) -> None:
        # The SDK goes on waiting for the answer of a process that has ended.
        task = asyncio.ensure_future(work)
        try:
            either: list[asyncio.Future[Any]] = [task, self._failed]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        if self._failed.done():
            raise self._failed.result()
        task.result()


def _block(part: str | Image) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image", "source": {"type": "base64", "media_type": part.media_type, "data": part.base64}}
