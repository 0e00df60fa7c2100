"""A batch's output folder. Every method blocks, and a write that a kill interrupts leaves no trace."""

import fcntl
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from code_agent.errors import ConfigError
from code_agent.result import Usage

_LOCK = ".code-agent-batch"


@dataclass(frozen=True, slots=True)
class Spending:
    tokens: int = 0
    cost_usd: float | None = 0.0
    """None once any price was unknown."""

    @staticmethod
    def of(usage: Usage) -> "Spending":
        return Spending(usage.total_tokens, usage.cost_usd)

    @property
    def usage(self) -> Usage:
        return Usage(input_tokens=self.tokens, cost_usd=self.cost_usd)

    def __add__(self, other: "Spending") -> "Spending":
        cost = None if self.cost_usd is None or other.cost_usd is None else self.cost_usd + other.cost_usd
        return Spending(self.tokens + other.tokens, cost)


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.results = path, path / "results.jsonl"
        self.finished: set[str] = set()
        """The keys of the lines that earlier runs finished."""
        self.spent = Spending()
        """What earlier runs spent."""
        self.running: dict[str, tuple[str, Spending]] = {}
        """By a line's key, the task that a killed run left on a fleet, and its part of `spent`."""

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Keep every other run out, and read what earlier ones left. Raises ConfigError."""
        with ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                if (names := os.listdir(self.path)) and _LOCK not in names:
                    raise ConfigError(f"{self.path} holds other files; give the batch a folder of its own.")
                fcntl.flock(held.enter_context((self.path / _LOCK).open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Diffs and private copies leave out what is ignored, also outside git.
                _replace(self.path / ".gitignore", b"*\n")
                (self.path / "patches").mkdir(exist_ok=True)
                self._read_results()
                self._read_spending()
            except BlockingIOError:
                raise ConfigError(f"Another batch is running in {self.path}; wait for it to end.") from None
            except OSError as error:
                raise ConfigError(f"Cannot keep results in {self.path}: {error.strerror}.") from error
            yield

    def add(self, record: dict[str, Any], patch: bytes | None) -> None:
        """The patch first, so that no line names a file that is not whole. Sets the record's `patch`."""
        if patch is not None:
            stem = re.sub(r"[^A-Za-z0-9_]+", "-", record["id"])[:60].strip("-") or "task"
            record["patch"] = f"patches/{stem}-{record['task_id'][:12]}.patch"
            _replace(self.path / record["patch"], patch, self.path)
        with self.results.open("ab") as file:
            size = file.tell()
            try:
                with open(file.fileno(), "ab", closefd=False) as buffered:
                    buffered.write(json.dumps(record).encode() + b"\n")
                os.fsync(file.fileno())
            except OSError:
                file.truncate(size)  # or the next line would be joined to half of this one
                raise

    def note(self, spent: Spending, running: Mapping[str, tuple[str, Spending]] | None = None) -> None:
        content = asdict(spent) | ({"running": running} if running else {})
        _replace(self.path / "spent.json", json.dumps(content, default=asdict).encode() + b"\n")

    def _read_results(self) -> None:
        with self.results.open("a+b") as file:
            file.seek(0)
            for number, line in enumerate(file, 1):
                try:
                    if line.strip() and (record := json.loads(line))["finished"]:
                        self.finished.add(record["key"])
                except (ValueError, KeyError, TypeError):
                    if line.endswith(b"\n"):
                        raise ConfigError(
                            f"Line {number} of {self.results} is damaged; delete it, and its task runs again."
                        ) from None
                    file.truncate(file.tell() - len(line))
                    return
                if not line.endswith(b"\n"):
                    file.write(b"\n")

    def _read_spending(self) -> None:
        if (path := self.path / "spent.json").exists():
            try:
                content = {**json.loads(path.read_bytes())}
                running = {**content.pop("running", {})}
                self.running = {key: (id, Spending(**part)) for key, (id, part) in running.items()}
                self.spent = Spending() + Spending(**content)
            except (ValueError, TypeError):
                raise ConfigError(f"{path} is damaged; delete it to count the budget from zero.") from None


def _replace(path: Path, content: bytes, scratch: Path | None = None) -> None:
    draft = (scratch or path.parent) / ".draft"
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
