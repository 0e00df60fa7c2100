"""Pictures in prompts and in tool results."""

import base64
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from code_agent.errors import ConfigError

MAX_IMAGE_BYTES = 20 * 2**20

_SIGNATURES = {
    b"\x89PNG\r\n\x1a\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF87a": "image/gif",
    b"GIF89a": "image/gif",
}


def media_type(data: bytes) -> str | None:
    """The type of a picture that models accept, from its first bytes."""
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "image/webp"
    return next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), None)


@dataclass(frozen=True, slots=True)
class Image:
    """A PNG, JPEG, GIF or WebP picture."""

    data: bytes = field(repr=False)
    media_type: str = field(init=False)

    def __post_init__(self) -> None:
        if len(self.data) > MAX_IMAGE_BYTES:
            raise ConfigError(f"The image is larger than {MAX_IMAGE_BYTES >> 20} MB; scale it down.")
        kind = media_type(self.data)
        if kind is None:
            raise ConfigError("The image is not a PNG, JPEG, GIF or WebP; convert it to one of these.")
        object.__setattr__(self, "media_type", kind)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with Path(path).expanduser().open("rb") as file:
                return cls(file.read(MAX_IMAGE_BYTES + 1))
        except OSError as error:
            raise ConfigError(f"Cannot read the image {path}: {error.strerror}.") from error

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"
