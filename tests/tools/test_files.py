import errno
import os
from pathlib import Path

import pytest

from code_agent.tools.builtin import Copy, Delete, Move, ReadMany, TodoRead, TodoWrite, Tree, preview

both = pytest.mark.parametrize("tool", [Move, Copy], ids=["Move", "Copy"])


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {str(each.relative_to(folder)): each.read_text() for each in folder.rglob("*") if each.is_file()}


async def test_delete_takes_a_file_or_a_link_itself(call, folder):
    fill(folder, {"a": "a", "sub/b": "b"})
    for name, target in {"to-folder": "sub", "to-file": "sub/b", "dangling": "gone"}.items():
        (folder / name).symlink_to(target)
    for name in ("a", "to-folder/", "to-file", "dangling"):
        assert not (await call(Delete, file_path=name)).is_error
    assert os.listdir(folder) == ["sub"] and contents(folder) == {"sub/b": "b"}
    assert "use Bash" in (await call(Delete, file_path="sub")).text
    assert "No such file" in (await call(Delete, file_path="a")).text


@both
async def test_the_bytes_and_the_mode_arrive_in_a_new_folder(tool, call, folder):
    (folder / "a").write_bytes(data := b"\xff\r\n\0" * 2**19)
    (folder / "a").chmod(0o771)
    assert not (await call(tool, file_path="a", destination="new/b")).is_error
    assert ((folder / "new/b").read_bytes(), (folder / "new/b").stat().st_mode & 0o777) == (data, 0o771)
    assert (folder / "a").exists() == (tool is Copy) and os.listdir(folder / "new") == ["b"]


@both
async def test_links_are_not_followed_at_either_end(tool, call, folder):
    fill(folder, {"a": "a", "b": "b"})
    (folder / "from").symlink_to("a")
    (folder / "to").symlink_to("b")
    assert not (await call(tool, file_path="from", destination="to", overwrite=True)).is_error
    assert os.readlink(folder / "to") == "a" and contents(folder).items() >= {("a", "a"), ("b", "b")}


@both
@pytest.mark.parametrize(
    ("source", "destination", "overwrite", "reason"),
    [
        ("a", "sub/b", False, "set overwrite"),
        ("a", "dangling", False, "set overwrite"),
        ("a", "sub", True, "is a folder"),
        ("a", "new/", True, "add the file's name"),
        ("sub", "new", True, "use Bash"),
        ("a", "./a", True, "same file"),
        ("link", "a", True, "same file"),
        ("pipe", "new", True, "pipe"),
        ("gone", "new", True, "No such file"),
    ],
)
async def test_a_refusal_changes_nothing(tool, source, destination, overwrite, reason, call, folder):
    fill(folder, {"a": "a", "sub/b": "b"})
    (folder / "link").symlink_to("a")
    (folder / "dangling").symlink_to("gone")
    os.mkfifo(folder / "pipe")
    before = contents(folder)
    output = await call(tool, file_path=source, destination=destination, overwrite=overwrite)
    assert output.is_error and reason in output.text and contents(folder) == before


async def test_a_move_crosses_file_systems(call, folder, monkeypatch):
    def replace(path, target):
        if path.parent != target.parent:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        os.replace(path, target)

    monkeypatch.setattr(Path, "replace", replace)
    fill(folder, {"a": "a"})
    await call(Move, file_path="a", destination="disk/a")
    assert contents(folder) == {"disk/a": "a"}


async def test_a_cancelled_copy_leaves_nothing(call, context, folder):
    fill(folder, {"a": "a", "b": "b"})
    context.cancelled.set()
    assert (await call(Copy, file_path="a", destination="b", overwrite=True)).is_error
    assert contents(folder) == {"a": "a", "b": "b"}


