"""Checks a task's backends before any work."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from code_agent._runtime.merge import Merged
from code_agent.adapter import Adapter
from code_agent.backends.composite import within
from code_agent.backends.filesystem import FilesystemBackend
from code_agent.backends.mounts import Mounts
from code_agent.backends.policy import MountedPolicy
from code_agent.errors import Advice, ConfigError, UnsupportedError
from code_agent.permissions.calls import BUILT_IN, SHELL, path_arguments
from code_agent.tools.functions import as_tool
from code_agent.tools.tool import Tool


def mounted_policy(
    adapters: Sequence[Adapter],
    chain: Sequence[Merged],
    merged: Merged,
    folders: Sequence[Path],
    custom: Collection[str],
    private: Sequence[Path],
    *,
    can_ask: bool,
) -> MountedPolicy | None:
    """None if the backends come to the host's disk alone. Raises ConfigError or UnsupportedError."""
    for adapter in adapters:
        if not adapter.capabilities.backends:
            raise UnsupportedError(
                f"The {adapter.name} adapter works on the host's disk, so it cannot take a backend or share "
                "a failover chain with one. Use NativeAgent, or leave backend out."
            )
    options = merged.options
    if any(each.options.backend not in (None, options.backend) for each in chain):
        raise ConfigError(
            "The adapters of a chain differ in backend, but a task has one; ",
            Advice("per_agent", "give it to the agent"),
            ".",
        )
    mounts = Mounts(options.backend, folders[0], options.env)
    if not (mounts.virtual or mounts.named):
        return None
    for option, given in {
        "isolation": options.isolation != "none",
        "additional_directories": options.additional_directories and not mounts.local,
    }.items():
        if given:
            raise UnsupportedError(
                f"{option} works on folders of the host's disk, so it cannot go with this backend; "
                "leave one of them out."
            )
    writing = any(
        not (tool.read_only or tool.name in BUILT_IN) for tool in map(as_tool, options.custom_tools)
    )
    mounts.other_writers = writing or bool(merged.servers or merged.overrides.hooks)
    if mounts.local:
        _check_apart(mounts, folders)
    policy = MountedPolicy(mounts, options, merged.rules, folders, custom, private)
    policy.check_commands(can_ask)
    return policy


def _check_apart(mounts: Mounts, folders: Sequence[Path]) -> None:
    """Commands and the host's diff know nothing of routes, so none may share a path with the workspace."""
    roots = [str(each.root) for each in mounts.virtual.values() if isinstance(each, FilesystemBackend)]
    for place in (*mounts.virtual, *roots):
        for folder in map(str, folders):
            if within(place, folder) or within(folder, place):
                raise ConfigError(
                    f"The backend at {place} overlaps the workspace {folder}; put it elsewhere."
                )


def offered(tools: Sequence[Tool], mounts: Mounts) -> list[Tool]:
    """The built-in tools, with the argument that chooses an environment."""

    def choosing(tool: Tool) -> Tool:
        names = [name for name in mounts.environments if tool.name != SHELL or mounts.runs_commands(name)]
        text = f"Where to do it; {mounts.default} by default."
        choice = {"environment": {"type": "string", "enum": names, "description": text}}
        return replace(tool, schema={**tool.schema, "properties": tool.schema["properties"] | choice})

    return [
        choosing(tool) if mounts.named and (tool.name == SHELL or path_arguments(tool.name)) else tool
        for tool in tools
    ]
