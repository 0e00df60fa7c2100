"""What the model last saw of each file, so that it cannot overwrite a change that it has not seen."""

import hashlib
import io
import os
from pathlib import Path
from typing import BinaryIO

from code_agent.tools.builtin.declare import Refusal, disk_of
from code_agent.tools.tool import ToolContext

SEEN = __name__
"""Its key in `ToolContext.state`."""
_COMPARED_BYTES = 16 * 2**20
"""Of a larger file, the rest is compared by its length alone."""


class Seen:
    """One file. It is compared by content, since a formatter or a checkout may only touch it. It blocks."""

    def __init__(self, context: ToolContext, path: Path) -> None:
        self._disk, self._path = disk_of(context), path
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


def _mark(file: BinaryIO) -> bytes:
    file.seek(0)
    digest = hashlib.sha256(file.read(_COMPARED_BYTES)).digest()
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return digest + size.to_bytes(8)
