"""What `allow_tools` lets through."""

import difflib
import fnmatch
import glob
import re
from collections.abc import Sequence

from code_agent.errors import TaskError

LIST_RESOURCES, READ_RESOURCE = RESOURCE_TOOLS = ("ListMcpResources", "ReadMcpResource")

_MAX_LISTED = 200


def _pattern(entry: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate("*".join(map(glob.escape, entry.split("*")))))


class Allowed:
    """One list for each level of options; a tool must match them all. Only `*` is a wildcard."""

    def __init__(self, lists: Sequence[Sequence[str]]) -> None:
        self._lists = [{entry: _pattern(entry) for entry in entries} for entries in lists]

    def __call__(self, *names: str) -> bool:
        """Whether a tool that goes by these names is allowed."""
        return all(
            any(pattern.match(name) for pattern in patterns.values() for name in names)
            for patterns in self._lists
        )

    def check(self, tools: list[str], with_resources: list[str], *, down: list[str]) -> None:
        """Refuse an entry that matches nothing, unless it may be meant for a server that is down."""
        listed = [*tools, *(RESOURCE_TOOLS if with_resources else ())]
        names = [*listed, *(f"{server}.{tool}" for server in with_resources for tool in RESOURCE_TOOLS)]
        for patterns in self._lists:
            for entry, pattern in patterns.items():
                if not any(map(pattern.match, names)) and not any(_may_suit(entry, each) for each in down):
                    raise _unmatched(entry, listed)


def _may_suit(entry: str, server: str) -> bool:
    start, wildcard, _ = entry.partition("*")
    prefix = f"{server}."
    return entry in RESOURCE_TOOLS or start.startswith(prefix) or bool(wildcard and prefix.startswith(start))


def _unmatched(entry: str, names: list[str]) -> TaskError:
    nearest = [name for name in names if name.partition(".")[2] == entry]
    nearest = nearest or difflib.get_close_matches(entry, names, n=1)
    advice = f'; did you mean "{nearest[0]}"?' if nearest else "."
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    existing = f"The tools are {', '.join(names[:_MAX_LISTED])}{more}." if names else "No server offers any."
    return TaskError("mcp", f'"{entry}" in mcp.allow_tools matches no tool{advice} {existing}')
