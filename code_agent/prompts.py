"""The forms that a prompt can take."""

from collections.abc import AsyncIterable, Sequence
from typing import Any

from code_agent.errors import ConfigError
from code_agent.images import Image, RemoteImage, check_together

Parts = list[str | Image]
Turn = str | Sequence[str | Image | RemoteImage]
Prompt = Turn | AsyncIterable[Turn]

MAX_PROMPT = 2**20
"""Characters in one turn: about 250,000 tokens, and the most that every vendor takes."""


def carry_on(parts: Parts) -> Parts:
    """The prompt for a model that has been told how far another one got with `parts`."""
    text = (
        "Another agent was cut off in the middle of this. Carry on from where it stopped, and finish "
        "the task."
    )
    return [text, *(part for part in parts if isinstance(part, Image))]


def parts_of(turn: Turn) -> Parts:
    """One turn's text and pictures. It may download, so it blocks. Raises ConfigError."""
    parts: list[Any] = list(turn) if isinstance(turn, list | tuple) else [turn]
    if not all(isinstance(part, str | Image | RemoteImage) for part in parts):
        raise ConfigError(
            "The prompt must be text, a list of text and Image parts, or an async iterable of those."
        )
    if sum(len(part) for part in parts if isinstance(part, str)) > MAX_PROMPT:
        raise ConfigError(f"The prompt is longer than {MAX_PROMPT:,} characters; put the material in a file.")
    kept: Parts = []
    images: list[Image] = []
    for part in parts:
        if not isinstance(part, str):
            images.append(part.download() if isinstance(part, RemoteImage) else part)
            check_together(images)
            kept.append(images[-1])
        elif part.strip():
            # A lone surrogate, as from a file name that is not UTF-8, makes model servers refuse the request.
            kept.append(part.encode(errors="replace").decode())
    if not kept:
        raise ConfigError("The prompt is empty; say what the agent should do.")
    return kept
