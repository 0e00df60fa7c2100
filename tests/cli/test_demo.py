import os
import re
import sys
from pathlib import Path

import pytest


def verdicts(done):
    return dict(re.findall(r"^(\w+) +(ok|FAILED|skipped):", done.stdout, re.M))


@pytest.mark.parametrize("bwrap", [None, "/bin/false"])
def test_every_adapter_fixes_the_sample_with_nothing_of_the_users(cli, scripted_model, bwrap):
    cli.config("not even TOML")
    home = Path(os.environ["HOME"])
    before = set(home.rglob("*"))
    done = cli("demo", CODE_AGENT_BWRAP=bwrap, cold=not bwrap)
    assert verdicts(done) == {"claude": "ok", "codex": "ok", "native": "ok"}, done.stdout
    assert (done.returncode, done.stderr) == (0, "")
    assert "The model in this demo is scripted" in done.stdout
    assert ("No sandbox" in done.stdout) == bool(bwrap and sys.platform == "linux")
    assert (scripted_model.ledger, set(home.rglob("*"))) == ([], before)


IDLE = """
from contextlib import asynccontextmanager
from code_agent import Adapter, Capabilities, ConfigError
from code_agent.adapter import Credentials

class Idle(Adapter):
    name, capabilities = "idle", Capabilities("idle")
    def credentials(self, options): return Credentials("nowhere")
    def installed(self): pass
    async def turn(self, prompt): pass
    @asynccontextmanager
    async def open(self, setup, host): yield self

class Absent(Idle):
    name = "absent"
    def installed(self): raise ConfigError("Run: pip install absent")
"""


def test_an_adapter_that_completes_without_fixing_anything_fails_the_demo(cli, tmp_path):
    (tmp_path / "idle.py").write_text(IDLE)
    info = tmp_path / "idle-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: idle\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[code_agent.adapters]\nidle = idle:Idle\nabsent = idle:Absent\n")
    done = cli("demo", PYTHONPATH=str(tmp_path))
    assert (done.returncode, verdicts(done)["native"]) == (1, "ok")
    assert "idle    FAILED: the test still fails on disk." in done.stdout
    assert "absent  skipped: Run: pip install absent" in done.stdout
