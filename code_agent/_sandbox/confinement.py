"""The description of a sandbox, from which each system's own form is made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from code_agent.permissions.home import Secrets

TOO_MANY = "the path rules match more files than can be masked; deny their folders instead"


class HiddenFolder(NamedTuple):
    """A folder that looks empty, but for these paths and links in it."""

    folder: Path
    shown: Sequence[Path]
    links: Mapping[Path, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Confinement:
    """What one command can touch. Every path is absolute, resolved and exists."""

    writable: Sequence[Path] | None
    """None leaves the whole machine open, but for `readonly` and `unreadable`."""
    readonly: Sequence[Path] = ()
    unreadable: Sequence[Path] = ()
    secrets: Secrets = field(default_factory=Secrets)
    """What is closed with no rule, for a system that can close a path before it exists."""
    screens: Sequence[HiddenFolder] = ()
    """The same for one that mounts, together with some of `unreadable`. The outer ones come first."""
    cleaned: Mapping[Path, Path] = field(default_factory=dict)
    """Closed settings, and the copies without credentials that tools are to read."""
    stand_ins: Mapping[Path, Path] = field(default_factory=dict)
    """Files that are shown, read-only, in the place of others, where the system can do that."""
    workspace: Path | None = None
    network: bool = False
    scratch: Path
    """Always writable. It lies in `hidden`, and stands in for /tmp where the system can do that."""
    hidden: Path
    """The folder of every task's private files."""
    copy: Path | None = None
    """An isolated task's own folder in `hidden`, which is like any other folder."""
    needed: Sequence[Path] = ()
    """What stays readable even if it is under /tmp."""
    env: Mapping[str, str]
    """Variables that are set only inside."""
