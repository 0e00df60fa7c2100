"""Where images wait for the vision model."""

import os
import tempfile
from pathlib import Path
from typing import Protocol, runtime_checkable

from code_agent.adapter import Image


@runtime_checkable
class ImageStore(Protocol):
    """Called in worker threads. An id is a hash of the image, in hexadecimal."""

    def put(self, image_id: str, image: Image) -> None: ...

    def get(self, image_id: str) -> Image | None: ...


class MemoryImageStore:
    """Keeps images for as long as it lives."""

    def __init__(self) -> None:
        self._images: dict[str, Image] = {}

    def put(self, image_id: str, image: Image) -> None:
        self._images[image_id] = image

    def get(self, image_id: str) -> Image | None:
        return self._images.get(image_id)


class FileImageStore:
    """Keeps each image as a file that only its owner can read."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).expanduser().absolute()

    def put(self, image_id: str, image: Image) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=self._folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(image.data)
            os.replace(draft, self._folder / image_id)
        finally:
            Path(draft).unlink(missing_ok=True)

    def get(self, image_id: str) -> Image | None:
        path = self._folder / image_id
        return Image.from_path(path) if path.is_file() else None
