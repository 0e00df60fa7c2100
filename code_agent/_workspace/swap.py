"""Puts drafts in the place of a folder's files by renaming: all or none, even if this program is killed."""

import errno
import os
import shlex
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from secrets import token_hex

from code_agent import processes
from code_agent._workspace.disk import Disk, parents

# What is on disk tells how far the swap came. No step overwrites, so no file's only copy is lost.
_STEPS = """\
there() { [ -e "$1" ] || [ -L "$1" ]; }
back() { if there "$1" && ! there "$2"; then mv "$1" "$2"; fi; }
"""


def swap(
    root: Path,
    draft: Path,
    name: str,
    leaving: Collection[bytes],
    coming: Collection[bytes],
    prepare: Callable[[Disk], None],
) -> None:
    """`prepare` gets the drafts at the last moment, and may raise."""
    scratch = root / f".code-agent-{name}-{token_hex(4)}"  # inside `root`, a rename can place the drafts
    discard = f"rm -rf {_word(scratch)}"
    # For when the whole machine stops. A task could have forged it, so only a person ever runs this copy.
    by_hand = scratch / "put-back.sh"
    with processes.if_killed() as leave:
        leave(discard)
        scratch.mkdir(0o700)
        moves = _Moves(Disk(root), Disk(scratch / draft.name), scratch / "backup", leaving, coming)
        try:
            shutil.move(draft, scratch)
            moves.backup.mkdir()
            script = "\n".join([_STEPS, *moves.rollback(), f"rmdir {_word(moves.backup)} && {discard}"])
            by_hand.write_bytes(os.fsencode(script))
            prepare(moves.drafts)
            leave(script)
            moves.make()
            leave(discard)
            by_hand.unlink()  # with only a part of the backup left, it would lose files
            shutil.rmtree(moves.backup)
        finally:
            # If even putting files back failed, the backup holds their only copies.
            if not (moves.backup.exists() and any(moves.backup.iterdir())):
                shutil.rmtree(scratch)


class _Moves:
    def __init__(
        self, disk: Disk, drafts: Disk, backup: Path, leaving: Collection[bytes], coming: Collection[bytes]
    ) -> None:
        self._disk, self.drafts, self.backup = disk, drafts, backup
        self._leaving, self._coming = sorted(leaving), sorted(coming)
        above = {folder for path in coming for folder in parents(path)}
        self._folders = sorted(folder for folder in above if not disk.is_folder(folder))
        # Once the files have left, these hold only folders.
        self._leaving += filter(disk.is_folder, self._coming)

    def make(self) -> None:
        root = self._disk.root
        # Not an ExitStack, whose many objects bring on a full garbage collection and so stall the event loop.
        done: list[tuple[bytes | None, bytes]] = []

        def move(source: bytes, target: bytes) -> None:
            _move(source, target)
            done.append((source, target))

        try:
            for number, path in enumerate(self._leaving):
                move(root + path, self._kept(number))
            for folder in self._folders:
                os.mkdir(root + folder)
                done.append((None, root + folder))
            for path in self._coming:
                if os.path.lexists(root + path):
                    raise FileExistsError(f"{os.fsdecode(path)} was made meanwhile")
                move(self.drafts.root + path, root + path)
        except BaseException as error:
            for source, target in reversed(done):
                with suppress(OSError):
                    if source is None:
                        os.rmdir(target)
                    elif not os.path.lexists(source):
                        _move(target, source)
            if any(self.backup.iterdir()):
                raise OSError(f"{error}. Files that could not be put back are in {self.backup}") from error
            raise

    def rollback(self) -> Iterator[str]:
        """Shell commands that take back `make`, wherever it stopped."""
        root = self._disk.root
        for path in self._coming:
            yield f"back {_word(root + path)} {_word(self.drafts.root + path)}"
        for folder in reversed(self._folders):
            yield f"[ -L {_word(root + folder)} ] || rmdir {_word(root + folder)}"
        for number, path in reversed(list(enumerate(self._leaving))):
            yield f"back {_word(self._kept(number))} {_word(root + path)}"

    def _kept(self, number: int) -> bytes:
        return b"%s/%d" % (self.backup, number)


def _move(source: bytes, target: bytes) -> None:
    """`shutil.move` alone makes a copy after any error, and leaves it there if the source cannot go."""
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.move(os.fsdecode(source), os.fsdecode(target))


def _word(path: bytes | Path) -> str:
    return shlex.quote(os.fsdecode(path))


def prune(disk: Disk, paths: Collection[bytes]) -> None:
    """Remove the folders that were left empty, as git does."""
    for folder in sorted({folder for path in paths for folder in parents(path)}, reverse=True):
        with suppress(OSError):
            if disk.is_folder(folder):
                os.rmdir(disk.root + folder)
