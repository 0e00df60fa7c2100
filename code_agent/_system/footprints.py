"""What the installed adapters declare about their vendors' keys and files.

A task on one adapter must not read another vendor's login or plant its hooks. So every task is bound by all
the declarations together, whether or not those vendors' packages are installed.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from typing import TYPE_CHECKING, Any

from code_agent.errors import ConfigError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

RuleReader = Callable[[bytes], Iterable[tuple[str, str]]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Footprint:
    """A vendor's variables and files. An adapter's package declares it as `FOOTPRINT` in `footprint.py`."""

    key_variables: Sequence[str] = ()
    """Regular expressions for the whole names of the variables that hold its keys. No command gets them."""
    home_paths: Sequence[str] = ()
    """Where its login and settings are, relative to the home folder. They count as credential stores."""
    home_variables: Sequence[str] = ()
    """The variables that name another place for those."""
    repo_folders: Sequence[str] = ()
    """Lower-case names of a repo's folders whose hooks or settings its program would run."""
    instruction_files: Sequence[str] = ()
    """Names of the files that hold a repo's instructions, besides AGENTS.md."""
    rule_files: Sequence[tuple[str, RuleReader]] = ()
    """A glob for a repo's files of permission rules, with their reader.

    The reader takes a file's content and yields pairs such as `("deny", "Bash(git push:*)")`, or with
    `"ask"`. If it cannot, it raises ValueError with the reason, and the task does not start.
    """
    workspace_variables: Sequence[str] = ()
    """The variables by which those rules may name the workspace."""
    switches: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By provider, the `Variables.switches` that every adapter for that provider must heed."""

    def __post_init__(self) -> None:
        for name in _LISTS:
            if not isinstance(getattr(self, name), tuple | list):
                raise TypeError(f"{name} must be a tuple or a list")
        for pattern in self.key_variables:
            re.compile(pattern)
        for name in self.repo_folders:
            if not name or "/" in name or name != name.casefold():
                raise ValueError(f'repo_folders takes lower-case names with no slash, not "{name}"')
        for path in self.home_paths:
            if not path or path.startswith(("/", "~")):
                raise ValueError(f'home_paths takes paths relative to the home folder, not "{path}"')


_LISTS = [each.name for each in fields(Footprint) if each.name != "switches"]


@cache
def adapter_entries() -> "tuple[EntryPoint, ...]":
    """The installed adapters' entry points. The scan is slow, so a process makes it once."""
    from importlib.metadata import entry_points

    return tuple(entry_points(group="code_agent.adapters"))


@cache
def all_footprints() -> Footprint:
    """The union of the declarations. Raises ConfigError, as going on without one would drop a protection."""
    entries = sorted(adapter_entries(), key=lambda entry: entry.name)
    specs = {spec.origin: spec for entry in entries if (spec := _find(entry.module))}
    found = [_load(spec) for spec in specs.values()]
    # Our own adapters are installed together, so this one stands for all.
    if not any(spec.name == "code_agent_native.footprint" for spec in specs.values()):
        raise ConfigError(
            "The adapters of code-agent-sdk are not registered, so it is not known which keys and files to "
            "protect. Install the package again, with its metadata."
        )
    lists: dict[str, Any] = {
        name: tuple(dict.fromkeys(item for each in found for item in getattr(each, name))) for name in _LISTS
    }
    switches: dict[str, tuple[str, ...]] = {}
    for each in found:
        for provider, names in each.switches.items():
            switches[provider] = (*switches.get(provider, ()), *names)
    return Footprint(**lists, switches=switches)


def _find(module: str) -> ModuleSpec | None:
    """`footprint.py` in the innermost package around an adapter's module. Nothing is imported."""
    top, *rest = module.split(".")
    spec, found = find_spec(top), None
    while spec and spec.submodule_search_locations:
        folders = list(spec.submodule_search_locations)
        found = PathFinder.find_spec(f"{spec.name}.footprint", folders) or found
        # By its last name alone, since the full name of a namespace package needs its parent imported.
        spec = PathFinder.find_spec(rest.pop(0), folders) if rest else None
    return found


def _load(spec: ModuleSpec) -> Footprint:
    """Run the file without its package, whose imports would slow down a task on another adapter."""
    try:
        assert spec.loader
        spec.loader.exec_module(module := module_from_spec(spec))
        if not isinstance(declared := module.FOOTPRINT, Footprint):
            raise TypeError("FOOTPRINT must be a code_agent.adapter.Footprint")
    except Exception as error:
        raise ConfigError(
            f"Cannot load {spec.origin}, which says what keys and files to protect: {error}. "
            "Repair or uninstall that adapter."
        ) from error
    return declared
