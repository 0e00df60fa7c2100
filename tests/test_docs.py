"""Runs every Python example in the manual, in a small repo, against the scripted model.

A comment `<!-- model: [...] -->` before an example is its script, as JSON; otherwise the model says "Done."
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import code_agent
from code_agent.testing import say
from code_agent.testing.__main__ import _load

ROOT = Path(__file__).parent.parent
ROOT_PAGES = sorted(ROOT.glob("*.md"))
PAGES = [*ROOT_PAGES, *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(?:^<!-- model: ([^\n]*) -->\n)?^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
EXAMPLES = [
    pytest.param(script, code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, (script, code) in enumerate(EXAMPLE.findall(page.read_text()), 1)
]


@pytest.mark.parametrize(("script", "code"), EXAMPLES)
def test_example(scripted_model, tmp_path, script, code):
    if script:
        _load(scripted_model, json.loads(script))
    else:
        scripted_model.script(say("Done."), repeat=True)
    (repo := tmp_path / "repo").mkdir()
    (repo / "app.py").write_text("x = 1\n")
    (example := tmp_path / "test_example.py").write_text(code)
    command = [sys.executable, example]
    if "def test_" in code or "conformance" in code:
        command = [sys.executable, "-m", "pytest", example, "-k", "test_the_agent or test_one_edit"]
        command += ["-o", "asyncio_default_fixture_loop_scope=function"]
    done = subprocess.run(command, cwd=repo, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout


@pytest.mark.parametrize("page", ROOT_PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    """scripts/docs checks the pages in docs/, but MkDocs does not see these."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
        ]


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: code_agent\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted([*listed, "createAgent"]) == sorted(code_agent.__all__)
