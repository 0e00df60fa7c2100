"""An adapter, default options, and the tasks that were started with them."""

import asyncio
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary, finalize

from code_agent._mcp.bridge import Bridge
from code_agent._runtime.merge import Merged, merge, one_policy
from code_agent._runtime.slots import Slots, close_if_idle
from code_agent._system.loading import loading
from code_agent._system.loops import block_on, on_loop, shielded
from code_agent.adapter import Adapter, Capabilities
from code_agent.conversation import Conversation
from code_agent.errors import ConfigError, Part
from code_agent.options import Options, parse_options
from code_agent.prompts import Prompt
from code_agent.result import Result
from code_agent.sessions.catalog import Sessions
from code_agent.sessions.recorder import unstored
from code_agent.sessions.sqlite import SQLiteStore
from code_agent.sessions.store import MemoryStore, Store
from code_agent.task import Task
from code_agent.tools.tool import Tool

if TYPE_CHECKING:
    from code_agent._features.checkpoints import Checkpoints
    from code_agent._runtime.feature import PreparedTask
    from code_agent._runtime.pool import Pool
    from code_agent._runtime.resources import Resources
    from code_agent._runtime.usage import Budget, load_prices
    from code_agent.run_options import RunOptions

# Besides `Agent`, what code that is built on agents needs, as fleets and batches are.
__all__ = ["Agent", "AnyTool", "Budget", "Checkpoints", "Merged", "PreparedTask", "load_prices", "merge"]
_LOADED_ON_USE = {
    "Budget": "code_agent._runtime.usage",
    "load_prices": "code_agent._runtime.usage",
    "Checkpoints": "code_agent._features.checkpoints",
    "PreparedTask": "code_agent._runtime.feature",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LOADED_ON_USE[name]), name)


AnyTool = TypeVar("AnyTool", bound=Callable[..., Any] | Tool)

REMEMBERED_TASKS = 1000
REMEMBERED_BYTES = 128 * 2**20

