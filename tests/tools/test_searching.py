import os
import subprocess

import pytest

from code_agent._system.programs import find_program
from code_agent.tools.builtin import Glob, Grep, engines


@pytest.fixture(autouse=True, params=["rg", "git"])
def engine(request, monkeypatch):
    assert find_program(request.param)
    monkeypatch.setattr(
        engines, "find_program", lambda name: find_program(name) if name == request.param else None
    )
    return request.param


def git(folder, *words):
    subprocess.run(["git", *words], cwd=folder, env={"PATH": os.defpath}, check=True, capture_output=True)


def lay(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.fixture(params=["repo", "plain"])
def tree(request, folder):
    if request.param == "repo":
        git(folder, "init")
        lay(folder, {".git/note": "needle\n"})
    lay(folder.parent, {"outside/secret.py": "needle\n", ".gitignore": "*\n"})
    names = [
        ".hidden",
        "a.py",
        "src/b.py",
        "src/deep/c.ts",
        "src/x.log",
        "vendor/v.py",
        "inner/i.py",
        "skip.py",
    ]
    lay(folder, dict.fromkeys(names, "needle\n"))
    lay(
        folder,
        {".gitignore": "*.log\nvendor/\nskip.py\n", ".ignore": "a.py\n", "bin": b"\0needle\n", "empty": ""},
    )
    git(folder / "inner", "init")
    (folder / "link").symlink_to(folder.parent / "outside")
    (folder / "link.py").symlink_to(folder.parent / "outside/secret.py")
    os.mkfifo(folder / "pipe")
    return request.param


async def found(call, tool=Grep, within=None, **arguments):
    output = await call(tool, within, **arguments)
    assert not output.is_error, output.text
    return output.text.split("\n")


async def test_grep_walks_hidden_files_but_not_ignored_binary_or_linked_ones(call, tree):
    assert await found(call, pattern="need+le") == [
        ".hidden",
        "a.py",
        "inner/i.py",
        "src/b.py",
        "src/deep/c.ts",
    ]


async def test_glob_walks_the_same_files_with_binary_and_empty_ones(call, tree):
    assert sorted(await found(call, Glob, pattern="**/*")) == [
        *(
            ".gitignore",
            ".hidden",
            ".ignore",
            "a.py",
            "bin",
            "empty",
            "inner/i.py",
            "src/b.py",
            "src/deep/c.ts",
        )
    ]


@pytest.mark.parametrize(
    ("glob", "names"),
    [
        ("*.py", ["a.py", "inner/i.py", "src/b.py"]),
        ("./*.py", ["a.py"]),
        ("src/*", ["src/b.py"]),
        ("src/**", ["src/b.py", "src/deep/c.ts"]),
        ("src/**/*.{py,ts}", ["src/b.py", "src/deep/c.ts"]),
        ("**/.hid*", [".hidden"]),
        ("{a,src/b}.py", ["a.py", "src/b.py"]),
    ],
)
async def test_globs(call, tree, glob, names):
    assert await found(call, pattern="needle", glob=glob) == names
    assert sorted(await found(call, Glob, pattern=glob)) == names


async def test_a_negated_glob(call, tree):
    assert await found(call, pattern="needle", glob="!*.py") == [".hidden", "src/deep/c.ts"]


async def test_ignored_paths_are_searched_when_named(call, tree):
    assert await found(call, pattern="needle", path="vendor") == ["vendor/v.py"]
    assert await found(call, pattern="needle", path="src/x.log") == ["src/x.log"]
    assert await found(call, pattern="absent", path="src/x.log") == ["No matches."]
    assert await found(call, Glob, pattern="*", path="vendor") == ["vendor/v.py"]


async def test_a_subfolder_follows_the_repos_ignore_rules(call, folder):
    git(folder, "init")
    lay(folder, {".gitignore": "*.log\n", "src/a.py": "x\n", "src/a.log": "x\n", "b.py": "x\n"})
    assert await found(call, pattern="x", path="src", output_mode="content") == ["src/a.py:1:x"]


async def test_globs_stay_inside_path(call, tree, folder):
    for glob in ["../outside/*", f"{folder.parent}/outside/*", "src/../../outside/*"]:
        assert "leads outside" in (await call(Glob, pattern=glob)).text
        assert "leads outside" in (await call(Grep, pattern="needle", glob=glob)).text
    for glob in ["{..,x}/outside/*", "link/*", "--follow"]:
        assert await found(call, Glob, pattern=glob) == ["No files found."]
    assert await found(call, Glob, pattern=f"{folder}/src/*.py") == ["src/b.py"]
    assert await found(call, Glob, pattern=f"{folder}/*.py") == ["a.py"]


@pytest.mark.parametrize("mode", ["files_with_matches", "content", "count"])
async def test_unreadable_files_are_left_out(call, folder, mode):
    lay(folder, {".env": "KEY=1\n", "a": "KEY\n"})
    within = {"unreadable": lambda path: path == folder / ".env"}
    assert [line[0] for line in await found(call, Grep, within, pattern="KEY", output_mode=mode)] == ["a"]
    assert await found(call, Glob, within, pattern="*") == ["a"]


async def test_content_context_and_counts(call, folder):
    lay(folder, {"a": "1\nHit\n3\n4\n5\nhit\r\n", "b": b"\xef\xbb\xbfhit caf\xe9"})
    assert await found(call, pattern="hit", output_mode="content", **{"-i": True, "-C": 1}) == [
        *("a-1-1", "a:2:Hit", "a-3-3", "--", "a-5-5", "a:6:hit", "--", "b:1:hit caf\ufffd")
    ]
    assert await found(call, pattern="Hit", output_mode="content", **{"-n": False, "-A": 1}) == [
        "a:Hit",
        "a-3",
    ]
    assert await found(call, pattern=r"(?i)h\wt", output_mode="count") == ["a:2", "b:1"]
    assert await found(call, pattern="H(?=it)", output_mode="count") == ["a:1"]


async def test_odd_names_and_patterns_are_only_text(call, folder):
    names = ["-", "--pre=x", ":(top)a", "a b*", "new\nline", "é"]
    lay(folder, dict.fromkeys(names, "--files é\n"))
    output = await call(Grep, pattern="--files É", output_mode="content", **{"-i": True})
    assert output.text == "\n".join(f"{name}:1:--files é" for name in names)


async def test_paging_crosses_batches(call, folder):
    lay(folder, {f"{number:03}": "x\nx\n" for number in range(450)})
    lines = await found(call, pattern="x", output_mode="content", offset=399, head_limit=2)
    assert lines[:2] == ["199:2:x", "200:1:x"]
    assert "offset=401" in lines[2]
    assert await found(call, pattern="x", offset=449) == ["449"]
    assert "250 more" in (await found(call, Glob, pattern="*"))[-1]


async def test_a_long_line_is_cut(call, folder):
    lay(folder, {"a": "x" * 3_000_000 + "\nx\n"})
    assert await found(call, pattern="x", output_mode="content") == [f"a:1:{'x' * 500}… (line cut)", "a:2:x"]


async def test_glob_puts_the_latest_first(call, folder):
    lay(folder, {"a": "", "b": ""})
    os.utime(folder / "a", (0, 0))
    assert await found(call, Glob, pattern="*") == ["b", "a"]


async def test_multiline_needs_ripgrep(call, folder, engine):
    lay(folder, {"a": "one\ntwo\n"})
    output = await call(Grep, pattern="one.two", multiline=True, output_mode="content")
    assert ("a:1:one\na:2:two" if engine == "rg" else "needs ripgrep") in output.text


async def test_config_changes_nothing_and_runs_nothing(call, folder, monkeypatch):
    git(folder, "init")
    lay(folder, {"src/a": "x\n", ".gitattributes": "* diff=d\n", "rc": "--invert-match\n"})
    git(folder, "add", ".")
    for key in ("core.fsmonitor", "diff.d.textconv", "core.pager"):
        git(folder, "config", key, f"touch {folder}/ran #")
    for key in ("grep.fullName", "grep.column", "grep.lineNumber", "submodule.recurse"):
        git(folder, "config", key, "true")
    monkeypatch.setenv("RIPGREP_CONFIG_PATH", str(folder / "rc"))
    assert await found(call, pattern="x", path="src", output_mode="content") == ["src/a:1:x"]
    assert not (folder / "ran").exists()


async def test_bad_input(call, tree):
    for arguments, said in [
        ({"pattern": "("}, "The search failed"),
        ({"pattern": "a\0"}, "NUL"),
        ({"pattern": "x", "path": "absent"}, "No such file"),
        ({"pattern": "x", "path": "pipe"}, "only regular files"),
        ({"pattern": "x", "glob": "{1..99999}"}, "too many"),
    ]:
        output = await call(Grep, **arguments)
        assert output.is_error
        assert said in output.text


async def test_an_empty_folder(call):
    assert await found(call, pattern="x") == ["No matches."]
    assert await found(call, Glob, pattern="*") == ["No files found."]
