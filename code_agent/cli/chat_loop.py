"""A chat: reads a message, runs it as a turn or as a command, and does so again."""

import asyncio
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress

from code_agent._workspace.patch import describe
from code_agent.adapter.registry import adapter_names
from code_agent.cli import exits
from code_agent.cli.advice import in_flags
from code_agent.cli.chat_vendors import Vendors, title
from code_agent.cli.ui.approval import Approver
from code_agent.cli.ui.chat_editor import Editor
from code_agent.cli.ui.screen import Screen, Span, escaped
from code_agent.cli.ui.transcript import Transcript, diff_spans, summary
from code_agent.cli.ui.watch import follow
from code_agent.errors import CodeAgentError, ConfigError, unknown
from code_agent.result import Usage
from code_agent.sessions.history import undoable
from code_agent.sessions.records import Message

_COMMANDS = {
    "/diff": "show this session's changes that are not undone, turn by turn",
    "/undo": "take back the latest of them",
    "/cost": "show the tokens and cost of this chat",
    "/use": "/use ADAPTER [MODEL] goes on with another vendor, in this session and under these rules",
    "/clear": "start a new session; the files stay as they are",
    "/help": "show this",
    "/exit": "leave; so does Ctrl-D",
}
_KEYS = """\
Enter sends, and Alt-Enter starts a new line. Ctrl-C cancels a turn, or drops what you have typed.
To send text that starts with /, type //."""