_DEFAULT_STORE: Any = object()
_running: set[Task] = set()
"""An event loop holds its tasks only weakly, and ours run on even if the agent is dropped."""
_closing: set[asyncio.Task[None]] = set()
_agents: "WeakSet[Agent]" = WeakSet()
_parents: list[object] = []
"""In a forked child, what belongs to the parent. Were it collected, it would end the parent's processes."""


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
        **defaults: Unpack["RunOptions"],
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
        self.alternatives: Sequence[Part] = ()
        """Added to the error about missing credentials, when the adapter was not the caller's choice."""
        self.shared = shared or parse_options({})
        levels = [self.shared, self.defaults]  # what is wrong with them raises now
        one_policy([merge(adapter, [adapter.defaults, *levels]) for adapter in self.adapters], levels)
        self._stores = store is not None
        self._max_concurrency = max_concurrency
        self.times_closed = 0
        """How often it was closed, so that work which began before can tell."""
        self._begin()

    def _begin(self) -> None:
        """Create the state that belongs to this process. A forked child calls this again."""
        _agents.add(self)
        self._slots = Slots(self._max_concurrency)
        self._bridge = Bridge()
        self._loops: WeakKeyDictionary[asyncio.AbstractEventLoop, Pool] = WeakKeyDictionary()
        self._tasks: WeakValueDictionary[str, Task] = WeakValueDictionary()
        self._remembered: dict[Task, int] = {}
        self._seen: dict[str, dict[str, bytes]] = {}
        self._lock = threading.Lock()
        finalize(self, _discard_pools, self._loops).atexit = False

    @property
    def capabilities(self) -> Capabilities:
        return self.adapter.capabilities

    async def run(self, prompt: Prompt, **options: Unpack["RunOptions"]) -> Task:
        """Start a task. What is wrong with the call raises here; later faults are in the Result."""
        return await self.start(prompt, options)

    async def prompt(self, prompt: Prompt, **options: Unpack["RunOptions"]) -> Result:
        """Run a task and wait for it. Cancelling this cancels the task."""
        return await (await self.run(prompt, **options)).wait_or_cancel()

    def prompt_sync(self, prompt: Prompt, **options: Unpack["RunOptions"]) -> Result:
        """`prompt` for code that is not async. Any number of threads may call it."""
        here = asyncio._get_running_loop()
        if here and any(task._loop is here for task in list(_running)):
            raise RuntimeError(
                "This would block the event loop of running tasks; use await agent.prompt(...)."
            )
        return block_on(self.prompt(prompt, **options))

    def conversation(self, **options: Unpack["RunOptions"]) -> Conversation:
        """Several turns on a live connection. `options` are the defaults of each."""
        parse_options(options)
        return Conversation(self, self.sessions if self._stores else Sessions(MemoryStore()), dict(options))

    async def warm(self, **options: Unpack["RunOptions"]) -> None:
        """Open a connection ahead of one task with these options, so that it starts at once."""
        closes = self.times_closed
        prepared = await asyncio.to_thread(self.prepare, "-", options)
        from code_agent._runtime.resources import warm

        if closes == self.times_closed:
            await warm(prepared, self._resources(live=False), lambda: closes == self.times_closed)

    def add_tool(self, function: AnyTool) -> AnyTool:
        """Give a Python function to the tasks that start from now on. It works as a decorator too."""
        from code_agent.tools.functions import require_function

        require_function(function)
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
        """Cancel every task, and end the idle connections, the MCP servers and the adapter's processes."""
        self.times_closed += 1
        # A task of its own: called from a tool, this is cancelled along with that tool.
        _closing.add(closing := asyncio.create_task(self._close()))
        closing.add_done_callback(_closing.discard)
        with shielded():
            await asyncio.shield(closing)

    def close(self) -> None:
        """`aclose` for code that is not async."""
        if asyncio._get_running_loop() in self._loops:
            raise RuntimeError(
                "This would block the event loop that it has to close; use await agent.aclose()."
            )
        block_on(self.aclose())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def prepare(
        self,
        prompt: Prompt,
        *levels: Mapping[str, Any],
        repo_id: str | None = None,
        inherits: Callable[[str], object] = bool,
    ) -> "PreparedTask":
        """Make every check that `run` makes, and start nothing. It blocks. Later `levels` of options win.

        For a folder that is a clone and goes with the task, `repo_id` names the repo. `inherits` says by name
        which of this process's variables commands may have.
        """
        # Imported here, in a thread: making an agent stays cheap, and the event loop stays free.
        with loading("core"):
            import code_agent._runtime.run  # noqa: F401
            from code_agent._features import with_features
            from code_agent._runtime.preflight import check_used, make_plan

        parsed = [self.shared, self.defaults, *map(parse_options, levels)]
        plan = make_plan(self.adapters, prompt, parsed, self.alternatives, self.sessions.places())
        check_used(plan, parsed)
        return with_features(replace(plan, repo_id=repo_id, inherits=inherits))

    async def start(self, prompt: Prompt, *levels: Mapping[str, Any], budget: "Budget | None" = None) -> Task:
        """`run`, with several levels of options, and a budget that other tasks may share."""
        closes = self.times_closed
        prepared = await asyncio.to_thread(self.prepare, prompt, *levels)
        return await self._launch(prepared, self.sessions, closes, budget=budget)

    async def launch(
        self,
        prepared: "PreparedTask",
        *,
        budget: "Budget | None" = None,
        checkpoints: "Checkpoints | None" = None,
    ) -> Task:
        """Start a task that `prepare` has checked."""
        return await self._launch(
            prepared, self.sessions, self.times_closed, budget=budget, checkpoints=checkpoints
        )

    async def _start_turn(
        self, prompt: Prompt, levels: Sequence[Mapping[str, Any]], sessions: Sessions
    ) -> Task:
        closes = self.times_closed
        prepared = await asyncio.to_thread(self.prepare, prompt, *levels)
        if prepared.plan.mirror:
            raise ConfigError(
                "A conversation cannot be isolated: each turn would lose the one before. Give one isolated "
                "task an async iterable of turns, or apply each result and resume its session."
            )
        return await self._launch(prepared, sessions, closes, live=True)

    async def _disconnect(self, task_id: str) -> None:
        await self._pool().aclose(after=task_id)

    async def _launch(
        self,
        prepared: "PreparedTask",
        sessions: Sessions,
        closes: int,
        *,
        live: bool = False,
        budget: "Budget | None" = None,
        checkpoints: "Checkpoints | None" = None,
    ) -> Task:
        """`closes` is `times_closed` as it was when the call began."""
        from code_agent._runtime.run import Earlier, Run

        plan, options = prepared.plan, prepared.plan.options
        if checkpoints:
            prepared = replace(
                prepared, plan=checkpoints.check(plan), features=[checkpoints, *prepared.features]
            )
            recorder = unstored(checkpoints.earlier.task_id, checkpoints.messages, plan.repo_path)
        else:
            recorder = await sessions.open(
                resume=options.resume,
                fork=options.fork,
                session_id=options.session_id,
                repo_path=plan.repo_path,
            )
        try:
            earlier = checkpoints.earlier if checkpoints else Earlier()
            run = Run(
                prepared, sessions, recorder, self._resources(live=live), budget=budget, earlier=earlier
            )
        except BaseException:
            await recorder.aclose()
            raise
        task = Task(run, self._remember)
        self._track(task, task.id)
        if closes != self.times_closed:
            task.stop()
        try:
            await asyncio.sleep(0)  # so that its first status is there
        except asyncio.CancelledError:
            await task.cancel()
            raise
        return task

    def merged_defaults(self) -> list[Merged]:
        """The merged defaults of each adapter of the chain, without any run's options."""
        return [merge(each, [each.defaults, self.shared, self.defaults]) for each in self.adapters]

    def _resources(self, *, live: bool) -> "Resources":
        from code_agent._runtime.resources import Resources

        return Resources(
            slots=self._slots,
            pool=self._pool(),
            seen=self._seen,
            bridge=self._bridge,
            stores=self._stores or live,
            live=live,
        )

    def _pool(self) -> "Pool":
        from code_agent._runtime.pool import Pool  # it imports most of the runtime

        loop = asyncio.get_running_loop()
        with self._lock:
            return self._loops.setdefault(loop, Pool())

    async def _close(self) -> None:
        with self._lock:
            tasks, loops = list(self._tasks.values()), list(self._loops)
        await asyncio.gather(*(task.cancel() for task in tasks if task._loop.is_running()))
        for loop in loops:
            if loop.is_running():
                await on_loop(loop, self._close_here())
        await self.sessions.aclose()

    async def _close_here(self) -> None:
        await asyncio.gather(self._pool().aclose(), self._bridge.aclose())
        await asyncio.gather(*map(close_if_idle, self.adapters))

    def _find(self, task_id: str) -> Task:
        if task := self._tasks.get(task_id):
            return task
        raise ConfigError(
            f'This agent has no task "{task_id}". It remembers its latest {REMEMBERED_TASKS} finished ones; '
            "keep the Task to read an older one."
        )

    def forget(self, task: Task) -> None:
        """Let go of a finished task, which `wait_for_completion` then no longer finds."""
        with self._lock:
            self._remembered.pop(task, None)

    def _track(self, task: Task, key: str) -> None:
        with self._lock:
            _running.add(task)
            self._tasks[key] = task

    def _untrack(self, task: Task) -> None:
        _running.discard(task)

    def _remember(self, task: Task, result: Result) -> None:
        size = _size(task, result)
        self._untrack(task)
        with self._lock:
            self._remembered[task] = size
            held = sum(self._remembered.values())
            while len(self._remembered) > REMEMBERED_TASKS or (
                held > REMEMBERED_BYTES and len(self._remembered) > 1
            ):
                held -= self._remembered.pop(next(iter(self._remembered)))


def _size(task: Task, result: Result) -> int:
    """Roughly how many bytes a finished task holds."""
    size = sum(4 * len(each.patch) + len(each.text) for each in (result, *result.team.values()))
    size += sum(len(call.output) + len(str(call.input)) for call in result.tool_calls)
    for event in task.stream.events:
        size += 250
        if event.type == "token" or event.type == "reasoning":
            size += len(event.content)
        elif event.type == "diff":
            size += 3 * len(event.diff)  # and its hunks
    return size


def _discard_pools(loops: Mapping[asyncio.AbstractEventLoop, "Pool"]) -> None:
    """Close a dropped agent's idle connections, so that making an agent for each task leaks none."""
    for loop, pool in list(loops.items()):
        with suppress(RuntimeError):  # a loop that has closed took its connections with it
            loop.call_soon_threadsafe(pool.discard)


def _after_fork() -> None:
    """The parent's tasks and event loops do not run here, so nothing may wait for them."""
    for agent in list(_agents):
        _parents.append((agent, dict(vars(agent))))
        agent._begin()


os.register_at_fork(after_in_child=_after_fork)
