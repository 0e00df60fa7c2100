"""The life of one shared `codex app-server`, and JSON-RPC over its pipes."""

import asyncio
import json
import os
import random
import re
import shutil
import tempfile
from collections.abc import Callable, Coroutine
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from code_agent import processes
from code_agent.errors import TaskError
from code_agent.faults import LONGEST_PAUSE, crash
from code_agent.versions import Versions
from code_agent_codex import bundled, patcher, seed, settings
from code_agent_codex.endpoint import Endpoint
from code_agent_codex.settings import Json

Inbox = Callable[[Json | TaskError], None]
"""Takes a thread's messages, or the error that ended the server. It must not wait."""

VERSIONS = Versions("Codex", oldest="0.169.0", below="0.174.0")
LONG_WAIT = "code_agent/longWait"
"""A notification of our own, to every thread: that turn's retry is too far off."""

_WAIT = re.compile(r" in (\d+)(?:\.\d+)?s\).*? turn_id=(\S+).*?_error=(.*)")
_STARTS_IN_FLIGHT = 16
_START_TIMEOUT = 60
_OVERLOADED = -32001
_DELTAS = ("item/agentMessage/delta", "item/reasoning/summaryTextDelta", "item/reasoning/textDelta")
_UNWANTED = (
    *("thread/started", "thread/status/changed", "thread/tokenUsage/updated", "turn/diff/updated"),
    *("account/rateLimits/updated", "mcpServer/startupStatus/updated", "serverRequest/resolved"),
)


