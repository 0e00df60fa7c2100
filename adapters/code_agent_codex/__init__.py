"""The Codex adapter: a thin client of `codex app-server`."""

from code_agent_codex.adapter import CodexAgent

__all__ = ["CodexAgent"]
