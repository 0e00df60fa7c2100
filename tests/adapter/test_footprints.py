"""What adapters declare binds every task, and the core itself names no vendor."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import code_agent
from code_agent import ConfigError
from code_agent._system import footprints
from code_agent.adapter import Footprint
from code_agent.testing import call, say

ACME = """
from code_agent.adapter import Footprint

def read(data):
    return [("deny", line) for line in data.decode().splitlines()]

FOOTPRINT = Footprint(
    key_variables=["ACME_LICENCE"],
    home_paths=["acme-login"],
    home_variables=["ACME_DIR"],
    repo_folders=[".acme"],
    instruction_files=["ACME.md"],
    rule_files=[("acme/*.deny", read)],
)
"""
TASK = """
import json, sys
from code_agent import ConfigError, create_agent
try:
    result = create_agent("native").prompt_sync("Go", repo_path=sys.argv[1], permission_mode="auto")
except ConfigError as error:
    sys.exit(str(error))
others = [name for name in sys.modules if name.startswith(("acme", "code_agent_claude"))]
print(json.dumps([result.status, others]))
"""


@pytest.fixture
def workspace(tmp_path):
    (folder := tmp_path / "repo").mkdir()
    return folder


@pytest.fixture
def run_beside_acme(tmp_path, workspace, scripted_model):
    """Runs a task on the native loop in a new process, with a third party's adapter installed."""

    def run(footprint, **env):
        site = tmp_path / "site"
        files = {
            "acme/__init__.py": "import a_vendor_package_that_is_not_installed",
            "acme/footprint.py": footprint,
            "acme-1.dist-info/METADATA": "Name: acme\nVersion: 1\n",
            "acme-1.dist-info/entry_points.txt": "[code_agent.adapters]\nacme = acme.adapter:Acme\n",
        }
        put(site, files)
        env = {**os.environ, "PYTHONPATH": str(site), **env}
        return subprocess.run(
            [sys.executable, "-c", TASK, workspace], env=env, capture_output=True, text=True
        )

    return run


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize("declared", [True, False])
def test_a_third_partys_footprint_binds_a_task_on_another_adapter(
    run_beside_acme, scripted_model, workspace, declared
):
    put(Path.home(), {"acme-login": "login-1\n", "elsewhere/login": "login-2\n"})
    put(
        workspace, {"ACME.md": "Acme's advice", "acme/a.deny": "Read(./private.txt)", "private.txt": "text-3"}
    )
    scripted_model.script(
        call("Bash", command="cat ~/acme-login ~/elsewhere/login private.txt; echo $ACME_LICENCE"),
        call("Bash", command="mkdir .acme && echo x > .acme/by-command.json"),
        call("Write", file_path="sub/.acme/by-tool.json", content="x"),
        say("Done."),
    )
    footprint = ACME if declared else f"{ACME}\nFOOTPRINT = Footprint()"
    done = run_beside_acme(footprint, ACME_LICENCE="value-4", ACME_DIR=str(Path.home() / "elsewhere"))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == ["completed", []]  # their packages were not imported
    sent = json.dumps(scripted_model.ledger[-1].body)
    secrets = ["login-1", "login-2", "text-3", "value-4"]
    assert [each for each in secrets if each in sent] == ([] if declared else secrets)
    planted = [".acme/by-command.json", "sub/.acme/by-tool.json"]
    assert [each for each in planted if (workspace / each).exists()] == ([] if declared else planted)
    assert ("Acme's advice" in sent) == declared


def test_no_task_starts_if_a_footprint_cannot_be_loaded(run_beside_acme, scripted_model):
    done = run_beside_acme("import a_vendor_package_that_is_not_installed")
    assert re.match(r"Cannot load \S+/acme/footprint.py, .* No module named", done.stderr)
    assert not scripted_model.ledger


def test_nothing_goes_unprotected_for_lack_of_our_own_entry_points(monkeypatch):
    monkeypatch.setattr(footprints, "adapter_entries", tuple)
    with pytest.raises(ConfigError, match="not registered"):
        footprints.all_footprints.__wrapped__()


@pytest.mark.parametrize(
    "fields",
    [
        {"home_paths": ".acme"},
        {"home_paths": ["~/.acme"]},
        {"repo_folders": [".Acme"]},
        {"repo_folders": [".acme/hooks"]},
    ],
)
def test_a_declaration_that_would_protect_nothing_is_refused(fields):
    with pytest.raises((TypeError, ValueError), match=next(iter(fields))):
        Footprint(**fields)


VENDOR = re.compile(r"(?i)\w*(claude|codex|anthropic|openai)\w*")
REMAINING = {
    # The public names, which are loaded on first use.
    "__init__.py": {"code_agent_claude", "code_agent_codex", "ClaudeCodeAgent", "CodexAgent"},
    # The documented fields of `Auth`.
    "options": {"anthropic_api_key", "openai_api_key"},
    # The value with which OPENAI_API_TYPE is off.
    "adapter/accounts.py": {"openai"},
    # The settings of an editor's extension, beside those of other extensions.
    "permissions/autorun.py": {"claude"},
    # Help and advice.
    "cli": {"claude", "codex", "Claude", "Codex", "OPENAI_BASE_URL"},
}


def test_the_core_names_no_vendor():
    """Docstrings and comments may, and so may the example in an error's message."""
    core, found = Path(code_agent.__file__).parent, {}
    for file in core.rglob("*.py"):
        name = file.relative_to(core).as_posix()
        if name.startswith("testing/"):  # the scripted model speaks the vendors' protocols
            continue
        tree = ast.parse(file.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = ""
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                node.value = node.value.partition(", such as ")[0]
        place = next((each for each in REMAINING if name.startswith(each)), name)
        found.setdefault(place, set()).update(each[0] for each in VENDOR.finditer(ast.unparse(tree)))
    assert {
        place: more for place, words in found.items() if (more := words - REMAINING.get(place, set()))
    } == {}