class Server:
    """Starts at once, on the running loop, and ends with it at the latest."""

    def __init__(self, binary: Path, login: Path | None, *, trust_repo: bool) -> None:
        self.binary = binary
        self.executable = binary
        self.login = login
        self._trust_repo = trust_repo
        self.endpoint = Endpoint()
        self.hooks: Json = {}
        """The hashes by which a thread trusts our hooks."""
        self.inboxes: dict[str, Inbox] = {}
        self.listeners: dict[Callable[[str], None], str] = {}
        """Who hears standard error, each with its thread's id."""
        self.keys: set[str] = set()
        self.starts = asyncio.Semaphore(_STARTS_IN_FLIGHT)
        self.users = 0
        self._retired = False
        self._failure: TaskError | None = None
        self._ready = asyncio.Event()
        self._ids = count()
        self._waiting: dict[int, asyncio.Future[Json]] = {}
        self._errands: set[asyncio.Task[Any]] = set()
        self._models: asyncio.Task[Json] | None = None
        self._stdin: asyncio.StreamWriter | None = None
        self._stderr = b""
        self._life = asyncio.create_task(self._live(), name="codex app-server")

    @property
    def ended(self) -> bool:
        return self._failure is not None or self._life.done()

    async def ready(self) -> None:
        await self._ready.wait()
        self._raise_if_ended()

    async def request(self, method: str, params: Json) -> Json:
        for attempt in count():
            self._raise_if_ended()
            number = next(self._ids)
            waiter = self._waiting[number] = asyncio.get_running_loop().create_future()
            try:
                self.send({"id": number, "method": method, "params": params})
                reply = await waiter
            finally:
                del self._waiting[number]
            self._raise_if_ended()
            if "error" not in reply or reply["error"].get("code") != _OVERLOADED or attempt == 20:
                break
            await asyncio.wait([self._life], timeout=random.uniform(0.5, 1) * min(0.02 * 2**attempt, 2))
        if "error" in reply:
            raise _refusal(method, reply["error"])
        result: Json = reply["result"]
        return result

    def send(self, message: Json) -> None:
        if self._stdin and not self._stdin.is_closing():
            # Codex never answers a line that holds a lone surrogate, even an escaped one.
            self._stdin.write(json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n")

    def decline(self, request: Json) -> None:
        self.send({"id": request["id"], "error": {"code": -32601, "message": "This client cannot do that."}})

    def errand(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run work that must go on when whoever wanted it is cancelled. It must end with the server."""
        task = asyncio.create_task(work)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def knows(self, model: str) -> bool:
        """Whether Codex's catalogue covers a model, as it must for the model to get `apply_patch`."""
        whole = {"includeHidden": True, "limit": 10_000}  # the list comes in pages
        self._models = self._models or self.errand(self.request("model/list", whole))
        known = tuple(each["model"] for each in (await asyncio.shield(self._models))["data"])
        return model.startswith(known) or (model.count("/") == 1 and model.split("/")[1].startswith(known))

    async def leave(self) -> None:
        self.users -= 1
        if self._retired:
            await self.retire()

    async def retire(self) -> None:
        """End the process, as soon as no task uses it: another agent may share the adapter."""
        self._retired = True
        if not self.users:
            if not self.ended and not self._life.cancelling():
                self._life.cancel()
            await asyncio.wait([self._life])

    def _raise_if_ended(self) -> None:
        if self._failure:
            raise TaskError(self._failure.code, self._failure.message)

    async def _live(self) -> None:
        failure = TaskError("crashed", "Codex was shut down; run the task again.")
        process = home = None
        try:
            home = Path(tempfile.mkdtemp(prefix="codex-", dir=processes.temp_root()))
            databases = seed.folder(self.binary)
            seeded = seed.plant(databases, home)
            if self.login:
                # A link, so that a refreshed token reaches the user's own Codex too.
                (home / "auth.json").symlink_to(self.login)
            pipe = asyncio.subprocess.PIPE
            argv = [str(self.binary), *settings.arguments()]
            env = settings.environment(os.environ, home, trust_repo=self._trust_repo)
            if not self._trust_repo:
                # Each turn would start git four times, only for it to fail. A looped link ends the search.
                (home / "git").symlink_to("git")
                env["PATH"] = f"{home}{os.pathsep}{env.get('PATH', os.defpath)}"
            process = await processes.spawn(argv, env=env, cwd=home, stdin=pipe, stdout=pipe, stderr=pipe)
            assert process.stdout and process.stderr
            self._stdin = process.stdin
            await self.endpoint.open()
            self.errand(self._greet(process.pid, home, None if seeded else databases))
            complaints = self.errand(self._keep_stderr(process.stderr))
            await self._read(process.stdout)
            await asyncio.wait([complaints, self.errand(process.wait())], timeout=0.5)
            if seeded and not self.hooks:
                shutil.rmtree(databases, ignore_errors=True)  # in case they are why it did not start
            failure = crash("Codex", process.returncode, self._conceal(self._stderr))
            if not self.hooks:
                failure = await VERSIONS.explain(self.binary, env, home) or failure
        except OSError as error:
            failure = TaskError("crashed", f"Codex could not start: {error}. Check {self.binary}.")
        finally:
            self._fail(failure)
            if process:
                await processes.kill(process)
            await self.endpoint.close()
            if home:
                shutil.rmtree(home, ignore_errors=True)

    def _fail(self, failure: TaskError) -> None:
        self._failure = self._failure or failure
        self._ready.set()
        for waiter in self._waiting.values():
            if not waiter.done():
                waiter.set_result({})
        for inbox in self.inboxes.values():
            inbox(TaskError(self._failure.code, self._failure.message))

    async def _greet(self, pid: int, home: Path, databases: Path | None) -> None:
        client = {"name": "code_agent", "version": "1"}
        wishes = {"experimentalApi": True, "optOutNotificationMethods": _UNWANTED}
        try:
            async with asyncio.timeout(_START_TIMEOUT):
                about = await self.request("initialize", {"clientInfo": client, "capabilities": wishes})
                if refusal := VERSIONS.refusal(self.binary, about["userAgent"].partition(" ")[0]):
                    self._fail(refusal)
                    self._life.cancel()
                    return
                self.send({"method": "initialized"})
                listed = (await self.request("hooks/list", {"cwds": [str(home)]}))["data"][0]["hooks"]
            self.hooks = {
                hook["key"]: {"trusted_hash": hook["currentHash"], "enabled": True}
                for hook in listed
                if hook.get("server") == settings.GATE
            }
            if len(self.hooks) != 2:
                raise LookupError("it does not load both of our hooks")
            if self.binary != bundled.codex():
                self.executable = await asyncio.to_thread(patcher.executable, self.binary, pid)
            if databases:
                await asyncio.to_thread(seed.keep, databases, home)
        except (TaskError, OSError, LookupError, TypeError) as error:
            if not self.ended:
                advice = "Use the binary from the `codex` extra."
                self._fail(TaskError("crashed", f"{self.binary} did not start up: {error!r}. {advice}"))
                self._life.cancel()
        self._ready.set()

    async def _keep_stderr(self, stream: asyncio.StreamReader) -> None:
        pending = b""
        while data := await stream.read(65536):
            self._stderr = (self._stderr + data)[-4000:]
            *lines, pending = (pending + data)[-(2**20) :].split(b"\n")
            for line in lines:
                self._tell(self._conceal(line))

    def _conceal(self, output: bytes) -> str:
        """Tasks share this process, so what it writes may hold no task's key."""
        text = output.decode(errors="replace")
        for key in self.keys:
            text = text.replace(key, "[key]")
        return text

    def _tell(self, line: str) -> None:
        """A line that names no thread goes to all, but for one that quotes a task's failed request."""
        if settings.RETRY_LOG in line:
            if (wait := _WAIT.search(line)) and int(wait[1]) > LONGEST_PAUSE:
                for inbox in self.inboxes.values():
                    inbox({"method": LONG_WAIT, "params": {"turnId": wait[2], "said": wait[3]}})
            return
        named = [listener for listener, thread in self.listeners.items() if thread and thread in line]
        for listener in named or self.listeners:
            listener(line)

    async def _read(self, stream: asyncio.StreamReader) -> None:
        pending = bytearray()
        while data := await stream.read(2**18):
            pending += data
            if b"\n" not in data:
                continue
            *lines, rest = pending.split(b"\n")
            pending, method = rest, None
            for line in lines:
                with suppress(ValueError, TypeError, AttributeError):  # not JSON-RPC
                    method = self._route(json.loads(line.decode()))
            if method in _DELTAS and len(data) < 2**14:
                await asyncio.sleep(0.005)  # a wake-up for each delta costs more than the delta
            else:
                await asyncio.sleep(0)

    def _route(self, message: Json) -> str | None:
        method: str | None = message.get("method")
        if method is None:
            if (waiter := self._waiting.get(message.get("id", -1))) and not waiter.done():
                waiter.set_result(message)
        elif inbox := self.inboxes.get((message.get("params") or {}).get("threadId", "")):
            inbox(message)
        elif "id" in message:
            self.decline(message)
        return method


def _refusal(method: str, error: Json) -> TaskError:
    message = str(error.get("message")).rstrip(".")
    if error.get("code") == _OVERLOADED:
        return TaskError("unavailable", f"Codex stays overloaded: {message}. Run fewer tasks at once.")
    if "maximum length" in message:
        return TaskError("context_overflow", f"Codex refused the prompt: {message}. Shorten it.")
    return TaskError("bad_request", f"Codex refused {method}: {message}. Check the options and the config.")
