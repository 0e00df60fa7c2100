"""The names by which models know tools."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from code_agent.errors import ConfigError

if TYPE_CHECKING:
    from code_agent.tools.tool import Tool

MAX_LENGTH = 47
"""Vendors accept 64 characters, and Claude Code puts `mcp__code_agent__` in front."""

_ACCEPTED = re.compile(rf"(?!mcp__)[A-Za-z][A-Za-z0-9_-]{{0,{MAX_LENGTH - 1}}}")
_VENDORS_OWN = frozenset(
    """
    exec wait exec_command write_stdin apply_patch shell shell_command local_shell view_image update_plan
    web_search tool_search image_generation request_user_input request_permissions spawn_agent send_input
    wait_agent resume_agent close_agent list_mcp_resources list_mcp_resource_templates read_mcp_resource
    Task TaskOutput TaskStop Skill SlashCommand ToolSearch AskUserQuestion EnterPlanMode ExitPlanMode
    ListMcpResourcesTool ReadMcpResourceTool
    """.split()  # noqa: SIM905
)


def wire_names(tools: "Iterable[Tool]") -> "dict[str, Tool]":
    """The tools by names that every vendor accepts. The order of the tools does not affect a name."""
    by_name: dict[str, Tool] = {}
    for tool in tools:
        if by_name.setdefault(tool.name, tool) is not tool:
            raise ConfigError(f'Two tools are called "{tool.name}"; rename one.')
    wires = {name: _plain(name) for name in by_name}
    # Again, since a plain name may equal the hashed form of another.
    while clashing := _clashing(wires):
        wires |= {name: hashed_name(name) for name in clashing}
    return {wires[name]: tool for name, tool in by_name.items()}


def hashed_name(name: str) -> str:
    """What a tool is called when its plain name will not do. It depends on that name alone."""
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    stem = re.sub(r"[^A-Za-z0-9_]", "_", name.replace(".", "__"))
    if not stem[:1].isalpha() or f"{stem}_".startswith("mcp__"):
        stem = f"tool_{stem}"
    room = MAX_LENGTH - len(digest) - 1
    if len(stem) > room:  # the start names the server, and the end says what the tool does
        stem = f"{stem[:12]}_{stem[13 - room :]}"
    return f"{stem}_{digest}"


def dotted(name: str) -> str:
    """Our `server.tool` for a vendor's `mcp__server__tool`. Any other name stays."""
    return name.removeprefix("mcp__").replace("__", ".", 1) if name.startswith("mcp__") else name


def _plain(name: str) -> str:
    flat = name.replace(".", "__")
    return flat if _ACCEPTED.fullmatch(flat) and flat not in _VENDORS_OWN else hashed_name(name)


def _clashing(wires: dict[str, str]) -> list[str]:
    # Codex makes JavaScript identifiers of names, so `a-b` and `a_b` are one.
    keys = {name: wire.replace("-", "_") for name, wire in wires.items()}
    counts = Counter(keys.values())
    names = [name for name, key in keys.items() if counts[key] > 1 and wires[name] != hashed_name(name)]
    return [name for name in names if name != keys[name]] or names
