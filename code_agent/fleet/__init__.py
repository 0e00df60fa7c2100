"""Tasks on a fleet of workers, through Temporal. Each name loads on use, as workflow code imports this."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from code_agent.fleet.agent import FleetAgent
    from code_agent.fleet.ceiling import Ceiling
    from code_agent.fleet.result import FleetResult
    from code_agent.fleet.task import FleetTask
    from code_agent.fleet.worker import Worker

__all__ = ["Ceiling", "FleetAgent", "FleetResult", "FleetTask", "Worker"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{name.removeprefix('Fleet').lower()}"), name)
