"""A real Temporal server on loopback, for tests and benchmarks."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from code_agent import processes
from code_agent._system.loops import block_on


@contextmanager
def temporal_server(*arguments: str, port: int = 0) -> Iterator[str]:
    """Run `temporal server start-dev` with these further arguments, and give its address.

    The program is the one on the PATH, else the one in this virtual environment's `temporal` folder, else the
    one that Temporal's SDK downloads.
    """
    program = shutil.which("temporal") or shutil.which("temporal", path=Path(sys.prefix, "temporal", "bin"))
    with _started(program, arguments, port) if program else _downloaded(arguments, port) as address:
        yield address


@contextmanager
def _started(program: str, arguments: tuple[str, ...], port: int) -> Iterator[str]:
    """Not through the SDK, whose server prints to our output and outlives a killed test run."""
    with socket.create_server(("127.0.0.1", port)) as free:
        host, port = free.getsockname()
    command = [program, "server", "start-dev", "--headless", f"--ip={host}", f"--port={port}", *arguments]
    with tempfile.TemporaryDirectory() as home, open(output := Path(home, "output"), "w") as file:
        env = {"PATH": os.defpath, "HOME": home}
        with subprocess.Popen(command, env=env, stdout=file, stderr=file, start_new_session=True) as server:
            processes.guard_group(server.pid)
            try:
                deadline = time.monotonic() + 60
                while f":{port}\n" not in output.read_text():
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(f"The Temporal server did not start: {output.read_text()}")
                    time.sleep(0.02)
                yield f"{host}:{port}"
            finally:
                processes.kill_group(server.pid)


@contextmanager
def _downloaded(arguments: tuple[str, ...], port: int) -> Iterator[str]:
    from temporalio.testing import WorkflowEnvironment

    server = block_on(WorkflowEnvironment.start_local(port=port or None, dev_server_extra_args=arguments))
    try:
        yield server.client.service_client.config.target_host
    finally:
        block_on(server.shutdown())
