"""An adapter, default options, and the tasks that were started with them."""

import asyncio
import threading
import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet, WeakValueDictionary

from code_agent.adapter import Adapter, Capabilities
from code_agent.errors import ConfigError
from code_agent.levels import merge
from code_agent.loops import block_on, on_loop
from code_agent.options import parse_options
from code_agent.result import Result
from code_agent.slots import Slots, close_if_idle
from code_agent.task import Task

if TYPE_CHECKING:
    from code_agent.plan import Plan, Prompt
    from code_agent.run import Run

REMEMBERED_TASKS = 1000
REMEMBERED_BYTES = 128 * 2**20

_running: set[Task] = set()
"""An event loop holds its tasks only weakly, and ours run on even if the agent is dropped."""


class Agent:
    """Runs tasks. `async with` is optional: without it, nothing is left running at exit."""

    def __init__(self, adapter: Adapter, *, max_concurrency: int | None = None, **defaults: Any) -> None:
        if max_concurrency is not None and (type(max_concurrency) is not int or max_concurrency < 1):
            raise ConfigError("The option max_concurrency must be a whole number from 1.")
        self.adapter = adapter
        self.defaults = parse_options(defaults)
        self.alternatives = ""
        """Added to the error about missing credentials, when the adapter was not the caller's choice."""
        merge(adapter, [adapter.defaults, self.defaults])  # bad vendor overrides raise now
        self._slots = Slots(max_concurrency)
        self._tasks: WeakValueDictionary[str, Task] = WeakValueDictionary()
        self._remembered: dict[Task, int] = {}
        self._loops: WeakSet[asyncio.AbstractEventLoop] = WeakSet()
        self._lock = threading.Lock()

    @property
    def capabilities(self) -> Capabilities:
        return self.adapter.capabilities

    async def run(self, prompt: "Prompt", **options: Any) -> Task:
        """Start a task. What is wrong with the call raises here; later faults are in the Result."""
        start, plan = await asyncio.to_thread(self._prepare, prompt, options)
        task = Task(start(plan, self._slots, uuid.uuid4().hex, str(uuid.uuid4())), self._remember)
        with self._lock:
            _running.add(task)
            self._tasks[task.id] = task
            self._loops.add(asyncio.get_running_loop())
        try:
            await asyncio.sleep(0)  # so that its first status is there
        except asyncio.CancelledError:
            await task.cancel()
            raise
        return task

    async def prompt(self, prompt: "Prompt", **options: Any) -> Result:
        """Run a task and wait for it. Cancelling this cancels the task."""
        task = await self.run(prompt, **options)
        try:
            return await task.wait()
        except asyncio.CancelledError:
            await task.cancel()
            raise

    def prompt_sync(self, prompt: "Prompt", **options: Any) -> Result:
        """`prompt` for code that is not async. Any number of threads may call it."""
        return block_on(self.prompt(prompt, **options))

    async def wait_for_completion(self, task_id: str, timeout: float | None = None) -> Result:
        """The task's Result. On TimeoutError the task goes on."""
        return await self._find(task_id).wait(timeout)

    async def cancel(self, task_id: str) -> Result:
        """Stop a task, and return once its processes are gone."""
        return await self._find(task_id).cancel()

    async def aclose(self) -> None:
        """Cancel every task, and end the adapter's processes."""
        with self._lock:
            tasks, loops = list(self._tasks.values()), list(self._loops)
        await asyncio.gather(*(task.cancel() for task in tasks))
        for loop in loops:
            if loop.is_running():
                await on_loop(loop, close_if_idle(self.adapter))

    def close(self) -> None:
        """`aclose` for code that is not async."""
        block_on(self.aclose())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _prepare(self, prompt: "Prompt", options: Mapping[str, Any]) -> "tuple[type[Run], Plan]":
        # Imported here, in a thread: making an agent stays cheap, and the event loop stays free.
        from code_agent.plan import make_plan
        from code_agent.run import Run

        merged = merge(self.adapter, [self.adapter.defaults, self.defaults, parse_options(options)])
        return Run, make_plan(self.adapter, prompt, merged, self.alternatives)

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