RENAMED = "rename from a\nrename to new\n"
DELETED = "--- b\n+++ /dev/null\n@@ -1 +0,0 @@\n-old\n"
NO_HUNK = {"old_string": "", "new_string": ""}


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("Delete", {"file_path": "b"}, DELETED),
        ("Delete", {"file_path": "binary"}, "Binary files binary and /dev/null differ\n"),
        ("Delete", {"file_path": "empty"}, "--- empty\n+++ /dev/null\n"),
        ("Delete", {"file_path": "gone"}, None),
        ("Move", {"file_path": "a", "destination": "new"}, RENAMED),
        ("Move", {"file_path": "a", "destination": "b"}, None),
        (
            "Move",
            {"file_path": "empty", "destination": "b", "overwrite": True},
            "rename from empty\nrename to b\n--- b\n+++ b\n@@ -1 +0,0 @@\n-old\n",
        ),
        (
            "Copy",
            {"file_path": "b", "destination": "new"},
            "copy from b\ncopy to new\n--- /dev/null\n+++ new\n@@ -0,0 +1 @@\n+old\n",
        ),
        ("Edit", {"file_path": "b", **NO_HUNK, "delete": True}, DELETED),
        ("Edit", {"file_path": "a", **NO_HUNK, "move_to": "new"}, RENAMED),
        (
            "Edit",
            {"file_path": "a", "old_string": "2", "new_string": "two", "move_to": "new"},
            f"{RENAMED}--- a\n+++ new\n@@ -1,4 +1,4 @@\n 1\n-2\n+two\n 1\n 12\n",
        ),
        ("Write", {"file_path": "new", "content": "two", "moved_from": "a"}, RENAMED),
        (
            "Edit",
            {"file_path": "a", "old_string": "2\n@@\n1\n@@\n", "new_string": "two\n@@\n\n@@\nend"},
            "--- a\n+++ a\n@@ -1,4 +1,4 @@\n 1\n-2\n-1\n+two\n 12\n+end\n",
        ),
        ("Edit", {"file_path": "a", "old_string": "1\n@@\n12", "new_string": "x\n@@\ny"}, None),
    ],
)
def test_previews(name, arguments, expected, folder, monkeypatch):
    fill(folder, files := {"a": "1\n2\n1\n12\n", "b": "old\n", "binary": "\0", "empty": ""})
    monkeypatch.chdir(folder)
    assert preview(name, arguments) == expected
    assert contents(folder) == files


async def test_read_many_goes_on_past_a_failure(call, folder, png):
    fill(folder, {"a": "one\n"})
    (folder / "b.png").write_bytes(png)
    output = await call(ReadMany, file_paths=["gone", "a", "a", "b.png"])
    assert output.text.startswith(
        "==> gone <==\n(Not read: No such file or directory)\n\n==> a <==\n     1\tone"
    )
    assert not output.is_error and output.text.count("one\n") == 1 and len(output.images) == 1
    assert (await call(ReadMany, file_paths=["gone"])).is_error
    assert (await call(ReadMany, file_paths=[])).is_error


async def test_read_many_names_what_does_not_fit(call, folder, png):
    fill(folder, dict.fromkeys("abc", ("x" * 99 + "\n") * 400))
    assert (await call(ReadMany, file_paths=list("abc"))).text.endswith("ask again for: b, c)")
    for name in "defg":
        (folder / name).write_bytes(png)
        os.truncate(folder / name, 20 * 2**20)
    output = await call(ReadMany, file_paths=list("defg"))
    assert output.text.endswith("ask again for: g)") and len(output.images) == 3


async def test_tree_leaves_out_what_is_ignored_or_hidden(call, folder):
    names = ["src/a.py", "src/deep/b.py", "src/deep/er/c.py", "src.txt", "build/x", "secret/key"]
    fill(folder, {".gitignore": "build/\n", **dict.fromkeys(names, "x")})
    hidden = {"unreadable": lambda path: "secret" in path.parts}
    expected = ".gitignore\nsrc/\n  a.py\n  deep/ (2 files)\nsrc.txt"
    assert (await call(Tree, hidden, depth=2)).text == expected
    assert (await call(Tree, path="src/deep")).text == "b.py\ner/\n  c.py"
    assert (await call(Tree, path="src.txt")).is_error


async def test_a_large_tree_loses_depth_first(call, folder):
    fill(folder, {"z": "x", **{f"many/{n}": "x" for n in range(1002)}})
    assert (await call(Tree)).text.startswith("many/ (1002 files)\nz\n(Cut to depth 1")
    assert (await call(Tree, path="many")).text.endswith("(2 more; use Glob to find them.)")


async def test_todo_read_filters_the_last_plan(call):
    assert (await call(TodoRead)).text == "There is no plan yet."
    steps = {"Write code": "completed", "Write tests": "pending", "Ship": "pending"}
    await call(TodoWrite, todos=[{"content": key, "status": value} for key, value in steps.items()])
    assert len((await call(TodoRead)).text.splitlines()) == 3
    assert (await call(TodoRead, status="pending", contains="WRITE")).text == "2. [pending] Write tests"
    assert (await call(TodoRead, status="in_progress")).text == "No step matches."
    assert TodoRead.schema["properties"]["status"]["enum"] == ["pending", "in_progress", "completed"]
