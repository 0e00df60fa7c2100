"""Bash, BashOutput and KillShell."""

import asyncio
import codecs
import os
import re
import shlex
import subprocess
import tempfile
from contextlib import ExitStack
from typing import Annotated

from annotated_types import Ge

from code_agent import processes
from code_agent._system.programs import find_program
from code_agent.backends.protocol import Shell
from code_agent.permissions.calls import ESCALATE, SHELL
from code_agent.tools.builtin.declare import Declared, Refusal
from code_agent.tools.tool import ToolContext, ToolOutput

DEFAULT_TIMEOUT_MS = 120_000
KEPT = 15_000
"""How many bytes are kept from each end of a command's output."""

_IF_TOO_SLOW = " Raise timeout, or set run_in_background."
_MAX_ARGUMENT = 100_000
# Linux refuses an argument over 128 KB, so a longer command comes on standard input.
_FROM_INPUT = """IFS= read -rd '' _command; exec </dev/null; eval "$_command" """


class _Output:
    """The two ends of what a command has printed since it was last taken."""

    def __init__(self) -> None:
        self._head = self._tail = b""
        self._size = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, data: bytes, left_out: int = 0) -> None:
        self._size += len(data) + left_out
        room = KEPT - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:][-KEPT:])[-KEPT:]

    def take(self, final: bool) -> str:
        left_out = self._size - len(self._head) - len(self._tail)
        gap = f"\n… ({left_out} bytes left out) …\n".encode() if left_out else b""
        text = self._decoder.decode(self._head + gap + self._tail, final)
        self._head, self._tail, self._size = b"", b"", 0
        return text


class _Command:
    """A running command. One asyncio task owns its process from start to end."""

    def __init__(self, script: str, timeout_ms: int, context: ToolContext, shell: Shell | None) -> None:
        self._output = _Output()
        self._timeout_ms = timeout_ms
        self.started = asyncio.Event()
        self.task = asyncio.create_task(
            self._run_in(shell, script, timeout_ms, context)
            if shell
            else self._run(script, timeout_ms, context)
        )

    async def _run_in(self, shell: Shell, script: str, timeout_ms: int, context: ToolContext) -> int | None:
        assert context.mounts
        self.started.set()
        try:
            async with asyncio.timeout(timeout_ms / 1000 or None):
                return await shell.run(script, context.mounts.env, self._output.add)
        except TimeoutError:
            return None

    async def _run(self, script: str, timeout_ms: int, context: ToolContext) -> int | None:
        """Returns the exit code, or None if the time ran out."""
        with ExitStack() as stack:
            stack.callback(self.started.set)
            bash = await asyncio.to_thread(find_program, "bash")
            if bash is None:
                raise Refusal("bash is not installed, so no command can run.")
            # Our own pipe: with asyncio's, waiting for the shell also waits for each child that holds it.
            source, sink = os.pipe()
            stack.callback(os.close, source)
            os.set_blocking(source, False)
            with open(sink, "wb") as out, ExitStack() as opened:
                stdin = subprocess.DEVNULL
                if len(data := script.encode()) > _MAX_ARGUMENT:
                    file = opened.enter_context(tempfile.TemporaryFile(dir=processes.temp_root()))
                    file.write(data)
                    file.seek(0)
                    stdin, script = file.fileno(), _FROM_INPUT
                argv = [*context.wrapper, bash, "-c", script]
                process = await processes.spawn(
                    argv, env=context.env, cwd=context.workspace, stdin=stdin, stdout=out, stderr=out
                )
            loop = asyncio.get_running_loop()
            loop.add_reader(source, self._collect, source)
            stack.callback(loop.remove_reader, source)
            self.started.set()
            try:
                async with asyncio.timeout(timeout_ms / 1000 or None):
                    code = await process.wait()
            except TimeoutError:
                return None
            finally:
                await processes.kill(process)
                self._collect(source, 2**20)  # as much as a pipe can hold
            return code

    def _collect(self, source: int, size: int = 2**16) -> None:
        try:
            data = os.read(source, size)
        except BlockingIOError:
            return
        self._output.add(data)
        if not data:
            asyncio.get_running_loop().remove_reader(source)

    def take(self) -> str:
        return self._output.take(final=self.task.done())

    def last_line(self) -> str:
        """How it ended, once it has."""
        if (code := self.task.result()) is None:
            return f"Killed after {self._timeout_ms / 1000:g} s."
        return f"Exit code {code if code >= 0 else 128 - code}"

    async def finish(self) -> tuple[str, int | None]:
        """Wait for it. Gives its output, which tells of a failure in its last line, and its exit code."""
        try:
            code = await asyncio.shield(self.task)
        finally:
            await self.stop()
        text = self.take()
        return (text or "(No output.)") if code == 0 else _ending(text, self.last_line()), code

    async def stop(self) -> None:
        await asyncio.shield(self._stop())

    async def _stop(self) -> None:
        if not self.task.done():
            await self.started.wait()  # cancelled while it is being spawned, only the shell would be killed
            if not self.task.cancelling():
                self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)


