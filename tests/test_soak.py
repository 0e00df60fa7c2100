import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("adapter", ["claude", "codex", "native"])
def test_a_short_soak_with_every_kind_of_task_and_fault(adapter):
    soak = [sys.executable, Path(__file__).with_name("soak"), "--adapter", adapter]
    done = subprocess.run([*soak, "--tasks", "14", "--at-once", "4"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "'completed'" in done.stdout and " 0 problems" in done.stdout
