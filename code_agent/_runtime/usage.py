"""Adds up a task's tokens and prices them."""

import asyncio
from collections import deque
from collections.abc import Iterator
from functools import cache
from typing import Literal

from code_agent._system.loading import loading
from code_agent.adapter import Step
from code_agent.errors import TaskError
from code_agent.events import Event, MetricEvent
from code_agent.result import Usage


@cache
def load_prices() -> None:
    """Slow the first time, so call it in a thread."""
    with loading("prices"):
        price(Step(model="gpt-4o", input_tokens=1, output_tokens=1))


def price(step: Step) -> float | None:
    """The list price in dollars, from the tables that genai-prices ships; None for an unknown model."""
    if not step.billed:
        return None
    import genai_prices

    usage = genai_prices.Usage(
        input_tokens=step.input_tokens,
        cache_read_tokens=step.cached_input_tokens,
        cache_write_tokens=step.cache_write_tokens,
        cache_write_1h_tokens=step.hour_cache_write_tokens,
        output_tokens=step.output_tokens,
    )
    try:
        # With this id, a name's `provider/` prefix chooses the provider, and a bare name still finds its own.
        return float(genai_prices.calc_price(usage, step.model, provider_id="litellm").total_price)
    except (LookupError, ValueError):
        return None


class Budget:
    """What tasks may spend. Each one that is given it stops, with the code `limit`, once that is gone."""

    def __init__(
        self, *, tokens: int | None = None, usd: float | None = None, spent: Usage | None = None
    ) -> None:
        self.tokens, self.usd = tokens, usd
        self._spent = spent or Usage()
        self._unpriced: deque[Step] = deque()

    @property
    def spent(self) -> Usage:
        """It may have to load the prices, which blocks."""
        while self._unpriced:
            self._spent += _usage(step := self._unpriced.popleft(), price(step))
        return self._spent

    def charge(self, step: Step) -> None:
        self._unpriced.append(step)

    def exhausted(self, spent: Usage | None = None) -> TaskError | None:
        """The error for a task that would spend more, if it may not. `spent` stands in for our own count."""
        match excess(spent or self.spent, self.tokens, self.usd):
            case None:
                return None
            case "unpriced":
                return TaskError("limit", "A task's cost is unknown, so give the budget in tokens.")
        return TaskError("limit", "The shared budget is spent. Raise it, and run again.")


def excess(
    spent: Usage, tokens: int | None, usd: float | None
) -> Literal["tokens", "usd", "unpriced"] | None:
    """Which limit allows no further request. A cost limit allows none once a price was unknown."""
    if tokens is not None and spent.total_tokens >= tokens:
        return "tokens"
    if usd is None:
        return None
    return "unpriced" if spent.cost_usd is None else "usd" if spent.cost_usd >= usd else None


def _usage(step: Step, cost: float | None) -> Usage:
    return Usage(step.input_tokens, step.cached_input_tokens, step.output_tokens, cost, requests=1)


class Meter:
    """One task's usage. It counts against `budget`, and in the usage of the `parent` task too."""

    def __init__(self, budget: Budget | None = None, parent: "Meter | None" = None) -> None:
        self.steps: list[Step] = []
        self.budget, self._parent = budget, parent
        self._usage = Usage()
        self._costs: list[float | None] = []
        self._ready: asyncio.Future[None] | None = None

    def add(self, step: Step) -> None:
        self.steps.append(step)
        if self.budget:
            self.budget.charge(step)
        if self._parent:
            self._parent.add(step)

    def unpriced(self) -> Usage:
        """The tokens so far, without waiting for the prices."""
        return sum((_usage(step, None) for step in self.steps[len(self._costs) :]), self._usage)

    def ready(self) -> asyncio.Future[None]:
        """Start loading the prices, if nobody has; done when `price` no longer blocks."""
        if self._ready is None:
            loop = asyncio.get_running_loop()
            if load_prices.cache_info().currsize:
                self._ready = loop.create_future()
                self._ready.set_result(None)
            else:
                self._ready = loop.run_in_executor(None, load_prices)
        return self._ready

    def usage(self) -> Usage:
        """The total so far. Wait for `ready` first."""
        for step in self.steps[len(self._costs) :]:
            self._costs.append(cost := price(step))
            self._usage += _usage(step, cost)
        return self._usage

    def metrics(self, step: Step, parent_call_id: str | None) -> Iterator[Event]:
        """The events for a step that was added. Wait for `ready` first."""
        self.usage()
        cost = next(
            cost
            for each, cost in zip(reversed(self.steps), reversed(self._costs), strict=True)
            if each is step
        )
        for name in ("input_tokens", "cached_input_tokens", "output_tokens"):
            yield MetricEvent(
                name=name, value=getattr(step, name), unit="tokens", parent_call_id=parent_call_id
            )
        if cost is not None:
            yield MetricEvent(name="cost_usd", value=cost, unit="usd", parent_call_id=parent_call_id)
