"""A small MCP server on stdio, for tests: `python -m code_agent.testing.mcp_server [--delay SECONDS]`."""

import argparse
import asyncio
import base64
import os
import sys
import time
from pathlib import Path
from typing import Any

from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from pydantic import BaseModel

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
AWKWARD_NAMES = ("dotted.name", "with space/é", "same-name", "same_name", "long_" * 16 + "name")
"""Tools that a vendor would refuse or confuse. Each returns its own name."""


class Sum(BaseModel):
    total: int


class Answer(BaseModel):
    answer: str


def echo(text: str) -> str:
    """Return the text."""
    return text


def append(path: str, text: str) -> str:
    """Add a line to a file."""
    with Path(path).open("a", encoding="utf-8") as file:
        file.write(f"{text}\n")
    return "appended"


def peek(path: str) -> str:
    """Return a file's text."""
    return Path(path).read_text(encoding="utf-8")


def image() -> Image:
    """Return a picture of one pixel."""
    return Image(data=PNG, format="png")


def structured(a: int, b: int) -> Sum:
    """Add two numbers."""
    return Sum(total=a + b)


def error(message: str = "It went wrong.") -> types.CallToolResult:
    """Return an error result."""
    return types.CallToolResult(content=[types.TextContent(text=message)], is_error=True)


async def slow(seconds: float, path: str = os.devnull) -> str:
    """Wait. The file gets the line `started`, and `cancelled` if the call is."""
    append(path, "started")
    try:
        await asyncio.sleep(seconds)
    except asyncio.CancelledError:
        append(path, "cancelled")
        raise
    return "waited"


async def elicit(context: Context[Any, Any], message: str = "Which one?") -> str:
    """Ask the user for an `answer`, and return `accept: ` with it, or `decline`."""
    result = await context.elicit(message, Answer)
    return f"accept: {result.data.answer}" if result.action == "accept" else result.action


def pid() -> str:
    """Return the id of the server's process."""
    return str(os.getpid())


def crash(path: str = os.devnull) -> str:
    """Add the line `crashed` to the file, and exit with code 3."""
    append(path, "crashed")
    print("crashing on purpose", file=sys.stderr, flush=True)
    os._exit(3)


def build() -> MCPServer[Any]:
    server: MCPServer[Any] = MCPServer("test", log_level="ERROR")
    for function in (echo, append, image, error, slow, elicit, pid, crash):
        server.add_tool(function, structured_output=False)
    server.add_tool(structured)
    server.add_tool(peek, annotations=types.ToolAnnotations(read_only_hint=True), structured_output=False)

    def add_awkward(name: str) -> None:
        server.add_tool(lambda: name, name, description="Return this tool's name.", structured_output=False)

    for name in AWKWARD_NAMES:
        add_awkward(name)

    @server.resource("test://greeting", mime_type="text/plain")
    def greeting() -> str:
        """A greeting."""
        return "Hello from a resource."

    return server


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=0, help="seconds to wait before serving")
    time.sleep(parser.parse_args().delay)
    build().run()
