"""One connection: a thread of the shared server, from its start to its unloading."""

import asyncio
import json
import logging
from collections import defaultdict, deque
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from code_agent.adapter import Host, Image, JournalLost, Setup, TaskError
from code_agent_codex import dynamic_tools, settings
from code_agent_codex.call_queue import CallQueue
from code_agent_codex.failures import fault, long_wait
from code_agent_codex.journal import NOTED, CodexJournal
from code_agent_codex.server import LONG_WAIT, Server
from code_agent_codex.settings import Json
from code_agent_codex.stream import Stream
from code_agent_codex.tool_bridge import ToolBridge

_log = logging.getLogger("code_agent.codex")
_REPO_FILES = ("config.toml", "hooks.json")
_PATIENCE = 0.2
"""How many seconds a cancelled task waits for Codex to confirm that the turn has stopped."""


class _Hook(NamedTuple):
    tool: str
    call_id: str
    name: str
    subject: Any
    answer: asyncio.Future[Json]


class Thread:
    """Everything from Codex goes through one queue, which `turn` reads, so events keep their order."""

    _bridge: ToolBridge
    _call_queue: CallQueue
    _stream: Stream

    def __init__(self, server: Server, setup: Setup, host: Host) -> None:
        self._server = server
        self._setup = setup
        self._host = host
        self._id = ""
        self._url = ""
        self._journal = CodexJournal(setup.journal, setup.credentials.conceal) if setup.journal else None
        self._prompted = False
        self._reader: asyncio.Task[Any] | None = None
        self._queue: deque[Json | _Hook | BaseException] = deque()
        self._arrived = asyncio.Event()
        self._starting: asyncio.Task[Json] | None = None
        self._turn: asyncio.Task[Json] | None = None
        self._calls: set[asyncio.Task[None]] = set()
        self._announced: defaultdict[tuple[str, str], asyncio.Event] = defaultdict(asyncio.Event)
        self._verbose = bool(setup.own.get("verbose"))
        if self._verbose:
            _log.setLevel(logging.INFO)
            if not _log.hasHandlers():
                _log.addHandler(logging.StreamHandler())
        server.join()
        server.listeners[host.stderr] = ""
        server.keys.update(setup.credentials.secrets)

    async def start(self) -> None:
        server, setup = self._server, self._setup
        history = await asyncio.to_thread(self._journal.read) if self._journal and setup.resume else []
        await server.ready()
        patches = setup.model is None or await server.knows(setup.model)
        bridge = self._bridge = ToolBridge(setup, self._host, server.executable, patches=patches)
        # A call that ran before Codex asked for it would escape the repo's own hooks.
        hooked = setup.trust_repo and any(
            (setup.workspace / ".codex" / name).exists() for name in _REPO_FILES
        )
        self._call_queue = CallQueue(bridge, self._start, ahead=not hooked)
        self._url = server.endpoint.add(self._hooked)
        params = settings.thread(
            setup,
            tools=[
                dynamic_tools.specification(name, setup.tools[key]) for name, key in bridge.offered.items()
            ],
            login=server.login is not None,
            gate=self._url,
            hooks=server.hooks,
        )
        await server.starts.acquire()
        self._starting = server.in_background(self._request("thread/start", params))
        self._starting.add_done_callback(lambda _: server.starts.release())
        started = await asyncio.shield(self._starting)
        self._id = started["thread"]["id"]
        self._stream = Stream(self._host, bridge, self._call_queue, started["model"])
        server.rpc.inboxes[self._id] = self._receive
        server.listeners[self._host.stderr] = self._id
        try:
            # Injecting also makes Codex build the thread's context now, and not in the first turn.
            items = [*history, settings.today()]
            await self._request("thread/inject_items", {"threadId": self._id, "items": items})
        except TaskError as error:
            if history and error.code == "bad_request":
                raise JournalLost(error.message) from error
            raise

    async def turn(self, prompt: Sequence[str | Image]) -> None:
        self._reader = asyncio.current_task()
        error = await self._run(settings.user_input(prompt))
        # Codex gives up at once on a 429 with no Retry-After. A turn with no input repeats the request.
        # It also answers a message that Codex took in too late for the turn that it was meant to steer.
        while error or self._stream.unanswered:
            if error:
                self._stream.retrying(error)
                await asyncio.sleep(0.1 * 2**self._stream.retries)
            error = await self._run([])

    async def steer(self, text: str) -> bool:
        if not self._turn:
            return False
        try:
            turn = (await asyncio.shield(self._turn))["turn"]["id"]
            params = {"threadId": self._id, "expectedTurnId": turn, "input": settings.user_input([text])}
            await self._request("turn/steer", params)
        except TaskError:
            return False
        return True

    async def _run(self, parts: list[Json]) -> TaskError | None:
        """One of Codex's turns. Returns the model's fault, if that ended it."""
        params: Json = {"threadId": self._id, "input": parts}
        self._stream.unanswered = False
        self._turn = self._server.in_background(self._request("turn/start", params))
        turn = (await asyncio.shield(self._turn))["turn"]["id"]
        queue, stream = self._queue, self._stream
        while True:
            while not queue:
                self._arrived.clear()
                await self._arrived.wait()
            message = queue.popleft()
            if isinstance(message, BaseException):
                raise message
            if isinstance(message, _Hook):
                await self._answer(message)
                continue
            method, params = message["method"], message["params"]
            if stream.delta(method, params):
                continue
            if method == "turn/completed":
                break
            if method == LONG_WAIT and params["turnId"] == turn:
                raise long_wait(params["said"])
            if "id" in message:
                await self._asked(message)
            elif method in ("hook/started", "hook/completed"):
                if params["run"].get("source") == "sessionFlags":
                    await self._note_hook(params["run"])
            else:
                await stream.notified(method, params)
                if self._calls:
                    await asyncio.sleep(0)  # a call that has just been lined up is reported before later text
        self._turn = None
        await self._bridge.settle()
        stream.flush()
        if error := params["turn"].get("error"):
            return fault(error)
        if params["turn"]["status"] != "completed":
            raise TaskError("crashed", "Codex broke off the turn by itself; run the task again.")
        return None

    async def close(self) -> None:
        try:
            for task in self._calls:
                task.cancel()
            # The calls stay unanswered until the turn has stopped, or Codex would ask the model again.
            unloading = self._server.in_background(self._unload())
            if self._turn:
                await asyncio.wait([unloading], timeout=_PATIENCE)
            await asyncio.gather(*self._calls, return_exceptions=True)
            if self._id:
                self._bridge.close()
                for message in self._queue:
                    if isinstance(message, dict) and message["method"] == "rawResponse/completed":
                        self._stream.billed(message["params"])
                self._stream.flush()
        finally:
            self._server.listeners.pop(self._host.stderr, None)
            await self._server.leave()

    async def _unload(self) -> None:
        try:
            if self._starting:
                thread = {"threadId": (await self._starting)["thread"]["id"]}
                if self._turn:
                    with suppress(TaskError):  # it has ended meanwhile
                        turn = (await self._turn)["turn"]["id"]
                        await self._request("turn/interrupt", thread | {"turnId": turn})
                await self._request("thread/unsubscribe", thread)
        finally:
            self._server.rpc.inboxes.pop(self._id, None)
            self._server.endpoint.remove(self._url)

    def _receive(self, message: Json | TaskError) -> None:
        if isinstance(message, dict) and message["method"] != LONG_WAIT:
            self._trace("<-", message)
            method = message["method"]
            self._prompted = self._prompted or method == "turn/started"
            if not self._prompted and "id" not in message:
                return  # the echo of what was injected
            if self._journal and method in NOTED:
                try:
                    self._journal.note(method, message["params"])
                except OSError as error:
                    advice = "Free some space in the temporary folder."
                    self._put(TaskError("internal", f"The conversation cannot be saved: {error}. {advice}"))
        self._put(message)

    def _put(self, message: Json | _Hook | BaseException) -> None:
        self._queue.append(message)
        self._arrived.set()

    async def _request(self, method: str, params: Json) -> Json:
        self._trace("->", {"method": method, "params": params})
        result = await self._server.rpc.request(method, params)
        self._trace("<-", {"result": result})
        return result

    def _reply(self, request: Json, result: Json) -> None:
        self._trace("->", message := {"id": request["id"], "result": result})
        self._server.rpc.send(message)

    def _trace(self, arrow: str, message: Json) -> None:
        if self._verbose:
            text = json.dumps(message)
            for secret in filter(None, (self._setup.credentials.api_key, self._url)):
                text = text.replace(json.dumps(secret)[1:-1], "[hidden]")
            _log.info("%s %s", arrow, text)

    async def _asked(self, request: Json) -> None:
        params = request["params"]
        match request["method"]:
            case "item/tool/call":
                self._stream.began(params["callId"], params["tool"], params["arguments"])
                self._start(self._run_tool(request))
                await asyncio.sleep(0)
            case "item/fileChange/requestApproval":
                self._reply(
                    request, {"decision": "accept" if self._bridge.approves(params["itemId"]) else "decline"}
                )
            case "mcpServer/elicitation/request":
                # Codex's own question about an MCP call, which the gate has already answered.
                asks_approval = (params.get("_meta") or {}).get("codex_approval_kind") == "mcp_tool_call"
                allowed = asks_approval and self._bridge.expects(params["serverName"])
                self._reply(
                    request, {"action": "accept", "content": {}} if allowed else {"action": "decline"}
                )
            case _:
                self._server.rpc.decline(request)

    async def _run_tool(self, request: Json) -> None:
        call_id, name, arguments = (request["params"][key] for key in ("callId", "tool", "arguments"))
        answer = await self._call_queue.result_of(call_id, name, arguments)
        if self._stream.nested(call_id):
            answer, items = dynamic_tools.without_images(name, answer)
            if items:
                await self._request("thread/inject_items", {"threadId": self._id, "items": items})
        if await self._may_answer():
            self._reply(request, answer)

    async def _may_answer(self) -> bool:
        """Whether Codex may have a call's outcome, after which it asks the model again."""
        await self._stream.accounted()
        await asyncio.sleep(0)
        return not (self._reader and self._reader.cancelling())

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        """Start what may take long, so that the stream is read meanwhile."""

        def ended(task: asyncio.Task[None]) -> None:
            self._calls.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._put(error)

        self._calls.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)

    async def _hooked(self, tool: str, arguments: Json) -> Json:
        """Answer a hook's call. It comes by HTTP, so it first waits for its place in the stream."""
        call_id, name, subject = arguments["id"], arguments["name"], arguments["subject"]
        if tool == "before" and (self._bridge.offers(name) or name in ("exec", "wait")):
            return {}  # our tools are judged when they run, and code mode's two only call other tools
        await self._announced[tool, call_id].wait()
        self._put(hook := _Hook(tool, call_id, name, subject, asyncio.get_running_loop().create_future()))
        return await hook.answer

    async def _note_hook(self, run: Json) -> None:
        tool = "before" if run["eventName"] == "preToolUse" else "after"
        key = (tool, run["id"].partition(f"{run['sourcePath']}:")[2])
        if run["status"] == "running":
            if tool == "before":
                await self._bridge.settle()
                self._call_queue.reached(key[1])
            self._announced[key].set()
        else:
            self._announced.pop(key, None)

    async def _answer(self, hook: _Hook) -> None:
        async def judge() -> None:
            await release(await self._call_queue.before(hook.call_id, hook.name, hook.subject))

        async def release(answer: Json) -> None:
            if await self._may_answer():
                hook.answer.set_result(answer)

        if hook.tool == "before":
            patch = hook.subject["command"] if hook.name == "apply_patch" else None
            self._stream.began(hook.call_id, hook.name, patch)
            self._start(judge())
            await asyncio.sleep(0)
        else:
            self._start(release(await self._bridge.after(hook.call_id, hook.subject)))
