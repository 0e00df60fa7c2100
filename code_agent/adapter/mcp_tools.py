"""An MCP server in this process, as tools. Importing this loads `mcp`, so do it in a worker thread."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from mcp import Client

from code_agent._mcp.results import tool_output
from code_agent._mcp.schemas import acceptable
from code_agent.tools.tool import Tool, ToolContext, ToolOutput


async def server_tools(prefix: str, server: Any) -> list[Tool]:
    """Its tools, named `prefix.tool`. Each call has a client of its own, so there is none to close."""

    async def run(name: str, arguments: Mapping[str, Any], _: ToolContext) -> ToolOutput:
        async with Client(server) as client:
            return tool_output(await client.call_tool(name, dict(arguments)), None)

    async with Client(server) as client:
        listed = await client.list_tools()
    tools = []
    for each in listed.tools:
        reads = bool(each.annotations and each.annotations.read_only_hint)
        schema, call = acceptable(each.input_schema), partial(run, each.name)
        tools.append(Tool(f"{prefix}.{each.name}", each.description or "", schema, call, reads))
    return tools
