import os
import pty
import re
import select
import subprocess
import sys
import time
from pathlib import Path

import pytest

COMMAND = str(Path(sys.executable).with_name("code-agent"))


class Terminal:
    """The command line on a pseudo-terminal that is its controlling one, so that Ctrl-C is a real one."""

    def __init__(self, argv, cwd, env):
        self._master, slave = pty.openpty()
        login = "import os, sys; os.login_tty(os.dup(0)); os.execv(sys.argv[1], sys.argv[1:])"
        self.process = subprocess.Popen([sys.executable, "-c", login, *argv], stdin=slave, cwd=cwd, env=env)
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
        return self.process.wait(30)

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
    """Runs the installed `code-agent` in a workspace. Keyword arguments in capitals are variables."""

    def __init__(self, repo):
        self.repo = repo
        self.processes = []
        self.terminals = []

    def __call__(self, *arguments, input=b"", stdout=subprocess.PIPE, **env):
        done = subprocess.run(
            [COMMAND, *arguments],
            input=input,
            stdout=stdout,
            stderr=subprocess.PIPE,
            cwd=self.repo,
            env=self._env(env),
            timeout=100,
        )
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
        argv = [COMMAND, *arguments]
        self.terminals.append(Terminal(argv, self.repo, self._env({"TERM": "xterm-256color", **env})))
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

    def _env(self, changes):
        return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}


@pytest.fixture
def cli(scripted_model, tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/app.py").write_text("old\n")
    line = CommandLine(tmp_path.resolve() / "repo")
    yield line
    for terminal in line.terminals:
        terminal.close()
    for process in line.processes:
        with process:
            process.kill()
