"""Turns what a server returns into what a model can take."""

import base64
import json
from collections.abc import Iterable
from typing import Any

from mcp import types

from code_agent.errors import ConfigError
from code_agent.images import Image
from code_agent.tools.tool import ToolOutput

MAX_TEXT = 50_000
MAX_IMAGES = 10
MAX_STRUCTURED = 2**20

Contents = types.TextResourceContents | types.BlobResourceContents


def tool_output(result: types.CallToolResult, title: str | None) -> ToolOutput:
    parts = [part for block in result.content for part in _block(block)]
    metadata: dict[str, Any] = {}
    if (structured := result.structured_content) is not None:
        text = json.dumps(structured, ensure_ascii=False)
        if len(text) <= MAX_STRUCTURED:
            metadata["structured"] = structured
        if not any(isinstance(block, types.TextContent) and block.text for block in result.content):
            parts.append(text)
    return output(parts, is_error=result.is_error, title=title, metadata=metadata)


def output(
    parts: Iterable[str | Image],
    *,
    is_error: bool = False,
    title: str | None = None,
    metadata: dict[str, Any] | None = None,
) -> ToolOutput:
    """The parts as one result of bounded size, which says what it leaves out."""
    parts = list(parts)
    images = [part for part in parts if isinstance(part, Image)]
    text = "\n".join(part for part in parts if isinstance(part, str))
    if len(text) > MAX_TEXT:
        text = f"{text[:MAX_TEXT]}\n[Cut: {len(text) - MAX_TEXT:,} more characters. Ask for less at a time.]"
    if len(images) > MAX_IMAGES:
        text = f"{text}\n[{len(images) - MAX_IMAGES} more images were left out.]".lstrip()
    if not text and not images:
        text = "The tool failed and gave no reason." if is_error else "(no output)"
    return ToolOutput(text, is_error, images[:MAX_IMAGES], title, metadata or None)


def resource(contents: Contents) -> str | Image:
    if isinstance(contents, types.TextResourceContents):
        return contents.text
    return _binary(contents.blob, contents.mime_type or "unknown type")


def _block(block: types.ContentBlock) -> list[str | Image]:
    match block:
        case types.TextContent():
            return [block.text]
        case types.ImageContent() | types.AudioContent():
            return [_binary(block.data, block.mime_type)]
        case types.EmbeddedResource():
            return [f"[Resource {block.resource.uri}]", resource(block.resource)]
        case types.ResourceLink():
            return [f"[Resource link {block.uri}] {block.description or block.name}"]


def _binary(encoded: str, kind: str) -> str | Image:
    try:
        data = base64.b64decode(encoded)
    except ValueError:
        return f"[Left out: data ({kind}) that is not valid base64.]"
    if kind.startswith("text/") or kind.endswith(("json", "xml")):
        return data.decode(errors="replace")
    try:
        return Image(data)
    except ConfigError:
        return f"[Left out: {len(data):,} bytes ({kind}) that a model cannot take.]"
