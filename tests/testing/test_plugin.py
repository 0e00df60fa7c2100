"""The fixture, as a project that has installed the package gets it."""

import os
import subprocess
import sys

THEIR_TESTS = """
import os
from pathlib import Path

def test_during(scripted_model, tmp_path):
    assert "THEIR_SECRET" not in os.environ
    assert os.environ.items() >= scripted_model.env.items()
    assert "test_during" in os.environ["PYTEST_CURRENT_TEST"]
    assert Path.home().is_dir() and not Path.home().is_relative_to(tmp_path)
    assert Path(os.environ["CODE_AGENT_HOME"]).is_relative_to(Path.home())
    os.environ["LEFT_BEHIND"] = "1"

def test_after():
    assert os.environ["THEIR_SECRET"] == "made up"
    assert not {"LEFT_BEHIND", "ANTHROPIC_BASE_URL"} & set(os.environ)
"""


def test_the_environment_is_replaced_for_one_test(tmp_path):
    (tmp_path / "test_theirs.py").write_text(THEIR_TESTS)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", f"--basetemp={tmp_path / 'temp'}"],
        cwd=tmp_path,
        env={"PATH": os.defpath, "HOME": str(tmp_path), "THEIR_SECRET": "made up"},
        capture_output=True,
        text=True,
    )
    assert "2 passed" in done.stdout, done.stdout + done.stderr
