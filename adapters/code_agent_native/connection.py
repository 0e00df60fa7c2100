"""One conversation of the native loop: its history, steering, and recovery from a refused request."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, cast

import httpx2
from agents import (
    FunctionTool,
)

from code_agent.adapter import Event, Host, Image, Setup, Step, TaskError
from code_agent.adapter.support import hashed_name
from code_agent_native import journal
from code_agent_native.compaction import ASSUMED_WINDOW, Compactor
from code_agent_native.dispatch import PendingCall, ToolDispatcher
from code_agent_native.history import History, tokens
from code_agent_native.image_stores import FileImageStore
from code_agent_native.items import result, user_message
from code_agent_native.model import ModelRequest
from code_agent_native.prompt import system_prompt
from code_agent_native.repeats import RepeatedText, Repeats
from code_agent_native.reply import Json
from code_agent_native.runner import StepRunner
from code_agent_native.settings import parse_settings
from code_agent_native.spilling import lost_files, shorten
from code_agent_native.vision import Viewer, drop_refused_images, without_images
from code_agent_native.wires import make_model

_OF_THE_MAIN_MODEL = dict.fromkeys(("vision", "context_window"))


class NativeConnection:
    """Implements `adapter.Connection`."""

    def __init__(self, setup: Setup, host: Host, http: httpx2.AsyncClient) -> None:
        self._setup, self._host = setup, host
        model = make_model(setup, cast(Host, _ObservedHost(host, self._emit, self._spent)), http)
        # These describe the main model, and say nothing of a sub-agent's on another server.
        foreign = {} if model.account.base_url == setup.credentials.base_url else _OF_THE_MAIN_MODEL
        self._settings = settings = parse_settings({**setup.own, **foreign})
        offers = [(name, tool.description, tool.schema) for name, tool in setup.tools.items()]
        viewer = None
        self._adapt_item: Callable[[Json], Json] = lambda item: item
        """Makes an item fit for this model. It blocks if the item has images."""
        if not settings.sees(model.route):
            self._adapt_item = without_images
            if settings.vision_model:
                viewer = Viewer(
                    hashed_name("ViewImage") if "ViewImage" in setup.tools else "ViewImage",
                    settings.image_store or FileImageStore((setup.journal or setup.private) / "images"),
                    make_model(setup, host, http, settings.vision_model).ask,
                    host,
                )
                offers.append((viewer.name, viewer.description, dict(viewer.schema)))
                self._adapt_item = viewer.put_aside
        instructions = system_prompt(setup)
        self._dispatcher = ToolDispatcher(setup.tools, host, viewer)
        self._history = History(instructions + json.dumps(offers, ensure_ascii=False))
        self._compactor = Compactor(
            self._history,
            settings.compaction,
            settings.context_window or model.route.context_window or ASSUMED_WINDOW,
            cache(lambda: make_model(setup, host, http, settings.compaction.model or setup.model)),
            host,
        )
        self._repeats = Repeats(settings.max_repeats)
        self._pending: list[PendingCall] = []
        """The last reply's calls, until their results are in the history."""
        self._steering: list[str] | None = None
        """What the user has added since the last request; None outside a turn."""
        tools = [FunctionTool(*each, _never_called, strict_json_schema=False) for each in offers]
        self._runner = StepRunner(
            self._prepare_request,
            lambda: model.reply(ModelRequest(instructions, self._history.items.copy(), tools)),
            self._handle_reply,
        )

    async def restore(self) -> None:
        """Take up the journal's conversation, if the setup says to."""
        if self._setup.resume and (folder := self._setup.journal):
            await _in_thread(lambda: self._history.replace(map(self._adapt_item, journal.load(folder))))
            if note := await asyncio.to_thread(lost_files, self._history.items):
                self._history.add(user_message(note))

    async def turn(self, prompt: Sequence[str | Image]) -> None:
        self._history.unpin()
        self._repeats = Repeats(self._settings.max_repeats)
        self._steering = []
        try:
            if all(isinstance(part, str) for part in prompt):
                self._history.add(user_message(*prompt), pin=True)
            else:
                await _in_thread(lambda: self._history.add(self._adapt_item(user_message(*prompt)), pin=True))
            while await self._take_steps() or self._steering:
                pass
        finally:
            unsent, self._steering = self._steering, None
            if self._pending or unsent or self._setup.journal:
                await _in_thread(lambda: self._close_turn(unsent))

    async def steer(self, text: str) -> bool:
        if self._steering is None:
            return False
        self._steering.append(text)
        return True

    async def _take_steps(self) -> bool:
        """Take a few steps, and tell whether the model has more to do."""
        try:
            return await self._runner.run() or bool(self._pending)
        except RepeatedText as repeated:
            self._history.add(user_message(self._repeats.correction("the same text")))
            self._host.retrying(TaskError("limit", "The model kept repeating itself."), repeated.message_id)
        except TaskError as error:
            if not await self._recover(error):
                raise
        return True

    async def _recover(self, error: TaskError) -> bool:
        """Change the history so that the server may take it, if that is possible."""
        if error.code == "context_overflow":
            return await self._compactor.recover()
        return drop_refused_images(self._history, error)

    async def _prepare_request(self) -> None:
        """Bring the history up to date: results, a correction, compaction and steering."""
        if requests := self._pending:
            repeating = self._repeats.repeats_calls(requests)
            if any(each.output.images or tokens(each.output.text) > self._result_limit for each in requests):
                await _in_thread(self._add_results)
            else:
                self._add_results()
            if repeating:
                correction = self._repeats.correction("the same calls with the same results")
                self._history.add(user_message(correction))
        await self._compactor.make_room()
        while self._steering:
            self._history.add(user_message(self._steering.pop(0)), pin=True)

    async def _handle_reply(self, items: list[Json]) -> None:
        for item in items:
            if item.get("type") == "function_call":
                self._pending.append(request := self._dispatcher.parse(item))
                item = request.item
                item["call_id"] = self._history.free_id(item["call_id"])
            self._history.add(item)
        await self._dispatcher.run(self._pending)

    def _emit(self, event: Event) -> None:
        self._host.emit(event)
        if event.type == "token" or event.type == "reasoning":
            self._repeats.add_text(event.message_id, event.content)

    def _spent(self, step: Step) -> None:
        self._history.correct(step.input_tokens)
        self._host.spent(step)

    @property
    def _result_limit(self) -> int:
        return min(self._settings.max_result_tokens, int(self._compactor.window) // 4)

    def _add_results(self) -> None:
        """It blocks if a result is long or has images."""
        setup, limit = self._setup, self._result_limit
        for request in self._pending:
            output = request.output
            if tokens(output.text) > limit:
                folder = setup.scratch if "Read" in setup.tools and setup.local else None
                output = replace(output, text=shorten(request.call.name, output.text, limit, folder))
            self._history.add(self._adapt_item(result(request.item["call_id"], output)))
        self._pending = []

    def _close_turn(self, unsent: Sequence[str]) -> None:
        self._add_results()
        for text in unsent:
            self._history.add(user_message(text))
        if folder := self._setup.journal:
            journal.save(folder, self._history.items, self._setup.credentials)


class _ObservedHost:
    """The host that the model is given. It shows the connection the model's text and usage on their way."""

    def __init__(self, host: Host, emit: Callable[[Event], None], spent: Callable[[Step], None]) -> None:
        self._host, self.emit, self.spent = host, emit, spent

    def __getattr__(self, name: str) -> Any:
        return getattr(self._host, name)


async def _in_thread(work: Callable[[], None]) -> None:
    """A cancellation waits for the work, or the history and the journal would be left half made."""
    running = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        await asyncio.shield(running)
    except asyncio.CancelledError:
        await running
        raise


async def _never_called(context: object, arguments: str) -> str:
    """A FunctionTool only describes a tool to the model. `ToolDispatcher` runs the calls."""
    return ""
