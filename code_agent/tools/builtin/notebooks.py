"""NotebookRead and NotebookEdit, for Jupyter notebooks of format 4."""

import base64
import json
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from code_agent.errors import ConfigError
from code_agent.images import Image
from code_agent.tools.builtin.declare import MAX_TEXT, Declared, Refusal, disk_of
from code_agent.tools.builtin.disk import ToolFiles
from code_agent.tools.builtin.editing import PlannedEdit, editor
from code_agent.tools.builtin.seen import Seen
from code_agent.tools.tool import ToolContext, ToolOutput

MAX_CELL_OUTPUT = 5000
MAX_IMAGES = 10

_Cell = dict[str, Any]
_GAP = re.compile(r"[\s,:]*")


class _Notebook:
    """A notebook's cells and where each lies in its text, so that an edit leaves the rest as it is."""

    def __init__(self, disk: ToolFiles, path: Path) -> None:
        try:
            self.text = disk.load(path).decode()
            document = json.loads(self.text.removeprefix("\ufeff"))
        except ValueError as error:
            raise Refusal(f"{path} is not a notebook: {error}.") from error
        cells = document.get("cells") if isinstance(document, dict) else None
        if not isinstance(cells, list) or not all(isinstance(cell, dict) for cell in cells):
            raise Refusal(f"{path} is not a notebook of format 4: it has no list of cells.")
        self.cells: list[_Cell] = cells
        self.has_ids = document.get("nbformat_minor", 0) >= 5
        members = self._spans(self.text.index("{"))
        self._start = next(
            value[0]
            for key, value in zip(members[::2], members[1::2], strict=True)
            if json.loads(self.text[slice(*key)]) == "cells"
        )
        self._places = self._spans(self._start)

    def _spans(self, bracket: int) -> list[tuple[int, int]]:
        """Where each item of an array lies, or each key and value of an object."""
        spans: list[tuple[int, int]] = []
        end = bracket + 1
        while (gap := _GAP.match(self.text, end)) and self.text[gap.end()] not in "]}":
            _, end = json.JSONDecoder().raw_decode(self.text, gap.end())
            spans.append((gap.end(), end))
        return spans

    def ids(self) -> list[str]:
        return [str(cell.get("id", f"cell-{number}")) for number, cell in enumerate(self.cells)]

    def find(self, cell_id: str) -> int:
        ids = self.ids()
        for names in (ids, [f"cell-{number}" for number in range(len(ids))]):
            if cell_id in names:
                return names.index(cell_id)
        raise Refusal(f'No cell has the id "{cell_id}". The ids are: {", ".join(ids[:200]) or "none"}.')

    def spliced(self, start: int, stop: int, cells: list[_Cell]) -> bytes:
        """The file with `cells` in the place of those from `start` to `stop`."""
        layout = re.search(r"\A\W*?\{(\r?\n)([ \t]*)", self.text)
        newline, indent = layout.groups() if layout else ("", "")
        margin = newline + indent * 2
        # Each cell goes with the comma and the space before it.
        ends = [self._start + 1, *(end for _, end in self._places)]
        pieces = [
            self.text[ends[number] : ends[number + 1]].removeprefix(",") for number in range(len(self.cells))
        ]
        pieces[start:stop] = [
            margin
            + json.dumps(cell, ensure_ascii=False, indent=indent if layout else None).replace("\n", margin)
            for cell in cells
        ]
        return (self.text[: ends[0]] + ",".join(pieces) + self.text[ends[-1] :]).encode()


def notebook_read(
    context: ToolContext,
    notebook_path: Annotated[str, "The .ipynb file's path."],
    cell_id: Annotated[str, "Show only this cell."] = "",
) -> ToolOutput:
    """Read the cells of a Jupyter notebook, with their ids and outputs."""
    disk = disk_of(context)
    notebook = _Notebook(disk, path := disk.workspace / notebook_path)
    Seen(context, path).note(notebook.text.encode())
    ids = notebook.ids()
    parts: list[str] = []
    images: list[Image] = []
    size = 0
    for number in [notebook.find(cell_id)] if cell_id else range(len(ids)):
        if size > MAX_TEXT:
            parts.append(f"(Read the other cells by cell_id: {', '.join(ids[number:][:500])}.)")
            break
        cell = notebook.cells[number]
        lines = [f"--- {ids[number]} ({cell.get('cell_type')}) ---", _cut(cell.get("source", ""), MAX_TEXT)]
        if outputs := [_output(each, images) for each in cell.get("outputs", [])]:
            lines += ["--- output ---", _cut("\n".join(outputs), MAX_CELL_OUTPUT)]
        parts.append("\n".join(lines))
        size += len(parts[-1])
    return ToolOutput("\n\n".join(parts) or "(The notebook has no cells.)", images=images)


def _cut(lines: str | list[str], limit: int) -> str:
    text = lines if isinstance(lines, str) else "".join(lines)
    return text if len(text) <= limit else f"{text[:limit]}… (cut)"


def _output(output: dict[str, Any], images: list[Image]) -> str:
    data = output.get("data", {})
    if (picture := data.get("image/png") or data.get("image/jpeg")) and len(images) < MAX_IMAGES:
        with suppress(ValueError, ConfigError):
            images.append(Image(base64.b64decode("".join(picture))))
            return f"(Image {len(images)}.)"
    if output.get("output_type") == "error":
        return f"{output.get('ename')}: {output.get('evalue')}"
    return "".join(output.get("text") or data.get("text/plain") or f"({', '.join(data)})").rstrip("\n")


def notebook_edit(
    disk: ToolFiles,
    notebook_path: Annotated[str, "The .ipynb file's path."],
    new_source: Annotated[str, "All of the cell's text; empty for delete."],
    cell_id: Annotated[str, "The cell. A new one goes after it, or first if this is left out."] = "",
    cell_type: Annotated[
        Literal["code", "markdown", "raw"] | None,
        "By default the cell keeps its type, and a new one is code.",
    ] = None,
    edit_mode: Annotated[Literal["replace", "insert", "delete"], "replace by default."] = "replace",
) -> PlannedEdit:
    """Replace, insert or delete one cell of a Jupyter notebook. Replacing a cell clears its outputs."""
    path = disk.workspace / notebook_path
    notebook = _Notebook(disk, path)
    if edit_mode == "insert":
        start = stop = notebook.find(cell_id) + 1 if cell_id else 0
        cell: _Cell = {"cell_type": "code", "metadata": {}}
        if notebook.has_ids:
            cell["id"] = secrets.token_hex(4)
        report = f"Inserted the cell {cell.get('id', f'cell-{start}')}."
    else:
        start = notebook.find(cell_id)
        stop = start + 1
        if edit_mode == "delete":
            return PlannedEdit(path, notebook.spliced(start, stop, []), f"Deleted the cell {cell_id}.")
        cell, report = dict(notebook.cells[start]), f"Replaced the cell {cell_id}."
    cell["cell_type"] = cell_type or cell.get("cell_type", "code")
    cell["source"] = new_source.splitlines(keepends=True)
    code = cell["cell_type"] == "code"
    for key in ("attachments",) if code else ("execution_count", "outputs"):
        cell.pop(key, None)
    if code:
        cell |= {"execution_count": None, "outputs": []}
    if edit_mode == "insert":
        cell = dict(sorted(cell.items()))  # as Jupyter saves them
    return PlannedEdit(path, notebook.spliced(start, stop, [cell]), report)


NotebookRead = Declared("NotebookRead", notebook_read, read_only=True).tool
NotebookEdit = editor("NotebookEdit", notebook_edit)
