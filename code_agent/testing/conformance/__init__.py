"""The promises that every adapter keeps, as pytest tests.

To run them on an adapter, put this in a test module:

    from code_agent.testing.conformance import *

    @pytest.fixture
    def adapter():
        return MyAdapter()
"""

# ruff: noqa: E402
import pytest

pytest.register_assert_rewrite("code_agent.testing.conformance")

from code_agent.testing.conformance.accounts import TestAccounts
from code_agent.testing.conformance.approvals import TestApprovals
from code_agent.testing.conformance.differences import TestDifferences
from code_agent.testing.conformance.diffs import TestDiffs
from code_agent.testing.conformance.everyday import TestEverydayWork
from code_agent.testing.conformance.faults import TestFaults, TestLimits
from code_agent.testing.conformance.hooks import TestHooks
from code_agent.testing.conformance.isolation import TestIsolation
from code_agent.testing.conformance.matrix import TestMatrix
from code_agent.testing.conformance.mcp import TestMcp
from code_agent.testing.conformance.memory import TestMemory, TestModelApprover
from code_agent.testing.conformance.output import TestOutput
from code_agent.testing.conformance.planting import TestPlanting
from code_agent.testing.conformance.protection import TestProtection
from code_agent.testing.conformance.rigging import rig
from code_agent.testing.conformance.rules import TestRules
from code_agent.testing.conformance.scopes import TestScopes
from code_agent.testing.conformance.secrets import TestSecrets
from code_agent.testing.conformance.sessions import TestSessions
from code_agent.testing.conformance.subagents import TestSubAgents
from code_agent.testing.conformance.tasks import TestTasks
from code_agent.testing.conformance.teams import TestTeams
from code_agent.testing.conformance.tools import TestTools
from code_agent.testing.conformance.undo import TestUndo

__all__ = [
    "TestAccounts",
    "TestApprovals",
    "TestDifferences",
    "TestDiffs",
    "TestEverydayWork",
    "TestFaults",
    "TestHooks",
    "TestIsolation",
    "TestLimits",
    "TestMatrix",
    "TestMcp",
    "TestMemory",
    "TestModelApprover",
    "TestOutput",
    "TestPlanting",
    "TestProtection",
    "TestRules",
    "TestScopes",
    "TestSecrets",
    "TestSessions",
    "TestSubAgents",
    "TestTasks",
    "TestTeams",
    "TestTools",
    "TestUndo",
    "rig",
]
