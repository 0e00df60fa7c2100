import asyncio
import os
import resource

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from code_agent.tools.builtin import Edit, MultiEdit, Write, preview
from code_agent.tools.builtin.declare import readable
from code_agent.tools.builtin.replacing import replace


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (
            b"\xef\xbb\xbfa\r\nb\r\nc\r\ncaf\xe9\r\n",
            "a\nb",
            "A\nB",
            b"\xef\xbb\xbfA\r\nB\r\nc\r\ncaf\xe9\r\n",
        ),
        (
            b"caf\xe9 = 1\r\n\x93\r\n",
            "caf\ufffd = 1\n\ufffd",
            "caf\ufffd = 2\n\ufffd",
            b"caf\xe9 = 2\r\n\x93\r\n",
        ),
        (b"\x93a\x94\n", "\ufffda\ufffd", "\ufffdb\ufffd", b"\x93b\x94\n"),
        (b"a\r\nb\nc\r\nd\n", "a\nb\nc\nd", "A\nb\nc\nD", b"A\r\nb\nc\r\nD\n"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\r\nb\r\n", "\nb", "\nc\nd", b"a\r\nc\r\nd\r\n"),
        (b"a\r\nb\r\n", "a\r\n", "a\n", b"a\nb\r\n"),
        (b"f(.*)\\\n", "(.*)\\\n", r"\1\g<0>", rb"f\1\g<0>"),
        (b"", "", "new", b"new"),
    ],
)
async def test_an_edit_keeps_every_other_byte(call, folder, before, old, new, after):
    (folder / "a").write_bytes(before)
    output = await call(Edit, file_path="a", old_string=old, new_string=new)
    assert not output.is_error, output.text
    assert (folder / "a").read_bytes() == after


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.binary(max_size=6), st.sampled_from([b"\n", b"\r\n"])), min_size=1), st.data())
def test_text_copied_from_read_changes_only_what_differs(rows, data):
    lines = [b"<%d>" % n + text.translate(None, b"\r\n<") + end for n, (text, end) in enumerate(rows)]
    changed = data.draw(st.integers(0, len(lines) - 1))
    seen = readable(b"".join(lines[changed:]).decode(errors="surrogateescape")).replace("\r\n", "\n")
    result, _ = replace(b"".join(lines), seen, seen.replace("<", "<<", 1), False)
    lines[changed] = b"<" + lines[changed]
    assert result == b"".join(lines)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("z", "y", "not in the file"),
        ("a", "b", "3 times"),
        ("aa", "b", "2 times"),
        ("", "b", "is empty"),
        ("a", "a", "same"),
    ],
)
async def test_a_bad_edit_changes_nothing(call, folder, old, new, said):
    (folder / "a").write_text("aaa")
    output = await call(Edit, file_path="a", old_string=old, new_string=new)
    assert output.is_error
    assert said in output.text
    assert (folder / "a").read_text() == "aaa"


async def test_multi_edit_is_ordered_and_atomic(call, folder):
    (folder / "a").write_text("a a")
    edits = [
        {"old_string": "a", "new_string": "b", "replace_all": True},
        {"old_string": "b b", "new_string": "c"},
    ]
    failed = await call(MultiEdit, file_path="a", edits=[*edits, {"old_string": "z", "new_string": ""}])
    assert "Edit 3 of 3 failed" in failed.text
    assert (folder / "a").read_text() == "a a"
    assert "Invalid arguments" in (await call(MultiEdit, file_path="a", edits=[{**edits[0], "all": 1}])).text
    await call(MultiEdit, file_path="a", edits=edits)
    assert (folder / "a").read_text() == "c"


async def test_parallel_edits_all_land(call, folder):
    (folder / "a").write_text("".join(f"<{n}>" for n in range(20)))
    await asyncio.gather(*(call(Edit, file_path="a", old_string=f"<{n}>", new_string="x") for n in range(20)))
    assert (folder / "a").read_text() == "x" * 20


async def test_write_makes_folders_and_keeps_modes_and_links(call, folder):
    await call(Write, file_path="deep/er/run.sh", content="one\r\n")
    script = folder / "deep/er/run.sh"
    assert script.read_bytes() == b"one\r\n"
    script.chmod(0o751)
    (folder / "link").symlink_to(script)
    await call(Write, file_path="link", content="two")
    assert (script.read_text(), script.stat().st_mode & 0o777) == ("two", 0o751)
    assert (folder / "link").is_symlink()


async def test_a_write_that_fails_halfway_loses_nothing(call, folder):
    (folder / "a").write_text("precious")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        output = await call(Write, file_path="a", content="x" * 2**21)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "It was not changed" in output.text
    assert [each.read_text() for each in folder.iterdir()] == ["precious"]


async def test_only_regular_files_are_written(call, folder):
    os.mkfifo(folder / "pipe")
    for name in ("pipe", "."):
        assert (await call(Write, file_path=name, content="x")).is_error
        assert (await call(Edit, file_path=name, old_string="a", new_string="b")).is_error
        assert preview("Write", {"file_path": str(folder / name), "content": "x"}) is None
    assert (folder / "pipe").is_fifo()


def test_preview_shows_the_change_and_writes_nothing(folder):
    path = folder / "a"
    assert (
        preview("Write", {"file_path": str(path), "content": "x\n"})
        == f"--- /dev/null\n+++ {path}\n@@ -0,0 +1 @@\n+x\n"
    )
    assert not path.exists()
    path.write_text("a\nb")
    edit = {"file_path": str(path), "old_string": "a", "new_string": "c"}
    assert preview("Edit", edit).endswith("@@\n-a\n+c\n b\n\\ No newline at end of file\n")
    assert path.read_text() == "a\nb"
    assert preview("Edit", {**edit, "old_string": "z"}) is preview("Edit", {}) is preview("Bash", {}) is None
