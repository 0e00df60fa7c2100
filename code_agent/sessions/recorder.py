"""Writes a session's transcript as its tasks go."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from code_agent._system.serial_thread import SerialThread
from code_agent.errors import CodeAgentError, TaskError
from code_agent.images import Image
from code_agent.sessions.claims import Claim
from code_agent.sessions.history import CONVERSATION, IN_BACKEND, ISOLATED, REDONE, interrupted
from code_agent.sessions.journal import Journal
from code_agent.sessions.records import Message, Role, Session, encodable
from code_agent.sessions.store import PATIENCE_S, Store

if TYPE_CHECKING:
    from code_agent.events import Event

_TITLE_LENGTH = 80


class Recorder:
    """The one writer of a session, from `Sessions.open` to `aclose`. It belongs to one event loop."""

    def __init__(
        self,
        session: Session,
        history: list[Message],
        store: Store | None = None,
        claim: Claim | None = None,
        *,
        stored: bool = False,
    ) -> None:
        self.session_id = session.id
        self.history = history
        """The earlier messages and the new ones."""
        self.on_error: Callable[[TaskError], None] = lambda error: None
        """Called on the loop when saving starts to fail. Each later message or flush tries again."""
        self.loop = asyncio.get_running_loop()
        self.closed = False
        self._session, self._store, self._claim, self._stored = session, store, claim, stored
        self._task_id, self._adapter = "", session.adapter
        self._saved = len(history)
        self._saver: asyncio.Task[None] | None = None
        self._error: TaskError | None = None
        self._journal = Journal(claim) if claim else None
        self._disk = SerialThread()
        self._journal_of: str | None = None
        self._sealed = False

    def begin(self, task_id: str, adapter: str) -> None:
        """Stamp the messages that follow."""
        self._task_id, self._adapter = task_id, adapter

    def user(self, parts: Sequence[str | Image]) -> None:
        parts = [parts] if isinstance(parts, str) else parts
        text = "\n\n".join(part for part in parts if isinstance(part, str))
        if not self._session.title:
            start = " ".join(text.lstrip()[: 10 * _TITLE_LENGTH].split())[:_TITLE_LENGTH]
            self._session = replace(self._session, title=encodable(start))
        self._add("user", text, images=tuple(part for part in parts if isinstance(part, Image)))

    def assistant(self, text: str) -> None:
        if text:
            self._add("assistant", text)

    def event(self, event: "Event") -> None:
        """Keep a `tool_call`, `tool_result` or `diff` event, and ignore any other."""
        fields: dict[str, Any]
        if event.type == "tool_call":
            fields = {"call_id": event.call_id, "name": event.name, "input": dict(event.input)}
            self._add("tool_call", "", parent_call_id=event.parent_call_id, **fields)
        elif event.type == "tool_result":
            fields = {"call_id": event.call_id, "name": event.name, "is_error": event.is_error}
            self._add("tool_result", event.output, parent_call_id=event.parent_call_id, **fields)
        elif event.type == "diff":
            self._add("diff", event.diff, parent_call_id=event.parent_call_id, path=event.path)

    def patch(
        self, patch: bytes, repo_path: Path | None, *, lacks: Sequence[str] = (), known: bool = True
    ) -> None:
        """Keep a task's net change. `repo_path` has its symlinks resolved, and is None for a private copy."""
        gaps = {"lacks": list(lacks), "known": known} if lacks or not known else None
        if patch or gaps:
            # The session may move to another folder before an isolated patch is applied.
            origin, name = ("", None) if repo_path else (str(self._session.repo_path), ISOLATED)
            self._add("patch", origin, patch=patch, repo_path=repo_path, name=name, input=gaps)

    def backend_patch(self, patch: bytes, repo_path: Path) -> None:
        """Keep a net change that only its result can undo."""
        self._add("patch", "", patch=patch, repo_path=repo_path, name=IN_BACKEND)

    def applied(self, task_id: str, repo_path: Path, redone: Sequence[str] | None = None) -> None:
        """Note that a task's change is now in the user's folder; by a redo, if these are its paths."""
        earlier = (each for each in self.history if each.role == "patch" and each.task_id == task_id)
        patch = next(earlier, Message("patch", patch=b""))  # a task that was killed has none
        name, text = (None, "") if redone is None else (REDONE, "\n".join(redone))
        self._add(
            "patch",
            text,
            task_id=task_id,
            patch=patch.patch,
            repo_path=repo_path,
            name=name,
            input=patch.input,
        )

    def undone(self, task_id: str, repo_path: Path, paths: Sequence[str]) -> None:
        """Note that a task's change was taken back."""
        self._add("undo", "\n".join(paths), task_id=task_id, repo_path=repo_path)

    async def flush(self) -> None:
        """Wait until everything so far is stored. Raises TaskError if it cannot be."""
        wanted = len(self.history)
        while self._store is not None and self._saved < wanted:
            if not self.closed:
                await asyncio.wait([saver := self._start_saving(self._store)])
                if saver.cancelled():  # by a loop that is shutting down
                    continue
            if self._error and self._saved < wanted:
                raise self._error

    async def journal(self) -> tuple[Path | None, bool]:
        """The folder for the current adapter's own files, and whether they hold exactly this history.

        Ask before adding the next prompt. A folder that does not hold the history is empty.
        """
        if self._journal is None or self.closed:
            return None, False
        adapter, self._journal_of, self._sealed = self._adapter, None, False
        try:
            opened = await self._disk.run(self._journal.open, adapter, tuple(self.history))
        except OSError as error:
            raise _failure(error) from error
        self._journal_of = adapter
        return opened

    async def seal(self) -> None:
        """Say that the current adapter's files now match the history. Without `journal`, it has none."""
        if self._journal and self._journal_of == self._adapter and not self.closed:
            self._sealed = True
            await self._disk.run(self._journal.seal, self._adapter, tuple(self.history))

    async def aclose(self) -> None:
        """Flush, and let go of the session even if that raises. A cancellation waits for both."""
        cancelled = None
        while not self.closed:
            try:
                await self._finish()
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled:
            raise cancelled

    async def _finish(self) -> None:
        try:
            if self._journal:
                await self._disk.run(int)  # so that no work on the journal outlasts the claim
            while self._store is not None and self._saved < len(self.history):
                await self.flush()
            if self._journal and not self._stored:
                with suppress(OSError):
                    await self._disk.run(self._journal.remove)
        except Exception:
            self._let_go()
            raise
        self._let_go()

    def _let_go(self) -> None:
        self.closed = True
        if self._claim:
            self._claim.release()

    def _add(self, role: Role, text: str, *, task_id: str | None = None, **fields: Any) -> None:
        if self.closed:
            return
        self.history.append(
            Message(role, text, task_id or self._task_id, self._adapter, time.time(), **fields)
        )
        if self._journal and self._sealed and role in CONVERSATION:
            # A live connection goes on writing its files, which a branch must no longer copy.
            self._sealed = False
            self._disk.run(self._journal.unseal).add_done_callback(lambda done: done.exception())
        if self._store is not None:
            self._start_saving(self._store)

    def _start_saving(self, store: Store) -> asyncio.Task[None]:
        if self._saver is None or self._saver.done():
            self._saver = self.loop.create_task(self._save(store))
        return self._saver

    async def _save(self, store: Store) -> None:
        while self._saved < len(self.history):
            messages = tuple(self.history)
            session = replace(self._session, adapter=messages[-1].adapter, updated=messages[-1].time)
            try:
                async with asyncio.timeout(PATIENCE_S):
                    await store.save(session, messages)
            except (Exception, asyncio.CancelledError) as error:
                if isinstance(error, asyncio.CancelledError) and self._saver and self._saver.cancelling():
                    raise
                known, self._error = self._error, _failure(error)
                if not known:
                    self.on_error(self._error)
                return
            self._saved, self._stored, self._error = len(messages), True, None


def _failure(error: BaseException) -> TaskError:
    reason = str(error) if isinstance(error, CodeAgentError) else f"{error!r}. Check the store and its disk."
    failure = TaskError("internal", f"The session cannot be saved; what was saved is unharmed. {reason}")
    failure.__cause__ = error
    return failure


def unstored(session_id: str, messages: Sequence[Message], repo_path: Path) -> Recorder:
    """For a session that goes on from these messages, and that no store keeps."""
    now = time.time()
    return Recorder(
        Session(session_id, None, None, "", "", repo_path, now, now), [*messages, *interrupted(messages)]
    )
