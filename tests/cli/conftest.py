import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest

COMMAND = str(Path(sys.executable).with_name("code-agent"))


def is_cold(env):
    """Python reads its own variables as it starts, so a test that sets one gets the installed command."""
    return any(name.startswith("PYTHON") for name in env)


class Fork:
    """One run in warm.py, with the methods of a process. The next can start when it has been waited for."""

    def __init__(self, warm, arguments, cwd, env, streams):
        self._answers, self._code = warm.stdout, None
        warm.stdin.write(json.dumps([arguments, cwd, env, streams], default=str).encode() + b"\n")
        self._pid = int(self._answers.readline())

    def send_signal(self, number):
        if self._code is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def wait(self):
        if self._code is None:
            self._code = int(self._answers.readline())
        return self._code


class Terminal:
    """The command line on a pseudo-terminal that is its controlling one, so that Ctrl-C is a real one."""

    def __init__(self, warm, arguments, cwd, env):
        self._master, slave = pty.openpty()
        if is_cold(env):
            login = "import os, sys; os.login_tty(os.dup(0)); os.execv(sys.argv[1], sys.argv[1:])"
            argv = [sys.executable, "-c", login, COMMAND, *arguments]
            self.process = subprocess.Popen(argv, stdin=slave, cwd=cwd, env=env)
        else:
            self.process = Fork(warm, arguments, cwd, env, [os.ttyname(slave)] * 3)
        os.close(slave)
        self.raw = b""
        self._seen = 0

    @property
    def text(self):
        """Without colours, but with any other control code."""
        return re.sub(r"\x1b\[[\d;]*m", "", self.raw.decode(errors="replace")).replace("\r\n", "\n")

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, text):
        while (at := self.text.find(text, self._seen)) < 0:
            assert self._read(), self.text
        self._seen = at + len(text)

    def wait(self):
        while self._read():
            pass
        return self.process.wait()

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def _read(self):
        assert select.select([self._master], [], [], 60)[0], self.text
        try:
            data = os.read(self._master, 65536)
        except OSError:
            return False
        self.raw += data
        return bool(data)


class CommandLine:
    """Runs `code-agent` in a workspace. Keyword arguments in capitals are variables."""

    def __init__(self, repo, warm):
        self.repo = repo
        self.processes = []
        self.terminals = []
        self._warm = warm

    def __call__(self, *arguments, input=b"", stdout=subprocess.PIPE, cold=False, **env):
        """`cold` starts the installed command, rather than a fork."""
        if cold or stdout != subprocess.PIPE or is_cold(env):
            pipes = {"input": input, "stdout": stdout, "stderr": subprocess.PIPE}
            done = subprocess.run(
                [COMMAND, *arguments], cwd=self.repo, env=self._env(env), timeout=100, **pipes
            )
        else:
            done = self._fork(arguments, input, self._env(env))
        done.stdout, done.stderr = (done.stdout or b"").decode(), done.stderr.decode()
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def run(self, *arguments, **more):
        return self("run", "Do the task", "--adapter", "native", *arguments, **more)

    def start(self, *arguments):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.processes.append(subprocess.Popen([COMMAND, *arguments], cwd=self.repo, text=True, **pipes))
        return self.processes[-1]

    def terminal(self, *arguments, adapter="native", **env):
        return self.on_terminal("run", "Do the task", "--adapter", adapter, *arguments, **env)

    def on_terminal(self, *arguments, **env):
        env = self._env({"TERM": "xterm-256color", **env})
        self.terminals.append(Terminal(self._warm, arguments, self.repo, env))
        return self.terminals[-1]

    def config(self, text):
        """Write the user's own config file."""
        path = Path(os.environ["XDG_CONFIG_HOME"], "code-agent", "config.toml")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    def wait_for_file(self, name):
        deadline = time.monotonic() + 60
        while not (self.repo / name).exists():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def _fork(self, arguments, input, env):
        with tempfile.TemporaryDirectory() as folder:
            stdin, *outputs = streams = [Path(folder, name) for name in "012"]
            stdin.write_bytes(input)
            fork = Fork(self._warm, arguments, self.repo, env, streams)
            try:
                return subprocess.CompletedProcess(arguments, fork.wait(), *map(Path.read_bytes, outputs))
            finally:  # after a timeout, the next test must not get this one's answer
                fork.kill()
                fork.wait()

    def _env(self, changes):
        return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}


@pytest.fixture(scope="session")
def warm():
    argv, pipe = [sys.executable, "-P", Path(__file__).with_name("warm.py")], subprocess.PIPE
    env = {name: os.environ[name] for name in ("PATH", "LANG", "LD_LIBRARY_PATH") if name in os.environ}
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, bufsize=0, env=env) as process:
        yield process


@pytest.fixture
def cli(scripted_model, tmp_path, warm):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/app.py").write_text("old\n")
    line = CommandLine(tmp_path.resolve() / "repo", warm)
    yield line
    for terminal in line.terminals:
        terminal.close()
    for process in line.processes:
        with process:
            process.kill()
