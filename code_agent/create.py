"""Turns what `create_agent` is given into an agent."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from code_agent.adapter.choices import Choice
from code_agent.agent import Agent
from code_agent.agent.configured import from_config

if TYPE_CHECKING:
    from code_agent.run_options import RunOptions
    from code_agent.sessions.store import Store

    class AgentOptions(RunOptions, total=False):
        """The keywords of `create_agent`."""

        adapter: str | None
        """The adapter to use in place of the config's own."""
        max_concurrency: int | None
        """How many tasks may run at once; the others wait."""
        store: Store | None
        """Where sessions are kept; None keeps none. By default, a SQLite file."""
        temporal: Any
        """A Temporal server's address, its settings or a client, to run the tasks on a fleet."""


def create_agent(
    choice: Choice | Sequence[Choice] | None = None, /, **defaults: Unpack["AgentOptions"]
) -> Agent:
    """Make an agent from an adapter, its name, a mapping such as `{"adapter": "codex"}`, or a config file.

    A list of these is a failover chain. With nothing, it takes the file in `CODE_AGENT_CONFIG`, else the one
    in the user's config folder, else the first adapter that has credentials. `defaults` are run options,
    `max_concurrency`, `store`, `adapter` to use a config with another adapter than its own, and `temporal`
    to run the tasks on a fleet of workers.
    """
    return from_config(choice, dict(defaults), _on_a_fleet)


def _on_a_fleet(written: object, choice: object, defaults: dict[str, Any]) -> Agent | None:
    temporal = defaults.pop("temporal", None)
    if temporal is True and written:
        temporal = written
    elif isinstance(written, Mapping) and isinstance(temporal, str | Mapping):
        temporal = {**written, **({"address": temporal} if isinstance(temporal, str) else temporal)}
    if (temporal := written if temporal is None else temporal) not in (None, False):
        from code_agent.fleet.agent import FleetAgent

        return FleetAgent(temporal, choice, **defaults)
    return None
