"""Codex's databases as they are before any thread, kept because building them is half of its start-up.

Each server gets copies, so servers share nothing. A failure here only costs time.
"""

import shutil
import sqlite3
import tempfile
import zlib
from contextlib import closing, suppress
from pathlib import Path

from code_agent.adapter.support import state_folder


def folder(binary: Path) -> Path:
    about = binary.stat()
    build = zlib.crc32(repr((binary, about.st_size, about.st_mtime_ns)).encode())
    return state_folder() / f"codex-{build:08x}"


def plant(seed: Path, home: Path) -> bool:
    """Copy the databases into a new home, if there are any."""
    try:
        shutil.copytree(seed, home, dirs_exist_ok=True)
    except OSError:
        return False
    return True


def keep(seed: Path, home: Path) -> None:
    """Save the databases of a server that has had no thread yet. It blocks."""
    with suppress(OSError, sqlite3.Error):
        seed.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=seed.parent) as draft:
            for path in home.glob("*.sqlite"):
                with (
                    closing(sqlite3.connect(path)) as live,
                    closing(sqlite3.connect(f"{draft}/{path.name}")) as copy,
                ):
                    copy.execute("PRAGMA synchronous = OFF")
                    live.backup(copy)
                    if path.name.startswith("logs"):
                        copy.executescript("PRAGMA secure_delete = ON; DELETE FROM logs")
            Path(draft).rename(seed)  # whole or not at all; it fails if another process was first
