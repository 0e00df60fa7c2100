"""Codex's patch format, against the program that applies it."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from code_agent_codex import bundled, patcher
from code_agent_codex.patches import parse, render

from .damage import assert_linear, fuzz, spliced, splices, texts

FILES = {"a": "one\ntwo\n", "b": "one\n", "secret": "one\n"}
SECTIONS = [
    "*** Add File: c\n+new",
    "*** Delete File: b",
    "*** Update File: a\n@@\n one\n-two\n+2\n*** End of File",
    "*** Update File: a\n*** Move to: d\n@@\n-one\n+1",
    "*** Update File: b\n@@\n-one\n+*** Delete File: secret",
    "*** Update File: b\n@@\n-one\n+1\n *** Delete File: secret",
]
# With no slash, dot or tilde, every path stays in the test's folder.
BLANKS = [*" \t\r\n\x0b\x0c\x1c\x85\xa0\u2028\u3000\ufeff\0\ud800", ""]
PIECES = [
    *BLANKS,
    *"+#?%:|\"'",
    "%61",
    "@@",
    "*** End Patch",
    "*** Move to: secret",
    "*** Delete File: secret",
]
BODIES = st.lists(st.sampled_from(SECTIONS), min_size=1, max_size=2).map("\n".join)
BLANK = texts(*BLANKS, most=2)


@st.composite
def padded(draw):
    """Blanks where a path or a header starts and ends, which Rust and Python trim differently."""
    body = draw(BODIES).replace(": ", ": " + draw(BLANK), draw(st.integers(0, 2)))
    lines = body.split("\n")
    at = draw(st.integers(0, len(lines) - 1))
    lines[at] = draw(BLANK) + lines[at] + draw(BLANK)
    return "\n".join(lines)


PATCHES = (st.builds(spliced, BODIES, splices(*PIECES)) | padded()).map(
    "*** Begin Patch\n{}\n*** End Patch".format
)


@pytest.fixture(scope="module")
def apply(tmp_path_factory):
    root = tmp_path_factory.mktemp("patches")
    program = patcher.program(bundled.codex(), root)

    def apply(sections, files):
        folder = Path(tempfile.mkdtemp(dir=root))
        for name, text in files.items():
            (folder / name).write_bytes(text.encode())
        patch = render(sections).encode(errors="replace")
        subprocess.run([program], input=patch, env={}, cwd=folder, capture_output=True)
        after = {name: (folder / name).read_bytes().decode() for name in os.listdir(folder)}
        shutil.rmtree(folder)
        return after

    return apply


@fuzz(250)
@given(PATCHES)
@example("*** Begin Patch\n*** Delete File: sec\tret\n*** End Patch")
@example("*** Begin Patch\n*** Delete File:  secret\n*** End Patch")
@example("*** Begin Patch\n*** Update File: b\n*** Move to: \tsecret\n@@\n-one\n+1\n*** End Patch")
@example("*** Begin Patch\n*** Add File: c\0\n+new\n*** End Patch")
@example("*** Begin Patch\n*** Add File: c\ud800\n+new\n*** End Patch")
def test_codex_touches_only_the_paths_that_were_reported(apply, patch):
    try:
        sections = parse(patch)
    except ValueError as error:
        assert str(error).startswith(("it ", "line "))
        return
    reported = {arguments["file_path"] for each in sections for _, arguments in each.calls()}
    assert all(os.path.realpath(path) for path in reported)  # as the gate does
    after = apply(sections, FILES)
    assert {name for name in FILES | after if FILES.get(name) != after.get(name)} <= reported


@fuzz(40)
@given(texts("x", " ", "\n", "+", "@@", "*** End Patch", "*** Delete File: secret", "\u2028", "\x0c"))
def test_an_approvers_text_stays_text(apply, content):
    [section] = parse("*** Begin Patch\n*** Add File: c\n+new\n*** End Patch")
    rewritten = section.rewritten([{"file_path": "c", "content": f"{content}x\n"}])
    assert apply([rewritten], FILES) == FILES | {"c": f"{content}x\n"}


@pytest.mark.parametrize("piece", ["@@\n-a\n+b\n", "*** Update File: a\n", "    "])
def test_time_grows_with_the_patch(piece):
    def work(n):
        with suppress(ValueError):
            for section in parse(f"*** Begin Patch\n*** Update File: a\n{piece * n}\n*** End Patch"):
                section.calls()

    assert_linear(work, 8000)
