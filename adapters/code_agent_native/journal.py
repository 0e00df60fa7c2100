"""The history on disk: a line with the format and a checksum, then one item a line."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from code_agent.adapter import Credentials, JournalLost
from code_agent_native.encoding import encode, with_pictures
from code_agent_native.reply import Json

_FILE = "history.jsonl"


def save(folder: Path, items: Sequence[Json], credentials: Credentials) -> None:
    """Replace the record in one step. It blocks."""
    pieces = [piece for item in items for piece in (*encode(with_pictures(item)), b"\n")]
    pieces = [credentials.conceal(each) if isinstance(each, bytes) else each for each in pieces]
    lines = [data for each in pieces for data in ([each] if isinstance(each, bytes) else each.slices())]
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{_FILE}.new"
    with draft.open("wb") as file:
        file.writelines([_header(lines), *lines])
    draft.replace(folder / _FILE)


def load(folder: Path) -> list[Json]:
    """It blocks."""
    try:
        with (folder / _FILE).open("rb") as file:
            header, lines = file.readline(), file.readlines()
    except OSError as error:
        raise JournalLost(f"The native loop's record cannot be read: {error.strerror}.") from error
    if header != _header(lines):
        raise JournalLost("The native loop's record is damaged, or from another version.")
    return [json.loads(line) for line in lines]


def _header(lines: Sequence[bytes]) -> bytes:
    digest = hashlib.sha256()
    for line in lines:
        digest.update(line)
    return b'{"version":1,"sha256":"%s"}\n' % digest.hexdigest().encode()
