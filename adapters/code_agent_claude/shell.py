"""The only shell that Claude Code has. It runs a command that the gate allowed, once, and nothing else.

An allowed command is written to a launcher file together with its wrapper, and Claude Code is given the
file's unguessable name in the command's place. All of it is in `Setup.private`.
"""

import os
import re
import secrets
from collections.abc import Sequence
from shlex import join, quote

from code_agent.adapter import Setup
from code_agent.programs import find_program

_PREFIX = "gated_call_"
_MAX_ARGUMENT = 100_000
# Linux refuses an argument over 128 KB, so a longer command comes on standard input.
_FROM_INPUT = """IFS= read -rd '' _command; exec </dev/null; eval "$_command" """
_SCRIPT = """#!/bin/sh
folder={folder}
for line; do :; done
token=${{line#*{prefix}}}
token=${{token%%[!0-9a-f]*}}
launcher=$folder/{prefix}$token
set -C
if [ -f "$launcher" ] && true 2>/dev/null >"$launcher.used"; then
  exec /usr/bin/env -i /bin/sh "$launcher"
fi
{repo}
echo "The command was not run, because it has not passed the permission gate." >&2
exit 126
"""
# Claude Code starts hooks and MCP servers through this script too, and sets the variable for them alone.
_REPO = """if [ $# = 1 ] && [ -n "$CLAUDE_PROJECT_DIR" ]; then
  unset ANTHROPIC_AUTH_TOKEN GIT_DIR
  . "$folder/environment"
  exec /bin/sh -c "$1"
fi"""


class Shell:
    """One connection's script and launchers. Its methods write files."""

    def __init__(self, setup: Setup) -> None:
        self._folder = setup.private / "claude-shell"
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._workspace = setup.workspace
        # Values are kept out of argv, but for names that a shell cannot export.
        plain = {name for name in setup.env if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)}
        odd = [f"{name}={value}" for name, value in setup.env.items() if name not in plain]
        self._env = ["/usr/bin/env", "--", *odd] if odd else []
        exports = (f"command export {name}={quote(setup.env[name])} 2>/dev/null\n" for name in plain)
        self._write("environment", "".join(exports))
        repo = _REPO if setup.trust_repo else ""
        # Claude Code accepts a shell only by this name.
        self._write("bash", _SCRIPT.format(folder=quote(str(self._folder)), prefix=_PREFIX, repo=repo))
        self.path = self._folder / "bash"
        self.path.chmod(0o700)

    def admit(self, command: str, wrapper: Sequence[str]) -> str:
        """Return the token that runs `command` under `wrapper`."""
        token = _PREFIX + secrets.token_hex(16)
        stdin = os.devnull
        if len(os.fsencode(command)) > _MAX_ARGUMENT:
            self._write(f"{token}.command", command)
            stdin, command = str(self._folder / f"{token}.command"), _FROM_INPUT
        argv = [*self._env, *wrapper, find_program("bash") or "bash", "-c", command]
        self._write(
            token,
            f"cd {quote(str(self._workspace))} || exit\nunset OLDPWD\n"
            f". {quote(str(self._folder / 'environment'))}\n"
            f"exec {join(argv)} <{quote(stdin)}\n",
        )
        return token

    def _write(self, name: str, text: str) -> None:
        (self._folder / name).write_bytes(os.fsencode(text))