class Chat:
    def __init__(self, vendors: Vendors) -> None:
        self._vendors, self._agent = vendors, vendors.first
        self._conversation = self._agent.conversation(**vendors.options, **vendors.session)
        self._sessions = self._conversation._sessions
        self._resumed: str | None = vendors.session.get("resume")
        self._screen = Screen(sys.stdout)
        self._usage: dict[str, list[Usage]] = {}
        self._interrupted = asyncio.Event()

    @property
    def _session_id(self) -> str | None:
        return self._conversation.session_id or self._resumed

    async def run(self) -> int:
        loop, talk = asyncio.get_running_loop(), asyncio.create_task(self._talk())
        loop.add_signal_handler(signal.SIGINT, self._interrupted.set)
        loop.add_signal_handler(signal.SIGTERM, talk.cancel)
        try:
            await asyncio.wait([talk])
        finally:
            await self._conversation.aclose()
            await self._agent.aclose()
        await self._name_the_session()
        if talk.cancelled():
            return exits.INTERRUPTED
        talk.result()
        return exits.DONE

    async def _talk(self) -> None:
        # What is wrong with the flags shows now, not after the first message is typed.
        plan = (
            await asyncio.to_thread(self._agent.prepare, "-", self._vendors.options, {"on_approval": bool})
        ).plan
        self._screen.line(
            escaped(f"{title(self._agent)} in {plan.repo_path}, {plan.policy.mode} mode"), "bold"
        )
        if self._resumed:
            session = await self._sessions.get(self._resumed)
            self._screen.line(escaped(f"Resuming {session.id}: {session.title}"), "dim")
        self._screen.line("/help lists the commands; Ctrl-D leaves.", "dim")
        editor = Editor([*_COMMANDS, *(f"/use {name}" for name in adapter_names())])
        while True:
            self._screen.line()
            try:
                text = await editor.read(self._agent.adapter.name)
            except EOFError:
                return
            self._interrupted.clear()
            try:
                if text.startswith("/") and not text.startswith("//"):
                    if text.strip() == "/exit":
                        return
                    await self._command(*text.split())
                elif text.strip():
                    await self._turn(text.removeprefix("/"))
            except CodeAgentError as error:
                self._screen.line(in_flags(error), "red")

    async def _turn(self, text: str) -> None:
        approver = Approver()
        task = await self._conversation.run(text, on_approval=approver.approve)

        async def cancel_on_request() -> None:
            await self._interrupted.wait()
            await task.cancel()

        cancelling = asyncio.create_task(cancel_on_request())
        try:
            await follow(task, self._screen, Transcript(self._vendors.workspace).spans, approver)
            result = await task.wait()
        finally:
            cancelling.cancel()
        self._usage.setdefault(result.adapter, []).append(result.usage)
        self._screen.show(summary(result))
        if result.error:
            raise result.error

    async def _command(self, name: str, *words: str) -> None:
        match name, words:
            case "/diff", ():
                spans = await asyncio.to_thread(list, _changes(await self._patches()))
                await asyncio.to_thread(self._screen.show, spans or [("No changes.\n", "")])
            case "/undo", ():
                paths = await self._sessions.undo(self._session_id) if await self._has_session() else []
                self._screen.line(
                    "\n".join(f"undone {escaped(path)}" for path in paths) or "Nothing to undo."
                )
            case "/cost", ():
                rows = {**self._usage, "In all": [each for turns in self._usage.values() for each in turns]}
                for label, turns in rows.items():
                    self._screen.line(f"{escaped(label)}: {_total(turns)}")
            case "/use", (_,) | (_, _):
                await self._use(*words)
            case "/use", _:
                raise ConfigError(f"Type /use ADAPTER [MODEL], with one of {', '.join(adapter_names())}.")
            case "/clear", ():
                await self._name_the_session()
                await self._conversation.clear()
                self._resumed = None
                self._screen.line("This is a new session.")
            case "/help", ():
                self._screen.line(
                    "\n".join([*(f"{each:8}{text}" for each, text in _COMMANDS.items()), _KEYS])
                )
            case _:
                problem = unknown("command", name, _COMMANDS)
                if name in _COMMANDS:
                    problem = ConfigError(f"{name} takes nothing after it.")
                raise ConfigError(f"{problem}\nTo send it as text, press Up and start it with //.")

    async def _use(self, name: str, model: str | None = None) -> None:
        try:
            agent = await asyncio.to_thread(self._vendors.make, name, model)
            await self._conversation._move(agent, self._vendors.rules, {"on_approval": bool})
        except CodeAgentError as error:
            raise ConfigError(error, f"\nStill using {escaped(title(self._agent))}.") from error
        earlier, self._agent = self._agent, agent
        await earlier.aclose()
        self._screen.line(escaped(f"Now using {title(agent)}."))

    async def _has_session(self) -> bool:
        """Before its first turn a fork has none: the changes are its parent's."""
        unborn = self._vendors.session.get("fork") and self._session_id == self._resumed
        return bool(self._session_id and not unborn and await self._is_stored(self._session_id))

    async def _patches(self) -> list[Message]:
        if self._session_id and await self._has_session():
            return undoable(await self._sessions.messages(self._session_id))
        return []

    async def _is_stored(self, id: str) -> bool:
        with suppress(ConfigError):  # a turn that ended before its prompt was sent has stored nothing
            return bool(await self._sessions.get(id))
        return False

    async def _name_the_session(self) -> None:
        if self._agent.sessions.store and (id := self._session_id) and await self._is_stored(id):
            self._screen.line(f"To continue that session: code-agent chat --resume {shlex.quote(id)}", "dim")


def _changes(patches: list[Message]) -> Iterator[Span]:
    for number, patch in enumerate(patches, 1):
        if len(patches) > 1:
            yield f"Change {number} of {len(patches)}\n", "bold magenta"
        for file in describe(patch.patch or b"", lambda _: False):
            yield from diff_spans(file.diff)


def _total(turns: list[Usage]) -> str:
    costs = [each.cost_usd for each in turns if each.cost_usd is not None]
    cost = f"${sum(costs):.4f}"
    if len(costs) < len(turns):
        cost = f"{cost} and an unknown cost" if costs else "cost unknown"
    tokens_in, out = sum(each.input_tokens for each in turns), sum(each.output_tokens for each in turns)
    return f"{len(turns)} turn{'s' * (len(turns) != 1)}, {tokens_in:,} tokens in, {out:,} out, {cost}"
