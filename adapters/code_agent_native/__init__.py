"""The native loop: a coding agent inside this process, on openai-agents' Runner."""

from code_agent_native.adapter import NativeAgent

__all__ = ["NativeAgent"]
