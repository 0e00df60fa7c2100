"""The files that a patch will change. Codex writes in place, so a full disk would leave half of one."""

import errno
import os
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from code_agent_codex.patches import Section

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Originals:
    """Keeps their content, and holds the room to write it back. Everything here blocks."""

    def __init__(self, sections: Sequence[Section], workspace: Path) -> None:
        """Raises OSError if there is no such room."""
        self._links: dict[Path, str] = {}
        self._files: dict[Path, tuple[bytes, int]] = {}
        self._new: set[Path] = set()
        self._room: list[IO[bytes]] = []
        try:
            for section in sections:
                for name in filter(None, (section.path, section.move_to)):
                    self._keep(workspace / name, written=section.verb != "Delete")
        except OSError:
            self.release()
            raise

    def _keep(self, named: Path, *, written: bool) -> None:
        if named.is_symlink():
            self._links[named] = os.readlink(named)
        path = Path(os.path.realpath(named))
        self._new.update(each for each in (path, *path.parents) if not each.exists())
        if not path.is_file():
            return
        try:
            content, _ = self._files[path] = path.read_bytes(), stat.S_IMODE(path.stat().st_mode)
            if written:
                self._room.append(room := tempfile.TemporaryFile(dir=path.parent))  # noqa: SIM115
                room.write(content)
                room.flush()
        except OSError as error:
            if error.errno in _NO_ROOM:  # any other is for Codex to meet, or no hindrance to it
                raise OSError(f"there is no room on the disk to change {named}") from error

    def release(self) -> None:
        while self._room:
            with suppress(OSError):  # closing tries a failed write again
                self._room.pop().close()

    def restore(self) -> str:
        """Take back what a failed patch did. Returns what to tell the model."""
        self.release()
        for path in sorted(self._new, reverse=True):
            with suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()
        for path, target in self._links.items():
            with suppress(FileExistsError):
                path.symlink_to(target)
        problems = []
        # Those that grew come first, to make room for the others.
        for path in sorted(self._files, key=lambda path: len(self._files[path][0]) - _size(path)):
            content, mode = self._files[path]
            try:
                if not (existed := path.exists()) or path.read_bytes() != content:
                    path.write_bytes(content)
                if not existed:
                    path.chmod(mode)
            except OSError as error:
                problems.append(f"{path} may be damaged, and could not be put back: {error.strerror}.")
        return " ".join(problems) or "No file was changed."


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
