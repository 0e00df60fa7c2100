"""Which releases of a vendor's program an adapter runs. On any other, the gate might not hold."""

import asyncio
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE

from code_agent import processes
from code_agent.errors import TaskError

ALLOW_NEWER = "CODE_AGENT_ALLOW_NEWER"

_VERSION = re.compile(r"\d{1,9}\.\d{1,9}\.\d{1,9}")


@dataclass(frozen=True, slots=True)
class Versions:
    """From `oldest` up to, but not including, `below`."""

    program: str
    oldest: str
    below: str

    def refusal(self, binary: Path, said: str) -> TaskError | None:
        """The error for a binary that is out of range. `said` is a text that holds its version."""
        found = _VERSION.search(said)
        advice = "Leave out `binary` to use the packaged one"
        if found and _numbers(found[0]) >= _numbers(self.oldest):
            if _numbers(found[0]) < _numbers(self.below) or os.environ.get(ALLOW_NEWER) == "1":
                return None
            advice += f", or run `code-agent doctor --check` and, if that passes, set {ALLOW_NEWER}=1"
        what = f"is {self.program} {found[0]}" if found else "does not report its version"
        accepted = f"{self.program} from {self.oldest} and below {self.below}"
        return TaskError("crashed", f"{binary} {what}; code_agent runs {accepted}. {advice}.")

    async def explain(self, binary: Path, env: Mapping[str, str], folder: Path) -> TaskError | None:
        """The same for a binary that failed before it could say, as an old one does on a new flag."""
        with suppress(OSError, TimeoutError):
            process = await processes.spawn(
                [binary, "--version"], env=env, cwd=folder, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL
            )
            try:
                assert process.stdout
                said = (await asyncio.wait_for(process.stdout.read(200), 3)).decode(errors="replace")
            finally:
                await processes.kill(process)
            if _VERSION.search(said):
                return self.refusal(binary, said)
        return None


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]
