"""A run that has passed every check, as plain data."""

from collections.abc import AsyncIterable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from code_agent._runtime.merge import Merged
from code_agent._sandbox.machine import Wrap
from code_agent._workspace.mirror import Mirror
from code_agent.adapter import Adapter, Credentials, Overrides
from code_agent.errors import UnsupportedError
from code_agent.images import Image
from code_agent.options import Options
from code_agent.permissions.policy import Policy
from code_agent.prompts import Parts, Turn, parts_of
from code_agent.tools.output import Shape
from code_agent.tools.tool import Tool

if TYPE_CHECKING:
    from code_agent.backends.mounts import Mounts


@dataclass(frozen=True, slots=True)
class Candidate:
    """One adapter of the failover chain, with its own model and account."""

    adapter: Adapter
    options: Options
    overrides: Overrides
    credentials: Credentials
    provider: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """All but `candidates` holds on every adapter."""

    candidates: list[Candidate]
    prompt: Parts | AsyncIterable[Turn]
    merged: Merged
    repo_path: Path
    """The user's folder, which is the workspace unless the task is isolated."""
    policy: Policy
    wrap: Wrap | None
    tools: list[Tool]
    """The built-in ones and the caller's functions."""
    shape: Shape | None
    keys: list[str]
    """The model keys, which nothing may show."""
    can_write: bool
    other_names: Sequence[str] = ()
    """What rules may name besides the built-in tools; `server.*` stands for those of an MCP server."""
    stores: Sequence[Path] = ()
    """Where the sessions are kept."""
    mirror: Mirror | None = None
    """Where an isolated task works."""
    mounts: "Mounts | None" = None
    """The task's backends, unless it has only the host's disk."""
    repo_id: str | None = None
    """What names the repo, if its folder is a clone that goes with the task."""
    inherits: Callable[[str], object] = bool
    """By name, whether commands may have a variable of the host's that is no secret."""

    @property
    def options(self) -> Options:
        return self.merged.options

    @property
    def overrides(self) -> Overrides:
        return self.merged.overrides

    def conceal(self, text: str) -> str:
        """The text without any model's key, and safe to encode."""
        for key in self.keys:
            text = text.replace(key, "[key]")
        return text if text.isascii() else text.encode(errors="replace").decode()


def checked_parts(turn: Turn, candidates: Sequence[Candidate]) -> Parts:
    """One turn, checked for every adapter. It blocks."""
    parts = parts_of(turn)
    if any(isinstance(part, Image) for part in parts):
        for candidate in candidates:
            if not candidate.adapter.sees_images(candidate.options):
                raise UnsupportedError(
                    f"The model {candidate.options.model or ''} cannot see images; choose one that can, "
                    "or give it a vision_model."
                )
    return parts
