"""MCP servers that others wrote. Their fixtures give an entry of `mcp.servers`."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

SERVERS = Path(__file__).parent / "mcp_servers"


def _node(package):
    script = SERVERS / "node_modules/@modelcontextprotocol" / package / "dist/index.js"
    node = shutil.which("node")
    if not (node and script.exists()):
        pytest.fail("Install Node, then run: npm install --prefix tests/mcp_servers --no-package-lock")
    return node, str(script)


@contextmanager
def _serve(transport, port=0):
    node, script = _node("server-everything")
    mode, path = {"http": ("streamableHttp", "mcp"), "sse": ("sse", "sse")}[transport]
    argv = [node, "--require", SERVERS / "loopback.cjs", script, mode]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            argv, env={"PATH": os.defpath, "PORT": str(port)}, stdout=log, stderr=log
        ) as process,
    ):
        try:
            deadline = time.monotonic() + 60
            while "\n" not in (bound := Path(log.name).read_text().partition("bound ")[2]):
                assert process.poll() is None and time.monotonic() < deadline, Path(log.name).read_text()
                time.sleep(0.02)
            address, port = bound.split()[:2]
            assert address == "127.0.0.1"
            yield {"id": "everything", "transport": transport, "url": f"http://{address}:{port}/{path}"}
        finally:
            process.kill()


@pytest.fixture(scope="session")
def serve_everything():
    """`with serve_everything("http", port=0) as server`, for a test that stops the server."""
    return _serve


@pytest.fixture
def everything_stdio():
    node, script = _node("server-everything")
    return {"id": "everything", "command": node, "args": [script, "stdio"]}


@pytest.fixture(scope="session")
def everything_http():
    with _serve("http") as server:
        yield server


@pytest.fixture(scope="session")
def everything_sse():
    with _serve("sse") as server:
        yield server


@pytest.fixture(params=["stdio", "http", "sse"])
def everything(request):
    """server-everything, on each of its transports."""
    return dict(request.getfixturevalue(f"everything_{request.param}"))


@pytest.fixture
def filesystem_server():
    """server-filesystem, confined to the task's workspace."""
    node, script = _node("server-filesystem")
    return {"id": "files", "command": node, "args": [script, "${workspaceFolder}"]}
