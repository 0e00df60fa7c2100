import base64
import dataclasses
import io
import os
import threading
from contextlib import AsyncExitStack

import pytest
from pypdf import PdfWriter
from pypdf.generic import ContentStream, DictionaryObject, NameObject

from code_agent.tools.tool import ToolContext


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "workspace").mkdir()
    return tmp_path.resolve() / "workspace"


@pytest.fixture
def emitted():
    return []


@pytest.fixture
async def context(folder, emitted):
    async with AsyncExitStack() as exits:
        yield ToolContext(
            task_id="task",
            call_id="call",
            workspace=folder,
            cancelled=threading.Event(),
            env={"PATH": os.defpath},
            emit=emitted.append,
            state={},
            exits=exits,
        )


@pytest.fixture
def call(context):
    """Run a tool. `within` changes fields of its context."""

    async def run(tool, within=None, /, **arguments):
        return await tool.run(arguments, dataclasses.replace(context, **(within or {})))

    return run


@pytest.fixture
def png():
    return base64.b64decode(
        "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
    )


@pytest.fixture
def pdf():
    """22 pages, each saying `Text` and its number."""

    def named(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = PdfWriter()
    font = named(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for number in range(1, 23):
        page = writer.add_blank_page(200, 200)
        page[NameObject("/Resources")] = named(Font=named(F=font))
        content = ContentStream(None, None)
        content.set_data(b"BT /F 12 Tf 10 10 Td (Text %d) Tj ET" % number)
        page.replace_contents(content)
    writer.write(file := io.BytesIO())
    return file.getvalue()
