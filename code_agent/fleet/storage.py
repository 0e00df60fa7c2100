"""Temporal's external storage, in a folder that an fsspec URL names."""

import asyncio
import hashlib
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import fsspec  # type: ignore[import-untyped]
from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    ExternalStorage,
    StorageDriver,
    StorageDriverClaim,
    StorageDriverRetrieveContext,
    StorageDriverStoreContext,
)

from code_agent.errors import ConfigError

THRESHOLD = 256 * 1024
"""A payload of this many bytes goes to storage, if there is one."""
SET_STORAGE = (
    'Give the caller and the workers the same storage: temporal={"storage": "s3://bucket/folder"}, '
    "--storage or CODE_AGENT_STORAGE."
)


def external_storage(url: str | None) -> ExternalStorage:
    """Without a URL it stores nothing, and explains a payload that it cannot fetch. It blocks."""
    folder = _Folder(url)
    return ExternalStorage([folder], lambda *_: folder if url else None, THRESHOLD)


def local_folder(url: str | None) -> str | None:
    """Its path, if the storage is on this machine's own file system."""
    local = url and fsspec.utils.get_protocol(url) in ("file", "local")
    return str(fsspec.url_to_fs(url)[1]) if local else None


class _Folder(StorageDriver):
    """A file's name is the hash of its content, so nobody who sends a payload or a claim chooses a path."""

    def __init__(self, url: str | None) -> None:
        self._url = url
        if url:
            with self._opened("The option temporal.storage cannot be used") as (files, root):
                files.makedirs(root, exist_ok=True)

    def name(self) -> str:
        return "code-agent"

    async def store(
        self, context: StorageDriverStoreContext, payloads: Sequence[Payload]
    ) -> list[StorageDriverClaim]:
        return [StorageDriverClaim({"sha256": await asyncio.to_thread(self._put, each)}) for each in payloads]

    async def retrieve(
        self, context: StorageDriverRetrieveContext, claims: Sequence[StorageDriverClaim]
    ) -> list[Payload]:
        return [await asyncio.to_thread(self._get, each.claim_data.get("sha256", "")) for each in claims]

    def _put(self, payload: Payload) -> str:
        data = payload.SerializeToString()
        digest = hashlib.sha256(data).hexdigest()
        # Moved into place, or a second writer of the same content would cut it short for a reader.
        with self._opened() as (files, root):
            files.pipe_file(draft := f"{root}/{digest}.{secrets.token_hex(4)}", data)
            files.mv(draft, f"{root}/{digest}")
        return digest

    def _get(self, digest: str) -> Payload:
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise ConfigError("A reference to storage is not a SHA-256 hash.")
        if self._url is None:
            raise ConfigError(f"Part of this task is in storage, and none is set here. {SET_STORAGE}")
        data = None
        with self._opened() as (files, root), suppress(FileNotFoundError):
            data = files.cat_file(f"{root}/{digest}")
        if data is None:
            raise ConfigError(f"The file {digest} is not in this storage. {SET_STORAGE}")
        if hashlib.sha256(data).hexdigest() != digest:
            raise ConfigError(f"The file {digest} in storage is damaged.")
        return Payload.FromString(data)

    @contextmanager
    def _opened(self, failure: str = "The storage failed") -> Iterator[tuple[Any, str]]:
        """Opened for each use: fsspec keeps a connection for each thread, since FTP's cannot serve two."""
        try:
            yield fsspec.url_to_fs(self._url)
        except Exception as error:  # each file system has errors of its own
            raise ConfigError(f"{failure}: {error}") from error
