"""Makes and reads the items of a history, which are in the Responses format and are never changed."""

from base64 import b64encode
from collections.abc import Callable, Sequence

from code_agent.adapter import Image, ToolOutput
from code_agent_native.reply import Json


def user_message(*parts: str | Image) -> Json:
    return {"role": "user", "content": _blocks(parts)}


def result(call_id: str, output: ToolOutput) -> Json:
    text = output.text or "(no text)"
    content = _blocks([text, *output.images]) if output.images else text
    return {"type": "function_call_output", "call_id": call_id, "output": content}


def _blocks(parts: Sequence[str | Image]) -> list[Json]:
    return [
        {"type": "input_text", "text": part}
        if isinstance(part, str)
        else {"type": "input_image", "image_url": _data_url(part), "detail": "auto"}
        for part in parts
    ]


def _data_url(image: Image) -> str:
    # In slices, since one long call would hold the interpreter's lock, and so the event loop.
    url, step = f"data:{image.media_type};base64,", 3 * 2**18
    for start in range(0, len(image.data), step):
        url += b64encode(image.data[start : start + step]).decode()  # grows in place; a join is one long call
    return url


def kind(item: Json) -> str:
    """`user`, or the item's type."""
    return "user" if item.get("role") == "user" else item["type"]


def text_of(item: Json) -> str:
    if kind(item) == "function_call":
        return f"{item['name']} {item['arguments']}"
    body = _body(item)
    return body if isinstance(body, str) else "\n".join(block.get("text") or "(image)" for block in body)


def count_images(item: Json) -> int:
    body = _body(item)
    return 0 if isinstance(body, str) else sum(block.get("type") == "input_image" for block in body)


def replace_images(item: Json, note: Callable[[str], str]) -> Json:
    """The item with `note(data_url)` for each image."""
    if not count_images(item):
        return item
    key = "output" if "output" in item else "content"
    parts = [note(each["image_url"]) if "image_url" in each else each["text"] for each in item[key]]
    return item | {key: "\n".join(parts) if key == "output" else _blocks(parts)}


def _body(item: Json) -> str | list[Json]:
    return item.get("output") or item.get("content") or item.get("summary") or ""
