"""Where a call's files are: on the host's disk, or in the task's backends."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from code_agent.backends.filesystem import HOST
from code_agent.backends.protocol import FileInfo, whole

if TYPE_CHECKING:
    from code_agent.backends.mounts import Mounts

_CHANGING = threading.Lock()


class ToolFiles:
    """A backend, as the tools use it. But for `to_thread`, its methods block."""

    def __init__(self, workspace: Path, mounts: "Mounts | None") -> None:
        self._mounts = mounts
        self.workspace = mounts.workspace if mounts else workspace
        self.backend = mounts or HOST
        self.changing = mounts.changing if mounts else _CHANGING
        """Held around a change: of two parallel ones to one file, the second would undo the first."""

    @property
    def to_thread(self) -> Callable[..., Awaitable[Any]]:
        return self._mounts.to_thread if self._mounts else asyncio.to_thread

    def on_host(self, *paths: Path) -> bool:
        return self._mounts is None or all(map(self._mounts.on_host, paths))

    def stat(self, path: Path) -> FileInfo | None:
        return self.backend.stat(str(path))

    def exists(self, path: Path) -> bool:
        """A link of the host's counts as what it points to."""
        return path.exists() if self.on_host(path) else self.stat(path) is not None

    def open(self, path: Path) -> BinaryIO:
        return self.backend.open(str(path))

    def load(self, path: Path) -> bytes:
        return whole(self.backend, str(path))
