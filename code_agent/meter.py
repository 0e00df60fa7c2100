"""Adds up a task's tokens and prices them."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from code_agent.adapter import Step
from code_agent.events import Event, MetricEvent
from code_agent.result import Usage


@cache
def load_prices() -> None:
    """Slow the first time, so call it in a thread."""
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
        output_tokens=step.output_tokens,
    )
    try:
        return float(genai_prices.calc_price(usage, step.model).total_price)
    except (LookupError, ValueError):
        return None


class Meter:
    """One task's usage."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.total_tokens = 0
        self._costs: list[float | None] = []
        self._ready: asyncio.Future[None] | None = None

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self.total_tokens += step.input_tokens + step.output_tokens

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
        costs = self._costs
        costs += map(price, self.steps[len(costs) :])
        return Usage(
            input_tokens=sum(step.input_tokens for step in self.steps),
            cached_input_tokens=sum(step.cached_input_tokens for step in self.steps),
            output_tokens=sum(step.output_tokens for step in self.steps),
            cost_usd=None if None in costs else sum(cost or 0.0 for cost in costs),
            requests=len(self.steps),
        )


def metrics(step: Step, parent_call_id: str | None) -> Iterator[Event]:
    tokens = MetricEvent(
        name="input_tokens", value=step.input_tokens, unit="tokens", parent_call_id=parent_call_id
    )
    yield tokens
    yield replace(tokens, name="cached_input_tokens", value=step.cached_input_tokens)
    yield replace(tokens, name="output_tokens", value=step.output_tokens)
    if (cost := price(step)) is not None:
        yield replace(tokens, name="cost_usd", value=cost, unit="usd")
