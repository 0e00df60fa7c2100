"""JSON-RPC with `codex app-server`, one message a line."""

import asyncio
import json
import random
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from code_agent.adapter import TaskError
from code_agent_codex.settings import Json

Inbox = Callable[[Json | TaskError], None]
"""Takes a thread's messages, or the error that ended the server. It must not wait."""

_OVERLOADED = -32001
_DELTAS = ("item/agentMessage/delta", "item/reasoning/summaryTextDelta", "item/reasoning/textDelta")


class Rpc:
    def __init__(self) -> None:
        self.stdin: asyncio.StreamWriter | None = None
        self.inboxes: dict[str, Inbox] = {}
        """By the id of their thread."""
        self.failure: TaskError | None = None
        self._failed = asyncio.Event()
        self._ids = count()
        self._waiting: dict[int, asyncio.Future[Json]] = {}

    async def request(self, method: str, params: Json) -> Json:
        for attempt in count():
            self.raise_if_failed()
            number = next(self._ids)
            waiter = self._waiting[number] = asyncio.get_running_loop().create_future()
            try:
                self.send({"id": number, "method": method, "params": params})
                reply = await waiter
            finally:
                del self._waiting[number]
            self.raise_if_failed()
            if "error" not in reply or reply["error"].get("code") != _OVERLOADED or attempt == 20:
                break
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    self._failed.wait(), random.uniform(0.5, 1) * min(0.02 * 2**attempt, 2)
                )
        if "error" in reply:
            raise _refusal(method, reply["error"])
        result: Json = reply["result"]
        return result

    def send(self, message: Json) -> None:
        if self.stdin and not self.stdin.is_closing():
            # Codex never answers a line that holds a lone surrogate, even an escaped one.
            self.stdin.write(json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n")

    def decline(self, request: Json) -> None:
        self.send({"id": request["id"], "error": {"code": -32601, "message": "This client cannot do that."}})

    def fail(self, failure: TaskError) -> None:
        """Tell all who wait that no more will come. The first failure counts."""
        self.failure = self.failure or failure
        self._failed.set()
        for waiter in self._waiting.values():
            if not waiter.done():
                waiter.set_result({})
        for inbox in self.inboxes.values():
            inbox(self.failure.edited(str))

    def raise_if_failed(self) -> None:
        if self.failure:
            raise self.failure.edited(str)

    async def read(self, stream: asyncio.StreamReader) -> None:
        """Hand out messages until the stream ends."""
        pending = bytearray()
        while data := await stream.read(2**18):
            pending += data
            if b"\n" not in data:
                continue
            *lines, rest = pending.split(b"\n")
            pending, method = rest, None
            for line in lines:
                with suppress(ValueError, TypeError, AttributeError, RecursionError):  # not JSON-RPC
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
