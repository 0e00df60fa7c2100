"""A machine of the fleet: it runs tasks with its own adapters and credentials."""

import asyncio
import logging
import signal
import threading
from contextlib import ExitStack
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

from code_agent._system.loading import loading
from code_agent.errors import CodeAgentError, ConfigError
from code_agent.fleet.ceiling import Ceiling
from code_agent.fleet.settings import parse_settings

if TYPE_CHECKING:
    import temporalio.worker

    from code_agent.fleet.activity import Agents

log = logging.getLogger("code_agent")

_IDLE_SHUTDOWN_S = 5


class Worker:
    """`await worker.run()` serves until SIGTERM or `drain`. `async with` serves beside other work."""

    def __init__(
        self, temporal: Any, ceiling: Ceiling | None = None, *, concurrency: int = 4, grace: float = 60
    ) -> None:
        """`temporal` is as for `create_agent`. On a drain, running tasks get `grace` seconds to finish."""
        if type(concurrency) is not int or concurrency < 1:
            raise ConfigError("The option concurrency must be a whole number from 1.")
        if isinstance(grace, bool) or not (isinstance(grace, int | float) and 0 <= grace < 1e9):
            raise ConfigError("The option grace must be a number of seconds, 0 or more.")
        self.settings = parse_settings(temporal)
        self.ceiling = ceiling or Ceiling()
        if not self.ceiling.repos:
            raise ConfigError(
                "A worker clones with this machine's logins for any caller, so name what it may clone: "
                '--repos https://host/team, or Ceiling(repos=["https://host/team"]).'
            )
        self.ready = asyncio.Event()
        """Set once it asks for tasks."""
        self._concurrency, self._grace = concurrency, grace
        self._agents: Agents = {}
        self._busy = 0
        self._draining = asyncio.Event()
        self._serving: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Raises ConfigError if the server or the storage cannot be used."""
        with ExitStack() as handlers:
            if threading.current_thread() is threading.main_thread():
                (loop := asyncio.get_running_loop()).add_signal_handler(signal.SIGTERM, self._draining.set)
                handlers.callback(loop.remove_signal_handler, signal.SIGTERM)
            async with self:
                assert self._serving
                await asyncio.wait([self._serving])

    async def drain(self) -> None:
        """Take no more tasks. Those that outlast the grace time checkpoint, and move to another worker."""
        self._draining.set()
        if self._serving:
            await asyncio.shield(self._serving)

    async def __aenter__(self) -> Self:
        if self._serving:
            raise CodeAgentError("This worker has run already; make another.")
        self._serving = asyncio.create_task(self._serve(await self._connect()))
        self.ready.set()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.drain()

    async def _connect(self) -> "temporalio.worker.Worker":
        await asyncio.to_thread(self._load)
        import temporalio.worker
        from temporalio import activity

        from code_agent.fleet.activity import Attempt
        from code_agent.fleet.connection import connect, pollers
        from code_agent.fleet.workflows import ACTIVITY, Job, LogWorkflow, Summary, TaskWorkflow

        client = await connect(settings := self.settings)
        await pollers(client, settings.task_queue)  # it explains a wrong namespace or key

        @activity.defn(name=ACTIVITY)
        async def run_task(job: Job) -> Summary:
            stores = job.storage and settings.storage is not None
            self._busy += 1
            try:
                return await Attempt(job, self.ceiling, self._agents, stores=stores).work()
            finally:
                self._busy -= 1

        return temporalio.worker.Worker(
            client,
            task_queue=settings.task_queue,
            workflows=[TaskWorkflow, LogWorkflow],
            activities=[run_task],
            max_concurrent_activities=self._concurrency,
            graceful_shutdown_timeout=timedelta(seconds=self._grace),
            # By default a heartbeat is held back for 80% of its timeout, so a short stall loses the task.
            max_heartbeat_throttle_interval=timedelta(seconds=0.25),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        )

    def _load(self) -> None:
        """All that is slow the first time, so that no task waits for it. It blocks."""
        with loading("fleet worker"):
            import temporalio.worker  # noqa: F401

            import code_agent.fleet.activity
            import code_agent.fleet.connection  # noqa: F401
            from code_agent.agent import load_prices
            from code_agent.fleet.state import parsers
            from code_agent.fleet.storage import local_folder

            parsers()
        load_prices()
        self.ceiling.load_adapters()
        if folder := local_folder(self.settings.storage):
            self.ceiling.hidden.append(folder)  # it holds other tasks' prompts and patches

    async def _serve(self, worker: "temporalio.worker.Worker") -> None:
        running, draining = asyncio.create_task(worker.run()), asyncio.create_task(self._draining.wait())
        try:
            await asyncio.wait([running, draining], return_when=asyncio.FIRST_COMPLETED)
            if not running.done():
                log.info("Draining: running tasks have %g s to finish.", self._grace)
                await self._shut_down(worker, running)
            if not running.cancelled():
                await running
        except RuntimeError as error:
            raise CodeAgentError(f"The worker has stopped: {error.__cause__ or error}") from error
        finally:
            draining.cancel()
            await asyncio.gather(*(agent.aclose() for agent in self._agents.values()))

    async def _shut_down(self, worker: "temporalio.worker.Worker", running: asyncio.Task[None]) -> None:
        """Temporal's last step sometimes never returns, so it gets only a short while once no task runs."""
        stopping, was_idle = asyncio.create_task(worker.shutdown()), not self._busy
        try:
            while not (await asyncio.wait([running], timeout=_IDLE_SHUTDOWN_S))[0]:
                if was_idle and not self._busy:
                    running.cancel()
                was_idle = not self._busy
        finally:
            stopping.cancel()
