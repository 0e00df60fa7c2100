"""Past each limit comes a clear refusal, in a program whose memory and CPU time are capped."""

import json
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from code_agent.testing import call, edit, read, say, shell, write

MB, GB = 2**20, 2**30
PNG = b"\x89PNG\r\n\x1a\n"
PRELUDE = """
import asyncio, json, resource
resource.setrlimit(resource.RLIMIT_DATA, (768 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from pathlib import Path
from code_agent import *
agent = create_agent("native", sandbox="external")

def tell(result):
    print(json.dumps([result.status, str(result.error), [file.path for file in result.files]]))

def refusal(work):
    try:
        asyncio.run(work())
    except ConfigError as error:
        print(json.dumps(str(error)))
"""


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "work").mkdir()
    (path / "app.py").write_text("x = 1\n")
    return path


@pytest.fixture
def capped(folder, scripted_model):
    """Runs a program in the folder, and gives the JSON lines that it printed."""

    def run(program, **options):
        argv = [sys.executable, "-c", PRELUDE + program]
        done = subprocess.run(argv, cwd=folder, capture_output=True, text=True, **options)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


def sparse(path, size=40 * GB, start=b""):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(start)
    os.truncate(path, size)
    return path


def stamps(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*")}


def test_a_large_input_is_refused_before_any_work(capped, folder, scripted_model):
    for name in ("huge.png", "huge.toml", "huge.jsonl"):
        sparse(folder / name, start=PNG)
    sparse(folder / "full.png", 20 * MB, PNG)
    sparse(folder / "tiny.png", 100, PNG)
    before = stamps(folder)
    program = """
refusal(lambda: agent.prompt("x" * (2**20 + 1)))
refusal(lambda: Image.from_path("huge.png"))
refusal(lambda: agent.prompt([Image.from_path("tiny.png")] * 101))
refusal(lambda: agent.prompt([Image.from_path("full.png")] * 4))
refusal(lambda: create_agent(Path("huge.toml")))
refusal(lambda: run_batch(agent, "huge.jsonl", "../out"))
"""
    long, images = "longer than 1,048,576 characters", "at most 100 images and 64 MB"
    causes = [long, "larger than 20 MB", images, images, "larger than 1 MB", "larger than 64 MB"]
    for cause, message in zip(causes, capped(program), strict=True):
        assert cause in message
    assert (scripted_model.ledger, stamps(folder)) == ([], before)


def test_endless_standard_input_is_refused(capped, folder):
    program = """
import contextlib, runpy, sys
sys.argv[1:] = ["run", "-", "--adapter", "native"]
with open("said", "w") as said, contextlib.redirect_stderr(said), contextlib.suppress(SystemExit):
    runpy.run_module("code_agent", run_name="__main__")
print(json.dumps(Path("said").read_text()))
"""
    with sparse(folder / "input").open() as endless:
        assert "longer than 1,048,576 characters" in capped(program, stdin=endless)[0]


def test_the_model_is_told_of_a_tools_limit_and_the_task_goes_on(capped, folder, scripted_model):
    sparse(folder / "AGENTS.md", start=b"Be brief.")
    sparse(folder / "huge.png", start=PNG)
    sparse(folder / "huge.pdf", start=b"%PDF-1.7\n")
    sparse(folder / "huge.txt", start=b"a line of text\n" * 1000)
    (folder / "many.txt").write_text("a" * 100_000)
    before = stamps(folder)
    calls = [
        (read("huge.png"), "larger than 20 MB"),
        (read("huge.pdf"), "larger than 256 MB"),
        (call("Read", file_path="huge.txt", limit=2), "continue with offset=3"),
        (edit("huge.txt", "a", "b"), "larger than 64 MB"),
        (call("NotebookRead", notebook_path="huge.txt"), "larger than 64 MB"),
        (
            call("Edit", file_path="many.txt", old_string="a", new_string="b" * 20_000, replace_all=True),
            "larger than 64 MB",
        ),
        (shell("yes | head -c 100000000"), "99970000 bytes left out"),
        (call("wordy"), "The tool ran, but its result is too large. It has 10,000,001 characters"),
        (call("album"), "The tool ran, but its result is too large. One message holds at most 100 images"),
    ]
    scripted_model.script(*(step for step, _ in calls), say("Done."))
    program = f"""
def wordy() -> str:
    return "x" * 10_000_001
def album() -> list:
    return [Image({PNG!r})] * 101
tell(agent.prompt_sync("Go", custom_tools=[wordy, album]))
"""
    assert capped(program) == [["completed", "None", []]]
    last = scripted_model.ledger[-1]
    for (_, cause), told in zip(calls, last.tool_results, strict=True):
        assert cause in told
    assert "Be brief.\n[Cut here. Read " in last.system
    assert stamps(folder) == before


def test_a_large_workspace_can_be_read_but_is_not_written_to_or_copied(capped, folder, scripted_model):
    for number in range(140):
        sparse(folder / f"Videos/{number}.mp4", 120 * MB)
    before = stamps(folder)
    scripted_model.script(read("app.py"), say("Done."), when="Look")
    scripted_model.script(write("app.py", "x = 2\n"), say("Done."), when="Change", repeat=True)
    # The counts and the time are lowered, since that many files would take long to make.
    program = """
from unittest.mock import patch
from code_agent._workspace import sizes
tell(agent.prompt_sync("Look"))
tell(agent.prompt_sync("Change"))
tell(agent.prompt_sync("Change", isolation="worktree"))
for name, value in dict(MAX_UNSAVED_FILES=140, MAX_FILES=140, MAX_LISTING_SECONDS=0).items():
    with patch.object(sizes, name, value):
        tell(agent.prompt_sync("Change"))
"""
    looked, *refused = capped(program)
    assert looked == ["completed", "None", []]
    causes = ["4 GB.*in Videos", "16 GB.*in Videos", "140 of its files.*in Videos", "140 files", "over 0 s"]
    for cause, (status, error, files) in zip(causes, refused, strict=True):
        assert (status, files) == ("failed", [])
        assert re.match(f"limit: The workspace .* is too large: .*{cause}.*gitignore", error)
    assert stamps(folder) == before


def test_a_file_too_large_for_the_patch_is_named_and_kept(capped, folder, scripted_model, tmp_path):
    scripted_model.script(shell("echo 2 >> app.py; truncate -s 40G big"), say("Done."), repeat=True)
    program = f"""
import os
async def main():
    import tempfile
    tempfile.tempdir = {str(tmp_path)!r}
    tell(isolated := await agent.prompt("Go", isolation="worktree"))
    task = await agent.run("Go")
    print(json.dumps([[each.code, each.message] async for each in task.stream if each.type == "error"]))
    tell(result := await task.wait())
    return isolated, result
isolated, result = asyncio.run(main())
refusal(isolated.apply)
asyncio.run(result.undo())
print(json.dumps([os.path.exists("big"), open("app.py").read()]))
asyncio.run(agent.sessions.redo())
"""
    (status, error, files), [[code, warning]], in_place, not_applied, undone = capped(program)
    assert (status, files, in_place) == ("failed", ["app.py", "big"], ["completed", "None", files])
    [kept] = tmp_path.glob("code-agent-kept-*")
    assert error.startswith("limit: ") and str(kept) in error
    assert code == "limit"
    assert all("lacks the content of big" in each for each in (error, warning, not_applied))
    assert undone == [False, "x = 1\n"]
    assert (kept / "big").stat().st_size == (folder / "big").stat().st_size == 40 * GB
    assert (folder / "app.py").read_text() == "x = 1\n2\n"


def test_a_large_file_in_a_backend_is_not_read(capped, tmp_path, scripted_model):
    big = sparse(tmp_path / "store/big")
    scripted_model.script(call("Move", file_path="/big", destination="/moved"), say("Done."))
    program = """
tell(result := create_agent(NativeAgent(backend=FilesystemBackend("../store"))).prompt_sync("Go"))
refusal(result.undo)
"""
    ending, not_undone = capped(program)
    assert ending == ["completed", "None", ["big", "moved"]]
    assert "lacks the content of big, moved" in not_undone
    assert big.with_name("moved").stat().st_size == 40 * GB


def test_the_page_has_the_figures_of_the_code():
    names = """
        prompts.MAX_PROMPT images.MAX_IMAGE_BYTES images.MAX_IMAGES images.MAX_ALL_IMAGE_BYTES
        options.file.MAX_BYTES permissions.repo_rules.MAX_BYTES permissions.repo_rules.MAX_RULES
        options.file._MAX_VALUES batch.lines.MAX_BYTES fleet.agent.MAX_REQUEST
        _workspace.instructions.MAX_BYTES
        _workspace.sizes.MAX_FILES _workspace.sizes.MAX_UNSAVED_FILES _workspace.sizes.MAX_UNSAVED_BYTES
        _workspace.sizes.MAX_LISTING_SECONDS _workspace.sizes.MAX_ISOLATED_BYTES
        _workspace.sizes.MAX_IGNORED_FILE_BYTES _workspace.sizes.MAX_IGNORED_FILES
        _workspace.sizes.MAX_IGNORED_BYTES _workspace.sizes.MAX_IGNORED_SEEN _workspace.sizes.MAX_FILE_BYTES
        _workspace.sizes.MAX_PATCH_BYTES _workspace.comparing._TEXT_BYTES
        _workspace.comparing._ALL_TEXT_BYTES
        events.MAX_EVENT_TEXT backends.protocol.MAX_WHOLE_FILE tools.builtin.reading.MAX_PDF_BYTES
        adapter.arguments.MAX_DEPTH permissions.shell.MAX_LINE permissions.shell.MAX_SECONDS
        tools.builtin.shell.KEPT tools.builtin.fetching.MAX_BYTES tools.functions.MAX_RESULT
        _mcp.results.MAX_TEXT _mcp.results.MAX_IMAGES _mcp.results.MAX_STRUCTURED
        _mcp.stdio.MAX_MESSAGE_BYTES
    """
    places = [name.rsplit(".", 1) for name in names.split()]
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    column = " ".join(re.findall(r"^\|[^|]*\|([^|]*)\|", page, re.MULTILINE))
    stated = [
        int(number.replace(",", "")) * {"MB": MB, "GB": GB}.get(unit, 1)
        for number, unit in re.findall(r"(\d[\d,]*) (\w+)", column)
    ]
    assert stated == [getattr(import_module(f"code_agent.{module}"), name) for module, name in places]
