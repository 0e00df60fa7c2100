"""One conversation with one Claude Code process."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from claude_agent_sdk import ClaudeSDKClient, ClaudeSDKError

from code_agent.adapter import Host, Image, JournalLost, Setup, TaskError
from code_agent.adapter.support import LONGEST_PAUSE, Versions, model_fault, processes
from code_agent_claude.call_queue import CallQueue
from code_agent_claude.callbacks import ToolCallbacks, block
from code_agent_claude.journal import ClaudeJournal
from code_agent_claude.launch import environment, home_folder, prepare
from code_agent_claude.login import LOGIN
from code_agent_claude.process import Process
from code_agent_claude.stream import Stream, failure

VERSIONS = Versions("Claude Code", oldest="2.1.348", below="2.2.0")

_IDLE = 0.05
"""Seconds without a prompt after which a new connection is taken to be waiting in the pool, and warms up."""


@asynccontextmanager
async def connect(program: Path, setup: Setup, host: Host) -> AsyncIterator["ClaudeConnection"]:
    """Start Claude Code, and end it on leaving."""
    if setup.trust_repo:
        processes.expect_strays()
    connection = ClaudeConnection(program, setup, host)
    try:
        await connection.start()
        yield connection
    finally:
        await connection.close()
        if setup.trust_repo and (marker := setup.env.get(processes.MARKER)):
            # The repo's hooks run in process groups of their own.
            await asyncio.to_thread(processes.kill_strays, marker)


class ClaudeConnection:
    """Joins the SDK's client, the tool callbacks, the stream and the journal."""

    def __init__(self, program: Path, setup: Setup, host: Host) -> None:
        self._program, self._setup = program, setup
        self._journal = journal = ClaudeJournal(setup.journal, home_folder(setup), setup.credentials)
        queue = CallQueue(host)
        self._stream = Stream(host, queue, journal)
        self._callbacks = ToolCallbacks(setup, host, queue, journal, self._fail)
        options = replace(prepare(program, setup, journal.session), **self._callbacks.options())
        self._env = env = environment(setup, os.environ)
        self._process = Process(options, env, setup, self._receive, self._repeating, self._fail, host.stderr)
        self._client = ClaudeSDKClient(options, self._process)
        self._can_refresh = setup.credentials.source == LOGIN
        self._failed: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._answered = asyncio.Event()
        self._answered.set()
        self._steering: dict[str, dict[str, Any]] = {}
        """The messages that Claude Code has yet to take in."""
        self._attempt = 0
        self._saved = True
        self._in_git = _in_git(setup.workspace)
        self._idle: asyncio.TimerHandle | None = None
        self._warm_up: asyncio.Task[None] | None = None

    async def start(self) -> None:
        if self._setup.resume:
            await asyncio.to_thread(self._journal.restore)
        try:
            await self._unless_failed(self._client.connect())
        except (TaskError, ClaudeSDKError) as error:
            if refusal := await VERSIONS.explain(self._program, self._env, self._setup.private):
                raise refusal from error
            if self._setup.resume and isinstance(error, TaskError):
                raise JournalLost(error.message) from error
            raise
        about = await self._client.get_server_info() or {}
        if refusal := VERSIONS.refusal(self._program, str(about.get("claude_code_version"))):
            raise refusal
        # A hook would take the warm-up message for a prompt.
        hooked = self._setup.trust_repo or self._setup.hooks.keys() & {"UserPromptSubmit", "Stop"}
        if not (self._setup.resume or hooked):
            self._idle = asyncio.get_running_loop().call_later(_IDLE, self._start_warm_up)

    async def turn(self, prompt: Sequence[str | Image]) -> None:
        if (in_git := _in_git(self._setup.workspace)) != self._in_git:  # Claude Code looks only as it starts
            self._in_git = in_git
            prompt = [f"<system-reminder>Is a git repository now: {in_git}</system-reminder>", *prompt]
        uuid, message = str(uuid4()), {"role": "user", "content": [block(part) for part in prompt]}

        async def exchange() -> None:
            if self._warm_up:
                await self._warm_up
            await self._exchange(message, uuid=uuid)

        if self._idle:
            self._idle.cancel()
        self._saved = False
        self._journal.note(message, uuid)
        await self._unless_failed(exchange())
        self._journal.settle()
        await self._save()

    async def steer(self, text: str) -> bool:
        warming_up = self._warm_up and not self._warm_up.done()
        if warming_up or self._answered.is_set() or self._failed.done():
            return False
        uuid = str(uuid4())
        self._steering[uuid] = message = {"role": "user", "content": [block(text)]}
        await self._send(message, uuid=uuid)
        return True

    async def close(self) -> None:
        # Left to disconnect by itself, Claude Code works on for five seconds.
        self._process.halt()
        for pending in (self._idle, self._warm_up):
            if pending:
                pending.cancel()
        try:
            await self._client.disconnect()
        finally:
            await self._process.close()
            self._stream.settle()
            await self._save()

    def _start_warm_up(self) -> None:
        # Claude Code loads much at its first message. An empty one that asks for no reply leaves no trace.
        self._warm_up = asyncio.create_task(
            self._exchange({"role": "user", "content": []}, shouldQuery=False)
        )

    async def _exchange(self, message: dict[str, Any], **fields: object) -> None:
        self._answered.clear()
        await self._send(message, **fields)
        await self._answered.wait()

    async def _send(self, message: dict[str, Any], **fields: object) -> None:
        async def frames() -> AsyncIterator[dict[str, Any]]:
            yield {"type": "user", "message": message, "parent_tool_use_id": None, **fields}

        await self._client.query(frames())

    async def _save(self) -> None:
        if self._setup.journal and not self._saved:
            await asyncio.to_thread(self._journal.save)
            self._saved = True

    async def _receive(self, frame: dict[str, Any]) -> None:
        match frame["type"], frame.get("subtype"):
            case "stream_event", _:
                self._attempt = 0
                self._stream.event(frame["event"])
            case "assistant", _:
                self._attempt = 0
                self._callbacks.began(frame["message"])
                self._stream.assistant(frame["message"], frame.get("uuid"))
            case "user", _ if isinstance(content := frame["message"]["content"], list):
                for part in content:
                    if part.get("type") == "tool_result":
                        self._journal.note({"role": "user", "content": [part]}, frame.get("uuid"))
                        await self._callbacks.ended(part)
            case "command_lifecycle", _ if frame.get("state") == "started":
                if message := self._steering.pop(frame["command_uuid"], None):
                    self._journal.note(message, frame["command_uuid"])
            case "system", "init":
                self._callbacks.offered(frame["tools"])
            case "system", "status":
                self._stream.status(frame)
            # During a long wait it repeats its notice.
            case "system", "api_retry" if frame["attempt"] != self._attempt:
                await self._retry(frame)
            case "result", _:
                self._stream.result(frame)
                if frame.get("is_error"):
                    raise failure(frame, await self._process.server_message(frame.get("api_error_status")))
                if not self._steering:  # one that came after the last request gets a result of its own
                    self._answered.set()

    async def _retry(self, frame: dict[str, Any]) -> None:
        self._attempt, status = frame["attempt"], frame.get("error_status")
        said = await self._process.server_message(status)
        error = model_fault(status, said or ("no message" if status else "the connection broke off"))
        # Claude Code repeats a 401 too, which helps only a login, and only once.
        refreshing = status == 401 and self._can_refresh and self._attempt == 1
        if not (error.retryable or refreshing) or frame["retry_delay_ms"] > LONGEST_PAUSE * 1000:
            raise error
        self._stream.retry(error)

    def _repeating(self, status: int | None, said: str) -> None:
        if "fallback_model" not in self._setup.own and self._stream.forbids_repeat(status, said):
            self._fail(model_fault(status, said))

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
        except asyncio.CancelledError:
            self._process.halt()  # before the answer to a call that reached a limit lets it ask again
            raise
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        if self._failed.done():
            raise self._failed.result()
        task.result()


def _in_git(folder: Path) -> bool:
    return any(os.path.exists(each / ".git") for each in (folder, *folder.parents))
