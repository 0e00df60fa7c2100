"""What counts is whether a file was ignored at the start."""

import pytest

pytestmark = pytest.mark.usefixtures("baseline")


def kinds(changes):
    return {file.path: file.change for file in changes.files}


@pytest.mark.parametrize("repository", [True, False])
async def test_changing_the_rules_neither_hides_nor_reveals(folder, repository):
    folder.write(
        {".gitignore": "*.log\n", "old.log": "1", "src/a": "1", "venv/.gitignore": "*", "venv/b": "1"}
    )
    if repository:
        folder.commit().age()

    def edit():
        folder.write({".gitignore": "src\nout\n", "out/.gitignore": "*"}).remove("venv/.gitignore")
        folder.write(dict.fromkeys(["old.log", "new.log", "src/a", "out/c", "venv/b", "venv/d"], "2"))

    assert kinds(await folder.track(edit)) == {
        ".gitignore": "modified",
        "src/a": "modified",
        "out/.gitignore": "added",
        "out/c": "added",
    }


@pytest.mark.parametrize("name", ["sub", "[s]u*b\\ ", "two\nlines", "#!"])
async def test_rules_in_subfolders_mean_what_they_mean_to_git(folder, name):
    rules = "\ufeff*.o\r\n!keep.o\n/top\nbuild/ \nx/y\n**/z\nall/**\n"
    rules += "# note\n\\#hash\n\\!bang\nspace\\ \n\n!\n/\n!*.tmp"
    folder.commit({".gitignore": "*.tmp\n", f"{name}/.gitignore": rules})
    leaves = [
        "a.o",
        "keep.o",
        "top",
        "build/f",
        "x/y",
        "z",
        "all/f",
        "# note",
        "#hash",
        "!bang",
        "space ",
        "a.tmp",
    ]
    paths = [f"{parent}{leaf}" for parent in ("", f"{name}/", f"{name}/in/") for leaf in leaves]
    changes = await folder.track(lambda: folder.write(dict.fromkeys(paths, "1")))
    expected = folder.git("ls-files", "-zo", "--exclude-standard").decode().split("\0")[:-1]
    assert 10 < len(expected) < len(paths)
    assert sorted(kinds(changes)) == sorted(expected)


@pytest.mark.parametrize("where", [".config/git/ignore", "named"])
async def test_global_and_private_excludes_apply(folder, home, where):
    home.write(
        {where: "*.swp\n", ".gitconfig": "[core]\nexcludesFile = ~/named\n" if where == "named" else ""}
    )
    folder.commit({".gitignore": "!keep.swp\n"}).write({".git/info/exclude": "private"})
    changes = await folder.track(lambda: folder.write(dict.fromkeys(["a.swp", "keep.swp", "private"], "1")))
    assert kinds(changes) == {"keep.swp": "added"}


async def test_a_nested_repository_keeps_its_own_rules(folder):
    folder.commit().sub("inner").commit({".gitignore": "/a\n"}).write({".git/info/exclude": "b\n"})
    changes = await folder.track(lambda: folder.write(dict.fromkeys(["a", "b", "inner/a", "inner/b"], "1")))
    assert kinds(changes) == {"a": "added", "b": "added"}


async def test_a_tracked_file_counts_although_a_rule_matches_it(folder):
    folder.commit({"dist/a": "1"}).commit({".gitignore": "dist\n"}).age()
    changes = await folder.track(lambda: folder.write({"dist/a": "2", "dist/b": "2"}))
    assert kinds(changes) == {"dist/a": "modified"}


async def test_ignored_files_that_a_file_tool_names_are_in_the_patch(folder, start):
    folder.commit({".gitignore": "*.env\nout/\nnew/\n", "old.env": "1\n", "out/old": "2\n"})
    before, tracker = folder.tree(), await start(folder)
    folder.write({"copied.env": "by a command\n", "new/built": "by a command\n"})
    names = ["old.env", "out/old", "out/fresh", "copied.env", "new/built"]
    for text in ("first\n", "second\n"):
        await tracker.step([folder / name for name in names])
        folder.write(dict.fromkeys(names, text))
        assert len(await tracker.step([folder / name for name in names])) == len(names)
    folder.write({"old.env": "by a command\n"})
    await tracker.step()
    changes = await tracker.finish()
    assert kinds(changes) == {name: "modified" if "old" in name else "added" for name in names}
    await folder.check(changes.patch, before)
