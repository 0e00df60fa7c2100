"""One Task/Event API over Claude Code, Codex and a native agent loop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from code_agent._features.checkpoints import Checkpoints
    from code_agent._features.memory.notes import Note
    from code_agent._features.memory.store import Memory
    from code_agent._mcp.elicitation import ElicitationRequest
    from code_agent._runtime.usage import Budget
    from code_agent.adapter import Adapter, Capabilities
    from code_agent.agent import Agent
    from code_agent.approver import ModelApprover
    from code_agent.backends.composite import CompositeBackend
    from code_agent.backends.filesystem import FilesystemBackend
    from code_agent.backends.protocol import Backend, FileInfo, Shell
    from code_agent.backends.tables import PersistentBackend, StateBackend
    from code_agent.batch import BatchSummary, run_batch
    from code_agent.conversation import Conversation
    from code_agent.create import create_agent
    from code_agent.errors import CodeAgentError, ConfigError, ConflictError, TaskError, UnsupportedError
    from code_agent.events import (
        DiffEvent,
        ErrorEvent,
        Event,
        FileChange,
        FileWriteEvent,
        Hunk,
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
    from code_agent.permissions.calls import Allow, ApprovalRequest, Cause, Deny
    from code_agent.racing import Entry, Standings, race
    from code_agent.result import Check, Denial, Result, ToolCall, Usage
    from code_agent.run_options import RunOptions
    from code_agent.sessions.records import Message, Session
    from code_agent.sessions.sqlite import SQLiteStore
    from code_agent.sessions.store import FunctionStore, MemoryStore, Store
    from code_agent.task import Task
    from code_agent.tools.functions import tool
    from code_agent.tools.tool import Tool, ToolContext, ToolOutput
    from code_agent_claude import ClaudeCodeAgent
    from code_agent_claude.dropin import query
    from code_agent_codex import CodexAgent
    from code_agent_native import NativeAgent, register_provider
    from code_agent_native.sandboxes import SandboxBackend

    createAgent = create_agent

_HOMES = {
    "code_agent._features.checkpoints": "Checkpoints",
    "code_agent._runtime.usage": "Budget",
    "code_agent.adapter": "Adapter Capabilities",
    "code_agent.agent": "Agent",
    "code_agent.backends.composite": "CompositeBackend",
    "code_agent.backends.filesystem": "FilesystemBackend",
    "code_agent.backends.protocol": "Backend FileInfo Shell",
    "code_agent.backends.tables": "PersistentBackend StateBackend",
    "code_agent.batch": "BatchSummary run_batch",
    "code_agent.create": "create_agent",
    "code_agent.conversation": "Conversation",
    "code_agent.errors": "CodeAgentError ConfigError ConflictError TaskError UnsupportedError",
    "code_agent.events": "FileChange Hunk DiffEvent ErrorEvent Event FileWriteEvent MetricEvent "
    "ReasoningEvent "
    "StatusEvent Todo TodoEvent TokenEvent ToolCallEvent ToolResultEvent event_json",
    "code_agent.images": "Image",
    "code_agent._features.memory.notes": "Note",
    "code_agent._features.memory.store": "Memory",
    "code_agent.approver": "ModelApprover",
    "code_agent.permissions.calls": "Allow ApprovalRequest Cause Deny",
    "code_agent.racing": "Entry Standings race",
    "code_agent.result": "Check Denial Result ToolCall Usage",
    "code_agent.run_options": "RunOptions",
    "code_agent.sessions.records": "Message Session",
    "code_agent.sessions.sqlite": "SQLiteStore",
    "code_agent.sessions.store": "FunctionStore MemoryStore Store",
    "code_agent.task": "Task",
    "code_agent.tools.functions": "tool",
    "code_agent._mcp.elicitation": "ElicitationRequest",
    "code_agent.tools.tool": "Tool ToolContext ToolOutput",
    "code_agent_claude": "ClaudeCodeAgent",
    "code_agent_claude.dropin": "query",
    "code_agent_codex": "CodexAgent",
    "code_agent_native": "register_provider NativeAgent",
    "code_agent_native.sandboxes": "SandboxBackend",
}

__all__ = [
    "Adapter",
    "Agent",
    "Allow",
    "ApprovalRequest",
    "Backend",
    "BatchSummary",
    "Budget",
    "Capabilities",
    "Cause",
    "Check",
    "Checkpoints",
    "ClaudeCodeAgent",
    "CodeAgentError",
    "CodexAgent",
    "CompositeBackend",
    "ConfigError",
    "ConflictError",
    "Conversation",
    "Denial",
    "Deny",
    "DiffEvent",
    "ElicitationRequest",
    "Entry",
    "ErrorEvent",
    "Event",
    "FileChange",
    "FileInfo",
    "FileWriteEvent",
    "FilesystemBackend",
    "FunctionStore",
    "Hunk",
    "Image",
    "Memory",
    "MemoryStore",
    "Message",
    "MetricEvent",
    "ModelApprover",
    "NativeAgent",
    "Note",
    "PersistentBackend",
    "ReasoningEvent",
    "Result",
    "RunOptions",
    "SQLiteStore",
    "SandboxBackend",
    "Session",
    "Shell",
    "Standings",
    "StateBackend",
    "StatusEvent",
    "Store",
    "Task",
    "TaskError",
    "Todo",
    "TodoEvent",
    "TokenEvent",
    "Tool",
    "ToolCall",
    "ToolCallEvent",
    "ToolContext",
    "ToolOutput",
    "ToolResultEvent",
    "UnsupportedError",
    "Usage",
    "createAgent",
    "create_agent",
    "event_json",
    "query",
    "race",
    "register_provider",
    "run_batch",
    "tool",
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
