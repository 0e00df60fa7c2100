"""No file tool destroys content that the model has not seen."""

import json
import os
import subprocess
import sys

import pytest

from code_agent import create_agent, testing
from code_agent.permissions.calls import Call
from code_agent.tools.builtin import Copy, Edit, Move, NotebookEdit, NotebookRead, Read, ReadMany, Write
from code_agent.tools.builtin.seen import after_vendors_write, before_vendors_write


@pytest.fixture
def file(folder):
    (folder / "other").write_text("other\n")
    (folder / "link").symlink_to("a")
    (folder / "a").write_text("one\n")
    return folder / "a"


@pytest.mark.parametrize(
    ("look", "where"),
    [
        (Read, {"file_path": "link"}),
        (ReadMany, {"file_paths": ["a"]}),
        (Write, {"file_path": "a", "content": "one\n"}),
    ],
)
@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        (Write, {"file_path": "a", "content": "other\n"}),
        (Copy, {"file_path": "other", "destination": "a", "overwrite": True}),
        (Move, {"file_path": "other", "destination": "a", "overwrite": True}),
    ],
)
async def test_an_unseen_change_is_kept_until_it_is_read(call, file, look, where, tool, arguments):
    await call(look, **where)
    file.write_text("two\n")
    assert "Read it again" in (await call(tool, **arguments)).text
    assert file.read_text() == "two\n"
    await call(Read, file_path="a")
    assert not (await call(tool, **arguments)).is_error
    assert file.read_text() == "other\n"


@pytest.mark.parametrize("adapter", ["claude", "codex", "native"])
async def test_a_commands_change_and_one_between_two_turns_are_kept(adapter, scripted_model, folder, file):
    read, write, done = testing.read("a"), testing.write("a", "new\n"), testing.say("Done.")
    scripted_model.script(read, testing.shell("echo two >> a"), write, read, done, write, read, write, done)
    async with create_agent(adapter, repo_path=folder) as agent:
        first = await agent.prompt("Go.")
        assert file.read_text() == "one\ntwo\n"
        assert "has changed since you last read it" in scripted_model.ledger[-1].text
        file.write_text("a person's edit\n")
        second = await agent.prompt("Go on.", resume=first.session_id)
    assert [each.is_error for each in second.tool_calls] == [True, False, False]


async def test_a_vendors_own_write_is_checked_alike(call, context, folder, file):
    def carry_out(name, text):
        arguments = Call("id", name, {"file_path": str(file)}, "own"), folder, context.state
        if not (refusal := before_vendors_write(*arguments)):
            file.write_text(text)
            after_vendors_write(*arguments)
        return refusal

    await call(Read, file_path="a")
    assert [carry_out("Edit", "1\n"), carry_out("Write", "2\n")] == [None, None]
    file.write_text("a person's edit\n")
    assert "Read it again" in carry_out("Write", "3\n")
    assert carry_out("Edit", "a person's edit\n4\n") is None
    assert "Read it again" in carry_out("Write", "5\n")
    await call(Read, file_path="a")
    assert carry_out("Write", "6\n") is None


async def test_an_edit_goes_ahead_but_does_not_count_as_reading(call, file):
    await call(Read, file_path="a")
    file.write_text("one\ntwo\n")
    await call(Edit, file_path="a", old_string="one", new_string="1")
    assert (await call(Write, file_path="a", content="1\n")).is_error
    assert file.read_text() == "1\ntwo\n"


async def test_own_edits_a_touch_and_a_deletion_are_no_change(call, file):
    await call(Read, file_path="a")
    await call(Edit, file_path="a", old_string="one", new_string="1")
    os.utime(file, (1, 1))
    assert not (await call(Write, file_path="a", content="2\n")).is_error
    file.unlink()
    assert not (await call(Write, file_path="a", content="3\n")).is_error


async def test_a_cell_is_not_replaced_by_its_old_place(call, file):
    cells = [{"cell_type": "code", "source": "first"}]
    file.write_text(json.dumps({"cells": cells}))
    await call(NotebookRead, notebook_path="a")
    file.write_text(changed := json.dumps({"cells": [{"cell_type": "code", "source": "new"}, *cells]}))
    assert (await call(NotebookEdit, notebook_path="a", new_source="x", cell_id="cell-0")).is_error
    assert file.read_text() == changed


async def test_bytes_that_read_cannot_show_are_not_written_over(call, file):
    file.write_bytes(b"caf\xe9\n")
    assert "Use Edit" in (await call(Write, file_path="a", content="caf\ufffd\nmore\n")).text
    assert file.read_bytes() == b"caf\xe9\n"


FULL = """
import asyncio, pathlib, resource, threading
from code_agent import ToolContext
from code_agent.tools.builtin import Copy, Edit, Write

resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
context = ToolContext(
    task_id="t", call_id="c", workspace=pathlib.Path.cwd(), cancelled=threading.Event(), env={}, emit=print,
    state={}, exits=None,
)
for tool, arguments in (
    (Write, {"file_path": "a", "content": "x" * 2000}),
    (Edit, {"file_path": "a", "old_string": "one", "new_string": "x" * 2000}),
    (Copy, {"file_path": "other", "destination": "a", "overwrite": True}),
):
    print(asyncio.run(tool.run(arguments, context)).text)
"""


def test_a_write_that_finds_no_room_leaves_the_old_file_whole(folder, file):
    (folder / "other").write_text("x" * 2000)
    said = subprocess.run([sys.executable, "-Bc", FULL], cwd=folder, capture_output=True, text=True)
    assert said.stdout.count("File too large. It was not changed.") == 3, said.stderr
    assert (file.read_text(), sorted(os.listdir(folder))) == ("one\n", ["a", "link", "other"])
