"""One Task/Event API over Claude Code, Codex and a native agent loop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from code_agent.adapter import Adapter, Capabilities
    from code_agent.agent import Agent
    from code_agent.config import create_agent
    from code_agent.errors import CodeAgentError, ConfigError, ConflictError, TaskError, UnsupportedError
    from code_agent.events import (
        DiffEvent,
        ErrorEvent,
        Event,
        FileWriteEvent,
        MetricEvent,
        ReasoningEvent,
        StatusEvent,
        Todo,
        TodoEvent,
        TokenEvent,
        ToolCallEvent,
        ToolResultEvent,
        event_json,
    )
    from code_agent.images import Image
    from code_agent.permissions.calls import Allow, ApprovalRequest, Deny
    from code_agent.result import Denial, Result, ToolCall, Usage
    from code_agent.task import Task
    from code_agent.workspace.changes import FileChange, Hunk
    from code_agent_claude import ClaudeCodeAgent
    from code_agent_codex import CodexAgent
    from code_agent_native import NativeAgent

    createAgent = create_agent

_HOMES = {
    "code_agent.adapter": "Adapter Capabilities",
    "code_agent.agent": "Agent",
    "code_agent.config": "create_agent",
    "code_agent.errors": "CodeAgentError ConfigError ConflictError TaskError UnsupportedError",
    "code_agent.events": "DiffEvent ErrorEvent Event FileWriteEvent MetricEvent ReasoningEvent "
    "StatusEvent Todo TodoEvent TokenEvent ToolCallEvent ToolResultEvent event_json",
    "code_agent.images": "Image",
    "code_agent.permissions.calls": "Allow ApprovalRequest Deny",
    "code_agent.result": "Denial Result ToolCall Usage",
    "code_agent.task": "Task",
    "code_agent.workspace.changes": "FileChange Hunk",
    "code_agent_claude": "ClaudeCodeAgent",
    "code_agent_codex": "CodexAgent",
    "code_agent_native": "NativeAgent",
}

__all__ = [
    "Adapter",
    "Agent",
    "Allow",
    "ApprovalRequest",
    "Capabilities",
    "ClaudeCodeAgent",
    "CodeAgentError",
    "CodexAgent",
    "ConfigError",
    "ConflictError",
    "Denial",
    "Deny",
    "DiffEvent",
    "ErrorEvent",
    "Event",
    "FileChange",
    "FileWriteEvent",
    "Hunk",
    "Image",
    "MetricEvent",
    "NativeAgent",
    "ReasoningEvent",
    "Result",
    "StatusEvent",
    "Task",
    "TaskError",
    "Todo",
    "TodoEvent",
    "TokenEvent",
    "ToolCall",
    "ToolCallEvent",
    "ToolResultEvent",
    "UnsupportedError",
    "Usage",
    "createAgent",
    "create_agent",
    "event_json",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        real = "create_agent" if name == "createAgent" else name
        for module, names in _HOMES.items():
            if real in names.split():
                globals()[name] = found = getattr(import_module(module), real)
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
