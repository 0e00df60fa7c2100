"""A scripted model on loopback, to test real agents without a key."""

from code_agent.testing.environment import built_environment
from code_agent.testing.ledger import Request, Usage
from code_agent.testing.model import ScriptedModel
from code_agent.testing.steps import (
    Step,
    call,
    drop,
    edit,
    fail,
    patch,
    read,
    say,
    shell,
    stall,
    think,
    write,
)

__all__ = [
    "Request",
    "ScriptedModel",
    "Step",
    "Usage",
    "built_environment",
    "call",
    "drop",
    "edit",
    "fail",
    "patch",
    "read",
    "say",
    "shell",
    "stall",
    "think",
    "write",
]
