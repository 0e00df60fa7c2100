"""The conformance suite on one adapter and binary, as `code-agent doctor --check` runs it.

It is both a test module and a plugin. `PYTEST_CODE_AGENT` holds a config, as JSON.
"""

import json
import os

import pytest

from code_agent import Adapter, create_agent
from code_agent.adapter.versions import ALLOW_NEWER
from code_agent.testing import ScriptedModel, say
from code_agent.testing.conformance import *  # noqa: F403
from code_agent.testing.conformance.rigging import Rig


@pytest.fixture
def adapter(scripted_model: ScriptedModel) -> Adapter:
    os.environ[ALLOW_NEWER] = "1"
    return create_agent(json.loads(os.environ["PYTEST_CODE_AGENT"])).adapters[0]


@pytest.mark.asyncio
async def test_it_starts(rig: Rig, request: pytest.FixtureRequest) -> None:
    result = await (await rig.start(say("Hello."), timeout=30)).wait()
    if result.error:
        request.session.shouldstop = "it does not start"
        pytest.fail(result.error.message)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """Write down each verdict as it comes, so that a case that hangs loses no other."""
    if report.failed or report.when == "call":
        crash = getattr(report.longrepr, "reprcrash", None)
        problem = None if report.passed else crash.message if crash else report.longreprtext
        with open(os.environ["PYTEST_CODE_AGENT_VERDICTS"], "a", encoding="utf-8") as verdicts:
            print(json.dumps([report.nodeid.partition("::")[2], problem]), file=verdicts)
