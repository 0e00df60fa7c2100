"""An adapter, default options, and the tasks that were started with them."""

import asyncio
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary, WeakValueDictionary

from code_agent.adapter import Adapter, Capabilities
from code_agent.conversation import Conversation
from code_agent.errors import ConfigError
from code_agent.levels import merge, one_policy
from code_agent.loops import block_on, on_loop
from code_agent.options import Options, parse_options
from code_agent.prompts import Prompt
from code_agent.result import Result
from code_agent.sessions.catalog import Sessions
from code_agent.sessions.sqlite import SQLiteStore
from code_agent.sessions.store import MemoryStore, Store
from code_agent.slots import Slots, close_if_idle
from code_agent.spares import Spares
from code_agent.task import Task
from code_agent.tools.mcp.bridge import Bridge
from code_agent.tools.tool import Tool

if TYPE_CHECKING:
    from code_agent.equipment import Equipment
    from code_agent.plan import Plan

REMEMBERED_TASKS = 1000
REMEMBERED_BYTES = 128 * 2**20

_DEFAULT_STORE: Any = object()
_running: set[Task] = set()
"""An event loop holds its tasks only weakly, and ours run on even if the agent is dropped."""


class Agent:
    """Runs tasks. `async with` is optional: without it, nothing is left running at exit."""

    def __init__(
        self,
        adapters: Adapter | Sequence[Adapter],
        shared: Options | None = None,
        /,
        *,
        max_concurrency: int | None = None,
        store: Store | None = _DEFAULT_STORE,
        **defaults: Any,
    ) -> None:
        """Use `create_agent`. `shared` is what a config file sets for all the adapters of its chain."""
        if max_concurrency is not None and (type(max_concurrency) is not int or max_concurrency < 1):
            raise ConfigError("The option max_concurrency must be a whole number from 1.")
        if store is not None and store is not _DEFAULT_STORE and not isinstance(store, Store):
            raise ConfigError("The option store must be a store, such as SQLiteStore(path), or None.")
        self.adapters = [adapters] if isinstance(adapters, Adapter) else list(adapters)
        if not self.adapters:
            raise ConfigError("The chain is empty; name at least one adapter.")
        self.adapter = self.adapters[0]
        self.defaults = parse_options(defaults)
        self.sessions = Sessions(SQLiteStore() if store is _DEFAULT_STORE else store)
        self.alternatives = ""
        """Added to the error about missing credentials, when the adapter was not the caller's choice."""
        self._shared = shared or parse_options({})
        levels = [self._shared, self.defaults]  # what is wrong with them raises now
        one_policy([merge(adapter, [adapter.defaults, *levels]) for adapter in self.adapters], levels)
        self._stores = store is not None
        self._slots = Slots(max_concurrency)
        self._bridge = Bridge()
        self._loops: WeakKeyDictionary[asyncio.AbstractEventLoop, Spares] = WeakKeyDictionary()
        self._tasks: WeakValueDictionary[str, Task] = WeakValueDictionary()
        self._remembered: dict[Task, int] = {}
        self._lock = threading.Lock()

    @property
    def capabilities(self) -> Capabilities:
        return self.adapter.capabilities

    async def run(self, prompt: Prompt, **options: Any) -> Task:
        """Start a task. What is wrong with the call raises here; later faults are in the Result."""
        return await self._start(prompt, [options], self.sessions)

    async def prompt(self, prompt: Prompt, **options: Any) -> Result:
        """Run a task and wait for it. Cancelling this cancels the task."""
        return await (await self.run(prompt, **options))._wait_or_cancel()

    def prompt_sync(self, prompt: Prompt, **options: Any) -> Result:
        """`prompt` for code that is not async. Any number of threads may call it."""
        return block_on(self.prompt(prompt, **options))

    def conversation(self, **options: Any) -> Conversation:
        """Several turns on a live connection. `options` are the defaults of each."""
        parse_options(options)
        return Conversation(self, self.sessions if self._stores else Sessions(MemoryStore()), options)

    async def warm(self, **options: Any) -> None:
        """Open a spare connection for one task with these options, so that it starts at once."""
        plan = await asyncio.to_thread(self._plan, "-", [options])
        from code_agent.equipment import warm

        await warm(plan, self._equipment(live=False))

    def add_tool(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Give a Python function to the tasks that start from now on. It works as a decorator too."""
        if not callable(function) and not isinstance(function, Tool):
            raise ConfigError(f"{function!r} cannot be a tool; pass a function.")
        tools = [each for each in self.defaults.custom_tools if each != function]
        self.defaults = self.defaults.model_copy(update={"custom_tools": [*tools, function]})
        return function

    async def wait_for_completion(self, task_id: str, timeout: float | None = None) -> Result:
        """The task's Result. On TimeoutError the task goes on."""
        return await self._find(task_id).wait(timeout)

    async def cancel(self, task_id: str) -> Result:
        """Stop a task, and return once its processes are gone."""
        return await self._find(task_id).cancel()

    async def aclose(self) -> None:
        """Cancel every task, and end the spares, the MCP servers and the adapter's processes."""
        with self._lock:
            tasks, loops = list(self._tasks.values()), list(self._loops)
        await asyncio.gather(*(task.cancel() for task in tasks))
        for loop in loops:
            if loop.is_running():
                await on_loop(loop, self._close_here())

    def close(self) -> None:
        """`aclose` for code that is not async."""
        block_on(self.aclose())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _start(
        self, prompt: Prompt, options: Sequence[Mapping[str, Any]], sessions: Sessions, *, live: bool = False
    ) -> Task:
        plan = await asyncio.to_thread(self._plan, prompt, options)
        from code_agent.run import Run

        recorder = await sessions.open(
            resume=plan.options.resume,
            fork=plan.options.fork,
            session_id=plan.options.session_id,
            repo_path=plan.policy.folders[0],
        )
        try:
            run = Run(uuid.uuid4().hex, plan, recorder, self._equipment(live=live))
        except BaseException:
            await recorder.aclose()
            raise
        task = Task(run, self._remember)
        with self._lock:
            _running.add(task)
            self._tasks[task.id] = task
        try:
            await asyncio.sleep(0)  # so that its first status is there
        except asyncio.CancelledError:
            await task.cancel()
            raise
        return task

    def _plan(self, prompt: Prompt, options: Sequence[Mapping[str, Any]]) -> "Plan":
        # Imported here, in a thread: making an agent stays cheap, and the event loop stays free.
        import code_agent.run  # noqa: F401
        from code_agent.plan import make_plan

        levels = [self._shared, self.defaults, *map(parse_options, options)]
        return make_plan(self.adapters, prompt, levels, self.alternatives)

    def _equipment(self, *, live: bool) -> "Equipment":
        from code_agent.equipment import Equipment

        return Equipment(
            slots=self._slots,
            spares=self._spares(),
            bridge=self._bridge,
            stores=self._stores or live,
            live=live,
        )

    def _spares(self) -> Spares:
        loop = asyncio.get_running_loop()
        with self._lock:
            for closed in [each for each in self._loops if each.is_closed()]:
                del self._loops[closed]
            if loop not in self._loops:
                self._loops[loop] = Spares()
                self._loops[loop].close_with(self)
            return self._loops[loop]

    async def _close_here(self) -> None:
        await asyncio.gather(self._spares().aclose(), self._bridge.aclose())
        await asyncio.gather(*map(close_if_idle, self.adapters))

    def _find(self, task_id: str) -> Task:
        if task := self._tasks.get(task_id):
            return task
        raise ConfigError(
            f'This agent has no task "{task_id}". It remembers its latest {REMEMBERED_TASKS} finished ones; '
            "keep the Task to read an older one."
        )

    def _remember(self, task: Task, result: Result) -> None:
        texts = sum(len(call.output) + len(str(call.input)) for call in result.tool_calls)
        with self._lock:
            _running.discard(task)
            self._remembered[task] = 250 * len(task.stream.events) + 4 * len(result.patch) + texts
            held = sum(self._remembered.values())
            while len(self._remembered) > REMEMBERED_TASKS or (
                held > REMEMBERED_BYTES and len(self._remembered) > 1
            ):
                held -= self._remembered.pop(next(iter(self._remembered)))
