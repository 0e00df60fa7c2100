"""What a patch does with files that are too large for it. The limits are lowered."""

import pytest

from code_agent._workspace import comparing, index, sizes, snapshot
from code_agent._workspace.patch import left_out
from code_agent._workspace.undo import undo
from code_agent.errors import ConfigError

BIG = "0123456789\n" * 2000


@pytest.mark.parametrize("committed", [True, False])
async def test_a_large_file_is_only_named(folder, baseline, monkeypatch, committed):
    monkeypatch.setattr(sizes, "MAX_FILE_BYTES", len(BIG) - 1)
    files = {"same": BIG, "grown": BIG, 'gone "é\n': BIG, "shrunk": BIG, "small": "1\n"}
    folder.commit(files).age() if committed else folder.write(files)

    def edit():
        folder.write({"grown": BIG + "x", "a b /new": BIG, "shrunk": "", "small": "2\n"}).remove('gone "é\n')

    changes = await folder.track(edit)
    large = {"a b /new": "added", 'gone "é\n': "deleted", "grown": "modified", "shrunk": "modified"}
    assert {file.path: file.change for file in changes.files} == {**large, "small": "modified"}
    assert left_out(changes.patch) == [name.encode() for name in large]
    after = folder.tree()
    with pytest.raises(ConfigError, match="lacks the content of a b /new"):
        await undo(folder.path, changes.patch)
    for name in ("small", *large):  # git refuses each large file, and takes the rest
        folder.git("apply", "-R", f"--include={name}", stdin=changes.patch, check=name == "small")
    assert folder.tree() == {**after, "small": ("file", b"1\n")}


async def test_the_largest_files_make_way_for_the_rest(folder, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_PATCH_BYTES", 7 * len(BIG))
    monkeypatch.setattr(comparing, "_ALL_TEXT_BYTES", 4 * len(BIG))
    changes = await folder.track(lambda: folder.write({str(times): BIG * times for times in (1, 2, 3, 4)}))
    assert [file.binary for file in changes.files] == [False, False, True, True]
    assert left_out(changes.patch) == [b"4"]


async def test_borrowed_versions_are_copied_a_few_at_a_time(folder, monkeypatch):
    monkeypatch.setattr(snapshot, "SMALL_FILES", -1)
    monkeypatch.setattr(index, "_KEPT_AT_ONCE", 2 * len(BIG))
    batches, copy = [], index.Index._copy
    monkeypatch.setattr(index.Index, "_copy", lambda *args: (batches.append(len(args[1])), copy(*args)))
    folder.commit({name: BIG + name for name in "abcde"}).age()
    await folder.round_trip(lambda: [folder.remove(name) for name in "abcde"])
    assert batches == [2, 2, 1]
