"""Opens files without blocking on what only looks like one."""

import os
import stat
from typing import BinaryIO


def open_file(path: str) -> BinaryIO:
    """Open a regular file to read it."""
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        raise OSError(f"{path} is a folder; name a file in it.")
    if not stat.S_ISREG(mode):
        raise OSError(f"{path} is a pipe, socket or device; only regular files can be used.")
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
