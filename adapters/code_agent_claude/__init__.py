"""Claude Code, through claude-agent-sdk and the binary in its wheel."""

from code_agent_claude.adapter import ClaudeCodeAgent

__all__ = ["ClaudeCodeAgent"]
