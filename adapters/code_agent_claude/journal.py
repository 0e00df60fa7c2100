"""The conversation's record: Claude Code's transcript, plus the messages that it had yet to write."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

from code_agent.adapter import Credentials, JournalLost

Row = dict[str, Any]

PROJECT = "conversation"
"""The transcript's folder in Claude Code's home, whatever the workspace."""


class ClaudeJournal:
    """Copies the transcript to `Setup.journal` and back. `save` and `restore` block.

    Claude Code writes some time after it acts, and is killed at once on a cancel. So the messages of an
    unfinished turn are noted here too, and `restore` adds those that the transcript lacks.
    """

    def __init__(self, folder: Path | None, home: Path, credentials: Credentials) -> None:
        self.session = str(uuid4())
        self._file = folder and folder / "claude.jsonl"
        self._transcript = home / "projects" / PROJECT / f"{self.session}.jsonl"
        self._credentials = credentials
        self._noted: list[Row] = []

    def note(self, message: Mapping[str, Any], uuid: str | None = None) -> None:
        if self._file:
            now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
            self._noted.append(
                {"type": message["role"], "message": message, "uuid": uuid or str(uuid4()), "timestamp": now}
            )

    def abandon(self, message_id: str) -> None:
        """Forget a reply that is being asked for again."""
        self._noted = [row for row in self._noted if row["message"].get("id") != message_id]

    def settle(self) -> None:
        """The turn has ended, so the transcript has all of it."""
        self._noted = []

    def save(self) -> None:
        if not self._file:
            return
        lines: list[bytes] = []
        with suppress(FileNotFoundError), self._transcript.open("rb") as file:
            # The other rows are a log of its requests and their cost, which a later task must not count.
            lines += (line for line in file if line.startswith(b'{"parentUuid"') and line.endswith(b"\n"))
        data = self._credentials.conceal(b"".join(lines) + _encode(self._noted))
        self._file.parent.mkdir(exist_ok=True)
        (draft := self._transcript.parents[2] / f"{uuid4()}.draft").write_bytes(data)
        draft.replace(self._file)

    def restore(self) -> None:
        try:
            lines = self._file.read_bytes().splitlines() if self._file else []
            rows = _mend([json.loads(line) for line in lines])
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise JournalLost(f"Claude Code's record cannot be read: {error}") from error
        if not rows:
            raise JournalLost("Claude Code's record is empty.")
        self._transcript.parent.mkdir(parents=True, exist_ok=True)
        self._transcript.write_bytes(_encode(row | {"sessionId": self.session} for row in rows))


def tool_result(call_id: str, content: object, *, is_error: bool) -> Row:
    """The message that answers a call."""
    block = {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": is_error}
    return {"role": "user", "content": [block]}


def _mend(saved: list[Row]) -> list[Row]:
    rows = [row for row in saved if "parentUuid" in row]
    known = {name for row in rows for name in _names(row)}

    def append(row: Row) -> None:
        if known.isdisjoint(_names(row)):
            known.update(_names(row))
            rows.append({"parentUuid": rows[-1]["uuid"] if rows else None, "isSidechain": False, **row})

    for row in saved:
        append(row)
    # Claude Code would drop an unanswered call, and the model would not know that it may have run.
    replies = [row for row in rows if row["type"] == "assistant"]
    for row in replies:
        if row["message"]["id"] == replies[-1]["message"]["id"]:
            for call in _blocks(row, "tool_use"):
                answer = tool_result(call["id"], "Interrupted before it ended.", is_error=True)
                stamp = rows[-1]["timestamp"]
                append({"type": "user", "message": answer, "uuid": str(uuid4()), "timestamp": stamp})
    return rows


def _names(row: Row) -> Iterator[str]:
    """A key that is equal for two rows of the same message."""
    yield row["uuid"]
    if steered := row.get("attachment", {}).get("source_uuid"):
        yield steered
    yield from (block["tool_use_id"] for block in _blocks(row, "tool_result"))


def _blocks(row: Row, kind: str) -> list[Row]:
    content = row.get("message", {}).get("content")
    return [block for block in content if block["type"] == kind] if isinstance(content, list) else []


def _encode(rows: Iterable[Row]) -> bytes:
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows).encode()
