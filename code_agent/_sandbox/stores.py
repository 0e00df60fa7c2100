"""Makes our own stores exist while a task's commands run, since only what exists can be masked."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from code_agent._system.sqlite import held
from code_agent.errors import ConfigError

_SIDES = ("-wal", "-shm", "-journal")


def hold(stores: Sequence[Path], until: ExitStack) -> None:
    """An SQLite file is known by the side files that are listed with it. Any other store is a folder."""
    for store in stores:
        # Where we cannot make it, it cannot appear later either.
        with suppress(OSError, ConfigError):
            if Path(f"{store}-wal") in stores:
                until.enter_context(held(store, "code_agent.sessions.database"))
            elif (journal := Path(f"{store}-journal")) in stores:
                store.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                for file in (store, journal):
                    if not file.exists():  # closing a file drops this process's locks on it
                        file.touch(mode=0o600, exist_ok=False)
            elif not any(store == Path(f"{other}{side}") for other in stores for side in _SIDES):
                store.mkdir(mode=0o700, parents=True, exist_ok=True)
