import os
import tracemalloc

import pytest

from code_agent.tools.builtin import LS, Read


async def test_lines_are_numbered_and_ranged(call, folder):
    (folder / "a").write_bytes(b"\xef\xbb\xbfone\r\ncaf\xe9\nthree\x0cstill\nfour")
    whole = await call(Read, file_path="a")
    assert whole.text == "     1\tone\n     2\tcaf\ufffd\n     3\tthree\x0cstill\n     4\tfour"
    part = await call(Read, file_path="a", offset=2, limit="1", pages=None)
    assert part.text == "     2\tcaf\ufffd\n(There is more; continue with offset=3.)"


async def test_an_offset_past_many_chunks(call, folder):
    (folder / "a").write_text("".join(f"{number}\n" for number in range(1, 500_001)))
    assert (await call(Read, file_path="a", offset=500_000)).text == "500000\t500000"


async def test_a_gigabyte_line_takes_little_memory(call, folder):
    with (folder / "big").open("wb") as file:
        file.write(b"x" * 10_000)
        file.seek(2**30)
        file.write(b"\nlast\n")
    tracemalloc.start()
    try:
        output = await call(Read, file_path="big")
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()
    assert output.text == f"     1\t{'x' * 2000}… (line cut)\n     2\tlast"


async def test_an_image(call, folder, png):
    (folder / "a.dat").write_bytes(png)
    assert [each.data for each in (await call(Read, file_path="a.dat")).images] == [png]


async def test_pdf_pages(call, folder, pdf):
    (folder / "a.pdf").write_bytes(pdf)
    whole = (await call(Read, file_path="a.pdf")).text
    assert "Text 20" in whole
    assert whole.endswith("from page 21.)")
    assert (await call(Read, file_path="a.pdf", pages="22")).text == "--- Page 22 of 22 ---\nText 22"
    for pages, said in [("23", "has 22 pages"), ("3-1", "give a page"), ("0", "give a page")]:
        assert said in (await call(Read, file_path="a.pdf", pages=pages)).text


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"file_path": "absent"}, "No such file"),
        ({"file_path": "."}, "is a folder"),
        ({"file_path": "pipe"}, "only regular files"),
        ({"file_path": os.devnull}, "only regular files"),
        ({"file_path": "binary"}, "is binary"),
        ({"file_path": "broken.pdf"}, "Cannot read the PDF"),
        ({"file_path": "text", "offset": 2}, "fewer than 2 lines"),
        ({"file_path": "text", "limit": -1}, "limit: Input should be greater"),
        ({"path": "text"}, "file_path: Field required"),
    ],
)
async def test_what_cannot_be_read(call, folder, arguments, said):
    os.mkfifo(folder / "pipe")
    (folder / "binary").write_bytes(b"a\0b")
    (folder / "broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    (folder / "text").write_text("one\n")
    output = await call(Read, **arguments)
    assert output.is_error
    assert said in output.text


async def test_ls_marks_kinds_and_hides_the_unreadable(call, folder):
    (folder / "src").mkdir()
    (folder / "link").symlink_to("src")
    (folder / ".env").touch()
    (folder / "a").touch()
    assert (await call(LS, {"unreadable": lambda path: path == folder / ".env"})).text == "a\nlink@\nsrc/"
    assert (await call(LS, path="a")).is_error


async def test_ls_through_a_link_leaves_out_what_is_closed_behind_it(call, folder):
    (home := folder.parent / "elsewhere").mkdir()
    for name in (".closed", "open"):
        (home / name).touch()
    (folder / "link").symlink_to(home)
    listed = await call(LS, {"unreadable": lambda path: path == home / ".closed"}, path="link")
    assert listed.text == "open"
