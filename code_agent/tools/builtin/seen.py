"""What the model last saw of each file, so that it cannot overwrite a change that it has not seen."""

import hashlib
import io
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from code_agent.permissions.calls import Call
from code_agent.tools.builtin.declare import Refusal
from code_agent.tools.builtin.disk import ToolFiles
from code_agent.tools.tool import ToolContext

SEEN = __name__
"""Its key in `ToolContext.state`."""
_COMPARED_BYTES = 16 * 2**20
"""Of a larger file, the rest is compared by its length alone."""


@dataclass(frozen=True, slots=True)
class _Outside:
    """The surroundings of a call that a vendor carries out, which is always on the host's disk."""

    workspace: Path
    state: dict[str, Any]
    mounts: None = None


class Seen:
    """One file. It is compared by content, since a formatter or a checkout may only touch it. It blocks."""

    def __init__(self, context: ToolContext | _Outside, path: Path) -> None:
        self._disk, self._path = ToolFiles(context.workspace, context.mounts), path
        self._marks: dict[str, bytes] = context.state.setdefault(SEEN, {})
        self._key = os.path.realpath(path) if self._disk.on_host(path) else os.path.normpath(path)

    def note(self, content: BinaryIO | bytes) -> None:
        self._marks[self._key] = _mark(io.BytesIO(content) if isinstance(content, bytes) else content)

    def is_stale(self) -> bool:
        if self._key not in self._marks or not self._disk.exists(self._path):
            return False
        with self._disk.open(self._path) as file:
            return _mark(file) != self._marks[self._key]

    def check(self) -> None:
        if self.is_stale():
            raise Refusal(
                f"{self._path} has changed since you last read it, by a command or by somebody else, so it "
                "was left as it is. Read it again with Read, then make your change."
            )


def before_vendors_write(call: Call, workspace: Path, state: dict[str, Any]) -> str | None:
    """Why a call that the vendor carries out itself must not run, if it must not. It blocks."""
    if seen := _target(call, workspace, state):
        try:
            seen.check()
        except Refusal as refusal:
            return str(refusal) if call.name == "Write" else None
        except OSError:  # the vendor says what is wrong with it
            return None
        seen._marks.pop(seen._key, None)
    return None


def after_vendors_write(call: Call, workspace: Path, state: dict[str, Any]) -> None:
    """Count the outcome of such a call as seen, unless the model was behind before it. It blocks."""
    if (seen := _target(call, workspace, state)) and seen._key not in seen._marks:
        with suppress(OSError), seen._disk.open(seen._path) as file:
            seen.note(file)


def _target(call: Call, workspace: Path, state: dict[str, Any]) -> Seen | None:
    if call.name not in ("Write", "Edit"):
        return None
    return Seen(_Outside(workspace, state), workspace / call.input["file_path"])


def _mark(file: BinaryIO) -> bytes:
    file.seek(0)
    digest = hashlib.sha256(file.read(_COMPARED_BYTES)).digest()
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return digest + size.to_bytes(8)
