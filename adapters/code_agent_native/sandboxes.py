"""A backend in an openai-agents sandbox session: a container, a cloud sandbox or a local folder."""

import asyncio
import base64
import inspect
import io
import json
import os
import re
import secrets
import zlib
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from code_agent.adapter.support import on_loop
from code_agent.backends import folder as folder_module
from code_agent.backends.protocol import MAX_WHOLE_FILE, FileInfo, Kind
from code_agent.errors import ConfigError
from code_agent_native import sandbox_worker

if TYPE_CHECKING:
    from agents.sandbox.session import BaseSandboxSession

T = TypeVar("T")

FILE_SECONDS = 120.0
STOP_SECONDS = 10.0
_LOOK_SECONDS = 0.5
_COMMAND_SECONDS = 24 * 3600.0
"""Given no timeout, some clients apply a short one of their own."""
_INLINE = 32_000
"""The most bytes that travel in an argument; Linux refuses one over 128 KB."""
_BATCH = 4000
_HARMLESS = re.compile(r"PATH|HOME|LANG|LC_\w+|TZ|TERM|TMPDIR|SSL_CERT_(FILE|DIR)|\w+_CA_(BUNDLE|CERTS)")


class SandboxBackend:
    """The workspace of a started session, with `Bash` there. It needs `python3` and `bash` inside.

    The session stays yours: this never starts, stops or deletes it. Make it on the session's event loop.
    `isolated=True` accepts the sandbox as the boundary for commands, so that `auto` mode runs them unasked.
    """

    def __init__(self, session: "BaseSandboxSession", *, isolated: bool = False) -> None:
        try:
            self.folder = os.path.normpath(session.state.manifest.root)
        except AttributeError:
            raise ConfigError(
                f"SandboxBackend needs a session, as from `await client.create()`, not {session!r}."
            ) from None
        if not isinstance(isolated, bool):
            raise ConfigError("The argument isolated of SandboxBackend must be True or False.")
        if (loop := asyncio._get_running_loop()) is None:
            raise ConfigError("Make a SandboxBackend in async code, on the event loop of its session.")
        self.session, self.isolated, self._loop = session, isolated, loop

    def stat(self, path: str) -> FileInfo | None:
        # Each task starts by asking for the root. The local client would go on working after its end.
        if path == "/" and not self._wait(self._reach(self.session.running, FILE_SECONDS)):
            raise ConnectionError("its session is not running; use it inside `async with session:`.")
        return FileInfo(*fields) if (fields := self._wait(self._ask("stat", path))) else None

    def entries(self, folder: str) -> Mapping[str, Kind]:
        return dict(self._wait(self._ask("entries", folder)))

    def walk(self, folder: str) -> Iterable[FileInfo]:
        return self.walk_without(folder, ())

    def walk_without(self, folder: str, skipped: Sequence[str]) -> Iterable[FileInfo]:
        return [FileInfo(*fields) for fields in self._wait(self._ask("walk", folder, skipped))]

    def open(self, path: str) -> BinaryIO:
        [first] = self._wait(self._ask("read", [path], 0, MAX_WHOLE_FILE))
        return io.BytesIO(self._content(path, first))

    def read_many(self, paths: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Those that can be read, in a few round trips."""
        start, count = 0, _BATCH
        while batch := paths[start : start + count]:
            while len(batch) > 1 and len(_packed(batch)) > _INLINE:
                batch = batch[: len(batch) // 2]
            found = self._wait(self._ask("read", batch, 0, None))
            start, count = start + len(found), min(_BATCH, 2 * len(found) + 100)
            for path, first in zip(batch, found, strict=False):
                if "error" not in first:
                    with suppress(FileNotFoundError):
                        yield path, self._content(path, first)

    def _content(self, path: str, piece: Any) -> bytes:
        """A file from its first piece on. No answer grows with the file, so none outlasts the timeout."""
        content = io.BytesIO()
        while "error" not in piece:
            content.write(base64.b64decode(piece["data"]))
            if not piece["more"]:
                return content.getvalue()
            [piece] = self._wait(self._ask("read", [path], content.tell(), None))
        raise OSError(*piece["error"])

    def write(self, path: str, data: bytes, kind: Kind | None = None) -> None:
        self._wait(self._ask("write", path, self._wait(self._send(data)), kind))

    def rename(self, source: str, target: str) -> bool:
        return bool(self._wait(self._ask("rename", source, target)))

    def delete(self, path: str) -> None:
        self._wait(self._ask("delete", path))

    async def run(self, script: str, env: Mapping[str, str], output: Callable[[bytes, int], None]) -> int:
        job = f"/tmp/code-agent-{secrets.token_hex(12)}"
        # Cancelling the session's call may end only our wait, as on Docker, so the worker is told to stop.
        running = asyncio.create_task(self._start(job, script, env))
        looking: asyncio.Task[None] | None = None
        try:
            while not (await asyncio.wait([running], timeout=_LOOK_SECONDS))[0]:
                await asyncio.wait([looking := asyncio.create_task(self._look(job, output))])
                looking.result()
        finally:
            await asyncio.shield(self._end(job, running, looking, output))
        return running.result()

    async def _start(self, job: str, script: str, env: Mapping[str, str]) -> int:
        sent = await self._send(script.encode())
        return int(await self._ask("run", job, sent, dict(env), self._withheld(), timeout=_COMMAND_SECONDS))

    async def _look(self, job: str, output: Callable[[bytes, int], None], *, last: bool = False) -> None:
        text, left_out = await self._ask("look", job, last)
        output(base64.b64decode(text), left_out)

    async def _end(
        self,
        job: str,
        running: asyncio.Task[int],
        looking: asyncio.Task[None] | None,
        output: Callable[[bytes, int], None],
    ) -> None:
        pending = [running, *([looking] if looking else [])]
        try:
            if not running.done() or running.cancelled() or running.exception():
                await self._ask("stop", job, timeout=STOP_SECONDS)
            if (await asyncio.wait(pending, timeout=STOP_SECONDS))[1]:
                raise ConnectionError("The sandbox did not confirm that the command has ended.")
            await self._look(job, output, last=True)
        finally:
            for each in pending:
                each.cancel()
            await asyncio.gather(*pending, return_exceptions=True)

    def _withheld(self) -> list[str]:
        """The local client gives its commands the host's variables by default, model keys and all."""
        if self.session.state.type != "unix_local":
            return []
        declared = self.session.state.manifest.environment.value
        return [name for name in os.environ if name not in declared and not _HARMLESS.fullmatch(name)]

    async def _send(self, data: bytes) -> dict[str, str]:
        if len(data) <= _INLINE:
            return {"text": base64.b64encode(data).decode()}
        name = f".code-agent-{secrets.token_hex(6)}"
        await self._reach(lambda: self.session.write(Path(name), io.BytesIO(data)), FILE_SECONDS)
        return {"file": f"/{name}"}

    async def _ask(self, *request: object, timeout: float = FILE_SECONDS) -> Any:
        # Isolated, or a json.py in the workspace would be imported.
        words = "python3", "-I", "-S", "-c", _worker(), _packed([self.folder, *request])
        done = await self._reach(lambda: self.session.exec(*words, shell=False, timeout=timeout), timeout)
        with suppress(ValueError):
            small = len(done.stdout) < 2**20
            return _answer(done.stdout) if small else await asyncio.to_thread(_answer, done.stdout)
        said = (done.stderr or done.stdout)[-500:].decode(errors="replace").strip()
        raise ConnectionError(
            f"python3 ended with code {done.exit_code} in the sandbox; is it installed there? {said}"
        )

    async def _reach(self, call: Callable[[], Coroutine[Any, Any, T]], timeout: float) -> T:
        """The session's errors may quote a whole command, so they are cut short."""
        try:
            async with asyncio.timeout(timeout + STOP_SECONDS):
                return await on_loop(self._loop, call())
        except Exception as error:
            raise ConnectionError(
                f"The sandbox failed with {type(error).__name__}: {str(error)[:300]}"
            ) from error

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        if asyncio._get_running_loop() is self._loop or not self._loop.is_running():
            work.close()
            raise ConnectionError(
                "A SandboxBackend's files are used from a thread, while its event loop runs."
            )
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result(FILE_SECONDS + 2 * STOP_SECONDS)
        except (TimeoutError, CancelledError):
            future.cancel()
            raise ConnectionError(
                "The event loop of the sandbox's session is blocked, or has ended."
            ) from None


def _packed(request: object) -> str:
    return base64.b64encode(zlib.compress(json.dumps(request).encode(), 1)).decode()


def _answer(printed: bytes) -> Any:
    """Raises the worker's OSError, or ValueError if it is no whole answer."""
    answer, *rest = map(json.loads, io.BytesIO(printed))
    if "error" in answer:
        raise OSError(*answer["error"])
    if len(rest) != answer["lines"]:
        raise ValueError("The answer is cut short.")
    for items in rest:
        answer["value"] += items
    return answer["value"]


@cache
def _worker() -> str:
    return "\n".join([*map(inspect.getsource, (folder_module, sandbox_worker)), "main(Folder)"])
