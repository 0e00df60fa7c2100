"""Temporal's external storage, in a folder that an fsspec URL names."""

import asyncio
import hashlib
import re
import secrets
from collections.abc import Sequence

import fsspec  # type: ignore[import-untyped]
from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    ExternalStorage,
    StorageDriver,
    StorageDriverClaim,
    StorageDriverRetrieveContext,
    StorageDriverStoreContext,
)
from temporalio.converter._extstore import ExternalStorageError

from code_agent.errors import ConfigError

StorageError = ExternalStorageError
"""What the SDK raises for a driver's error, but does not export."""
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
        self._files = None
        if url:
            try:
                self._files, self._root = fsspec.url_to_fs(url)
                self._files.makedirs(self._root, exist_ok=True)
            except Exception as error:  # each file system has errors of its own
                raise ConfigError(f"The option temporal.storage cannot be used: {error}") from error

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
        assert self._files
        data = payload.SerializeToString()
        digest = hashlib.sha256(data).hexdigest()
        # Moved into place, or a second writer of the same content would cut it short for a reader.
        self._files.pipe_file(draft := f"{self._root}/{digest}.{secrets.token_hex(4)}", data)
        self._files.mv(draft, f"{self._root}/{digest}")
        return digest

    def _get(self, digest: str) -> Payload:
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise ConfigError("A reference to storage is not a SHA-256 hash.")
        if self._files is None:
            raise ConfigError(f"Part of this task is in storage, and none is set here. {SET_STORAGE}")
        try:
            data = self._files.cat_file(f"{self._root}/{digest}")
        except FileNotFoundError:
            raise ConfigError(f"The file {digest} is not in this storage. {SET_STORAGE}") from None
        if hashlib.sha256(data).hexdigest() != digest:
            raise ConfigError(f"The file {digest} in storage is damaged.")
        return Payload.FromString(data)
