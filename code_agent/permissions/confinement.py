"""The description of a sandbox, from which each system's own form is made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True, kw_only=True)
class Confinement:
    """What one command can touch. Every path is absolute, resolved and exists."""

    writable: Sequence[Path] | None
    """None leaves the whole machine open, but for `readonly` and `unreadable`."""
    readonly: Sequence[Path] = ()
    unreadable: Sequence[Path] = ()
    network: bool = False
    scratch: Path
    """Always writable. It lies in `hidden`, and stands in for /tmp where the system can do that."""
    hidden: Path
    """The folder of every task's private files."""
    needed: Sequence[Path] = ()
    """What stays readable even if it is under /tmp."""
    env: Mapping[str, str]
    """Variables that are set only inside."""
