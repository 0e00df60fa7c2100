import pytest

from code_agent import Memory
from code_agent.testing.conformance.rigging import git


@pytest.fixture
def repo(scripted_model, tmp_path):
    (repo := tmp_path / "repo").mkdir()
    (repo / "app.py").write_text("x = 1\n")
    git(repo, "init", "-q")
    git(repo, "add", ".")
    git(repo, "commit", "-qm", "Start")
    return repo


@pytest.fixture
def memory(repo):
    return Memory(repo)
