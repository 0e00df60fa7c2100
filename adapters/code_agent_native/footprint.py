"""The providers' keys. Every task loads this, on any adapter, so it must stay light."""

from code_agent.adapter import Footprint

FOOTPRINT = Footprint(
    key_variables=[r"(ANTHROPIC|OPENAI|GEMINI|DEEPSEEK|GROQ|MISTRAL)_\w*(KEY|TOKEN|HEADERS)"]
)
