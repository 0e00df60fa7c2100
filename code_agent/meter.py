"""Adds up a task's tokens and prices them."""

import asyncio
from collections.abc import Iterator
from functools import cache

from code_agent.adapter import Step
from code_agent.events import Event, MetricEvent
from code_agent.loading import loading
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


class Meter:
    """One task's usage."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.total_tokens = 0
        self._usage = Usage()
        self._costs: list[float | None] = []
        self._ready: asyncio.Future[None] | None = None
        self.payer: Meter | None = None
        """A teammate's leader's, which counts these steps too."""

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self.total_tokens += step.input_tokens + step.output_tokens
        if self.payer:
            self.payer.add(step)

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
            total = self._usage
            self._usage = Usage(
                input_tokens=total.input_tokens + step.input_tokens,
                cached_input_tokens=total.cached_input_tokens + step.cached_input_tokens,
                output_tokens=total.output_tokens + step.output_tokens,
                cost_usd=None if cost is None or total.cost_usd is None else total.cost_usd + cost,
                requests=total.requests + 1,
            )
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
