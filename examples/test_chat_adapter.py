"""The whole conformance suite, on the adapter in chat_adapter.py. It needs the `testing` extra."""

import runpy
from pathlib import Path

import pytest

from code_agent.testing.conformance import *  # noqa: F403

ChatAgent = runpy.run_path(str(Path(__file__).with_name("chat_adapter.py")))["ChatAgent"]


@pytest.fixture
def adapter():
    return ChatAgent()
