"""The installed adapters, ours and third parties' alike."""

from code_agent._system.footprints import adapter_entries
from code_agent.adapter import Adapter
from code_agent.errors import unknown


def adapter_names() -> list[str]:
    return sorted({entry.name for entry in adapter_entries()})


def adapter_class(name: str) -> type[Adapter]:
    entries = {entry.name: entry for entry in adapter_entries()}
    if name not in entries:
        raise unknown("adapter", name, adapter_names())
    found: type[Adapter] = entries[name].load()
    return found
