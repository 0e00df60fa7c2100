"""Takes a task's change back out of its backends: all of it, or none."""

import os
import posixpath
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from code_agent import processes
from code_agent._workspace.delivery import Stored, replay, take_back
from code_agent._workspace.disk import EXECUTABLE, FILE, SYMLINK
from code_agent._workspace.patch import sections
from code_agent._workspace.record import ChangeLog
from code_agent._workspace.shortfall import require_whole
from code_agent._workspace.undo import undo
from code_agent.backends.composite import within
from code_agent.backends.filesystem import FilesystemBackend
from code_agent.backends.mounts import Mounts
from code_agent.backends.protocol import Kind
from code_agent.errors import CodeAgentError, ConfigError, TaskError

MODES: dict[Kind, bytes] = {"file": FILE, "executable": EXECUTABLE, "link": SYMLINK}

_Files = dict[str, tuple[bytes, Kind]]


class BackendRestore:
    """The undo is tried on copies in a private folder, which finds any conflict, and then carried over."""

    def __init__(
        self,
        mounts: Mounts | None,
        patches: Mapping[str, bytes],
        shown: bytes = b"",
        lost: Sequence[str] = (),
    ) -> None:
        """`patches` are by the folder that each starts from, and `shown` is all of them less their secrets.

        `lost` are ignored files that an added one may be the only copy of.
        """
        self._mounts, self._patches, self._shown, self._lost = mounts, patches, shown, lost
        self.claimed = [*mounts.claimed, *[mounts.workspace] * mounts.local] if mounts else []

    def __reduce__(self) -> tuple[Any, ...]:
        return BackendRestore, (
            None,
            {},
        )  # with none at all, the patch would be taken out of the host's folder

    def for_session(self, repo: Path, patch: bytes) -> tuple[bytes, Path]:
        """The whole change, and the folder whose undo comes upon it, which is none with no host disk."""
        local = bool(self._mounts and self._mounts.local)
        return patch * local + self._shown, repo if local else Path(os.devnull)

    async def __call__(self, log: ChangeLog | None, repo: Path, change: Stored) -> list[str]:
        """`change` is the result's, which is the host's part if the host's disk is among the backends."""
        if (mounts := self._mounts) is None:
            raise CodeAgentError("This copy of the result has no backend; undo the original.")
        if self._lost:
            raise ConfigError(
                f"Nothing was undone: the task moved or deleted {self._lost[0]!r}, which is ignored and has "
                "no copy, so a file that it added may be the only one."
            )
        for part in self._patches.values():
            require_whole(part, "undo")
        now: _Files = {}
        then: _Files = {}
        try:
            for base, part in self._patches.items():
                draft = tempfile.TemporaryDirectory(dir=processes.temp_root())
                try:
                    now |= await mounts.to_thread(_fetch, mounts, base, part, draft.name)
                    await undo(Path(draft.name), part)
                    then |= await mounts.to_thread(_collect, base, draft.name)
                finally:
                    await mounts.to_thread(draft.cleanup)
            paths = await take_back(log, repo, change) if mounts.local else []
            try:
                await mounts.to_thread(_carry_over, mounts, self._patches, now, then)
            except OSError:
                if paths and log and (record := log.find(repo, change.task_id)):
                    await replay(repo, record, "redo")
                    record.mark("backend")
                raise
            moved = sorted(path for path in {*now, *then} if now.get(path) != then.get(path))
            return [*paths, *(path.removeprefix(os.path.join(mounts.top, "")) for path in moved)]
        except OSError as error:
            raise TaskError("internal", f"Cannot undo the change in the backend: {error}") from error


def _fetch(mounts: Mounts, base: str, patch: bytes, draft: str) -> _Files:
    """Copy the files that the patch names, and any that stand in their way."""
    names = (name for part in sections(patch) for name in (part.old_path, part.new_path) if name)
    paths = {posixpath.join(base, os.fsdecode(name)) for name in names}
    near = paths | {str(parent) for path in paths for parent in PurePosixPath(path).parents}

    @cache
    def replaces_one(folder: str) -> bool:
        return folder in paths or (folder != "/" and replaces_one(posixpath.dirname(folder)))

    walked = (info for prefix in {*map(mounts.prefix, paths)} for info in mounts.walk(prefix or "/"))
    found = [
        info
        for info in walked
        if within(info.path, base) and (info.path in near or replaces_one(posixpath.dirname(info.path)))
    ]
    files: _Files = {info.path: (data, info.kind) for info, data in mounts.contents(found)}
    files |= {info.path: (os.fsencode(info.target), "link") for info in found if info.kind == "link"}
    copies = FilesystemBackend(draft)
    for path, (data, kind) in files.items():
        copies.write(f"/{path[len(base) :]}", data, kind)
    return files


def _collect(base: str, draft: str) -> _Files:
    copies = FilesystemBackend(draft)
    return {
        base.rstrip("/") + info.path: (
            os.fsencode(info.target) if info.kind == "link" else Path(draft + info.path).read_bytes(),
            info.kind,
        )
        for info in copies.walk("/")
    }


def _carry_over(mounts: Mounts, patches: Mapping[str, bytes], now: _Files, then: _Files) -> None:
    pairs = [
        [posixpath.join(base, os.fsdecode(name)) for name in (part.old_path, part.new_path)]
        for base, patch in patches.items()
        for part in sections(patch)
        if part.old_path and part.new_path
    ]
    with ExitStack() as rollback:
        # A moved file goes back as itself where it can, or a private one would come back readable to all.
        for old, new in pairs:
            with suppress(OSError):
                if old not in now and mounts.rename(new, old):
                    rollback.callback(mounts.rename, old, new)
                    now[old] = now.pop(new)
        for path in now.keys() - then.keys():
            mounts.delete(path)
            rollback.callback(mounts.write, path, *now[path])
        for path in (path for path, file in then.items() if file != now.get(path)):
            mounts.write(path, *then[path])
            if path in now:
                rollback.callback(mounts.write, path, *now[path])
            else:
                rollback.callback(mounts.delete, path)
        rollback.pop_all()
