import pytest

from code_agent import NativeAgent
from code_agent.testing.conformance.rigging import rig  # noqa: F401


@pytest.fixture
def adapter():
    return NativeAgent()
