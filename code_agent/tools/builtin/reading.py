"""Read, ReadMany and LS."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, BinaryIO

from annotated_types import Ge, MaxLen, MinLen

from code_agent._system.loading import loading
from code_agent.errors import ConfigError
from code_agent.images import MAX_ALL_IMAGE_BYTES, MAX_IMAGE_BYTES, Image, media_type
from code_agent.tools.builtin.declare import MAX_TEXT, Declared, Refusal, disk_of, readable
from code_agent.tools.builtin.seen import Seen
from code_agent.tools.tool import ToolContext, ToolOutput

MAX_LINE = 2000
MAX_PAGES = 20
MAX_PDF_BYTES = 256 * 2**20
"""To mend a damaged one, pypdf reads it whole."""
MAX_ENTRIES = 1000
MAX_FILES = 50
MAX_IMAGES = 10
_CHUNK = 2**20
_MARKS = {"link": "@", "folder": "/"}


def read(
    context: ToolContext,
    file_path: Annotated[str, "The file's path."],
    offset: Annotated[int, "The first line to show, from 1.", Ge(0)] = 1,
    limit: Annotated[int, "How many lines to show; 2000 by default.", Ge(1)] = 2000,
    pages: Annotated[str, 'For a PDF, the pages to show, such as "3" or "1-5".'] = "",
) -> str | ToolOutput:
    """Read a text file, a picture (PNG, JPEG, GIF, WebP) or the text of a PDF. Each line of a text file comes
    after its number and a tab, which are not part of the file."""
    disk = disk_of(context)
    path = disk.workspace / file_path
    with disk.open(path) as file:
        Seen(context, path).note(file)
        start = file.read(8000)
        file.seek(0)
        if media_type(start):
            try:
                return ToolOutput(f"The image {path.name}.", images=[Image(file.read(MAX_IMAGE_BYTES + 1))])
            except ConfigError as error:
                raise Refusal(str(error)) from error
        if start.startswith(b"%PDF-"):
            return pdf_text(file, pages)
        if b"\0" in start:
            raise Refusal(f"{path} is binary, or text in UTF-16; inspect or convert it with a command.")
        if not start:
            return "(The file is empty.)"
        return _numbered(file, max(offset, 1), limit, context)


def read_many(
    context: ToolContext, file_paths: Annotated[list[str], "The files' paths.", MinLen(1), MaxLen(MAX_FILES)]
) -> ToolOutput:
    """Read several files at once, each as Read does. One that cannot be read does not stop the others."""
    paths = list(dict.fromkeys(file_paths))
    parts: list[str] = []
    images: list[Image] = []
    failures = 0
    for place, path in enumerate(paths):
        try:
            answer = read(context, path)
        except (Refusal, OSError) as error:
            answer = f"(Not read: {getattr(error, 'strerror', None) or error})"
            failures += 1
        output = answer if isinstance(answer, ToolOutput) else ToolOutput(answer)
        part = f"==> {path} <==\n{output.text}"
        heavy = sum(len(image.data) for image in (*images, *output.images)) > MAX_ALL_IMAGE_BYTES
        if parts and (sum(map(len, parts)) + len(part) > MAX_TEXT or len(images) == MAX_IMAGES or heavy):
            parts.append(f"(No room for the rest; ask again for: {', '.join(paths[place:])})")
            break
        parts.append(part)
        images += output.images
    return ToolOutput(readable("\n\n".join(parts)), is_error=failures == len(paths), images=images)


def _numbered(file: BinaryIO, first: int, limit: int, context: ToolContext) -> str:
    _skip(file, first - 1, context)
    shown: list[str] = []
    size = 0
    for number, line in enumerate(_lines(file, context), first):
        if len(shown) == limit or size > MAX_TEXT:
            shown.append(f"(There is more; continue with offset={number}.)")
            break
        shown.append(f"{number:6}\t{line}")
        size += len(shown[-1])
    if not shown:
        raise Refusal(f"The file has fewer than {first} lines; use a smaller offset.")
    return "\n".join(shown)


def _skip(file: BinaryIO, lines: int, context: ToolContext) -> None:
    while lines and not context.cancelled.is_set() and (chunk := file.read(_CHUNK)):
        count = chunk.count(b"\n")
        if count >= lines:
            file.seek(-len(chunk.split(b"\n", lines)[-1]), os.SEEK_CUR)
            return
        lines -= count


def _lines(file: BinaryIO, context: ToolContext) -> Iterator[str]:
    while True:
        encoding = "utf-8" if file.tell() else "utf-8-sig"
        if not (line := file.readline(4 * MAX_LINE + 8)):
            return
        text = readable(line.decode(encoding, "surrogateescape")).removesuffix("\n").removesuffix("\r")
        yield text if len(text) <= MAX_LINE else f"{text[:MAX_LINE]}… (line cut)"
        if not line.endswith(b"\n"):
            _skip(file, 1, context)


def pdf_text(file: BinaryIO, pages: str = "") -> str:
    """The text of a range of pages, or of the first ones."""
    with loading("pypdf"):
        import pypdf

    if file.seek(0, os.SEEK_END) > MAX_PDF_BYTES:
        raise Refusal(f"The PDF is larger than {MAX_PDF_BYTES >> 20} MB; split it with a command first.")
    chosen = re.fullmatch(r"([1-9]\d*)(?:-([1-9]\d*))?", pages.replace(" ", "") or f"1-{MAX_PAGES}")
    if not chosen or int(chosen[1]) > int(chosen[2] or chosen[1]):
        raise Refusal(f'pages is "{pages}"; give a page or a range from 1, such as "3" or "1-5".')
    first, last = int(chosen[1]), int(chosen[2] or chosen[1])
    parts: list[str] = []
    try:
        document = pypdf.PdfReader(file).pages
        if first > len(document):
            raise Refusal(f"The PDF has {len(document)} pages; ask for one of those.")
        for number in range(first, min(last, len(document), first + MAX_PAGES - 1) + 1):
            text = document[number - 1].extract_text().strip() or "(No text; the page may be a scan.)"
            parts.append(f"--- Page {number} of {len(document)} ---\n{text[:MAX_TEXT]}")
            if sum(map(len, parts)) > MAX_TEXT:
                break
    except pypdf.errors.PyPdfError as error:
        raise Refusal(f"Cannot read the PDF: {error}.") from error
    if number < (min(last, len(document)) if pages else len(document)):
        parts.append(f"(There is more, from page {number + 1}.)")
    return "\n\n".join(parts)


def ls(context: ToolContext, path: Annotated[str, "The folder; the workspace by default."] = ".") -> str:
    """List one folder. Names of folders end in / and names of symbolic links in @."""
    disk = disk_of(context)
    entries = disk.backend.entries(str(folder := disk.workspace / path))
    hidden = context.unreadable
    folders = {folder, folder.resolve() if disk.on_host(folder) else folder}  # it may lead through a link
    visible = (
        name for name in sorted(entries) if not (hidden and any(hidden(each / name) for each in folders))
    )
    names = [name + _MARKS.get(entries[name], "") for name in islice(visible, MAX_ENTRIES)]
    if next(visible, None):
        names.append(f"(These are the first {MAX_ENTRIES}; use Glob to find others.)")
    return readable("\n".join(names)) or "(The folder is empty.)"


Read = Declared("Read", read, read_only=True).tool
ReadMany = Declared("ReadMany", read_many, read_only=True).tool
LS = Declared("LS", ls, read_only=True).tool
