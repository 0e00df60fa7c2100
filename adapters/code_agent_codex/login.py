"""Refreshes a ChatGPT login in a Codex of its own, which no cancel reaches.

A refresh token works once. The shared server drops a refresh with its turn, and the new token with it,
which logs the user out. So it is told to ask us for its tokens.
"""

import asyncio
import json
import os
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from code_agent.adapter.support import processes
from code_agent_codex import settings

ADDRESS = "CODEX_REFRESH_TOKEN_URL_OVERRIDE"

_REQUESTS = (
    {"id": 0, "method": "initialize", "params": {"clientInfo": {"name": "code_agent", "version": "1"}}},
    {"method": "initialized"},
    {"id": "refresh", "method": "getAuthStatus", "params": {"refreshToken": True, "includeToken": True}},
)
# Codex leaves when its input closes, so the shell holds that open until the answer, even if we are gone.
_ASK = r"""
trap '' TERM
requests=$1; shift
mkfifo input
"$@" <input | { exec 3>input; printf '%s\n' "$requests" >&3; grep -m 1 '"id":"refresh"' >answer; }
"""
_one_at_a_time = threading.Lock()


class Refresher:
    """Stands in for the token service, for one server."""

    def __init__(self, binary: Path, file: Path, home: Path) -> None:
        # A copy, since Codex throws the answer away if its file has changed meanwhile.
        self._binary, self._file, self._copy = binary, file, home / "auth.json"
        self._copy.touch(0o600)
        self._copy.write_bytes(file.read_bytes())
        self._host = dict(os.environ)

    async def answer(self) -> tuple[str, bytes]:
        """The HTTP status and body for Codex's request. The refresh goes on if this is cancelled."""
        return await asyncio.to_thread(self._answer)

    def _answer(self) -> tuple[str, bytes]:
        with _one_at_a_time:
            old = _tokens(self._copy)
            # The user's own Codex, or a cancelled task, may have done it already.
            revoked = _tokens(self._file) == old and self._refresh()
            new = _tokens(self._file)
        if revoked or new.get("account_id") != old.get("account_id"):
            return "401 Unauthorized", b"{}"  # Codex then asks the user to log in again
        if new in (old, {}):
            return "503 Service Unavailable", b"{}"
        return "200 OK", json.dumps(new).encode()

    def _refresh(self) -> bool:
        """Returns whether the service refused the login for good."""
        with tempfile.TemporaryDirectory(prefix="codex-", dir=processes.temp_root()) as name:
            home = Path(name)
            (home / "auth.json").symlink_to(self._file)
            requests = "\n".join(map(json.dumps, _REQUESTS))
            with subprocess.Popen(
                ["/bin/sh", "-c", _ASK, "code-agent-refresh", requests, self._binary, *settings.arguments()],
                env=settings.environment(self._host, home, trust_repo=False),
                cwd=home,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            ) as shell:
                processes.guard_group(shell.pid)
                processes.end_gently(shell.pid)
                with suppress(subprocess.TimeoutExpired):
                    shell.wait(processes.GRACE)
                processes.kill_group(shell.pid)
            with suppress(OSError, ValueError, LookupError):
                return json.loads((home / "answer").read_bytes())["result"]["authToken"] is None
        return False


def _tokens(file: Path) -> settings.Json:
    try:
        return dict(json.loads(file.read_bytes())["tokens"])
    except (OSError, ValueError, LookupError, TypeError):
        return {}
