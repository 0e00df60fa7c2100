"""Test your own code with no key: only the model is scripted. Run it with: pytest test_integration.py"""

import pytest

from code_agent import TaskError, create_agent
from code_agent.testing import fail, say, write


def add_changelog(folder):
    """The code under test."""
    agent = create_agent("native", tools={"deny": ["Bash", "Edit(LICENSE)"]})
    result = agent.prompt_sync("Start a changelog", repo_path=folder)
    result.raise_for_status()
    return [file.path for file in result.files]


def test_the_licence_is_safe(scripted_model, tmp_path):
    scripted_model.script(write("LICENSE", "Mine.\n"), write("CHANGELOG.md", "# Changes\n"), say("Done."))

    assert add_changelog(tmp_path) == ["CHANGELOG.md"]
    assert "Permission denied" in scripted_model.ledger[1].tool_results[0]


def test_a_bad_key_is_raised(scripted_model, tmp_path):
    scripted_model.script(fail(401))

    with pytest.raises(TaskError, match="auth"):
        add_changelog(tmp_path)
