"""Images, for a model that cannot see: a note in their place, and a tool that asks one that can."""

import asyncio
import base64
import hashlib
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from code_agent.adapter import Call, Host, Image, TaskError, ToolOutput
from code_agent_native.history import History
from code_agent_native.image_stores import ImageStore
from code_agent_native.items import count_images, replace_images, user_message
from code_agent_native.reply import Json

_INSTRUCTIONS = """\
You look at an image for a software engineer who cannot see it. Answer the question from what is visible, \
quote any text that matters exactly, and say so where you cannot tell."""
_ABOUT_IMAGES = re.compile(r"image|multi-?modal|\bvision", re.I)


def without_images(item: Json) -> Json:
    return replace_images(item, lambda url: "(An image was here, but this model cannot see images.)")


def drop_refused_images(history: History, error: TaskError) -> bool:
    """Remove all images but those of this turn's prompt. A refused one would fail every later request."""
    if error.code not in ("bad_request", "unavailable") or not _ABOUT_IMAGES.search(error.message):
        return False
    pins, note = (
        set(map(id, history.pinned)),
        f"(An image was here, but it was refused. {error.message[:300]})",
    )
    refused = {id(item) for item in history.items if count_images(item)} - pins
    history.replace(
        [replace_images(item, lambda url: note) if id(item) in refused else item for item in history.items]
    )
    return bool(refused)


class Viewer:
    """The ViewImage tool."""

    description = (
        "Ask a model that can see about an image that was saved for you. It knows only your question."
    )
    schema: Mapping[str, Any] = {
        "type": "object",
        "properties": {
            "image_id": {"type": "string", "description": "The id in the note that stands for the image."},
            "question": {"type": "string", "description": "What you need to know about it."},
        },
        "required": ["image_id", "question"],
        "additionalProperties": False,
    }

    def __init__(
        self, name: str, store: ImageStore, ask: Callable[[str, Sequence[Json]], Awaitable[str]], host: Host
    ) -> None:
        self.name = name
        self._store, self._ask, self._host = store, ask, host

    def put_aside(self, item: Json) -> Json:
        """The item with its images moved to the store. It blocks."""
        return replace_images(item, self._keep)

    def _keep(self, url: str) -> str:
        image = Image(base64.b64decode(url.partition(",")[2]))
        image_id = hashlib.sha256(image.data).hexdigest()[:16]
        try:
            self._store.put(image_id, image)
        except Exception as error:
            return f"(An image was here, but it could not be saved: {error})"
        return f"(An image, saved with the id {image_id}. To learn what it shows, call {self.name}.)"

    async def run(self, call: Call) -> ToolOutput:
        decision = await self._host.decide(replace(call, read_only=True))
        if not decision.allowed:
            return ToolOutput(decision.reason, is_error=True)
        try:
            text, failed = await self._look(decision.input), False
        except Exception as error:
            text, failed = f"The image could not be viewed: {error}", True
        note = await self._host.finish(call.id, text, is_error=failed)
        return ToolOutput("\n\n".join(filter(None, [text, note])), is_error=failed)

    async def _look(self, arguments: Mapping[str, Any]) -> str:
        image_id, question = arguments.get("image_id"), arguments.get("question")
        if not (isinstance(image_id, str) and isinstance(question, str) and question.strip()):
            raise ValueError("give both image_id and question, as text.")
        # Stores make paths and keys of ids, so they get none that the model made up in another form.
        valid = re.fullmatch(r"[0-9a-f]{16}", image_id)
        image = await asyncio.to_thread(self._store.get, image_id) if valid else None
        if image is None:
            raise LookupError(f'no image has the id "{image_id}". Read an image file to get its id.')
        return await self._ask(_INSTRUCTIONS, [await asyncio.to_thread(user_message, image, question)])
