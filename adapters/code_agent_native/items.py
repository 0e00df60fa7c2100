"""Makes and reads the items of a history, which are in the Responses format."""

from collections.abc import Sequence

from code_agent.images import Image
from code_agent.tools.tool import ToolOutput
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
        else {"type": "input_image", "image_url": part.data_url, "detail": "auto"}
        for part in parts
    ]
