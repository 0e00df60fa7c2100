"""Keeps a task's commands from leaving what the user's own tools would run later, outside the sandbox."""

import os
import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from code_agent._sandbox import finder, last_resort, watch
from code_agent._sandbox.repository import SandboxedRepo
from code_agent._sandbox.watch import SweepAction, Watch, WritableArea
from code_agent._system.footprints import all_footprints
from code_agent._system.programs import find_program, state_folder
from code_agent.permissions import autorun, gitfiles

_MAX_LINES = 20


@lru_cache(maxsize=4)
def _finder_of(workspace: Path | None) -> finder.Finder:
    """Shared, so that the next task there need not list every folder again."""
    return watch.new_finder(all_footprints().repo_folders)


def _git() -> str:
    return find_program("git") or "git"


class Planting:
    """One task's. Its methods block.

    What exists is read-only for a command. A missing path cannot be masked, so what is new is set aside
    when the command has ended.
    """

    def __init__(self) -> None:
        self._watches: dict[str, Watch] = {}
        self._made: set[str] = set()
        self._finder: finder.Finder | None = None
        self._changes: list[SweepAction] = []
        self._told = 0
        """How many of the changes the model has heard of."""
        self._workspace = ""
        self._closed = False
        self._lock = threading.Lock()
        self._if_killed = last_resort.LastResort(finder, autorun, gitfiles, watch)

    def made(self, path: Path) -> bool:
        """Whether this `.git` appeared during one of the task's commands, so that it stays writable."""
        return str(path) in self._made

    def gone(self) -> list[Path]:
        """The paths that were set aside and are still missing, which git must not take for deleted."""
        paths = {each.path for each in self._changes}
        return [Path(path) for path in paths if not os.path.lexists(path)]

    def before(
        self,
        call_id: str,
        folders: Sequence[Path],
        *,
        confined: bool,
        denied: Sequence[Path],
        closed: Sequence[Path],
        opened: SandboxedRepo | None,
    ) -> list[Path]:
        """What must be read-only for a command that can write to `folders`, and to the repository `opened`.

        Rules forbid it to write `denied` and to read `closed`. Only they hold if it is not `confined`.
        """
        scope = WritableArea(
            folders=[*map(str, folders)],
            confined=confined,
            opened=[*map(str, opened.folders if opened else ())],
            masked=[*map(str, (*denied, *closed, *(opened.programs() if opened else ())))],
            denied=[*map(str, denied)],
            closed=[*map(str, closed)],
            attic=str(state_folder() / "set-aside"),
            git=_git(),
            agent_folders=all_footprints().repo_folders,
        )
        if not (folders or opened):
            return []
        with self._lock:
            self._sweep()  # or what a background command has planted would pass for the user's
            self._workspace = os.path.join(folders[0], "") if folders else ""
        self._finder = self._finder or _finder_of(folders[0] if folders else None)
        new = Watch(scope, frozenset(self._made), self._finder)
        with self._lock:
            if self._closed:  # a thread goes on after its task is cancelled
                raise OSError("the task has ended")
            if confined and folders:
                self._made &= new.found
            self._watches[call_id] = new
            self._tell_lifeline()
        return [*map(Path, new.fixed)]

    def keep(self, paths: Sequence[Path]) -> None:
        """Note what a file tool has written, so that it is not taken for a running command's work."""
        with self._lock:
            for each in self._watches.values():
                for path in paths:
                    each.keep(str(path))
            self._tell_lifeline()

    def after(self, call_id: str | None) -> str:
        """Note the end of one command, or of all. Returns what the model must be told."""
        with self._lock:
            self._sweep()
            self._watches = {key: each for key, each in self._watches.items() if call_id not in (None, key)}
            self._tell_lifeline()
            news, self._told = self._changes[self._told :], len(self._changes)
        if not news:
            return ""
        return (
            "A command may not leave what the user's git, editor or agent would later run outside the "
            f"sandbox, nor change a denied path. So these changes were taken back:\n{self._list(news)}\n"
            "The rest of the command's work stands. Do not put them back with a command. If the task needs "
            "one, tell the user."
        )

    def close(self) -> str:
        """Note the end of the task. Returns what the caller must be told."""
        self._closed = True
        self.after(None)
        if not self._changes:
            return ""
        return (
            "These paths changed while a command ran, and are denied or could run code outside the sandbox:\n"
            f"{self._list(self._changes)}\nIf one is yours, or you have read it and trust it, move it back."
        )

    def _sweep(self) -> None:
        for each in self._watches.values():
            known = set(each.found)
            self._changes += each.sweep()
            self._made |= each.found - known

    def _tell_lifeline(self) -> None:
        self._if_killed.set([each.sweep for each in self._watches.values()])

    def _list(self, changes: Sequence[SweepAction]) -> str:
        lines = [*dict.fromkeys(map(self._line, sorted(changes, key=lambda each: each.what != "failed")))]
        if len(lines) > _MAX_LINES:
            lines[_MAX_LINES:] = [f"- and {len(lines) - _MAX_LINES} more"]
        return "\n".join(lines)

    def _line(self, change: SweepAction) -> str:
        path, detail = (_printable(each.removeprefix(self._workspace)) for each in change[1:])
        return {
            "disabled": f"- {path} is now {detail}",
            "denied": f"- {path}, which no command may write, is now {detail}",
            "reduced": f"- {path} keeps only the lines known to run nothing; the whole file is now {detail}",
            "relinked": f"- the link {path} is back" + (detail and f"; what replaced it is now {detail}"),
            "failed": f"- {path} could NOT be set aside ({detail}), and is still in force",
        }[change.what]


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)