async def run_to_end(command: str, timeout_ms: int, context: ToolContext) -> tuple[str, int | None]:
    """Run a command on the host. Gives its output and its exit code, which is None if the time ran out."""
    return await _Command(command, timeout_ms, context, None).finish()


async def bash(
    context: ToolContext,
    command: Annotated[str, "The command."],
    timeout: Annotated[
        int, "Milliseconds until it is killed; 120000 by default, none in the background.", Ge(0)
    ] = 0,
    workdir: Annotated[str, "The folder to run it in; the workspace by default."] = "",
    run_in_background: Annotated[bool, "Return at once, with an id for BashOutput and KillShell."] = False,
    escalate: Annotated[
        bool,
        "Ask to run outside the sandbox, which may need a person's approval. Set it only after the sandbox "
        "has blocked something that the task needs, such as the network or a write outside the workspace.",
    ] = False,
    description: Annotated[str, "What the command does, in a few words."] = "",
    environment: str = "",
) -> ToolOutput:
    """Run a bash command and return its output, with standard error. Each call is a new shell with no input:
    variables and cd do not carry over, and what it started is killed when it ends, so use run_in_background
    for a server. The middle of long output is left out."""
    if "\0" in command:
        raise Refusal("The command holds a NUL character; write it as an escape, as in printf '\\0'.")
    shell, folder = None, str(context.workspace / workdir)
    if context.mounts and (shell := context.mounts.shells.get(environment)):
        folder = shell.folder + workdir.removeprefix(context.mounts.environments[environment])
    elif environment and not context.mounts:
        raise Refusal("This task has no environments; leave that argument out.")
    if workdir:
        # The shell changes folder itself, so that the sandbox decides what it may enter.
        command = f"cd -- {shlex.quote(folder)} || exit; {command}"
    running = _Command(command, timeout or (0 if run_in_background else DEFAULT_TIMEOUT_MS), context, shell)
    if run_in_background:
        context.exits.push_async_callback(running.stop)
        context.goes_on(running.task)
        shells = _shells(context)
        shells[name := f"bash_{len(shells) + 1}"] = running
        await running.started.wait()
        if running.task.done():
            running.task.result()
        return ToolOutput(f"Running in the background with the id {name}.")
    text, code = await running.finish()
    return ToolOutput(text + _IF_TOO_SLOW * (code is None), is_error=code != 0)


async def bash_output(
    context: ToolContext,
    bash_id: Annotated[str, "The id that Bash gave."],
    filter: Annotated[str, "Show only the lines that hold this text; separate alternatives with |."] = "",
) -> ToolOutput:
    """Get what a background command has printed since the last look, and whether it still runs."""
    running = _find(context, bash_id)
    text = running.take()
    if filter:
        wanted = re.compile("|".join(map(re.escape, filter.split("|"))))
        text = "".join(line for line in text.splitlines(keepends=True) if wanted.search(line))
    if not running.task.done():
        return ToolOutput(_ending(text, "Still running."))
    if running.task.cancelled():
        return ToolOutput(_ending(text, "Killed."))
    return ToolOutput(_ending(text, running.last_line()), is_error=running.task.result() != 0)


async def kill_shell(context: ToolContext, shell_id: Annotated[str, "The id that Bash gave."]) -> str:
    """Kill a background command, with whatever it started."""
    running = _find(context, shell_id)
    if running.task.done():
        return f"{shell_id} has already ended."
    await running.stop()
    return f"Killed {shell_id}."


def _ending(text: str, last_line: str) -> str:
    return text + ("\n" if text and not text.endswith("\n") else "") + last_line


def _shells(context: ToolContext) -> dict[str, _Command]:
    shells: dict[str, _Command] = context.state.setdefault(__name__, {})
    return shells


def _find(context: ToolContext, name: str) -> _Command:
    shells = _shells(context)
    if name not in shells:
        raise Refusal(
            f'No background command has the id "{name}". The ids are: {", ".join(shells) or "none"}.'
        )
    return shells[name]


Bash = Declared(SHELL, bash, flags={"escalate": ESCALATE}, unlisted="environment").tool
BashOutput = Declared("BashOutput", bash_output, read_only=True).tool
KillShell = Declared("KillShell", kill_shell).tool
