"""The pytest plugin: one fixture, which does nothing until a test asks for it."""

import os
from collections.abc import Iterator

import pytest

from code_agent.testing import ScriptedModel, built_environment


@pytest.fixture
def scripted_model(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ScriptedModel]:
    """A running scripted model, with `os.environ` replaced by one that points at it and has no real key."""
    with ScriptedModel() as model:
        saved = dict(os.environ)
        _replace_environment(built_environment(model, tmp_path_factory.mktemp("home")))
        os.environ.pop("PYTEST_ADDOPTS", None)  # it would also apply to a pytest that the agent runs
        try:
            yield model
        finally:
            _replace_environment(saved)


def _replace_environment(variables: dict[str, str]) -> None:
    pytests = {name: value for name, value in os.environ.items() if name.startswith("PYTEST_")}
    os.environ.clear()
    os.environ.update(variables | pytests)
