"""The stdio transport, on a process that cannot outlive this program."""

import asyncio
import json
import os
import secrets
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from subprocess import PIPE
from typing import Any

import anyio
import psutil  # noqa: F401  `kill_strays` would import it while a task is waiting to end
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.shared.message import SessionMessage

from code_agent import processes
from code_agent.options.mcp import Server

MAX_MESSAGE_BYTES = 32 * 2**20
TOO_LARGE = f"it sent a message of more than {MAX_MESSAGE_BYTES >> 20} MB"

_INHERITED = ("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER")
_GRACE_SECONDS = 0.07
_KEPT_BYTES, _SHOWN = 2**16, 2000


class Stdio:
    """A server's process. `lost` is told why when it ends by itself."""

    def __init__(self, server: Server, lost: Callable[[str], None]) -> None:
        self._server, self._lost = server, lost
        self._process: asyncio.subprocess.Process | None = None
        self._output = b""

    @property
    def gone(self) -> bool:
        return self._process is not None and self._process.returncode is not None

    def evidence(self) -> str:
        # Concealed before it is cut, which could leave half a secret.
        text = self._server.conceal(self._output.decode(errors="replace")).strip()[-_SHOWN:]
        return f"Its stderr ended with:\n{text}" if text else "It wrote nothing to stderr."

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        name = f"mcp-{secrets.token_hex(8)}"
        self._process = process = await self._spawn(name)
        arrivals, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        outgoing, departures = anyio.create_memory_object_stream[SessionMessage]()
        errors = asyncio.create_task(self._read_errors(process))
        pumps = [
            errors,
            asyncio.create_task(self._read(process, arrivals, errors)),
            asyncio.create_task(self._write(process, departures)),
            asyncio.create_task(self._watch(process)),
        ]
        try:
            with arrivals, incoming, outgoing, departures:
                yield incoming, outgoing
        finally:
            for pump in pumps:  # first, or they would report this ending as a loss
                pump.cancel()
            try:
                await _ask_to_end(process)
            finally:
                await processes.kill(process)
                await asyncio.gather(*pumps, return_exceptions=True)
                await asyncio.to_thread(processes.kill_strays, processes.marker(name))

    async def _spawn(self, name: str) -> asyncio.subprocess.Process:
        server = self._server
        assert server.command and server.cwd
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        env |= {name: value.get_secret_value() for name, value in server.env.items()}
        env[processes.MARKER] = processes.marker(name)
        processes.expect_strays()
        pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "limit": MAX_MESSAGE_BYTES}
        argv = [server.command, *server.args]
        try:
            return await processes.spawn(argv, env=env, cwd=server.cwd, **pipes)
        except OSError as error:
            if not server.cwd.is_dir():
                raise ConnectionError(f"its cwd {server.cwd} is not a folder") from None
            advice = "; its arguments go in args" if " " in server.command else ""
            raise ConnectionError(f'cannot run "{server.command}" ({error.strerror}){advice}') from None

    async def _read(
        self,
        process: asyncio.subprocess.Process,
        arrivals: MemoryObjectSendStream[SessionMessage | Exception],
        errors: asyncio.Task[None],
    ) -> None:
        assert process.stdout
        try:
            while line := await process.stdout.readline():
                try:
                    message = _parse(line.decode(errors="replace"))
                except (ValueError, RecursionError):  # many servers print a banner or a log line here
                    self._keep(line)
                    await asyncio.sleep(0)
                else:
                    await arrivals.send(SessionMessage(message))
        except ValueError:
            self._lost(TOO_LARGE)
            return
        # Its last words and its exit code come a moment later.
        with suppress(TimeoutError):
            async with asyncio.timeout(0.2):
                await process.wait()
                await asyncio.wait([errors])
        self._lost(_ending(process.returncode))

    async def _write(
        self, process: asyncio.subprocess.Process, departures: MemoryObjectReceiveStream[SessionMessage]
    ) -> None:
        assert process.stdin
        async for each in departures:
            # Not drained: a server that has stopped reading would hold up the notice of a cancellation.
            if not process.stdin.is_closing():
                line = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                process.stdin.write(f"{line}\n".encode())

    async def _read_errors(self, process: asyncio.subprocess.Process) -> None:
        assert process.stderr
        while chunk := await process.stderr.read(2**20):
            self._keep(chunk)

    async def _watch(self, process: asyncio.subprocess.Process) -> None:
        """Notice an exit though a child still holds the pipes, which `wait` does not."""
        while process.returncode is None:
            await asyncio.sleep(0.5)
        await asyncio.sleep(0.1)
        self._lost(_ending(process.returncode))

    def _keep(self, output: bytes) -> None:
        self._output = (self._output + output)[-_KEPT_BYTES:]


def _parse(text: str) -> types.JSONRPCMessage:
    try:
        return types.jsonrpc_message_adapter.validate_json(text, by_name=False)
    except ValueError:
        # JavaScript cuts texts within a surrogate pair. pydantic refuses that, and the call would time out.
        mended = json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace")
        return types.jsonrpc_message_adapter.validate_json(mended, by_name=False)


def _ending(code: int | None) -> str:
    if code is None:
        return "it closed its output"
    return f"it was killed by signal {-code}" if code < 0 else f"it exited with code {code}"


async def _ask_to_end(process: asyncio.subprocess.Process) -> None:
    assert process.stdin
    process.stdin.close()
    for insist in (False, True):
        if process.returncode is not None:
            return
        if insist:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGTERM)
        with suppress(TimeoutError):
            async with asyncio.timeout(_GRACE_SECONDS):
                await process.wait()
