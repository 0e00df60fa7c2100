"""What attaches to a task through `Feature`. No feature imports another; each loads when it is used."""

import sys
from typing import Any

from code_agent._features.subagents import SubAgents
from code_agent._runtime.feature import Feature, PreparedTask
from code_agent._runtime.plan import Plan
from code_agent._system.loading import loading


def with_features(plan: Plan, *, leads: bool = True) -> PreparedTask:
    """The task with the features that its options ask for, each checked. It blocks."""
    features: list[Feature] = [SubAgents()]
    if plan.options.team and leads:
        with loading("teams"):
            from code_agent._features.teams.feature import Teams
        features.append(Teams(lambda teammate: with_features(teammate, leads=False)))
    if plan.options.memory:
        with loading("memory"):
            from code_agent._features.memory.feature import MemoryFeature
        features.append(MemoryFeature())
    # A program cannot set a tracer provider without importing the API.
    api: Any = sys.modules.get("opentelemetry.trace")
    if hasattr(api, "get_tracer_provider"):  # not while another thread is importing it
        with loading("tracing"):
            from code_agent._features.tracing import Trace
        if not isinstance(api.get_tracer_provider(), api.ProxyTracerProvider | api.NoOpTracerProvider):
            features.append(Trace(api))
    for feature in features:
        plan = feature.check(plan)
    return PreparedTask(plan, features)
