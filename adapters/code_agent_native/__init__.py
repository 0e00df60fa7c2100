"""The native loop: a coding agent inside this process, on openai-agents' Runner."""

from code_agent_native.adapter import NativeAgent
from code_agent_native.image_stores import FileImageStore, ImageStore, MemoryImageStore
from code_agent_native.providers import register_provider

__all__ = ["FileImageStore", "ImageStore", "MemoryImageStore", "NativeAgent", "register_provider"]
