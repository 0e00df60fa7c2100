"""Give any adapter the tools of an MCP server. Run with `serve`, this file is that server."""

import sys

from mcp.server.mcpserver import MCPServer

from code_agent import create_agent

server = MCPServer("tracker", log_level="WARNING")


@server.tool()
def get_ticket(number: int) -> str:
    """Read a ticket."""
    return f"Ticket {number}: the README needs an install section."


@server.tool()
def close_ticket(number: int) -> str:
    """Close a ticket."""
    return f"Closed {number}."


if sys.argv[1:] == ["serve"]:
    server.run()
else:
    tracker = {"id": "tracker", "command": sys.executable, "args": [__file__, "serve"]}
    agent = create_agent(mcp={"servers": [tracker], "allow_tools": ["tracker.get_ticket"]})
    result = agent.prompt_sync("What does ticket 7 ask for?")
    result.raise_for_status()
    for call in result.tool_calls:
        print(call.name, "->", call.output)
    print(result.text)
