"""The life of one shared `codex app-server`."""

import asyncio
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from code_agent.adapter import TaskError
from code_agent.adapter.support import LONGEST_PAUSE, Versions, crash, processes
from code_agent_codex import bundled, patcher, seed, settings
from code_agent_codex.endpoint import Endpoint
from code_agent_codex.login import ADDRESS, Refresher
from code_agent_codex.rpc import Rpc
from code_agent_codex.settings import Json

VERSIONS = Versions("Codex", oldest="0.169.0", below="0.174.0")
LONG_WAIT = "code_agent/longWait"
"""A notification of our own, to every thread: that turn's retry is too far off."""

_log = logging.getLogger("code_agent.codex")
_WAIT = re.compile(r" in (\d+)(?:\.\d+)?s\).*? turn_id=(\S+).*?_error=(.*)")
_STARTS_IN_FLIGHT = 16
_START_TIMEOUT = 60
_UNWANTED = (
    *("thread/started", "thread/status/changed", "thread/tokenUsage/updated", "turn/diff/updated"),
    *("account/rateLimits/updated", "mcpServer/startupStatus/updated", "serverRequest/resolved"),
)


class Server:
    """Starts at once, on the running loop, and ends with it at the latest."""

    def __init__(self, binary: Path, login: Path | None, *, trust_repo: bool, strict: bool = False) -> None:
        self.binary = binary
        self.executable = binary
        self.login = login
        self._trust_repo, self._strict = trust_repo, strict
        self.endpoint = Endpoint()
        self.hooks: Json = {}
        """The hashes by which a thread trusts our hooks."""
        self.rpc = Rpc()
        self.listeners: dict[Callable[[str], None], str] = {}
        """The callbacks for standard error, each with its thread's id."""
        self.keys: set[str] = set()
        self.starts = asyncio.Semaphore(_STARTS_IN_FLIGHT)
        self.users = 0
        self._served = 0
        self._retired = False
        self._ready = asyncio.Event()
        self._background: set[asyncio.Task[Any]] = set()
        self._models: asyncio.Task[Json] | None = None
        self._stderr = b""
        self._life = asyncio.create_task(self._live(), name="codex app-server")

    @property
    def ended(self) -> bool:
        return self.rpc.failure is not None or self._life.done()

    async def ready(self) -> None:
        await self._ready.wait()
        self.rpc.raise_if_failed()

    def in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run work that must go on when whoever wanted it is cancelled. It must end with the server."""
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def knows(self, model: str) -> bool:
        """Whether Codex's catalogue covers a model, as it must for the model to get `apply_patch`."""
        whole = {"includeHidden": True, "limit": 10_000}  # the list comes in pages
        self._models = self._models or self.in_background(self.rpc.request("model/list", whole))
        known = tuple(each["model"] for each in (await asyncio.shield(self._models))["data"])
        return model.startswith(known) or (model.count("/") == 1 and model.split("/")[1].startswith(known))

    def join(self) -> None:
        self.users += 1
        self._served += 1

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

    async def _live(self) -> None:
        failure = TaskError("crashed", "Codex was shut down; run the task again.")
        process = home = None
        try:
            home = Path(tempfile.mkdtemp(prefix="codex-", dir=processes.temp_root()))
            databases = seed.folder(self.binary)
            seeded = seed.plant(databases, home)
            pipe = asyncio.subprocess.PIPE
            argv = [str(self.binary), *settings.arguments(), *(["--strict-config"] if self._strict else [])]
            env = settings.environment(os.environ, home, trust_repo=self._trust_repo)
            await self.endpoint.open()
            if self.login:
                env[ADDRESS] = self.endpoint.add_plain(Refresher(self.binary, self.login, home).answer)
            if not self._trust_repo:
                # Each turn would start git four times, only for it to fail. A looped link ends the search.
                (home / "git").symlink_to("git")
                env["PATH"] = f"{home}{os.pathsep}{env.get('PATH', os.defpath)}"
            process = await processes.spawn(argv, env=env, cwd=home, stdin=pipe, stdout=pipe, stderr=pipe)
            assert process.stdout and process.stderr
            self.rpc.stdin = process.stdin
            self.in_background(self._greet(process.pid, home, None if seeded else databases))
            complaints = self.in_background(self._keep_stderr(process.stderr))
            await self.rpc.read(process.stdout)
            await asyncio.wait([complaints, self.in_background(process.wait())], timeout=0.5)
            if seeded and not self.hooks:
                shutil.rmtree(databases, ignore_errors=True)  # in case they are why it did not start
            last_words = self._conceal(self._stderr)
            if self.hooks and self._served > 1 and last_words:
                _log.debug("Codex ended, and had written: %s", last_words)
                last_words = ""  # they may be about another task
            failure = crash("Codex", process.returncode, last_words)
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
        self.rpc.fail(failure)
        self._ready.set()

    async def _greet(self, pid: int, home: Path, databases: Path | None) -> None:
        client = {"name": "code_agent", "version": "1"}
        wishes = {"experimentalApi": True, "optOutNotificationMethods": _UNWANTED}
        try:
            async with asyncio.timeout(_START_TIMEOUT):
                about = await self.rpc.request("initialize", {"clientInfo": client, "capabilities": wishes})
                if refusal := VERSIONS.refusal(self.binary, about["userAgent"].partition(" ")[0]):
                    self._fail(refusal)
                    self._life.cancel()
                    return
                self.rpc.send({"method": "initialized"})
                listed = (await self.rpc.request("hooks/list", {"cwds": [str(home)]}))["data"][0]["hooks"]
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
        """A line that names no thread may be about any task, so a task gets it only if it is alone."""
        if settings.RETRY_LOG in line:
            if (wait := _WAIT.search(line)) and int(wait[1]) > LONGEST_PAUSE:
                for inbox in self.rpc.inboxes.values():
                    inbox({"method": LONG_WAIT, "params": {"turnId": wait[2], "said": wait[3]}})
            return
        named = [listener for listener, thread in self.listeners.items() if thread and thread in line]
        if not named and len(self.listeners) != 1:
            _log.debug("%s", line)
            return
        for listener in named or self.listeners:
            listener(line)
