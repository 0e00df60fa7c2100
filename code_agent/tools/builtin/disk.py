"""Opens and replaces files, without hanging on a pipe or losing the old content."""

import os
import secrets
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from code_agent.tools.builtin.declare import Refusal

MAX_WHOLE_FILE = 64 * 2**20

CHANGING = threading.Lock()
"""Held around a change: of two parallel ones to one file, the second would undo the first."""


def open_file(path: Path) -> BinaryIO:
    """Open a regular file to read it."""
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise Refusal(f"{path} is a folder; name a file in it.")
    if not stat.S_ISREG(mode):
        raise Refusal(f"{path} is a pipe, socket or device; only regular files can be used.")
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def load(path: Path) -> bytes:
    """All of a file."""
    with open_file(path) as file:
        if os.fstat(file.fileno()).st_size > MAX_WHOLE_FILE:
            raise Refusal(f"{path} is larger than {MAX_WHOLE_FILE >> 20} MB; use a command on it instead.")
        return file.read()


def store(path: Path, data: bytes) -> None:
    """Replace or create a file in one step. Its mode and owner, and links to it by name, are kept."""
    path = Path(os.path.realpath(path))
    old = path.stat() if os.path.lexists(path) else None
    if old and not stat.S_ISREG(old.st_mode):
        raise Refusal(f"{path} is not a regular file; name a file.")
    if old and not os.access(path, os.W_OK):
        raise Refusal(f"{path} is read-only; it was not changed.")
    with draft_for(path) as draft:
        with open(
            draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if old else 0o666)
        ) as file:
            file.write(data)
            file.flush()
            if old:
                with suppress(OSError):  # only root may give a file away
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
        draft.replace(path)


@contextmanager
def draft_for(path: Path) -> Iterator[Path]:
    """A free name beside `path`, to fill and then rename to it. Nothing is left there afterwards."""
    draft = path.with_name(f".code-agent-{secrets.token_hex(6)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
    except OSError as error:
        raise Refusal(f"Cannot write {path}: {error.strerror}. It was not changed.") from error
    finally:
        with suppress(OSError):
            draft.unlink()
