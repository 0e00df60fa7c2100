import pytest

from code_agent import ClaudeCodeAgent, CodexAgent, NativeAgent
from code_agent.testing.conformance import *  # noqa: F403


@pytest.fixture(params=[ClaudeCodeAgent, CodexAgent, NativeAgent], ids=lambda kind: kind.name)
def adapter(request):
    return request.param()
