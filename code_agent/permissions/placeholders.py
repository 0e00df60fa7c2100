"""Empty folders that hold the place of missing paths, since only what exists can be masked."""

import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from code_agent import processes


class Placeholders:
    """One task's. They last while any of its commands runs, and no method waits for long."""

    def __init__(self) -> None:
        self._records: dict[Path, Path] = {}
        self._running: set[str] = set()
        self._closed = False
        self._lock = threading.Lock()

    def held(self) -> list[Path]:
        with self._lock:
            return list(self._records)

    def begin(self, call_id: str) -> None:
        with self._lock:
            self._running.add(call_id)

    def hold(self, path: Path) -> None:
        path = Path(os.path.realpath(path))
        with self._lock:
            if self._closed or not self._running:  # a thread goes on after its task is cancelled
                raise OSError("the task has ended")
            for each in (*reversed(path.parents), path):
                if not os.path.lexists(each):
                    with suppress(OSError):
                        each.mkdir()
                        # The lifeline removes the folder by this link if the program is killed.
                        record = Path(tempfile.mktemp(prefix="placeholder-", dir=processes.temp_root()))
                        record.symlink_to(each)
                        self._records[each] = record

    def close(self) -> None:
        self._closed = True
        self.end(None)

    def end(self, call_id: str | None) -> None:
        """Note the end of one command, or of all."""
        with self._lock:
            self._running -= {call_id} if call_id else set(self._running)
            # Deleting a placeholder takes its mask from every command that still runs.
            while self._records and not self._running:
                path, record = self._records.popitem()
                with suppress(OSError):
                    path.rmdir()
                record.unlink(missing_ok=True)
