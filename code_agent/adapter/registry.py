"""The installed adapters, ours and third parties' alike."""

from functools import cache
from typing import TYPE_CHECKING

from code_agent.adapter import Adapter
from code_agent.errors import unknown

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


@cache
def _entries() -> "dict[str, EntryPoint]":
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group="code_agent.adapters")}


def adapter_names() -> list[str]:
    return sorted(_entries())


def adapter_class(name: str) -> type[Adapter]:
    if name not in _entries():
        raise unknown("adapter", name, adapter_names())
    found: type[Adapter] = _entries()[name].load()
    return found
