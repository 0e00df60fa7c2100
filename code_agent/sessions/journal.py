"""The folder in which a vendor keeps its own files for a session. Everything here blocks.

The seal beside those files says which adapter wrote them and for which history. Without one that matches,
they are thrown away and the session continues from its transcript.
"""

import json
import os
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from code_agent import processes
from code_agent.sessions.claims import Claim
from code_agent.sessions.history import CONVERSATION
from code_agent.sessions.records import Message

MAX_TEMPORARY = 64
"""How many journals are kept for stores that have no folder, beside those in use."""


class Journal:
    def __init__(self, claim: Claim) -> None:
        self._claim = claim

    def open(self, adapter: str, history: Sequence[Message]) -> tuple[Path, bool]:
        """The vendor's folder, now unsealed, and whether it holds this history. If not, it is empty."""
        files = self._folder / "files"
        current = self._seal() == _seal(adapter, history) and files.is_dir()
        self.unseal()
        if not current:
            with suppress(FileNotFoundError):
                shutil.rmtree(files)
            self._make()
            files.mkdir(mode=0o700)
        return files, current

    def seal(self, adapter: str, history: Sequence[Message]) -> None:
        # A seal that is missing or cut short matches nothing, which costs only the native resume.
        with suppress(OSError):
            (self._folder / "seal").touch(mode=0o600)
            (self._folder / "seal").write_text(json.dumps(_seal(adapter, history)))

    def unseal(self) -> None:
        (self._folder / "seal").unlink(missing_ok=True)

    def copy(self, source: "Journal", history: Sequence[Message]) -> None:
        """Become a copy of `source`, if that holds this history."""
        self.remove()
        seal = source._seal()
        if seal and seal == _seal(str(seal[0]), history):
            with suppress(OSError):
                self._make()
                shutil.copytree(
                    source._folder / "files", self._folder / "files", symlinks=True, copy_function=_copy
                )
                if source._seal() == seal:  # no task resumed the source meanwhile
                    self.seal(str(seal[0]), history)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.unseal()
            shutil.rmtree(self._folder)

    @property
    def _folder(self) -> Path:
        return (self._claim.folder or processes.temp_root() / "journals") / self._claim.key

    def _seal(self) -> list[object]:
        try:
            return list(json.loads((self._folder / "seal").read_bytes()))
        except (OSError, ValueError, TypeError):
            return []

    def _make(self) -> None:
        self._folder.parent.mkdir(mode=0o700, exist_ok=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        if self._claim.folder is None:
            with suppress(OSError):  # another thread is at it too
                _evict(self._folder.parent)


def _seal(adapter: str, history: Sequence[Message]) -> list[object]:
    """The last message tells this history from another of the same length, such as one from a backup."""
    said = [message for message in history if message.role in CONVERSATION]
    return [adapter, len(said), *((said[-1].task_id, said[-1].time) if said else ())]


def _copy(source: str, target: str) -> None:
    if stat.S_ISREG(os.lstat(source).st_mode):  # not a socket or a pipe that the vendor left
        shutil.copy2(source, target)


def _evict(root: Path) -> None:
    for folder in sorted(root.iterdir(), key=lambda folder: folder.stat().st_mtime)[:-MAX_TEMPORARY]:
        claim = Claim(None, folder.name)
        if claim.take():
            try:
                Journal(claim).remove()
            finally:
                claim.release()
