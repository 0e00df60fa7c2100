"""Pictures in prompts and in tool results."""

import base64
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from code_agent._system.loading import loading
from code_agent.errors import ConfigError

MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGES, MAX_ALL_IMAGE_BYTES = 100, 64 * 2**20
"""In one turn, or one tool result."""

_DOWNLOAD_SECONDS = 30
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
        if not isinstance(self.data, bytes):
            raise ConfigError("Image takes bytes; use Image.from_path or Image.from_url for the others.")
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

    @staticmethod
    def from_url(url: str) -> "RemoteImage":
        """A picture that `run` downloads, so that every vendor gets the same bytes."""
        return RemoteImage(url)

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


def check_together(images: Sequence[Image]) -> None:
    """Raises ConfigError if these are more than one message may hold."""
    if len(images) > MAX_IMAGES or sum(len(image.data) for image in images) > MAX_ALL_IMAGE_BYTES:
        raise ConfigError(
            f"One message holds at most {MAX_IMAGES} images and {MAX_ALL_IMAGE_BYTES >> 20} MB of them; "
            "send fewer, or scale them down."
        )


@dataclass(frozen=True, slots=True)
class RemoteImage:
    """A picture at an http, https or data URL."""

    url: str = field(repr=False)

    def download(self) -> Image:
        with loading("httpx2"):
            import httpx2

        where = self.url.partition("?")[0].rpartition("@")[2][:200]  # without a signature or a password
        try:
            if self.url.startswith("data:"):
                return Image(base64.b64decode(self.url.partition(",")[2]))
            data, deadline = bytearray(), time.monotonic() + _DOWNLOAD_SECONDS
            with httpx2.stream("GET", self.url, follow_redirects=True, timeout=_DOWNLOAD_SECONDS) as response:
                if not response.is_success:
                    raise ConfigError(f"Cannot download the image {where}: HTTP {response.status_code}.")
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) > MAX_IMAGE_BYTES:
                        break
                    if time.monotonic() > deadline:
                        raise httpx2.ReadTimeout("it takes too long")
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            raise ConfigError(f"Cannot download the image {where}: {error}.") from error
        return Image(bytes(data))
