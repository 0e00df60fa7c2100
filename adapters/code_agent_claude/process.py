"""The SDK's transport, replaced so that we control the process's environment, group and shutdown."""

import asyncio
import json
import os
import re
import signal
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from subprocess import PIPE
from typing import Any

from claude_agent_sdk import ClaudeAgentOptions, Transport
from claude_agent_sdk._internal.transport.subprocess_cli import SubprocessCLITransport

from code_agent.adapter import Setup, TaskError, invoke
from code_agent.adapter.support import crash, processes, server_words
from code_agent_claude.login import BEARER, LOGIN, OAUTH

_LOGGED = re.compile(r"\d{4}-\d\d-\d\dT\S+ \[[A-Z]+\] ")
_API_ERROR = re.compile(r"API error \(attempt \d+/\d+\): (\w+) (?:\1 )?(.*)")
_LAST_RESORT = "Error streaming, falling back to non-streaming mode"


class Process(Transport):
    """Gives the SDK the control protocol, and `receive` the rest: unparsed, and in the order of arrival."""

    def __init__(
        self,
        options: ClaudeAgentOptions,
        env: dict[str, str],
        setup: Setup,
        receive: Callable[[dict[str, Any]], Awaitable[None]],
        repeating: Callable[[int | None, str], None],
        fail: Callable[[Exception], None],
        stderr: Callable[[str], None],
    ) -> None:
        """`repeating` is called for a failed request that Claude Code may send again without a notice."""
        self._repeating, self._stderr = repeating, stderr
        self._options, self._env, self._setup, self._receive, self._fail = options, env, setup, receive, fail
        self._process: asyncio.subprocess.Process | None = None
        self._listener: asyncio.Task[None] | None = None
        self._tail: deque[str] = deque(maxlen=40)
        self._api_error: tuple[str, str] | None = None
        self._logged = asyncio.Event()
        self._gentle = setup.credentials.source == LOGIN
        """A refresh token works once, so a SIGKILL during a refresh would log the user out."""
        self._halted = False

    async def connect(self) -> None:
        options = replace(self._options, permission_prompt_tool_name="stdio")
        argv = SubprocessCLITransport("", options)._build_command()
        credentials, env = self._setup.credentials, dict(self._env)
        reader, writer = os.pipe()
        try:
            with open(writer, "wb") as pipe:
                # In the environment, any process of this user could read the key from /proc.
                if credentials.api_key and credentials.source != BEARER:
                    variable = OAUTH if credentials.source == OAUTH else "CLAUDE_CODE_API_KEY"
                    env[f"{variable}_FILE_DESCRIPTOR"] = str(reader)
                    pipe.write(credentials.api_key.encode())
            pipes = {
                "stdin": PIPE,
                "stdout": PIPE,
                "stderr": PIPE,
                "pass_fds": (reader,),
                "limit": sys.maxsize,
            }
            self._process = await processes.spawn(argv, env=env, cwd=self._setup.workspace, **pipes)
        except OSError as error:
            raise TaskError("crashed", f"Cannot start {argv[0]}: {error.strerror}. Reinstall it.") from error
        finally:
            os.close(reader)
        if self._gentle:
            processes.end_gently(self._process.pid)
        self._listener = asyncio.create_task(self._listen(self._process))

    async def write(self, data: str) -> None:
        if self._process and self._process.stdin and not (self._halted or self._process.stdin.is_closing()):
            with suppress(ConnectionError):  # the reader reports why the process ended
                self._process.stdin.write(data.encode())
                await self._process.stdin.drain()

    async def read_messages(self) -> AsyncIterator[dict[str, Any]]:
        process, listener = self._process, self._listener
        assert process and process.stdout and listener
        loop = asyncio.get_running_loop()
        pause_at = loop.time()
        try:
            async for line in process.stdout:
                if loop.time() > pause_at:  # buffered lines are read without yielding to the loop
                    await asyncio.sleep(0)
                    pause_at = loop.time() + 0.005
                try:
                    frame = json.loads(line.decode(errors="replace"))
                    kind = frame["type"]
                except (ValueError, TypeError, KeyError, RecursionError):
                    continue
                if self._halted and self._gentle:
                    continue
                if kind in ("control_request", "control_response", "control_cancel_request"):
                    yield frame
                else:
                    await self._receive(frame)
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await process.wait()
                    await asyncio.shield(listener)
            raise crash("Claude Code", process.returncode, "".join(self._tail))
        except Exception as error:  # the SDK would log it, and leave the turn waiting
            self._fail(error)

    async def server_message(self, status: int | None) -> str | None:
        """The model server's words for the request that just failed with `status`, from the log."""
        with suppress(TimeoutError):
            async with asyncio.timeout(0.1):  # the log comes by another pipe
                while not self._api_error or self._api_error[0] != str(status or "undefined"):
                    self._logged.clear()
                    await self._logged.wait()
            (_, body), self._api_error = self._api_error, None
            return server_words(body)
        return None

    def halt(self) -> None:
        """Stop the process at once, so that it makes no further request."""
        if self._process and not self._halted:
            self._halted = True
            if not self._gentle:
                processes.kill_group(self._process.pid)
            elif self._process.returncode is None:
                with suppress(ProcessLookupError):
                    os.kill(self._process.pid, signal.SIGTERM)  # it ends a refresh first, and starts nothing

    async def close(self) -> None:
        self.halt()
        if process := self._process:
            deadline = time.monotonic() + processes.GRACE
            while self._gentle and process.returncode is None and time.monotonic() < deadline:
                await asyncio.sleep(0.01)  # `wait` would also wait for the pipes
            self._process = None
            if self._listener:
                self._listener.cancel()
            await processes.kill(process)

    def is_ready(self) -> bool:
        return self._process is not None

    async def end_input(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()

    async def _listen(self, process: asyncio.subprocess.Process) -> None:
        assert process.stderr
        key = self._setup.credentials.api_key
        async for data in process.stderr:
            line = data.decode(errors="replace")
            line = line.replace(key, "[key]") if key else line
            if not _LOGGED.match(line):
                self._tail.append(line[-2000:])
            elif found := _API_ERROR.search(line):
                self._api_error = (found[1], found[2])
                self._logged.set()
                if found[1] in ("400", "404", "422"):
                    self._repeating(int(found[1]), server_words(found[2]))
            elif _LAST_RESORT in line:
                self._repeating(None, "the reply broke off")
            self._stderr(line.rstrip("\n"))
            if self._options.stderr:
                with suppress(Exception):  # as in the SDK, an observer cannot break the run
                    await invoke(self._options.stderr, line.rstrip("\n"))
