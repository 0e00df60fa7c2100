import base64
import json

import pytest

from code_agent.tools.builtin import NotebookEdit, NotebookRead, preview


@pytest.fixture
def notebook(png):
    outputs = [
        {"output_type": "stream", "name": "stdout", "text": ["2\n"]},
        {"output_type": "display_data", "data": {"image/png": base64.b64encode(png).decode()}},
        {"output_type": "error", "ename": "KeyError", "evalue": "k"},
    ]
    cells = [
        {"cell_type": "markdown", "id": "top", "metadata": {"cells": []}, "source": ["# Café"]},
        {
            "cell_type": "code",
            "execution_count": 1,
            "id": "sum",
            "metadata": {},
            "outputs": outputs,
            "source": "1+1",
        },
    ]
    return {"metadata": {"cells": [1]}, "cells": cells, "nbformat": 4, "nbformat_minor": 5}


async def test_read(call, folder, notebook, png):
    (folder / "n").write_text(json.dumps(notebook))
    output = await call(NotebookRead, notebook_path="n")
    code = "--- sum (code) ---\n1+1\n--- output ---\n2\n(Image 1.)\nKeyError: k"
    assert output.text == f"--- top (markdown) ---\n# Café\n\n{code}"
    assert output.images[0].data == png
    assert (await call(NotebookRead, notebook_path="n", cell_id="cell-1")).text == code


@pytest.mark.parametrize(("indent", "newline"), [(1, "\n"), (2, "\r\n")])
async def test_replacing_a_cell_keeps_the_rest_byte_for_byte(call, folder, notebook, indent, newline):
    def saved():
        return json.dumps(notebook, indent=indent).replace("\n", newline).encode()

    (folder / "n").write_bytes(saved())
    arguments = {"notebook_path": str(folder / "n"), "cell_id": "sum", "new_source": "a\nb"}
    assert '"a\\n",' in preview("NotebookEdit", arguments)
    await call(NotebookEdit, **arguments)
    notebook["cells"][1] |= {"source": ["a\n", "b"], "outputs": [], "execution_count": None}
    assert (folder / "n").read_bytes() == saved()


@pytest.mark.parametrize("indent", [None, 1])
async def test_insert_delete_and_change_of_type(call, folder, notebook, indent):
    (folder / "n").write_text(json.dumps(notebook, indent=indent))

    async def edit(new_source="", **arguments):
        output = await call(NotebookEdit, notebook_path="n", new_source=new_source, **arguments)
        assert not output.is_error, output.text
        return json.loads((folder / "n").read_text())["cells"]

    assert "outputs" not in (await edit(cell_id="sum", cell_type="markdown"))[1]
    assert (await edit("mid", cell_id="top", edit_mode="insert"))[1]["source"] == ["mid"]
    for left in (2, 1, 0):
        assert len(await edit(cell_id="cell-0", edit_mode="delete")) == left
    (only,) = await edit("x", edit_mode="insert")
    assert sorted(only) == ["cell_type", "execution_count", "id", "metadata", "outputs", "source"]


async def test_bad_input(call, folder, notebook):
    for content, said in [
        (json.dumps(notebook), "The ids are: top, sum"),
        ("{", "not a notebook"),
        ("[]", "no list"),
    ]:
        (folder / "n").write_text(content)
        assert said in (await call(NotebookEdit, notebook_path="n", cell_id="z", new_source="")).text
        assert (folder / "n").read_text() == content
